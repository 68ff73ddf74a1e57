"""One-line rules that order a request. They know what the model's live counts do."""

from collections.abc import Callable

import numpy as np

from bst_jax.core.batch import EVENTS_SINCE_ITEM, LATEST_AGE
from bst_jax.data.batches.histories import Histories
from bst_jax.data.derived.repeats import Repeats
from bst_jax.data.store.item_events import ItemEvents

RECENT_ROWS, PRIOR_ROWS = 256, 10
PRIOR_CLICKS = 2
_ROWS_AT_ONCE = 2**16


def rule_scores(histories: Histories, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Each rule's scores, by its name. The order shown is left out if the log does not tell it."""
    store = histories.store
    rules = {}
    if store.schema.tells_order:
        places = store["shown"].take(rows) if "shown" in store.arrays else rows
        rules["order_shown"] = -np.unique(places, return_inverse=True)[1]
    if not histories.timed:
        return rules

    def in_chunks(rule: Callable[[Histories, np.ndarray], np.ndarray]) -> np.ndarray:
        chunks = np.array_split(rows, len(rows) // _ROWS_AT_ONCE + 1)
        return np.concatenate([rule(histories, chunk) for chunk in chunks])

    rules["recent_click_rate"] = in_chunks(_recent_click_rate)
    if store.schema.position_bias:
        rules["clicks_over_expected"] = in_chunks(_clicks_over_expected)
    rules["latest_item"] = np.where(in_chunks(_is_latest_item), 1, rules.get("order_shown", 0))
    return rules


def _recent_rows(histories: Histories, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each item's latest known rows start and stop among the `ItemEvents`."""
    store = histories.store
    known_until = store.times.take(rows) - round(histories.data.item_delay * 10**6)
    start, stop = ItemEvents.of(store).before(store.items.take(rows), known_until)
    return np.maximum(start, stop - RECENT_ROWS), stop


def _recent_click_rate(histories: Histories, rows: np.ndarray) -> np.ndarray:
    """In the item's latest rows, after PRIOR_ROWS at the rate of training."""
    events = ItemEvents.of(histories.store)
    train = histories.store.schema.splits["train"]
    start, stop = _recent_rows(histories, rows)
    clicks = events.clicks_before[stop] - events.clicks_before[start]
    return (clicks + PRIOR_ROWS * train.positives / train.events) / (stop - start + PRIOR_ROWS)


def _clicks_over_expected(histories: Histories, rows: np.ndarray) -> np.ndarray:
    """The clicks in the item's latest rows, over those that an average item would get there."""
    events = ItemEvents.of(histories.store)
    train = histories.store.schema.splits["train"]
    start, stop = _recent_rows(histories, rows)
    clicks = events.clicks_before[stop] - events.clicks_before[start]
    mean_share = events.shares_before[-1] / len(events.times)
    average_rows = (events.shares_before[stop] - events.shares_before[start]) / mean_share
    expected = average_rows * train.positives / train.events
    return (clicks + PRIOR_CLICKS) / (expected + PRIOR_CLICKS)


def _is_latest_item(histories: Histories, rows: np.ndarray) -> np.ndarray:
    """Whether it is that of the user's latest click or event of behaviour."""
    store = histories.store
    users, items, times = (store[name].take(rows) for name in ("user", "item", "time"))
    found = Repeats(store, users).by_kind(users, items, histories.stops_of(rows), times)[:, 1:]
    ages = np.where(found[..., LATEST_AGE] > 0, found[..., LATEST_AGE], np.inf)
    return ((found[..., EVENTS_SINCE_ITEM] == 1) & (ages == ages.min(1, keepdims=True))).any(1)
