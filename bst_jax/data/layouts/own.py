"""A user's own files."""

from dataclasses import replace

from ml_collections import ConfigDict

from bst_jax.data.layouts.folders import files_in, given_folder
from bst_jax.data.sources import LogFiles, Source, find_source


def log(data: ConfigDict) -> LogFiles:
    side_files = [path for source in _side_tables(data).values() for path in source.paths]
    return LogFiles(find_source(data.path, "data.path", without=side_files))


def split_files(data: ConfigDict) -> LogFiles:
    """train*, test* and perhaps valid* files in one folder, as BARS has them."""
    folder = given_folder(data)
    splits = {
        path: split
        for split in ("train", "valid", "test")
        for path in files_in(folder, f"{split}*.*", required=split != "valid")
    }
    constants = tuple({"split": split} for split in splits.values())
    return LogFiles(Source(tuple(splits), constants=constants))


def with_side_tables(files: LogFiles, data: ConfigDict) -> LogFiles:
    """Adds the user's own user and item tables, where the layout brings none."""
    own = {role: s for role, s in _side_tables(data).items() if role not in files.sources}
    return replace(files, **own)


def _side_tables(data: ConfigDict) -> dict[str, Source]:
    keys = {role: f"{role}_path" for role in ("users", "items")}
    return {role: find_source(data[key], f"data.{key}") for role, key in keys.items() if data[key]}
