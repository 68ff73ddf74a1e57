"""This module chooses how fast a model learns, by trial replays of rows that it has not seen.

The best rate depends on the log. News goes stale within hours, and needs a high one. A log whose
tastes stay put is only disturbed by it. A *rate factor* multiplies `train.learning_rate`.
"""

from collections.abc import Callable
from typing import Protocol, TypeVar

import numpy as np

from bst_jax.learning.plan import DEFAULT_RATE_FACTOR

FASTER_FACTORS = (1.0,)
SLOWER_FACTORS = (1 / 9, 1 / 27, 1 / 81)

T = TypeVar("T")


class Metric(Protocol):
    """A `Metric` judges the logits of the trials' rows."""

    def value(self, logits: np.ndarray) -> float:
        """Returns a number that is higher for better logits."""

    def standard_error(self, logits: np.ndarray, other_logits: np.ndarray) -> float:
        """Returns the standard error of the difference between two values."""


def choose_rate(run_trial: Callable[[float], tuple[np.ndarray, T]], metric: Metric) -> T:
    """Returns the result of the best trial.

    It starts at the default factor, and goes up or else down for as long as the metric gains more
    than its standard error. So a few rows, which cannot tell, leave the default in place.

    Args:
        run_trial: It replays the rows at a rate factor. It returns their logits, and any result.
        metric: It judges the logits.
    """
    best_logits, best_result = run_trial(DEFAULT_RATE_FACTOR)
    for factors in (FASTER_FACTORS, SLOWER_FACTORS):
        has_moved = False
        for factor in factors:
            logits, result = run_trial(factor)
            gain = metric.value(logits) - metric.value(best_logits)
            if not gain > metric.standard_error(logits, best_logits):
                del result  # It holds copies of the weights, and the next trial needs their memory.
                break
            best_logits = logits
            best_result = result
            has_moved = True
        if has_moved:
            break
    return best_result
