"""This layout simulates logs in which one known ability of a model decides the label.

They are controls for the sweeps, the experiments that compare variants of a model. A sweep that
compares a model with and without attention must find a gain on the `attention` log, and none on the
`none` log. `data.edition` picks the rule. No rule reads more than the last MEMORY_EVENTS events,
and each row's true probability is stored, so the best possible AUC is known.

Shapes: U users, E events of each user, and M events in a target's history.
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

ITEMS = 24
CATEGORIES = 8  # An item's category is its number modulo this.
MEMORY_EVENTS = 6
GAP_CHOICES_SECONDS = [20, 60, 200, 3000, 10_000, 40_000]
SHORT_GAP_SECONDS = 600
STRENGTH = 0.4  # A rule moves the click probability this far from one half.
START_SECONDS = 1_700_000_000


class Targets(NamedTuple):
    """`Targets` are one event of each user, with the events before it."""

    item_U: np.ndarray
    gap_U: np.ndarray  # seconds since the previous event
    history_items_UM: np.ndarray
    history_clicks_UM: np.ndarray


# A target is the event to be labelled. For each one, a rule returns +1 if a click is likely, −1 if
# it is unlikely, or 0.


def _needs_attention(targets: Targets) -> np.ndarray:
    """Asks whether the user has clicked the target's category more often than skipped it.

    A mean over the history loses which category went with which label, so this takes attention.
    """
    category_U = targets.item_U % CATEGORIES
    same_category_UM = targets.history_items_UM % CATEGORIES == category_U[:, None]
    votes_UM = np.where(targets.history_clicks_UM == 1, 1, -1)
    return np.sign(np.where(same_category_UM, votes_UM, 0).sum(axis=1))


def _needs_gap(targets: Targets) -> np.ndarray:
    """Asks whether the previous event was recent.

    The gaps are independent, so the order of the events says nothing, and this takes their times.
    """
    if not targets.history_items_UM.size:  # A user's first event has no previous one.
        return np.zeros_like(targets.gap_U)
    return np.where(targets.gap_U < SHORT_GAP_SECONDS, 1, -1)


def _needs_second_block(targets: Targets) -> np.ndarray:
    """Asks whether an item occurs twice in the history.

    The history's events must be compared with each other first, so this takes a second block.
    """
    sorted_items_UM = np.sort(targets.history_items_UM)
    has_repeat_U = (np.diff(sorted_items_UM, axis=1) == 0).any(axis=1)
    return np.where(has_repeat_U, 1, -1)


def _needs_no_history(targets: Targets) -> np.ndarray:
    """Asks whether the item's number is even, which any model can learn."""
    return np.where(targets.item_U % 2 == 0, 1, -1)


RULES: dict[str, Callable[[Targets], np.ndarray]] = {
    "attention": _needs_attention,
    "gap": _needs_gap,
    "depth": _needs_second_block,
    "none": _needs_no_history,
}


def files(data: DataSettings) -> LogFiles:
    """Returns the cached log of the rule `data.edition`. `data.shop` gives its size and seed."""
    if data.edition not in RULES:
        raise UserError(f"data.edition cannot be {data.edition!r}. Use one of: {', '.join(RULES)}.")

    def write(folder: Path) -> None:
        pq.write_table(simulate(data.edition, **vars(data.shop)), folder / "events.parquet")

    cache_key = [data.edition, vars(data.shop)]
    folder = cached_folder(cache_root(data.cache_dir) / "control", cache_key, write)
    return LogFiles(Source((folder / "events.parquet",), generated=True))


def simulate(rule: str, users: int, events_per_user: int, seed: int) -> pa.Table:
    """Returns a table of events whose labels follow the rule with this name in RULES."""
    rng = np.random.default_rng(seed)
    shape = (users, events_per_user)
    item_UE = rng.integers(0, ITEMS, shape)
    gap_UE = rng.choice(GAP_CHOICES_SECONDS, shape)
    clicked_UE = np.zeros(shape, int)
    probability_UE = np.zeros(shape, np.float32)
    for step in range(events_per_user):
        history = slice(max(step - MEMORY_EVENTS, 0), step)
        targets = Targets(
            item_U=item_UE[:, step],
            gap_U=gap_UE[:, step],
            history_items_UM=item_UE[:, history],
            history_clicks_UM=clicked_UE[:, history],
        )
        probability_UE[:, step] = 0.5 + STRENGTH * RULES[rule](targets)
        clicked_UE[:, step] = rng.random(users) < probability_UE[:, step]

    # Users start far apart, so that a split by time does not sort the rows by their gaps.
    start_U1 = START_SECONDS + rng.integers(0, 10**8, (users, 1))
    # A model sees past clicks through the `action`, and only one rule needs them. Under `depth`
    # they would give the answer away.
    action_UE = clicked_UE if rule == "attention" else np.zeros_like(clicked_UE)
    columns = {
        "user_id": np.repeat(np.arange(users), events_per_user),
        "item_id": item_UE,
        "category": item_UE % CATEGORIES,
        "timestamp": start_U1 + gap_UE.cumsum(axis=1),
        "label": clicked_UE,
        "action": action_UE,
        "true_probability": probability_UE,
    }
    return pa.table({name: values.ravel() for name, values in columns.items()})
