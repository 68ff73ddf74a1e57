"""A run stores its second stage as named arrays in `weights/second_stage.npz`.

The names follow the fields of `Counts` and `RankWeights`, as in "counts-neighbours-starts". So
renaming such a field changes the stored format.
"""

from collections.abc import Mapping

import numpy as np

from bst_jax.core.errors import UserError
from bst_jax.data.counting.affinities import Counts
from bst_jax.data.counting.neighbours import Neighbours
from bst_jax.model.next_item.reranker import RELU_SHARPNESS, RankWeights
from bst_jax.second_stage.fitting import weight_structure
from bst_jax.training.checkpoints import flatten_by_name, unflatten_by_name

# In the earlier format of the file, a name starts with a number in place of a word.
_NUMBERED_PREFIXES = {"0": "counts", "1": "weights"}


def to_arrays(counts: Counts, weights: RankWeights) -> dict[str, np.ndarray]:
    """Returns all the arrays of a second stage, by name."""
    return flatten_by_name({"counts": counts, "weights": weights})


def from_arrays(arrays: Mapping[str, np.ndarray]) -> tuple[Counts, RankWeights]:
    """Returns what `to_arrays` was given. A file that lacks any of the arrays is refused."""
    if any(name.partition("-")[0] in _NUMBERED_PREFIXES for name in arrays):
        arrays = _convert_earlier_format(arrays)
    # The template gives only the structure and the names. All of its arrays are replaced.
    empty = np.zeros(0)
    empty_counts = Counts(
        Neighbours(empty, empty, empty), items=empty, surges=empty, best_sellers=empty
    )
    template = {"counts": empty_counts, "weights": weight_structure()}
    for name in flatten_by_name(template):
        if name not in arrays:
            raise UserError(
                f"The run's weights/second_stage.npz lacks the array {name}. Copy the run's "
                "folder again, or train in a new one."
            )
    loaded = unflatten_by_name(template, arrays)
    return loaded["counts"], loaded["weights"]


def _convert_earlier_format(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Renames the arrays of the earlier format, and adds those that it lacks.

    That format's MLPs had ReLUs. It had neither surges (sudden rises in an item's popularity) nor
    best sellers for new users. So the added arrays are a ReLU's sharpness and zeros, which leave
    its scores as they were.
    """
    converted: dict[str, np.ndarray] = {"weights-sharpness": np.array(RELU_SHARPNESS, np.float32)}
    for name, array in arrays.items():
        prefix, _, rest = name.partition("-")
        converted[f"{_NUMBERED_PREFIXES.get(prefix, prefix)}-{rest}"] = array
    table_rows = len(converted.get("counts-items", ()))
    converted["counts-surges"] = np.zeros(table_rows, np.float32)
    converted["counts-best_sellers"] = np.zeros(table_rows, np.float32)
    return converted
