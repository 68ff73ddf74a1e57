"""This module gathers the files that a store is built from.

The reader takes only files. So tables that were given in memory are written to temporary Parquet
files first. So are the tables of users and items that an *update* inherits, which is a run that
continues an earlier run's training. A *role* says which table is meant, such as "events" or
"users".
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from bst_jax.data.layouts import find_files
from bst_jax.data.reading.sources import LogFiles, Source
from bst_jax.data.reading.typed import as_arrow, write_parquet
from bst_jax.data.store.earlier import side_tables
from bst_jax.data.store.events import EventStore
from bst_jax.settings import DataSettings


@contextmanager
def log_files(
    data: DataSettings, tables: dict[str, Any], parent: EventStore | None
) -> Iterator[LogFiles]:
    """Yields the log's files. The temporary ones among them last until the context ends.

    Args:
        data: The settings that name the files and their layout.
        tables: Tables in memory, each under the path key whose file it replaces, such as "path".
        parent: In an update, the earlier run's store. Its side tables serve where none is given.
    """
    if "path" in tables:
        data = replace(data, layout="log")
    with tempfile.TemporaryDirectory() as folder_name:
        folder = Path(folder_name)
        table_paths: dict[str, Any] = {
            key: str(_write_table(folder, _role(key), table)) for key, table in tables.items()
        }
        data = replace(data, **table_paths)
        files = find_files(data)

        # Messages should name the table, and not its temporary file.
        generated: dict[str, Any] = {
            role: replace(source, generated=True, name=f"The table given as `{role}`")
            for role, source in files.sources.items()
            if source.paths[0].parent.samefile(folder)
        }
        inherited_tables = side_tables(parent, data) if parent else {}
        for role, table in inherited_tables.items():
            if role not in files.sources:
                path = _write_table(folder, role, table)
                name = f"The table of {role} of train.init_from"
                generated[role] = Source((path,), generated=True, name=name)
        yield replace(files, **generated)


def _role(path_key: str) -> str:
    """Returns the role of a path key's table: "users" for "users_path", and "events" for "path"."""
    return "events" if path_key == "path" else path_key.removesuffix("_path")


def _write_table(folder: Path, role: str, table: Any) -> Path:
    return write_parquet(folder / f"{role}.parquet", [as_arrow(table, role)])
