"""EB-NeRD as its publisher ships it, or any log whose columns have the usual names."""

from dataclasses import replace
from pathlib import Path

from bst_jax.data.layouts import own
from bst_jax.data.reading.sources import LogFiles, Source
from bst_jax.settings import DataSettings

# The first form is that of behaviors.parquet, and the second that of history.parquet.
_COLUMNS: dict[str, str | tuple[str, ...]] = {
    "request_id": "{impression_id}",
    "timestamp": ("{impression_time}", "{impression_time_fixed}"),
    "item_id": ("{article_ids_inview}", "{article_id_fixed}"),
    "label": "{article_ids_clicked}",
    "on_article": "({article_id} IS NOT NULL)::VARCHAR",
}


def files(data: DataSettings) -> LogFiles:
    """`data.path` is the unpacked archive, one of its folders, or a file of impressions."""
    path = Path(data.path).expanduser().absolute()
    impressions = _published_files(path, "behaviors.parquet") if data.path else ()
    log = LogFiles(Source(impressions)) if impressions else own.log(data)
    log = own.with_own_settings(log, data)
    histories = _published_files(path, "history.parquet") if impressions else ()
    behaviour = log.behaviour or (Source(histories) if histories else None)
    if behaviour:
        # Each folder's history covers the three weeks before it, so they share two weeks.
        overlapping = [file.name for file in behaviour.paths].count("history.parquet") > 1
        behaviour = replace(published(behaviour, data), overlapping=overlapping)
    return replace(log, events=published(log.events, data), behaviour=behaviour)


def published(source: Source, data: DataSettings) -> Source:
    """A file of impressions or a history, with the usual names for its columns."""
    return replace(source, derived=_COLUMNS)


def _published_files(folder: Path, name: str) -> tuple[Path, ...]:
    """The files of this name. The publisher's `test` folder has no labels, and is passed over."""
    places = (folder, folder / "train", folder / "validation")
    return tuple(place / name for place in places if (place / name).is_file())
