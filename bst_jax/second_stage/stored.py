"""The arrays of a second stage by name, as a run keeps them in `weights/second_stage.npz`."""

from collections.abc import Mapping

import numpy as np

from bst_jax.core.errors import UserError
from bst_jax.data.counting.affinities import Counts
from bst_jax.data.counting.neighbours import Neighbours
from bst_jax.model.next_item.rank import RELU_SHARPNESS, RankWeights
from bst_jax.second_stage.fitting import unfitted
from bst_jax.training.checkpoints import by_name, filled

_NUMBERED = {"0": "counts", "1": "weights"}


def to_arrays(counts: Counts, weights: RankWeights) -> dict[str, np.ndarray]:
    return by_name({"counts": counts, "weights": weights})


def from_arrays(arrays: Mapping[str, np.ndarray]) -> tuple[Counts, RankWeights]:
    """Returns what `to_arrays` was given. A file that lacks any of the arrays is refused."""
    if any(name.partition("-")[0] in _NUMBERED for name in arrays):
        arrays = _from_numbered_parts(arrays)
    empty = np.zeros(0)
    no_counts = Counts(Neighbours(empty, empty, empty), empty, empty)
    template = {"counts": no_counts, "weights": unfitted(0)}
    for name in by_name(template):
        if name not in arrays:
            raise UserError(
                f"The run's weights/second_stage.npz lacks the array {name}. Copy the run's "
                "folder again, or train in a new one."
            )
    parts = filled(template, arrays)
    return parts["counts"], parts["weights"]


def _from_numbered_parts(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Reads the earlier file, whose two parts are named 0 and 1. It has ReLUs and no surges."""
    renamed: dict[str, np.ndarray] = {"weights-sharpness": np.array(RELU_SHARPNESS, np.float32)}
    for name, array in arrays.items():
        part, _, rest = name.partition("-")
        renamed[f"{_NUMBERED.get(part, part)}-{rest}"] = array
    renamed["counts-surges"] = np.zeros(len(renamed.get("counts-items", ())), np.float32)
    return renamed
