"""Coding the events, sorting them by user and time, and streaming them to the store's arrays."""

from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from bst_jax.core.batch import FIRST_CODE
from bst_jax.data.reading import sql
from bst_jax.data.reading.behaviour import STAND_INS, kind_sql
from bst_jax.data.reading.labels import action_sql
from bst_jax.data.reading.log import Log
from bst_jax.data.reading.spelling import Spelling
from bst_jax.data.store import coding
from bst_jax.data.store.events import ArrayWriter, EventStore, open_table
from bst_jax.data.store.schema import FieldInfo
from bst_jax.data.store.vocabulary import Fitted, fit_feature, index_ids
from bst_jax.settings import DataSettings

_EXPORT_ROWS = 500_000
POSITION_SQL = "coalesce(try_cast(shown_text AS FLOAT), 'Infinity')"  # `NO_POSITION` for a blank
EXPECTED_CLICKS = 3  # in an embedded item's training events, behaviour too, at the overall rate


def write_columns(
    db: sql.Connection,
    log: Log,
    data: DataSettings,
    folder: Path,
    parent: EventStore | None,
    has_behaviour: bool,
) -> dict[str, FieldInfo]:
    ready_made = ready_made_fields(log)
    fitted = {
        "user": index_ids(db, "user", data, folder, False, parent),
        "item": index_ids(db, "item", _for_items(db, log, data), folder, bool(ready_made), parent),
    }
    for feature in log.homes:
        in_histories = feature.field in ready_made
        fitted[feature.field] = fit_feature(db, feature, data, folder, in_histories, parent)
    if has_behaviour and "action" not in fitted:
        code = f"{kind_sql(data)} + {FIRST_CODE}"
        fitted["action"] = Fitted(FieldInfo(FIRST_CODE + len(STAND_INS)), code)
    elif log.labelled and "action" not in fitted and not ready_made:
        fitted["action"] = Fitted(FieldInfo(FIRST_CODE + 2), action_sql(data))
    select = {field: own.sql for field, own in fitted.items()}
    select |= {name: name for name in ("time", "label", "split")}
    select |= {f"outcome_{n}": f"outcome_{n}" for n in range(len(data.columns.outcomes))}
    if parent:
        select["trained"] = "trained IS TRUE"
    if "true_probability" in log.extras:
        select["truth"] = "try_cast(true_probability_text AS FLOAT)"
    if "weight" in log.extras:
        select["weight"] = "coalesce(weight_text::FLOAT, 0)"
    if has_behaviour:
        select["behaviour"] = "behaviour"
    select |= {name: f"coalesce({name}, 0)" for name in log.timings}
    if "shown" in log.extras:
        select["shown"] = POSITION_SQL
    if "request" in log.extras:  # Only the rows that are scored need their id's own text.
        select["request"] = "hash(request_text)"
        db.execute(f"""COPY (SELECT DISTINCT hash(request_text) AS key, request_text AS value
            FROM split_events WHERE split > 0 ORDER BY key)
            TO {sql.literal(folder / "requests.parquet")}""")

    joins = " ".join(own.join for own in fitted.values())
    columns = [*select.values(), *(f"{field}_history_text" for field in ready_made)]
    ordered = db.sql(f"""SELECT {", ".join(columns)} FROM split_events {joins}
        ORDER BY user_ids.index, time, position""")
    vocabularies = {field: coding.Vocabulary(open_table(folder, field)) for field in ready_made}
    writer = ArrayWriter(folder)
    batches = ordered.to_arrow_reader(_EXPORT_ROWS // (10 if ready_made else 1))
    with tqdm(desc="Writing", unit=" events", disable=None, leave=False, delay=2) as bar:
        for batch in batches:
            for name, column in zip(select, batch.columns, strict=False):
                values = column.to_numpy(zero_copy_only=False)
                writer.append(name, fitted[name].coded(values) if name in fitted else values)
            if ready_made:
                lists = (column.to_pylist() for column in batch.columns[len(select) :])
                histories = coding.ready_made_histories(
                    dict(zip(ready_made, lists, strict=True)),
                    vocabularies,
                    Spelling.of(data).remaining_separator,
                    data.max_history,
                )
                for field, codes in histories.items():
                    writer.append(f"past_{field}", codes.ravel())
            bar.update(len(batch))
    return {field: own.info for field, own in fitted.items()}


def _for_items(db: sql.Connection, log: Log, data: DataSettings) -> DataSettings:
    """In a log of requests, live counts describe a rare item. Its embedding would only memorise."""
    if not (data.counts_live and log.shows_lists) or ready_made_fields(log):
        return data
    rows, clicks = sql.first_row(
        db, "SELECT count(*), sum(label) FROM split_events WHERE split = 0"
    )
    return replace(data, min_count=max(data.min_count, EXPECTED_CLICKS * rows // clicks))


def ready_made_fields(log: Log) -> list[str]:
    """The fields whose histories come with each row."""
    if "item_history" not in log.extras:
        return []
    has_category = any(feature.field == "category" for feature in log.homes)
    return ["item", "category"] if has_category and "category_history" in log.extras else ["item"]
