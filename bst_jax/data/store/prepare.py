"""From a log's files to its cached event store."""

import logging
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from bst_jax.core.errors import UserError
from bst_jax.core.files import digests_of, write_json
from bst_jax.data import cache
from bst_jax.data.features import Feature, declared_features
from bst_jax.data.layouts import find_files
from bst_jax.data.reading import sql, times
from bst_jax.data.reading.click_rows import notes_on_clicks
from bst_jax.data.reading.display_positions import note_on_unused, position_features
from bst_jax.data.reading.dropped import warn_of_dropped
from bst_jax.data.reading.log import TIMINGS, Log
from bst_jax.data.reading.main_log import Earlier, Reading, read_log
from bst_jax.data.reading.reader import reading
from bst_jax.data.reading.requests import shows_lists
from bst_jax.data.reading.sources import LogFiles, Source
from bst_jax.data.reading.strays import STRAY_SHARE
from bst_jax.data.reading.typed import as_arrow, write_parquet
from bst_jax.data.store.behaviour import join_behaviour, other_actions_view, second_log_view
from bst_jax.data.store.columns import ready_made_fields, write_columns
from bst_jax.data.store.content import content_digest
from bst_jax.data.store.continuity import refuse_changed_meaning
from bst_jax.data.store.earlier import (
    join_earlier_events,
    load_earlier_events,
    side_tables,
    trained_until,
)
from bst_jax.data.store.earlier_clicks import join_earlier_clicks
from bst_jax.data.store.events import SAMPLE_ROWS, EventStore, open_array
from bst_jax.data.store.indexes import build_indexes
from bst_jax.data.store.item_events import index_items
from bst_jax.data.store.position_fit import fit_position_bias
from bst_jax.data.store.positions import impressions_at, labels_after_click, sampled_rows, top_codes
from bst_jax.data.store.schema import Schema, SplitInfo
from bst_jax.data.store.splits import SPLITS, assign_splits, train_on_all, wants_test
from bst_jax.data.store.vectors import encoder_digest
from bst_jax.settings import PATH_KEYS, DataSettings

logger = logging.getLogger(__name__)
_ERAS = 32  # equally full stretches of the training period
_NARRATE_BYTES = 50_000_000  # Smaller logs are ready in seconds.
# These keys are left out of the cache key. Files count by their content, not by their path, and
# the batch keys apply only after the store is built.
_PLACE_KEYS = (*PATH_KEYS, "cache_dir", "shop", "tfds")
_BATCH_KEYS = ("history", "seen", "num_negatives", "negatives", "repeat_negatives")


def prepare_tables(
    data: DataSettings, tables: dict[str, Any], parent: EventStore | None = None
) -> EventStore:
    """The log's store. `tables` in memory take the place of the path keys that name them.

    An update keeps the events, codes, bucket edges and bases of its `parent`.
    """
    with log_files(data, tables, parent) as files:
        return _prepare(files, data, parent, None)


def prepare_with_whole(
    data: DataSettings, tables: dict[str, Any], parent: EventStore | None
) -> tuple[EventStore, EventStore]:
    """The log's store, and one that builds on its codes and has every row for training.

    Both are made at once, since the files may change while a model trains.
    """
    with log_files(data, tables, parent) as files:
        held_out = _prepare(files, data, parent, None)
        return held_out, _prepare(files, data, parent, held_out)


def _prepare(
    files: LogFiles, data: DataSettings, parent: EventStore | None, held_out: EventStore | None
) -> EventStore:
    content = held_out.schema.content if held_out else content_digest(files, data)
    name = files.events.label()

    def build(folder: Path) -> None:
        logger.info("Preparing %s", "the whole log for the refit" if held_out else name)
        schema = _build(folder, files, data, parent, held_out, content)
        if held_out and schema.splits["train"].events != held_out.schema.examples:
            raise UserError(f"{name} has changed while it was read. Give a copy of it.")
        write_json(folder / "facts.json", asdict(schema))

    earlier = [_identity(parent), _identity(held_out)]
    shape = [content, _shaping_settings(data), encoder_digest(data), earlier]
    store = EventStore(
        cache.cached_folder(cache.cache_root(data.cache_dir) / "stores", shape, build)
    )
    if not held_out:
        labels = [files.events.label(part) for part in store.schema.dropped_from]
        warn_of_dropped(store.schema.dropped, list(dict.fromkeys(labels)) or [name])
        for note in store.schema.notes:
            logger.warning("%s", note)
    return store


