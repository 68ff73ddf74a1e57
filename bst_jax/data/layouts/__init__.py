"""This package says which files make up a log, and how their publisher wrote them.

A *layout* is a function from the settings to `LogFiles`, which has a `Source` for each table:

    events         the main log, whose rows a model learns to label; the only required table
    users, items   the features of each id
    behaviour      further events, such as product views, that only enter users' histories
    clicks         the clicks on the events, where a separate file holds them

A `Source` lists files, and can add what they do not say themselves, such as the names of headerless
columns, or columns that are computed by SQL. `data.layout` picks the layout, and
`bst_jax.data.reading` then reads the files.

`custom` has the layouts for a user's files. `shop` simulates an online shop, and `control` a log
whose labels need one known ability of a model, such as attention. `folders` and `downloads` are
helpers, and each other module describes a public data set.

To add a data set, write its function and name it in `LAYOUTS`. If its file of events has no header,
or its columns are renamed, add it to `_SINGLE_FILE_LAYOUTS` too, so that a model can score such a
file.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from bst_jax.core.errors import UserError
from bst_jax.data.layouts import (
    amazon,
    control,
    custom,
    ebnerd,
    kuairand,
    movielens,
    recbole,
    retail,
    shop,
    taobao,
    tfds,
)
from bst_jax.data.reading.sources import LogFiles, Source
from bst_jax.settings import DataSettings

LAYOUTS: dict[str, Callable[[DataSettings], LogFiles]] = {
    "log": custom.log,
    "split_files": custom.split_files,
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
# These say how to read a publisher's file of events when it comes alone, as rows to score.
_SINGLE_FILE_LAYOUTS: dict[str, Callable[[Source, DataSettings], Source]] = {
    "amazon": amazon.describe_reviews,
    "ebnerd": ebnerd.describe_events,
    "movielens": movielens.describe_ratings,
    "taobao": taobao.describe_behavior,
    "taobao_ads": taobao.describe_ads,
}


def find_files(data: DataSettings) -> LogFiles:
    """Returns the files of the log that the settings describe.

    It refuses a `data.path` that names a file which the layout would not read.
    """
    if data.layout not in LAYOUTS:
        raise UserError(f"data.layout cannot be {data.layout!r}. Use one of: {', '.join(LAYOUTS)}.")
    files = LAYOUTS[data.layout](data)
    files = custom.apply_user_settings(files, data)

    given_path = Path(data.path).expanduser()
    paths = [path for source in files.sources.values() for path in source.paths]
    if given_path.is_file() and not any(given_path.samefile(path) for path in paths):
        raise UserError(
            f"data.path is {given_path}, but the {data.layout} layout reads {paths[0].name}. Give "
            "the data set's folder, or use configs/log.py for a file of your own."
        )
    return files


def describe_given_file(source: Source, data: DataSettings) -> Source:
    """Describes a file that a trained model is given, so that it is read as the run's log was."""
    source = replace(source, stated_names=tuple(map(str, data.column_names)))
    # In RecBole's `.inter` files, the header gives each name a type, as in `user_id:token`.
    if source.paths[0].suffix == ".inter":
        return replace(source, typed_header=True)
    if data.layout in _SINGLE_FILE_LAYOUTS:
        return _SINGLE_FILE_LAYOUTS[data.layout](source, data)
    return source
