"""Finding the ids that two logs write in different ways, such as `U7` and `u7`."""

from bst_jax.data.reading.sql import Connection, first_row


def _bare_sql(text: str) -> str:
    return f"ltrim(regexp_replace(lower({text}), '[^\\pL\\pN]', '', 'g'), '0')"


def respelt(db: Connection, key: str, rows: str, reference: str) -> tuple[str, str] | None:
    """An id of the `rows` and its form in the `reference`, if many differ only in their spelling.

    They may differ in case, punctuation, leading zeros or a prefix. Where the reference itself has
    ids that differ so little, they are taken to be different ids.
    """
    # An id such as `web:User_007` has the tail `user007`, the letters `webuser` and the number `7`.
    ids = f"""SELECT id, {_bare_sql("id")} AS bare,
            {_bare_sql("regexp_replace(id, '^[A-Za-z]+[:_/-]', '')")} AS tail,
            regexp_extract(bare, '^([a-z]*)[0-9]+$', 1) AS letters,
            nullif(regexp_extract(bare, '^[a-z]*0*([0-9]+)$', 1), '') AS number
        FROM (SELECT DISTINCT {key} AS id FROM {{}})"""
    overlap = " OR ".join(
        f"{holds}({longer}.letters, {shorter}.letters)"
        for holds in ("starts_with", "ends_with")
        for longer, shorter in (("new", "known"), ("known", "new"))
    )
    alike = ("new.bare = known.bare", "new.tail = known.bare", "new.bare = known.tail")
    pairs = " UNION ".join(
        f"SELECT new.id, known.id AS was FROM new JOIN known ON {condition}"
        for condition in (*alike, f"new.number = known.number AND ({overlap})")
    )
    found = first_row(
        db,
        f"""WITH given AS MATERIALIZED ({ids.format(rows)}),
            known AS MATERIALIZED ({ids.format(reference)}),
            new AS MATERIALIZED (FROM given ANTI JOIN known USING (id))
        SELECT min(id), arg_min(was, id) FROM ({pairs})
        HAVING count(DISTINCT id) >= greatest(3, 0.1 * (SELECT count(*) FROM given))
            AND (SELECT count(DISTINCT bare) > 0.99 * count(*) FROM known)""",
    )
    return (found[0][:40], found[1][:40]) if found else None