def log_digest(data: DataSettings, tables: dict[str, Any]) -> str:
    """The `content` that the log's store would have."""
    with log_files(data, tables, None) as files:
        return content_digest(files, data)


@contextmanager
def log_files(
    data: DataSettings, tables: dict[str, Any], parent: EventStore | None
) -> Iterator[LogFiles]:
    if "path" in tables:
        data = replace(data, layout="log")
    with tempfile.TemporaryDirectory() as folder:

        def written(name: str, table: Any) -> Path:
            return write_parquet(Path(folder, f"{name}.parquet"), [as_arrow(table, name)])

        for key, table in tables.items():
            path = written(key.removesuffix("path").rstrip("_") or "events", table)
            data = replace(data, **{key: str(path)})  # type: ignore[arg-type]
        files = find_files(data)
        sources = {
            role: replace(source, generated=True, name=f"The table given as `{role}`")
            for role, source in files.sources.items()
            if source.paths[0].parent.samefile(folder)
        }
        for role, table in side_tables(parent, data).items() if parent else ():
            if role not in files.sources:
                name = f"The table of {role} of train.init_from"
                sources[role] = Source((written(role, table),), generated=True, name=name)
        yield replace(files, **sources)  # type: ignore[arg-type]


def _shaping_settings(data: DataSettings) -> dict:
    settings = {k: v for k, v in asdict(data).items() if k not in _PLACE_KEYS + _BATCH_KEYS}
    for key in ("crosses", "max_cross_rows", "derived"):
        del settings["features"][key]
    if not data.columns.item_history:
        del settings["max_history"]
    return settings


def _identity(store: EventStore | None) -> list | None:
    if store is None:
        return None
    return [store.schema.spelling, digests_of(store.folder)]


def _build(
    folder: Path,
    files: LogFiles,
    data: DataSettings,
    parent: EventStore | None,
    held_out: EventStore | None,
    content: str,
) -> Schema:
    large = sum(path.stat().st_size for path in files.events.paths) > _NARRATE_BYTES
    narrate, start = logger.info if large else logger.debug, held_out or parent
    if parent:
        data = replace(data, spelling=parent.schema.spelling)
    with reading(data, files.events.label(), folder) as reader:
        db = reader.db
        narrate("1/4 Reading")
        found = read_log(reader, files, data, _known_from(start, parent))
        log = found.log
        if ready_made_fields(log) and not log.labelled:
            raise UserError(f"{log.name} has ready-made histories, so set data.columns.label too.")
        until = None
        if parent:
            _require_same_columns(log, files, parent)
            timings = (name for name in TIMINGS if name in (*log.timings, *parent.arrays))
            log = replace(log, timings=tuple(timings))
            load_earlier_events(db, log, parent)
            log = join_earlier_clicks(db, log, data)
            refuse_changed_meaning(db, log, parent, data)
            join_earlier_events(db, log, parent, data)
            until = trained_until(db)
        # An update cannot bring behaviour to a model that has learned from none.
        takes_behaviour = not parent or bool(parent.schema.behaviour_events)
        if log.clicks:
            fate = (
                "behaviour" if takes_behaviour else "left out, as train.init_from had no behaviour"
            )
            log = replace(
                log, notes=(*log.notes, *notes_on_clicks(log.name, data, log.clicks, fate))
            )
        narrate("2/4 Splitting")
        assign_splits(db, data, log.time_format, log.extras, until)
        if held_out:
            train_on_all(db)
        splits = _describe_splits(db)
        if not held_out:
            _require_splits(splits, log, data, until)
            _require_both_classes(db, log, data.columns.outcomes)
        lists = start.schema.shows_lists if start else "request" in log.extras and shows_lists(db)
        log = replace(log, shows_lists=lists)
        views, brought = _behaviour_views(db, log, found, parent, takes_behaviour)
        if views:
            join_behaviour(db, log, data, views)
        narrate("3/4 Coding and sorting %s events", f"{sum(s.events for s in splits.values()):,}")
        fields = write_columns(db, log, data, folder, start, bool(views))
        for table in set(log.homes.values()) - {"events"}:
            db.execute(f"COPY {table} TO {sql.literal(folder / f'{table}.parquet')}")
    narrate("4/4 Indexing")
    build_indexes(folder, fields["user"].distinct, fields["item"].distinct, log.labelled)
    schema = Schema(
        content=content,
        spelling=data.spelling,
        labelled=log.labelled,
        label_column=log.label_column,
        outcomes=data.columns.outcomes,
        has_truth="true_probability" in log.extras,
        weighted="weight" in log.extras,
        ready_made=ready_made_fields(log),
        time_format=log.time_format,
        dropped=log.dropped,
        dropped_from=log.dropped_from,
        notes=log.notes,
        likely_labels=log.likely_labels,
        conventions=log.conventions,
        features=[*log.homes],
        homes={feature.field: home for feature, home in log.homes.items()},
        fields=fields,
        splits=splits,
        era_edges=(start and start.schema.era_edges) or era_edges(folder),
        earlier_rows=start.schema.generations if start else [],
        trained_until=until,
        columns=found.columns,
        tells_order=log.tells_order,
        has_requests="request" in log.extras,
        shows_lists=lists,
        history_delay=round(data.history_delay * 10**6) if log.labelled else 0,
        trend_delay=round(data.item_delay * 10**6) if log.labelled else 0,
        behaviour_columns=sorted({*brought}),
        longest_silence=_longest_silence(folder),
    )
    if "shown" in log.extras:
        schema = _with_positions(EventStore(folder, schema), log, data, start)
    if schema.has_requests or data.counts_live:
        delay = round(data.item_delay * 10**6)
        index_items(folder, fields["item"].distinct, delay, schema.position_bias)
    return replace(schema, behaviour_events=len(open_array(folder, "user")) - schema.examples)


