"""This is the layout of EB-NeRD, Ekstra Bladet's log of news impressions.

`behaviors.parquet` has a row for each request, which lists the shown and the clicked articles.
`history.parquet` lists what each user read before, and becomes the log of behaviour: events that
enter users' histories, but are never scored. A log whose columns already have our usual names can
be read under this layout too.
"""

from dataclasses import replace
from pathlib import Path

from bst_jax.data.layouts import custom
from bst_jax.data.reading.sources import LogFiles, Source
from bst_jax.settings import DataSettings

# Each formula is SQL, in which `{name}` stands for a file's column. Where there are two, the first
# is for behaviors.parquet and the second for the history.
_DERIVED_COLUMNS: dict[str, str | tuple[str, ...]] = {
    "request_id": "{impression_id}",
    "timestamp": ("{impression_time}", "{impression_time_fixed}"),
    "item_id": ("{article_ids_inview}", "{article_id_fixed}"),
    "label": "{article_ids_clicked}",
    "on_article": "({article_id} IS NOT NULL)::VARCHAR",
}


def files(data: DataSettings) -> LogFiles:
    """Returns the impressions, with the publisher's histories as behaviour unless the user has any.

    `data.path` is the unpacked archive, one of its folders, or a file of impressions.
    """
    path = Path(data.path).expanduser().absolute()
    impressions = _published_files(path, "behaviors.parquet") if data.path else ()
    histories = _published_files(path, "history.parquet") if impressions else ()
    log = LogFiles(Source(impressions)) if impressions else custom.log(data)
    log = custom.apply_user_settings(log, data)

    behaviour = log.behaviour
    if histories and not behaviour:
        behaviour = Source(histories)
    if behaviour:
        # Each folder's history covers the three weeks before it, so two of them share two weeks.
        overlapping = [file.name for file in behaviour.paths].count("history.parquet") > 1
        behaviour = replace(describe_events(behaviour, data), overlapping=overlapping)
    return replace(log, events=describe_events(log.events, data), behaviour=behaviour)


def describe_events(source: Source, data: DataSettings) -> Source:
    """Returns a source of impressions or of histories with our names for its columns."""
    return replace(source, derived=_DERIVED_COLUMNS)


def _published_files(folder: Path, name: str) -> tuple[Path, ...]:
    """Returns the files of this name in the folder, and in its `train` and `validation` folders.

    The publisher's `test` folder has no labels, and is passed over.
    """
    candidates = (folder / name, folder / "train" / name, folder / "validation" / name)
    return tuple(path for path in candidates if path.is_file())
