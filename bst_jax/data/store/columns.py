"""Coding the events, sorting them by user and time, and streaming them to the store's arrays."""

from pathlib import Path

from tqdm import tqdm

from bst_jax.core.batch import FIRST_CODE
from bst_jax.data.reading import sql
from bst_jax.data.reading.labels import action_sql
from bst_jax.data.reading.log import Log
from bst_jax.data.reading.spelling import Spelling
from bst_jax.data.store import coding, vocabulary
from bst_jax.data.store.events import ArrayWriter, EventStore, open_table
from bst_jax.settings import DataSettings

_EXPORT_ROWS = 500_000


def write_columns(
    db: sql.Connection, log: Log, data: DataSettings, folder: Path, parent: EventStore | None
) -> dict[str, dict]:
    """Writes the coded columns, and returns each field's sizes and bucket edges for facts.json."""
    ready_made = ready_made_fields(log)
    fields = {
        field: vocabulary.index_ids(db, field, data, folder, field in ready_made, parent)
        for field in ("user", "item")
    }
    select = {"user": "user_ids.index", "item": "item_ids.index"}
    select |= {name: name for name in ("time", "label", "split")}
    select |= {f"outcome_{n}": f"outcome_{n}" for n in range(len(data.columns.outcomes))}
    if parent:
        select["trained"] = "trained"
    if "true_probability" in log.extras:
        select["truth"] = "try_cast(true_probability_text AS FLOAT)"
    if "weight" in log.extras:
        select["weight"] = "weight_text::FLOAT"
    joins = [f"JOIN {f}_ids ON {f}_id = {f}_ids.value" for f in ("user", "item")]
    for feature in log.homes:
        select[feature.field], join, fields[feature.field] = vocabulary.fit_feature(
            db, feature, data, folder, feature.field in ready_made, parent
        )
        joins.append(join)
    if log.labelled and "action" not in fields and not ready_made:
        select["action"], fields["action"] = action_sql(data), {"rows": FIRST_CODE + 2}

    columns = [*select.values(), *(f"{field}_history_text" for field in ready_made)]
    ordered = db.sql(f"""SELECT {", ".join(columns)} FROM split_events {" ".join(joins)}
        ORDER BY user_ids.index, time, position""")
    vocabularies = {field: coding.Vocabulary(open_table(folder, field)) for field in ready_made}
    writer = ArrayWriter(folder)
    batches = ordered.to_arrow_reader(_EXPORT_ROWS // (10 if ready_made else 1))
    with tqdm(desc="Writing", unit=" events", disable=None, leave=False, delay=2) as bar:
        for batch in batches:
            for name, column in zip(select, batch.columns, strict=False):
                writer.append(name, column.to_numpy(zero_copy_only=False))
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
    return fields


def ready_made_fields(log: Log) -> list[str]:
    """The fields whose histories come with each row."""
    if "item_history" not in log.extras:
        return []
    has_category = any(feature.field == "category" for feature in log.homes)
    return ["item"] + ["category"] * (has_category and "category_history" in log.extras)