def _with_positions(
    store: EventStore, log: Log, data: DataSettings, start: EventStore | None
) -> Schema:
    """The store's schema, with what its rows say about display positions."""
    bias = start.schema.position_bias if start else None
    column = log.position_column or (start.schema.position_column if start and bias else "")
    if not column:
        return store.schema
    # Weights have learned the appeal that goes with one bias, so a refit and an update keep that.
    notes = store.schema.notes
    if data.position_bias and not start:
        if fitted := fit_position_bias(impressions_at(store, sampled_rows(store))):
            bias = replace(fitted.bias, exempt_labels=labels_after_click(store))
        elif position_features(declared_features(data), column):
            notes = (*notes, note_on_unused(column))
    fields = [feature.field for feature in position_features(store.features, column)]
    codes = top_codes(store, fields)
    return replace(
        store.schema, position_column=column, position_bias=bias, top_codes=codes, notes=notes
    )


def _known_from(start: EventStore | None, parent: EventStore | None) -> Earlier:
    """What the reader takes from the store whose codes are kept, and from an update's parent."""
    if not start:
        return Earlier()
    kinds = {feature.field: feature.kind for feature in start.features}
    if not parent:
        return Earlier(kinds, start.schema.conventions)
    schema = parent.schema
    fields = [*schema.fields] if schema.behaviour_events else []
    return Earlier(kinds, start.schema.conventions, schema.time_format, parent.tables, fields)


def _behaviour_views(
    db: sql.Connection, log: Log, found: Reading, parent: EventStore | None, takes_behaviour: bool
) -> tuple[list[str], list[str]]:
    """The views that hold behaviour, and the columns that it has."""
    views = []
    columns = [*parent.schema.behaviour_columns] if parent else []
    if found.behaviour:
        views.append(second_log_view(db, found.behaviour))
        columns += [*found.behaviour.fields, *(["request"] if found.behaviour.has_requests else [])]
    if takes_behaviour and log.clicks and log.clicks.behaviour:
        views.append(other_actions_view(db, log))
        columns += [feature.field for feature, home in log.homes.items() if home == "events"]
    if parent and parent.schema.behaviour_events:
        views.append("earlier_behaviour")
    return views, columns


