"""From a log's files to its cached event store."""

import logging
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from bst_jax.data import cache
from bst_jax.data.layouts import find_files
from bst_jax.data.reading import sql, times
from bst_jax.data.reading.dropped import warn_of_dropped
from bst_jax.data.reading.log import Log, read_log
from bst_jax.data.reading.reader import reading
from bst_jax.data.reading.sources import LogFiles
from bst_jax.data.reading.typed import as_arrow, write_parquet
from bst_jax.data.store.columns import ready_made_fields, write_columns
from bst_jax.data.store.content import content_digest
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.indexes import build_indexes
from bst_jax.data.store.splits import SPLITS, assign_splits
from bst_jax.errors import UserError
from bst_jax.files import write_json
from bst_jax.settings import DataSettings

logger = logging.getLogger(__name__)
_NARRATE_BYTES = 50_000_000  # Smaller logs are ready in seconds.
# These keys are left out of the cache key. Files count by their content, not by their path, and
# the batch keys apply only after the store is built.
_PLACE_KEYS = ("path", "users_path", "items_path", "cache_dir", "shop", "tfds")
_BATCH_KEYS = (
    *("history", "same_time", "seen", "item_trends"),
    *("num_negatives", "negatives", "repeat_negatives"),
)


def prepare_tables(data: DataSettings, tables: dict[str, Any]) -> EventStore:
    """The log's store. `tables` in memory take the place of the path keys that name them."""
    if "path" in tables:
        data = replace(data, layout="log")
    with tempfile.TemporaryDirectory() as folder:
        for key, table in tables.items():
            name = key.removesuffix("path").rstrip("_") or "events"
            path = write_parquet(Path(folder, f"{name}.parquet"), [as_arrow(table, name)])
            data = replace(data, **{key: str(path)})  # type: ignore[arg-type]
        files = find_files(data)
        written = {
            role: replace(source, generated=True, name=f"The table given as `{role}`")
            for role, source in files.sources.items()
            if source.paths[0].parent.samefile(folder)
        }
        return _prepare(replace(files, **written), data)  # type: ignore[arg-type]


def _prepare(files: LogFiles, data: DataSettings) -> EventStore:
    content, name = content_digest(files, data), files.events.label()
    settings = {k: v for k, v in asdict(data).items() if k not in _PLACE_KEYS + _BATCH_KEYS}
    for key in ("crosses", "max_cross_rows", "derived"):
        del settings["features"][key]
    if not data.columns.item_history:
        del settings["max_history"]

    def build(folder: Path) -> None:
        logger.info("Preparing %s", name)
        write_json(folder / "facts.json", _build(folder, files, data) | {"content": content})

    parent = cache.cache_root(data.cache_dir) / "stores"
    store = EventStore(cache.cached_folder(parent, [content, settings], build))
    labels = [files.events.label(part) for part in store.facts["dropped_from"]]
    warn_of_dropped(store.facts["dropped"], list(dict.fromkeys(labels)) or [name])
    return store


def _build(folder: Path, files: LogFiles, data: DataSettings) -> dict:
    large = sum(path.stat().st_size for path in files.events.paths) > _NARRATE_BYTES
    narrate = logger.info if large else logger.debug
    with reading(data, files.events.label(), folder) as reader:
        db = reader.db
        narrate("1/4 Reading")
        log = read_log(reader, files, data)
        if ready_made_fields(log) and not log.labelled:
            raise UserError(f"{log.name} has ready-made histories, so set data.columns.label too.")
        narrate("2/4 Splitting")
        assign_splits(db, data.split, log.time_format, given="split" in log.extras)
        splits = _describe_splits(db, log)
        narrate(
            "3/4 Coding and sorting %s events", f"{sum(s['events'] for s in splits.values()):,}"
        )
        fields = write_columns(db, log, data, folder)
        for table in set(log.homes.values()) - {"events"}:
            db.execute(f"COPY {table} TO {sql.literal(folder / f'{table}.parquet')}")
    narrate("4/4 Indexing")
    build_indexes(folder, fields["user"]["distinct"], fields["item"]["distinct"], log.labelled)
    return {
        "labelled": log.labelled,
        "has_truth": "true_probability" in log.extras,
        "weighted": "weight" in log.extras,
        "ready_made": ready_made_fields(log),
        "time_format": log.time_format,
        "dropped": log.dropped,
        "dropped_from": log.dropped_from,
        "likely_labels": log.likely_labels,
        "features": [asdict(feature) for feature in log.homes],
        "homes": {feature.field: home for feature, home in log.homes.items()},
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
