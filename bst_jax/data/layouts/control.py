"""Simulated logs in which one known ability decides the label. They test the sweeps themselves.

`data.edition` picks the rule. No rule reads more than the last MEMORY_EVENTS events, and the true
probability is stored, so the best possible AUC is known.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bst_jax.core.errors import UserError
from bst_jax.data.cache import cache_root, cached_folder
from bst_jax.data.reading.sources import LogFiles, Source
from bst_jax.settings import DataSettings

ITEMS, CATEGORIES = 24, 8
MEMORY_EVENTS = 6
SHORT_GAP_SECONDS = 600
STRENGTH = 0.4  # A rule moves the click probability this far from one half.
START = 1_700_000_000


class Moment(NamedTuple):
    """One target for each of U users, with the M events before it."""

    item_U: np.ndarray
    gap_U: np.ndarray  # seconds since the previous event
    past_items_UM: np.ndarray
    past_clicks_UM: np.ndarray


def _needs_attention(now: Moment) -> np.ndarray:
    """Did the user click or skip the target's category? A mean over events loses the pairing."""
    same_UM = now.past_items_UM % CATEGORIES == now.item_U[:, None] % CATEGORIES
    return np.sign((same_UM * (2 * now.past_clicks_UM - 1)).sum(1))


def _needs_gap(now: Moment) -> np.ndarray:
    """Was the previous event recent? Gaps are independent, so the order of events says nothing."""
    return (
        np.where(now.gap_U < SHORT_GAP_SECONDS, 1, -1) if now.past_items_UM.size else 0 * now.gap_U
    )


def _needs_second_block(now: Moment) -> np.ndarray:
    """Does an item occur twice in the history? Past events must be compared with each other."""
    return np.where((np.diff(np.sort(now.past_items_UM), axis=1) == 0).any(1), 1, -1)


def _needs_no_history(now: Moment) -> np.ndarray:
    """Is the item's number even?"""
    return 1 - 2 * (now.item_U % 2)


RULES: dict[str, Callable[[Moment], np.ndarray]] = {
    "attention": _needs_attention,
    "gap": _needs_gap,
    "depth": _needs_second_block,
    "none": _needs_no_history,
}


def files(data: DataSettings) -> LogFiles:
    if data.edition not in RULES:
        raise UserError(f"data.edition cannot be {data.edition!r}. Use one of: {', '.join(RULES)}.")

    def write(folder: Path) -> None:
        pq.write_table(simulate(data.edition, **vars(data.shop)), folder / "events.parquet")

    key = [data.edition, vars(data.shop)]
    folder = cached_folder(cache_root(data.cache_dir) / "control", key, write)
    return LogFiles(Source((folder / "events.parquet",), generated=True))


def simulate(rule: str, users: int, events_per_user: int, seed: int) -> pa.Table:
    rng, shape = np.random.default_rng(seed), (users, events_per_user)
    item = rng.integers(0, ITEMS, shape)
    gap = rng.choice([20, 60, 200, 3000, 10_000, 40_000], shape)
    clicked, probability = np.zeros(shape, int), np.zeros(shape, np.float32)
    for now in range(events_per_user):
        past = slice(max(now - MEMORY_EVENTS, 0), now)
        moment = Moment(item[:, now], gap[:, now], item[:, past], clicked[:, past])
        probability[:, now] = 0.5 + STRENGTH * RULES[rule](moment)
        clicked[:, now] = rng.random(users) < probability[:, now]
    columns = {
        "user_id": np.indices(shape)[0],
        "item_id": item,
        "category": item % CATEGORIES,
        # Users start far apart, so that a split by time does not sort the rows by their gaps.
        "timestamp": START + rng.integers(0, 10**8, (users, 1)) + gap.cumsum(1),
        "label": clicked,
        # Only this rule needs past clicks. Under `depth` they would give the answer away.
        "action": clicked if rule == "attention" else np.zeros_like(clicked),
        "true_probability": probability,
    }
    return pa.table({name: values.ravel() for name, values in columns.items()})