def _longest_silence(folder: Path) -> int:
    """The longest time between two training rows. The first and last few may be wrongly dated."""
    times = np.sort(_training_times(folder))
    strays = max(int(STRAY_SHARE * len(times)), 1)
    return int(np.diff(times[strays:-strays]).max(initial=0))


def era_edges(folder: Path) -> list[int]:
    shares = np.arange(1, _ERAS) / _ERAS
    return np.quantile(_training_times(folder), shares, method="lower").tolist()


def _training_times(folder: Path) -> np.ndarray:
    rows = open_array(folder, "train_rows")
    return open_array(folder, "time")[rows[:: len(rows) // SAMPLE_ROWS + 1]]


def _require_same_columns(log: Log, files: LogFiles, parent: EventStore) -> None:
    if files.behaviour and not parent.schema.behaviour_events:
        raise UserError(
            "train.init_from has learned from no log of behaviour. Unset data.behaviour_path, or "
            "train from the start."
        )

    if parent.schema.shows_lists and "request" not in log.extras:
        raise UserError(
            f"train.init_from has learned from requests, and {log.name} has no column for them. "
            "Set data.columns.request, or train from the start."
        )

    if parent.schema.position_bias and "shown" not in log.extras:
        raise UserError(
            f"train.init_from has learned from the positions in {parent.schema.position_column!r}, "
            f"and {log.name} has none. Set data.columns.position, or train from the start."
        )

    def shape(features: Iterable[Feature], labelled: bool) -> set[str]:
        return {f"{f.field} ({f.kind})" for f in features} | ({"label"} if labelled else set())

    if odd := shape(log.homes, log.labelled) ^ shape(parent.features, parent.labelled):
        raise UserError(
            f"{log.name} and the log of train.init_from differ in: {', '.join(sorted(odd))}. Give "
            "both the same columns, or train from the start. To ignore a label that the earlier "
            "run ignored, set data.columns.label=''."
        )


def _describe_splits(db: sql.Connection) -> dict[str, SplitInfo]:
    found = db.execute("""SELECT split, count(*), sum(label), min(time), max(time)
        FROM split_events GROUP BY split ORDER BY split""").fetchall()
    return {SPLITS[index]: SplitInfo(*figures) for index, *figures in found}


def _require_splits(
    splits: dict[str, SplitInfo], log: Log, data: DataSettings, until: int | None
) -> None:
    needs_test = wants_test(data.split) and "split" not in log.extras
    for name in SPLITS if needs_test else SPLITS[:2]:
        if name not in splits:
            found = splits.values()
            first, last = min(own.start for own in found), max(own.end for own in found)
            message = (
                f"{log.name}: the {name} split is empty. The log has "
                f"{sum(own.events for own in found):,} events, from {times.describe(first)} to "
                f"{times.describe(last)} UTC."
            )
            if until is not None:
                message += (
                    f" train.init_from has trained on those up to {times.describe(until)},"
                    " and only newer ones can be held out."
                )
            raise UserError(f"{message} Change data.split, or give a longer log.")
    for name, split in splits.items():
        if log.labelled and split.positives in (0, split.events):
            raise UserError(
                f"{log.name}: every row of the {name} split has the label "
                f"{int(split.positives > 0)}, and both classes are needed. Change data.split or "
                "data.label; for a log of positives alone, set data.columns.label=''."
            )


def _require_both_classes(db: sql.Connection, log: Log, outcomes: tuple[str, ...]) -> None:
    """The first of several labels picks the checkpoint, so every split needs its 0s too."""
    query = "SELECT split FROM split_events GROUP BY split HAVING count_if(outcome_0 = 0) = 0"
    if outcomes and (lacking := sql.first_row(db, query)):
        raise UserError(
            f"{log.name}: no row of the {SPLITS[lacking[0]]} split has a 0 in {outcomes[0]!r}. Put "
            "a column with both classes first in data.columns.labels."
        )
    for number, name in enumerate(outcomes):
        query = f"SELECT DISTINCT outcome_{number} FROM split_events WHERE split = 0"
        if absent := {0, 1} - {value for (value,) in db.execute(query).fetchall()}:
            raise UserError(
                f"{log.name}: no training row has the label {max(absent)} in {name!r}. The rule in "
                "data.label applies to every column of data.columns.labels: mend it, or leave this "
                "one out."
            )
