"""Orbax checkpoints. They hold whole arrays by name, so they open on any number of devices.

Orbax's retention and save policies belong to its Checkpointer, which publishes a checkpoint before
its digests could be added, and whose timed saves make the hosts agree at every step. So this module
keeps the last two itself, and the training loop decides when to save.
"""

import logging
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint.experimental.v1 as ocp

from bst_jax.core.errors import UserError
from bst_jax.core.files import damaged, first_damaged, write_digests
from bst_jax.training import devices, hosts

logger = logging.getLogger(__name__)
KEEP = 2
_SECOND_STAGE = "second_stage.npz"
_FIRST_IN_CHAIN = re.compile(r"-moments-0-(?=count|mu|nu|sum_of_squares)")


def save(
    path: Path,
    stacked: Any,
    split: Any,
    notes: dict | None = None,
    second_stage: dict | None = None,
) -> None:
    """Writes `path` atomically, with a digest of each file."""
    partial = path.absolute().with_name(f"{path.name}.partial")
    arrays = by_name(devices.unstack(stacked, split))
    context = ocp.Context()
    context.array.saving.use_compression = False  # Weights hardly compress.
    # Loading needs neither the sharding file nor the array metadata. After a failed save, their
    # background writers would outlast the clean-up or print tracebacks.
    context.array.saving.enable_write_sharding_file = False
    context.array.saving.array_metadata_store = None
    try:
        partial.parent.mkdir(parents=True, exist_ok=True)
        with context:
            ocp.save(partial, arrays, custom_metadata=notes, overwrite=True)
        if hosts.is_lead():
            if second_stage:
                np.savez(partial / _SECOND_STAGE, **second_stage)
            write_digests(partial)
            shutil.rmtree(path, ignore_errors=True)
            partial.rename(path)
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
        remove_unfinished(path.parent)
        cause = re.search(r"No space left on device|File too large|Disk quota exceeded", str(error))
        raise UserError(
            f"Cannot write {path}: {cause[0] if cause else str(error)[:300]}. Earlier checkpoints "
            "are intact. Free some disk space, and the same command goes on from the last one."
        ) from None
    hosts.wait_for_all(f"saved {path.name}")  # A host that left now would abort the lead's work.


def refuse_unusable_path(folder: Path) -> None:
    """TensorStore takes a backslash for a slash, and would write to another folder."""
    if any("\\" in name for name in folder.absolute().parts[1:]):
        raise UserError(f"{folder.absolute()} holds a backslash. Give a folder without one.")


def load(path: Path, shapes: Any, split: Any) -> tuple[Any, Any]:
    """The tree of these shapes, stacked by device, and the notes that were saved with it."""
    tree = _load(path, devices.unstacked_shapes(shapes, split), split)
    notes = ocp.metadata(path.absolute()).custom_metadata
    return devices.stack(devices.as_it_is, split, tree), notes


def load_on_one_device(path: Path, shapes: Any, split: Any) -> Any:
    refuse_unusable_path(path.parent)
    if file := first_damaged(path):
        raise damaged(
            file,
            "Copy it again, or repeat the run's training command, which rebuilds it from the last "
            "checkpoint.",
        )
    sharding = jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
    return _load(path, jax.tree.map(lambda shape: shape.update(sharding=sharding), shapes), split)


def arrays_in(path: Path) -> dict[str, np.ndarray]:
    """A checkpoint's arrays by name, on the host."""
    stored = ocp.metadata(path.absolute()).metadata
    return ocp.load(path.absolute(), {k: np.empty(x.shape, x.dtype) for k, x in stored.items()})


def second_stage_in(path: Path) -> dict[str, np.ndarray]:
    if not (path / _SECOND_STAGE).exists():
        return {}
    with np.load(path / _SECOND_STAGE) as arrays:
        return dict(arrays)


def filled(tree: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    """Returns a tree of this structure with these arrays, which must hold all of its names."""
    leaves = [arrays[name] for name in by_name(tree)]
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def _load(path: Path, placed_shapes: Any, split: Any) -> Any:
    wanted = by_name(placed_shapes)
    _require_same_arrays(path, wanted, by_name(split))
    context = ocp.Context()
    # Split tables are padded to a multiple of the device count, which may have changed.
    context.array.loading.enable_padding_and_truncation = True
    with context:
        arrays = ocp.load(path.absolute(), wanted)
    return jax.tree.unflatten(jax.tree.structure(placed_shapes), [arrays[name] for name in wanted])


def _require_same_arrays(path: Path, wanted: dict[str, Any], split: dict[str, bool]) -> None:
    """Orbax would pad or cut an array whose shape an edit to the model's code has changed."""

    def shapes(arrays: dict[str, Any]) -> dict[str, tuple]:
        # A split table's number of rows is padded to suit the number of devices.
        return {name: array.shape[split.get(name, False) :] for name, array in arrays.items()}

    stored, expected = shapes(ocp.metadata(path.absolute()).metadata), shapes(wanted)
    if odd := [name for name in stored | expected if stored.get(name) != expected.get(name)]:
        raise UserError(
            f"{path} does not fit the code of its model or optimizer: {odd[0]} was "
            f"{stored.get(odd[0], 'absent')} and is now {expected.get(odd[0], 'absent')}. Restore "
            "that code, or train in a new folder."
        )


def newest_intact(folder: Path) -> Path | None:
    """The newest checkpoint that is not damaged. Damaged ones are removed, with a warning."""
    for path in newest_first(folder):
        if not first_damaged(path):
            return path
        logger.warning("The checkpoint %s is damaged. Going back to the one before it.", path)
        if hosts.is_lead():
            shutil.rmtree(path)
    return None


def remove_old(folder: Path) -> None:
    for path in newest_first(folder)[KEEP:]:
        shutil.rmtree(path)


def remove_unfinished(folder: Path) -> None:
    """Clears what a save left behind when it failed or its process was killed."""
    for path in folder.glob("*.partial*"):
        if re.fullmatch(r"(\d+|weights)\.partial(\.orbax-checkpoint-tmp.*)?", path.name):
            shutil.rmtree(path, ignore_errors=True)


def newest_first(folder: Path) -> list[Path]:
    paths = [path for path in folder.glob("*") if path.name.isdecimal()]
    return sorted(paths, key=lambda path: -int(path.name))


def by_name(tree: Any) -> dict[str, Any]:
    """Stored names leave out the place of Adam's or Adagrad's state in its Optax chain."""
    names = (
        (jax.tree_util.keystr(path, simple=True, separator="-"), array)
        for path, array in jax.tree.leaves_with_path(tree)
    )
    return {_FIRST_IN_CHAIN.sub("-moments-", name): array for name, array in names}
