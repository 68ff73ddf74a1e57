"""RecBole's atomic files: `.inter`, whole or as three splits, and perhaps `.user` and `.item`."""

from dataclasses import replace

from bst_jax.core.errors import UserError
from bst_jax.data.layouts.folders import files_in, given_folder
from bst_jax.data.reading.sources import LogFiles, Source, existing_path
from bst_jax.settings import DataSettings

# RecBole's data sets name the category in these ways.
CATEGORIES = tuple(f"{{{name}}}" for name in ("class", "genre", "genres", "categories"))
FIRST_CATEGORY = tuple(f"split_part({column}, chr(31), 1)" for column in CATEGORIES)
_SPLITS = ("train", "valid", "test")


def files(data: DataSettings) -> LogFiles:
    path = existing_path(data.path, "data.path")
    found = (path,) if path.suffix == ".inter" else files_in(given_folder(data), "*.inter")
    events, name = Source(found, typed_header=True), found[0].stem
    if len(found) > 1:
        name = name.rpartition(".")[0]
        splits = {p: split for split in _SPLITS for p in found if p.stem == f"{name}.{split}"}
        if len(splits) < len(found):
            raise UserError(
                f"{path} has several .inter files. Set data.path to the one that holds the whole "
                "log, or keep only NAME.train.inter, NAME.valid.inter and NAME.test.inter there."
            )
        constants = tuple({"split": split} for split in splits.values())
        events = replace(events, paths=tuple(splits), constants=constants)

    def side_table(suffix: str) -> Source | None:
        paths = (found[0].with_name(name + suffix),)
        source = Source(paths, derived={"category": CATEGORIES}, typed_header=True)
        return source if paths[0].exists() else None

    split_column = "split" if len(found) > 1 else ""
    return LogFiles(events, side_table(".user"), side_table(".item"), split_column)
