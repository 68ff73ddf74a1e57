"""Orbax checkpoints. They hold whole arrays by name, so they open on any number of devices."""

import shutil
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint.experimental.v1 as ocp

from bst_jax.training import devices

KEEP = 2


def save(path: Path, stacked: Any, split: Any, notes: dict | None = None) -> None:
    context = ocp.Context()
    context.array.saving.use_compression = False  # Weights hardly compress.
    with context:
        arrays = _by_name(devices.unstack(stacked, split))
        ocp.save(path.absolute(), arrays, custom_metadata=notes, overwrite=True)


def load(path: Path, shapes: Any, split: Any) -> tuple[Any, Any]:
    """The tree of these shapes, stacked by device, and the notes that were saved with it."""
    wanted = _by_name(devices.unstacked_shapes(shapes, split))
    context = ocp.Context()
    # Split tables are padded to a multiple of the device count, which may have changed.
    context.array.loading.enable_padding_and_truncation = True
    with context:
        arrays = ocp.load(path.absolute(), wanted)
        notes = ocp.metadata(path.absolute()).custom_metadata
    tree = jax.tree.unflatten(jax.tree.structure(shapes), [arrays[name] for name in wanted])
    return devices.stack(lambda tree: tree, split, tree), notes


def newest_first(folder: Path) -> list[Path]:
    """The finished checkpoints, which are named by their step."""
    paths = [path for path in folder.glob("*") if path.name.isdecimal()]
    return sorted(paths, key=lambda path: -int(path.name))


def remove_old(folder: Path) -> None:
    for path in newest_first(folder)[KEEP:]:
        shutil.rmtree(path)


def _by_name(tree: Any) -> dict[str, Any]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="-"): array
        for path, array in jax.tree.leaves_with_path(tree)
    }
