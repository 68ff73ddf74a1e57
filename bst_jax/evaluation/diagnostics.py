"""Looking inside a trained model: does it attend, and does one input of the MLP drown the rest?"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.batches.dataset import Dataset
from bst_jax.data.batches.examples import Split

SAMPLE_ROWS = 20_000


@dataclass(frozen=True)
class Diagnostics:
    metrics: dict
    # Past events' gaps in seconds, and their attention as a multiple of an even share.
    attention_by_gap: tuple[np.ndarray, np.ndarray] | None


def diagnose(dataset: Dataset, inspect: Callable[[Split, np.ndarray], Any]) -> Diagnostics:
    """Reads up to SAMPLE_ROWS evenly spaced validation rows. `inspect` is `Trainer.inspect`."""
    split, batcher = dataset.splits["valid"], dataset.batcher
    numbers = np.linspace(0, len(split) - 1, min(len(split), SAMPLE_ROWS)).round().astype(np.int64)
    scored = inspect(split, numbers)
    names = _declared_names(batcher)
    sizes = {
        names.get(name, name): float(np.sqrt(squares.mean()))
        for name, squares in scored.mean_squares.items()
    }
    distance = by_gap = None
    if scored.attention_BHT is not None:
        _, mask_BL, gaps_BL, _ = batcher.histories.attended(split.rows(numbers))
        distance = distance_from_even(scored.attention_BHT, mask_BL)
        if mask_BL.any() and batcher.histories.timed:
            relative_BL = scored.attention_BHT.mean(1)[:, :-1] * (mask_BL.sum(1, keepdims=True) + 1)
            by_gap = gaps_BL[mask_BL] / 1e6, relative_BL[mask_BL]
    return Diagnostics({"attention_distance": distance, "mlp_input_sizes": sizes}, by_gap)


def distance_from_even(attention_BHT: np.ndarray, mask_BL: np.ndarray) -> float:
    """The total-variation distance from equal weights, as a mean over heads and rows."""
    mask_B1T = np.pad(mask_BL, ((0, 0), (0, 1)), constant_values=True)[:, None]
    even_B1T = mask_B1T / mask_B1T.sum(2, keepdims=True)
    return float(np.abs(attention_BHT - even_B1T).sum(2).mean() / 2)


def _declared_names(batcher: Batcher) -> dict[str, str]:
    """The user's own name for each feature and cross, by its field."""
    names = {name: field.title or name for name, field in batcher.fields.derived.items()}
    for feature in batcher.store.features:
        names[feature.field] = f"{feature.scope} feature {feature.column}"
        names[f"{feature.field}_quantile"] = f"quantile of {feature.column}"
    return names
