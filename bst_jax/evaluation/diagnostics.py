"""This module looks inside a trained model, on a sample of the validation rows.

It asks two questions. Does the model attend to some events more than to others, or does it only
average them? And is one input of the MLP so large that it drowns the rest?

A row's *target* is the item that it scores. In the shapes, B counts the rows, H the attention
heads, L the events of a history, and T the tokens, which are those events and then the target.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.batches.dataset import Dataset
from bst_jax.data.batches.examples import Split

SAMPLE_ROWS = 20_000
_MICROSECONDS_PER_SECOND = 1e6


@dataclass(frozen=True)
class Diagnostics:
    """`Diagnostics` hold the figures for metrics.json, and the points of one plot."""

    # "attention_distance" is `distance_from_even`, or None for an encoder without attention.
    # "mlp_input_sizes" is the root mean square of each input of the MLP.
    metrics: dict
    # For each event in the histories: the seconds from it to the target, and the attention that it
    # gets as a multiple of an even share. It is None without attention or without timestamps.
    attention_by_gap: tuple[np.ndarray, np.ndarray] | None


def diagnose(dataset: Dataset, inspect: Callable[[Split, np.ndarray], Any]) -> Diagnostics:
    """Returns the diagnostics of up to SAMPLE_ROWS evenly spaced validation rows.

    `inspect` is `Trainer.inspect`, with the model's parameters bound.
    """
    split = dataset.splits["valid"]
    histories = dataset.batcher.histories
    sample_size = min(len(split), SAMPLE_ROWS)
    numbers = np.linspace(0, len(split) - 1, sample_size).round().astype(np.int64)
    scored = inspect(split, numbers)

    titles = _input_titles(dataset.batcher)
    input_sizes = {
        titles.get(name, name): float(np.sqrt(mean_squares.mean()))
        for name, mean_squares in scored.mean_squares.items()
    }

    distance = None
    attention_by_gap = None
    if scored.attention_BHT is not None:
        _, mask_BL, gaps_BL, _ = histories.history_without_context(split.rows(numbers))
        distance = distance_from_even(scored.attention_BHT, mask_BL)
        if mask_BL.any() and histories.timed:
            attention_BL = scored.attention_BHT.mean(1)[:, :-1]  # The last token is the target.
            token_counts_B1 = mask_BL.sum(1, keepdims=True) + 1
            relative_BL = attention_BL * token_counts_B1
            attention_by_gap = (gaps_BL[mask_BL] / _MICROSECONDS_PER_SECOND, relative_BL[mask_BL])
    metrics = {"attention_distance": distance, "mlp_input_sizes": input_sizes}
    return Diagnostics(metrics, attention_by_gap)


def distance_from_even(attention_BHT: np.ndarray, mask_BL: np.ndarray) -> float:
    """Returns the total-variation distance of the target's attention from equal weights.

    That is ½ Σ |attention − 1 / n| over a row's n tokens, the history's and the target itself, as a
    mean over the heads and the rows. It is 0 for a plain average, and nears 1 if one token has all.
    """
    mask_B1T = np.pad(mask_BL, ((0, 0), (0, 1)), constant_values=True)[:, None]
    even_B1T = mask_B1T / mask_B1T.sum(2, keepdims=True)
    return float(np.abs(attention_BHT - even_B1T).sum(2).mean() / 2)


def _input_titles(batcher: Batcher) -> dict[str, str]:
    """Maps the field of each feature and cross to a title in the terms of the user's config."""
    titles = {name: field.title or name for name, field in batcher.fields.derived.items()}
    for feature in batcher.store.features:
        titles[feature.field] = f"{feature.scope} feature {feature.column}"
        titles[f"{feature.field}_quantile"] = f"quantile of {feature.column}"
    return titles
