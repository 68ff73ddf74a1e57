"""A user's own files."""

from dataclasses import replace

from bst_jax.data.layouts.folders import files_in, given_folder
from bst_jax.data.reading.sources import LogFiles, Source, find_source
from bst_jax.settings import DataSettings


def log(data: DataSettings) -> LogFiles:
    side_files = [path for source in _side_tables(data).values() for path in source.paths]
    return LogFiles(find_source(data.path, "data.path", without=side_files))


def split_files(data: DataSettings) -> LogFiles:
    """train*, test* and perhaps valid* files in one folder, as BARS has them."""
    folder = given_folder(data)
    splits = {
        path: split
        for split in ("train", "valid", "test")
        for path in files_in(folder, f"{split}*", required=split != "valid")
    }
    constants = tuple({"split": split} for split in splits.values())
    return LogFiles(Source(tuple(splits), constants=constants))


def with_own_settings(files: LogFiles, data: DataSettings) -> LogFiles:
    """Adds the user's side tables, where the layout brings none, and names for the columns."""
    names = {
        "events": data.column_names,
        "users": data.users_column_names,
        "items": data.items_column_names,
        "behaviour": data.behaviour.column_names,
        "clicks": data.clicks.column_names,
    }
    sources = (_side_tables(data) | files.sources).items()
    named = {role: replace(s, stated_names=tuple(map(str, names[role]))) for role, s in sources}
    return replace(files, **named)  # type: ignore[arg-type]


def _side_tables(data: DataSettings) -> dict[str, Source]:
    keys = {role: f"{role}_path" for role in ("users", "items", "behaviour", "clicks")}
    return {role: find_source(data[key], f"data.{key}") for role, key in keys.items() if data[key]}
