"""This is the layout of RecBole's "atomic files", in which many public data sets are offered.

`NAME.inter` holds the events, and the optional `NAME.user` and `NAME.item` the side tables. The
events may also come already split, as `NAME.train.inter`, `NAME.valid.inter` and `NAME.test.inter`.
Each file's header gives a type with each name, as in `user_id:token`.
"""

from pathlib import Path

from bst_jax.core.errors import UserError
from bst_jax.data.layouts.folders import files_in, given_folder
from bst_jax.data.reading.sources import LogFiles, Source, training_data_path
from bst_jax.settings import DataSettings

# RecBole's data sets name an item's categories in these ways. Each is a formula for
# `Source.derived`, in which `{genre}` stands for the file's column `genre`.
CATEGORIES = ("{class}", "{genre}", "{genres}", "{categories}")
# These formulas give an item's first category. A parsed list has chr(31) between its values.
FIRST_CATEGORY = tuple(f"split_part({column}, chr(31), 1)" for column in CATEGORIES)
_SPLITS = ("train", "valid", "test")


def files(data: DataSettings) -> LogFiles:
    """Returns a data set's files. `data.path` is its folder, or the `.inter` file to read."""
    path = training_data_path(data.path, "data.path")
    event_files = (path,) if path.suffix == ".inter" else files_in(given_folder(data), "*.inter")
    folder = event_files[0].parent
    name = event_files[0].stem
    if len(event_files) == 1:
        events = Source(event_files, typed_header=True)
        split_column = ""
    else:
        name = name.rpartition(".")[0]
        events = _split_events(event_files, name, path)
        split_column = "split"
    return LogFiles(
        events,
        users=_side_table(folder / f"{name}.user"),
        items=_side_table(folder / f"{name}.item"),
        split_column=split_column,
    )


def _split_events(event_files: tuple[Path, ...], name: str, given_path: Path) -> Source:
    """Returns the files of the data set `name` as one source, with a column `split`."""
    split_by_file = {}
    for split in _SPLITS:
        for file in event_files:
            if file.stem == f"{name}.{split}":
                split_by_file[file] = split
    if len(split_by_file) < len(event_files):
        raise UserError(
            f"{given_path} has several .inter files. Set data.path to the one that holds the whole "
            "log, or keep only NAME.train.inter, NAME.valid.inter and NAME.test.inter there."
        )
    constants = tuple({"split": split} for split in split_by_file.values())
    return Source(tuple(split_by_file), constants=constants, typed_header=True)


def _side_table(path: Path) -> Source | None:
    """Returns the source for a `.user` or an `.item` file, or None if there is no such file."""
    if not path.exists():
        return None
    return Source((path,), derived={"category": CATEGORIES}, typed_header=True)
