"""From a log's files to its cached event store."""

import json
import logging
import tempfile
from dataclasses import asdict
from pathlib import Path

import duckdb
from ml_collections import ConfigDict

from bst_jax.batch import FIRST_CODE
from bst_jax.data import cache, sql, times, vocabulary
from bst_jax.data.indexes import build_indexes
from bst_jax.data.layouts import LogFiles, find_files
from bst_jax.data.log import Log, read_log
from bst_jax.data.splits import SPLITS, assign_splits
from bst_jax.data.store import ArrayWriter, EventStore
from bst_jax.errors import UserError
from bst_jax.files import file_digest

logger = logging.getLogger(__name__)
_EXPORT_ROWS = 1_000_000
_UNSHAPING_KEYS = """path users_path items_path cache_dir shop max_history history num_negatives
""".split()  # noqa: SIM905


def prepare_store(data: ConfigDict) -> EventStore:
    files = find_files(data)
    content = content_digest(files)
    settings = {k: v for k, v in data.to_dict().items() if k not in _UNSHAPING_KEYS}
    del settings["features"]["crosses"], settings["features"]["max_cross_rows"]

    def build(folder: Path) -> None:
        logger.info("Preparing %s", files.events.paths[0])
        facts = _build(folder, files, data) | {"content": content}
        (folder / "facts.json").write_text(json.dumps(facts, indent=1), encoding="utf-8")

    parent = cache.cache_root(data.cache_dir) / "stores"
    store = EventStore(cache.cached_folder(parent, [content, settings], build))
    for reason, count in store.facts["dropped"].items():
        logger.warning("Dropped %d row(s) with %s from %s.", count, reason, files.events.paths[0])
    return store


def content_digest(files: LogFiles) -> str:
    return cache.digest({role: [*map(file_digest, s.paths)] for role, s in files.sources.items()})


def _build(folder: Path, files: LogFiles, data: ConfigDict) -> dict:
    with tempfile.TemporaryDirectory(dir=folder) as scratch, sql.connect(Path(scratch)) as db:
        try:
            log = read_log(db, files, data)
        except (duckdb.InvalidInputException, duckdb.IOException, duckdb.ConversionException) as e:
            cause = str(e).splitlines()[0]
            raise UserError(f"Cannot read {files.events.paths[0]} or its tables: {cause}") from None
        assign_splits(db, data.split, log.time_format)
        splits = _describe_splits(db, log)
        fields = _write_columns(db, log, data, folder)
    build_indexes(folder, fields["user"]["distinct"], fields["item"]["distinct"], log.labelled)
    return {
        "labelled": log.labelled,
        "has_truth": log.has_truth,
        "time_format": log.time_format,
        "dropped": log.dropped,
        "features": [asdict(feature) for feature in log.features],
        "fields": fields,
        "splits": splits,
    }


def _describe_splits(db: sql.Connection, log: Log) -> dict[str, dict]:
    found = db.execute("""SELECT split, count(*), sum(label), min(time), max(time)
        FROM split_events GROUP BY split ORDER BY split""").fetchall()
    splits = {
        SPLITS[index]: {"events": n, "positives": k, "start": start, "end": end}
        for index, n, k, start, end in found
    }
    for name in SPLITS:
        if name not in splits:
            first, last = min(row[3] for row in found), max(row[4] for row in found)
            raise UserError(
                f"{log.name}: the {name} split is empty. The log has "
                f"{sum(row[1] for row in found):,} events, from {times.describe(first)} to "
                f"{times.describe(last)} UTC. Change data.split, or give a longer log."
            )
    for name, split in splits.items():
        if log.labelled and split["positives"] in (0, split["events"]):
            raise UserError(
                f"{log.name}: every row of the {name} split has the label "
                f"{int(split['positives'] > 0)}, and both classes are needed. Change data.split or "
                "data.label; for a log of positives alone, set data.columns.label=''."
            )
    return splits


def _write_columns(db: sql.Connection, log: Log, data: ConfigDict, folder: Path) -> dict[str, dict]:
    """Codes the events, sorts them and streams them to disk. Returns each field's facts."""
    fields = {f: vocabulary.index_ids(db, f, data.min_count, folder) for f in ("user", "item")}
    select = {"user": "user_ids.index", "item": "item_ids.index"}
    select |= {name: name for name in ("time", "label", "split") + ("truth",) * log.has_truth}
    joins = [f"JOIN {f}_ids ON {f}_id = {f}_ids.value" for f in ("user", "item")]
    for feature in log.features:
        code, join, fields[feature.field] = vocabulary.fit_feature(db, feature, data, folder)
        select[feature.field] = code
        joins.append(join)
    if log.labelled and "action" not in fields:
        select["action"], fields["action"] = f"label::INT + {FIRST_CODE}", {"rows": FIRST_CODE + 2}

    ordered = db.sql(f"""SELECT {", ".join(select.values())} FROM split_events {" ".join(joins)}
        ORDER BY user_ids.index, time, position""")
    writer = ArrayWriter(folder)
    for batch in ordered.to_arrow_reader(_EXPORT_ROWS):
        for name, column in zip(select, batch.columns, strict=True):
            writer.append(name, column.to_numpy(zero_copy_only=False))
    return fields
