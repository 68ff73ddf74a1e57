"""One-line rules that order a request. They know what the model's live counts do."""

import numpy as np

from bst_jax.data.batches.histories import Histories
from bst_jax.data.derived.repeats import Repeats
from bst_jax.data.store.item_events import ItemEvents

RECENT_ROWS, PRIOR_ROWS = 256, 10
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
    chunks = np.array_split(rows, len(rows) // _ROWS_AT_ONCE + 1)
    rates, latest = (
        np.concatenate([rule(histories, own) for own in chunks])
        for rule in (_recent_click_rate, _is_latest_item)
    )
    latest_first = np.where(latest, 1, rules.get("order_shown", 0))
    return rules | {"recent_click_rate": rates, "latest_item": latest_first}


def _recent_click_rate(histories: Histories, rows: np.ndarray) -> np.ndarray:
    """In the item's latest rows, after PRIOR_ROWS at the rate of training."""
    store, delay = histories.store, round(histories.data.item_delay * 10**6)
    events, train = ItemEvents.of(store), store.schema.splits["train"]
    start, stop = events.before(store["item"].take(rows), store["time"].take(rows) - delay)
    start = np.maximum(start, stop - RECENT_ROWS)
    clicks = events.clicks_before[stop] - events.clicks_before[start]
    return (clicks + PRIOR_ROWS * train.positives / train.events) / (stop - start + PRIOR_ROWS)


def _is_latest_item(histories: Histories, rows: np.ndarray) -> np.ndarray:
    """Whether it is that of the user's latest click or event of behaviour."""
    store = histories.store
    users, items, times = (store[name].take(rows) for name in ("user", "item", "time"))
    found = Repeats(store, users).by_kind(users, items, histories.stops_of(rows), times)[:, 1:]
    ages = np.where(found[..., 1] > 0, found[..., 1], np.inf)
    return ((found[..., 4] == 1) & (ages == ages.min(1, keepdims=True))).any(1)
