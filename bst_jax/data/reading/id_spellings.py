"""This module notices when two logs write the same ids in different ways, such as `U7` and `u7`.

Ids are compared as text, so such logs would silently seem to have different users or items. The
callers refuse them: `second_log` for a file of behaviour or of clicks, and `bst_jax.data.store` for
a newer log on which an earlier model is trained further.
"""

from bst_jax.data.reading.sql import Connection, first_row

# A log counts as respelt if at least this many of its ids are, and at least this share of them.
_MIN_RESPELT_IDS = 3
_MIN_RESPELT_SHARE = 0.1
# Over this share of the reference's ids must stay distinct once their spelling is ignored.
_MIN_DISTINCT_SHARE = 0.99

# Each of these says that an id of `unknown_ids` is a respelling of one of `known_ids`.
_SAME_ID_CONDITIONS = (
    "unknown_ids.bare = known_ids.bare",
    "unknown_ids.unprefixed = known_ids.bare",
    "unknown_ids.bare = known_ids.unprefixed",
    # This pairs `u7` with `user7`, and with `7`.
    """unknown_ids.number = known_ids.number AND (
        starts_with(unknown_ids.letters, known_ids.letters)
        OR starts_with(known_ids.letters, unknown_ids.letters)
        OR ends_with(unknown_ids.letters, known_ids.letters)
        OR ends_with(known_ids.letters, unknown_ids.letters))""",
)


def find_respelt_id(db: Connection, key: str, rows: str, reference: str) -> tuple[str, str] | None:
    """Returns an example if many ids of `rows` differ from the reference's only in spelling.

    They may differ in case, punctuation, leading zeros or a prefix. Where the reference itself has
    ids that differ so little, they are taken to be different ids.

    Args:
        db: The database.
        key: The column of ids, `user_id` or `item_id`.
        rows: The relation to check.
        reference: The relation whose spelling counts as right.

    Returns:
        An id of `rows` and its form in `reference`, each cut to 40 characters, or else None.
    """
    pairs = " UNION ".join(
        f"""SELECT unknown_ids.id, known_ids.id AS known_id
        FROM unknown_ids JOIN known_ids ON {condition}"""
        for condition in _SAME_ID_CONDITIONS
    )
    example = first_row(
        db,
        f"""WITH
        given_ids AS MATERIALIZED ({_id_forms_sql(key, rows)}),
        known_ids AS MATERIALIZED ({_id_forms_sql(key, reference)}),
        unknown_ids AS MATERIALIZED (FROM given_ids ANTI JOIN known_ids USING (id)),
        respellings AS ({pairs})
        SELECT min(id), arg_min(known_id, id) FROM respellings
        HAVING count(DISTINCT id) >= greatest(
                {_MIN_RESPELT_IDS}, {_MIN_RESPELT_SHARE} * (SELECT count(*) FROM given_ids))
            AND (SELECT count(DISTINCT bare) > {_MIN_DISTINCT_SHARE} * count(*) FROM known_ids)""",
    )
    if not example:
        return None
    given_id, known_id = example
    return given_id[:40], known_id[:40]


def _id_forms_sql(key: str, relation: str) -> str:
    """Returns a query for each distinct `id`, with the forms in which ids are compared.

    For `web:User_007`, `bare` is `webuser007`, `unprefixed` is `user007`, `letters` is `webuser`,
    and `number` is `7`.
    """
    without_prefix = "regexp_replace(id, '^[A-Za-z]+[:_/-]', '')"
    return f"""
        SELECT
            id,
            {_bare_sql("id")} AS bare,
            {_bare_sql(without_prefix)} AS unprefixed,
            regexp_extract(bare, '^([a-z]*)[0-9]+$', 1) AS letters,
            nullif(regexp_extract(bare, '^[a-z]*0*([0-9]+)$', 1), '') AS number
        FROM (SELECT DISTINCT {key} AS id FROM {relation})"""


def _bare_sql(text: str) -> str:
    """Returns SQL for the text's letters and digits, in lower case and without leading zeros."""
    return f"ltrim(regexp_replace(lower({text}), '[^\\pL\\pN]', '', 'g'), '0')"
