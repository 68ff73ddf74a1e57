"""This module writes a store that lies in memory to a folder, which `EventStore` can open.

Most arrays of such a store are still those of the folder that it was opened from. They become hard
links, which take neither time nor space. That folder may have been moved, replaced or deleted
since, so a link is kept only if its file holds what the store does.
"""

import shutil
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from bst_jax.core.chunks import row_chunks
from bst_jax.core.files import write_digests, write_json, writing
from bst_jax.data.store.events import EventStore, open_array, open_table, write_table


def write_store(store: EventStore, folder: Path) -> None:
    """Writes all of a store's files, with their digests, in place of whatever the folder holds."""
    shutil.rmtree(folder, ignore_errors=True)
    with writing(folder):
        folder.mkdir(parents=True)
        for name, array in store.arrays.items():
            path = folder / f"{name}.npy"
            if not _link(store.folder, path, partial(_holds_array, array)):
                np.save(path, array)
        for name, table in store.tables.items():
            path = folder / f"{name}.parquet"
            if not _link(store.folder, path, partial(_holds_table, table)):
                write_table(folder, name, table)
        write_json(folder / "facts.json", asdict(store.schema))
        write_digests(folder)


def _link(source_folder: Path, path: Path, is_right: Callable[[Path], bool]) -> bool:
    """Links a path to the source folder's file of that name. Returns whether the link was kept."""
    try:
        path.hardlink_to(source_folder / path.name)
        # The link is checked and not its source, which another process could replace meanwhile.
        if is_right(path):
            return True
    except (OSError, ValueError, EOFError):  # The file is gone, damaged, or on another disk.
        pass
    path.unlink(missing_ok=True)
    return False


def _holds_array(array: np.ndarray, path: Path) -> bool:
    stored = open_array(path.parent, path.stem)
    if stored.shape != array.shape or stored.dtype != array.dtype:
        return False
    has_floats = array.dtype.kind == "f"
    return all(
        np.array_equal(stored[chunk], array[chunk], equal_nan=has_floats)
        for chunk in row_chunks(len(array))
    )


def _holds_table(table: pa.Table, path: Path) -> bool:
    return open_table(path.parent, path.stem).equals(table)
