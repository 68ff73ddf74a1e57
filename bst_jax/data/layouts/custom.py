"""This module has the layouts for a user's files, which the config's `*_path` keys name."""

from dataclasses import replace

from bst_jax.data.layouts.folders import files_in, given_folder
from bst_jax.data.reading.sources import LogFiles, Source, find_training_table
from bst_jax.settings import DataSettings


def log(data: DataSettings) -> LogFiles:
    """Returns the events in `data.path`, which is a file, a folder or a glob.

    The files of the other tables may lie in the same folder, and are left out of the events.
    """
    other_files = [path for source in _other_tables(data).values() for path in source.paths]
    return LogFiles(find_training_table(data.path, "data.path", without=other_files))


def split_files(data: DataSettings) -> LogFiles:
    """Returns a folder's `train*`, `test*` and perhaps `valid*` files, as BARS publishes them.

    BARS is an open benchmark of click-through-rate models. Each row gets a column `split`, which
    says whether it came from a train, a valid or a test file.
    """
    folder = given_folder(data)
    split_by_path = {}
    for split in ("train", "valid", "test"):
        for path in files_in(folder, f"{split}*", required=split != "valid"):
            split_by_path[path] = split
    constants = tuple({"split": split} for split in split_by_path.values())
    return LogFiles(Source(tuple(split_by_path), constants=constants))


def apply_user_settings(files: LogFiles, data: DataSettings) -> LogFiles:
    """Adds to any layout's files the user's other tables, and the user's names for columns.

    Where the layout brings a table itself, the layout's is kept.
    """
    column_names = {
        "events": data.column_names,
        "users": data.users_column_names,
        "items": data.items_column_names,
        "behaviour": data.behaviour.column_names,
        "clicks": data.clicks.column_names,
    }
    sources = _other_tables(data) | files.sources
    named_sources = {
        role: replace(source, stated_names=tuple(map(str, column_names[role])))
        for role, source in sources.items()
    }
    return replace(files, **named_sources)  # type: ignore[arg-type]


def _other_tables(data: DataSettings) -> dict[str, Source]:
    """Returns the files of each table other than the events whose path is set, by its name."""
    sources = {}
    for role in ("users", "items", "behaviour", "clicks"):
        key = f"{role}_path"
        if data[key]:
            sources[role] = find_training_table(data[key], f"data.{key}")
    return sources
