"""Finding the ids that two logs write in different ways, such as `U7` and `u7`."""

from bst_jax.data.reading.sql import Connection, first_row

_BARE = "ltrim(regexp_replace(lower(id), '[^\\pL\\pN]', '', 'g'), '0')"


def respelt(db: Connection, key: str, rows: str, reference: str) -> tuple[str, str] | None:
    """An id of the `rows` and its form in the `reference`, if many differ only in their spelling.

    They may differ in case, punctuation, leading zeros or a prefix. Where the reference itself has
    ids that differ so little, they are taken to be different ids.
    """
    ids = f"""SELECT id, {_BARE} AS bare, regexp_replace(bare, '^[a-z]+0*([0-9]+)$', '\\1') AS stem
        FROM (SELECT DISTINCT {key} AS id FROM {{}})"""
    pairs = " UNION ".join(
        f"SELECT new.id, known.id AS was FROM new JOIN known ON new.{one} = known.{other}"
        for one, other in (("bare", "bare"), ("stem", "bare"), ("bare", "stem"))
    )
    found = first_row(
        db,
        f"""WITH given AS ({ids.format(rows)}), known AS ({ids.format(reference)}),
            new AS (FROM given ANTI JOIN known USING (id))
        SELECT min(id), arg_min(was, id) FROM ({pairs})
        HAVING count(DISTINCT id) >= greatest(3, 0.1 * (SELECT count(*) FROM given))
            AND (SELECT count(DISTINCT bare) > 0.99 * count(*) FROM known)""",
    )
    return (found[0][:40], found[1][:40]) if found else None
