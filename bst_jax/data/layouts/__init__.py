"""Which files make up a log: the user's own, or a publisher's. A new data set is one function."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from bst_jax.core.errors import UserError
from bst_jax.data.layouts import (
    amazon,
    control,
    ebnerd,
    kuairand,
    movielens,
    own,
    recbole,
    retail,
    shop,
    taobao,
    tfds,
)
from bst_jax.data.reading.sources import LogFiles, Source
from bst_jax.settings import DataSettings

LAYOUTS: dict[str, Callable[[DataSettings], LogFiles]] = {
    "log": own.log,
    "split_files": own.split_files,
    "shop": shop.files,
    "control": control.files,
    "amazon": amazon.files,
    "ebnerd": ebnerd.files,
    "kuairand": kuairand.files,
    "movielens": movielens.files,
    "recbole": recbole.files,
    "retail": retail.files,
    "taobao": taobao.user_behavior,
    "taobao_ads": taobao.display_ads,
    "tfds": tfds.files,
}
# How a publisher's file of events is read when it comes alone, as rows to score.
_PUBLISHED: dict[str, Callable[[Source, DataSettings], Source]] = {
    "amazon": amazon.published,
    "ebnerd": ebnerd.published,
    "movielens": movielens.published,
    "taobao": taobao.published_behavior,
    "taobao_ads": taobao.published_ads,
}


def find_files(data: DataSettings) -> LogFiles:
    if data.layout not in LAYOUTS:
        raise UserError(f"data.layout cannot be {data.layout!r}. Use one of: {', '.join(LAYOUTS)}.")
    files, named = (
        own.with_own_settings(LAYOUTS[data.layout](data), data),
        Path(data.path).expanduser(),
    )
    read = [path for source in files.sources.values() for path in source.paths]
    if named.is_file() and not any(map(named.samefile, read)):
        raise UserError(
            f"data.path is {named}, but the {data.layout} layout reads {read[0].name}. Give the "
            "data set's folder, or use configs/log.py for a file of your own."
        )
    return files


def rows_as_published(source: Source, data: DataSettings) -> Source:
    source = replace(source, stated_names=tuple(map(str, data.column_names)))
    if source.paths[0].suffix == ".inter":
        return replace(source, typed_header=True)
    return _PUBLISHED[data.layout](source, data) if data.layout in _PUBLISHED else source
