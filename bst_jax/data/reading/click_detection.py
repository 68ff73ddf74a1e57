"""This module decides whether a log's positive rows are clicks on its other rows.

These two logs say the same thing. The left has click rows, and the right has labelled impressions:

    user  item  event            user  item  label
    u1    a     impression       u1    a     1
    u1    b     impression       u1    b     0
    u1    a     click

Read like the right one, the left would give item `a` both labels. `click_rows` turns it into the
right one, once `has_click_rows` has recognised it.
"""

import re
from collections.abc import Sequence

from bst_jax.core.errors import UserError
from bst_jax.data.reading import labels
from bst_jax.data.reading.click_rows import click_window_microseconds, matching_columns_sql
from bst_jax.data.reading.spelling import is_literal
from bst_jax.data.reading.sql import Connection, first_row
from bst_jax.data.reading.tables import Table
from bst_jax.settings import DataSettings

# Words by which a log calls a row an impression, such as `ad_impression` or `served`.
IMPRESSION_WORDS = (
    r"(?i:(.*[ _.:-])?impressions?([ _.:-].*)?"
    r"|(item|ad|product)?[ _-]?(impression|imp|shown|served|displayed|exposure))"
)
# These words mean an impression only in a log that also has clicks.
SHOW_WORDS = r"(?i:show|display|expose)"
_SAMPLE_CLICKS = 2000
_MAX_WORDS = 10


def has_click_rows(
    db: Connection,
    table: Table,
    data: DataSettings,
    is_valid: str,
    extras: Sequence[str],
    known_click_rows: bool,
) -> bool:
    """Says whether most positive rows repeat a negative one, which marks them as clicks.

    Without requests, a view and a later purchase of the same item look like that too. So there the
    negative rows must also be called impressions. If the negative rows have several words, such as
    `impression` and `view`, the log is refused until the user says which are impressions.

    Args:
        db: The database, in which the table is loaded as `raw_events`.
        table: The log's table.
        data: The settings.
        is_valid: SQL for whether a row is not dropped.
        extras: The optional columns that the rows have.
        known_click_rows: Whether an earlier run, whose model is trained further, had click rows.
            This log is then taken to have them too.
    """
    column = labels.label_name(table, data)
    has_requests = "request" in extras
    if is_literal(column, data) or not (has_requests or data.label.positive_values):
        return False

    # Listing the words reads the whole file again, so it is put off until they are needed.
    words = None
    if not known_click_rows:
        if not has_requests:
            words = _negative_words(db, table, data)
            if not _impression_words(words):
                return False
        if not _positives_repeat_negatives(db, data, is_valid, extras):
            return False
    if words is None:
        words = _negative_words(db, table, data)

    if len(words) > 1:
        suggestion = (_impression_words(words) or words)[0]
        raise UserError(
            f"{table.label} has a row for each click beside that of its impression, and the other "
            f"rows have {', '.join(map(repr, words))} in {column!r}. Say which of them are "
            f"impressions, as in data.label.impression_values={suggestion}; the rest "
            f"become behaviour. If each row is an example of its own, list {column} in "
            "data.literal_values."
        )
    return True


def _negative_words(db: Connection, table: Table, data: DataSettings) -> list[str]:
    """Returns the label column's values in the negative rows, the most frequent first."""
    if not data.label.positive_values:
        return ["0"]
    rows = db.execute(f"""
        WITH word_counts AS (
            SELECT {labels.label_text_sql(table, data)} AS word, count(*) AS row_count
            FROM {table.relation}
            GROUP BY word)
        SELECT lower(word) FROM word_counts
        WHERE {labels.label_sql("word", data.label)} = 0
        GROUP BY ALL
        ORDER BY sum(row_count) DESC, lower(word)
        LIMIT {_MAX_WORDS}""").fetchall()
    return [word for (word,) in rows]


def _impression_words(words: list[str]) -> list[str]:
    """Returns those of the words that mean an impression."""
    return [word for word in words if re.fullmatch(f"{IMPRESSION_WORDS}|{SHOW_WORDS}", word)]


def _positives_repeat_negatives(
    db: Connection, data: DataSettings, is_valid: str, extras: Sequence[str]
) -> bool:
    """Says whether most positive rows have a negative row that they could be a click on.

    Say item `a` is a negative at 10:00 and a positive at 10:01. If the user has other negatives at
    10:01, then `a` was shown again in a second list, and the positive is a labelled impression. So
    a positive counts only if its negative has the same time, or if no negative of that user has.
    """
    valid_rows = f"SELECT {matching_columns_sql(extras)} FROM raw_events WHERE {is_valid}"
    (share,) = first_row(
        db,
        f"""WITH
        positives AS MATERIALIZED (FROM ({valid_rows} AND label = 1) LIMIT {_SAMPLE_CLICKS}),
        negatives AS ({valid_rows} AND label = 0),

        -- Each sampled positive, with each negative of its user.
        pairs AS (
            SELECT
                positives.row_index,
                negatives.time = positives.time AS same_time,
                negatives.item_id = positives.item_id AND coalesce(
                    negatives.request = positives.request,
                    positives.time - negatives.time
                        BETWEEN 0 AND {click_window_microseconds(data)}
                ) AS could_match
            FROM negatives JOIN positives USING (user_id)),

        repeating AS (
            SELECT row_index FROM pairs
            GROUP BY row_index
            HAVING bool_or(could_match AND same_time)
                OR (bool_or(could_match) AND NOT bool_or(same_time)))

        SELECT (SELECT count(*) FROM repeating) / greatest((SELECT count(*) FROM positives), 1)""",
    )
    return share > 0.5
