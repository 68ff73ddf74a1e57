"""This layout simulates a shop, whose true click probability is known.

A user is likelier to click a category that they clicked lately, and less likely to click one
that they skipped lately. Both effects fade with the time gap. The item, the user's age, the
display slot, the price and gender × category add to them.

A seed's log must stay the same, so the order of the random draws is fixed.

Shapes: U users, E events of each user, M events in a history, I items, G genders, C categories.
"""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import scipy

from bst_jax.data.cache import cache_root, cached_folder
from bst_jax.data.reading.sources import LogFiles, Source
from bst_jax.settings import DataSettings

TABLES = ("events", "users", "items")
ITEMS = 400
CATEGORIES = 10  # An item's category is its number modulo this.
SHOPS = 25
TAGS = 12
SLOTS = 6
MEMORY_EVENTS = 10  # Only this many of a user's latest events affect a click.
FADE_SECONDS = 3 * 3600  # An event's effect falls by a factor of e in this time.
START_SECONDS = 1_700_000_000


def files(data: DataSettings) -> LogFiles:
    """Returns the cached tables of the shop whose size and seed are in `data.shop`."""

    def write(folder: Path) -> None:
        for name, table in zip(TABLES, simulate(**vars(data.shop)), strict=True):
            pq.write_table(table, folder / f"{name}.parquet")

    folder = cached_folder(cache_root(data.cache_dir) / "shop", vars(data.shop), write)
    sources = {name: Source((folder / f"{name}.parquet",), generated=True) for name in TABLES}
    return LogFiles(sources["events"], users=sources["users"], items=sources["items"])


def simulate(users: int, events_per_user: int, seed: int) -> tuple[pa.Table, pa.Table, pa.Table]:
    """Returns the tables of the events, of the users and of the items."""
    rng = np.random.default_rng(seed)
    shape = (users, events_per_user)
    age_U = rng.integers(18, 70, users)
    gender_U = rng.integers(0, 2, users)
    price_I = np.round(rng.lognormal(3, 0.8, ITEMS), 2)
    appeal_I = rng.normal(0, 0.5, ITEMS) - 0.3 * (np.log(price_I) - 3)
    taste_GC = rng.normal(0, 0.4, (2, CATEGORIES))
    time_UE = _draw_times(rng, shape)
    slot_UE = rng.integers(0, SLOTS, shape)

    # Each step draws the next event of all users, since it depends on their earlier ones.
    item_UE = np.zeros(shape, int)
    clicked_UE = np.zeros(shape, int)
    probability_UE = np.zeros(shape)
    for step in range(events_per_user):
        item_U = _draw_items(rng, item_UE, step)
        item_UE[:, step] = item_U
        interest_U = _recent_interest(item_UE, clicked_UE, time_UE, step)
        taste_U = taste_GC[gender_U, item_U % CATEGORIES]
        context_U = 0.1 - 0.15 * slot_UE[:, step] + 0.01 * (44 - age_U)
        logit_U = 2.5 * interest_U + appeal_I[item_U] + taste_U + context_U
        probability_UE[:, step] = scipy.special.expit(logit_U)
        clicked_UE[:, step] = rng.random(users) < probability_UE[:, step]

    event_columns = {
        "user_id": np.repeat(np.arange(users), events_per_user),
        "item_id": item_UE.ravel(),
        "timestamp": time_UE.ravel(),
        "slot": slot_UE.ravel(),
        "label": clicked_UE.ravel(),
        # A float64's last bits differ between processors, and would change the log's content.
        "true_probability": probability_UE.ravel().astype(np.float32),
    }
    user_columns = {
        "user_id": np.arange(users),
        "age": age_U,
        "gender": np.array(["f", "m"])[gender_U],
    }
    # The shop and the tags have no effect on clicks.
    item_columns = {
        "item_id": np.arange(ITEMS),
        "category": np.arange(ITEMS) % CATEGORIES,
        "shop": rng.integers(0, SHOPS, ITEMS),
        "price": price_I,
        "tags": [rng.permutation(TAGS)[: rng.integers(0, 4)].tolist() for _ in range(ITEMS)],
    }
    return pa.table(event_columns), pa.table(user_columns), pa.table(item_columns)


def _draw_times(rng: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    """Draws times in seconds. Visits lie about a day apart, and their events about two minutes."""
    starts_visit_UE = rng.random(shape) < 0.2
    median_gap_UE = np.where(starts_visit_UE, 86_400, 120)
    gap_UE = 1 + (median_gap_UE * rng.lognormal(0, 1, shape)).astype(np.int64)
    return START_SECONDS + np.cumsum(gap_UE, axis=1)


def _draw_items(rng: np.random.Generator, item_UE: np.ndarray, step: int) -> np.ndarray:
    """Draws each user's next item. The shop often repeats a category of the last four events."""
    users = len(item_UE)
    category_U = rng.integers(0, CATEGORIES, users)
    if step > 0:
        recent_step_U = np.maximum(step - rng.integers(1, 5, users), 0)
        recent_category_U = item_UE[np.arange(users), recent_step_U] % CATEGORIES
        category_U = np.where(rng.random(users) < 0.6, recent_category_U, category_U)
    index_in_category_U = rng.integers(0, ITEMS // CATEGORIES, users)
    return index_in_category_U * CATEGORIES + category_U


def _recent_interest(
    item_UE: np.ndarray, clicked_UE: np.ndarray, time_UE: np.ndarray, step: int
) -> np.ndarray:
    """Returns each user's interest in the category of this step's item, between −1 and 1.

    It is tanh(Σ ±exp(−gap / FADE_SECONDS)), over the latest events of that category. A click counts
    as +, and a skip as −.
    """
    history = slice(max(step - MEMORY_EVENTS, 0), step)
    same_category_UM = item_UE[:, history] % CATEGORIES == item_UE[:, step, None] % CATEGORIES
    gap_UM = time_UE[:, step, None] - time_UE[:, history]
    fade_UM = np.exp(-gap_UM / FADE_SECONDS)
    effect_UM = np.where(clicked_UE[:, history] == 1, fade_UM, -fade_UM)
    return np.tanh(np.where(same_category_UM, effect_UM, 0).sum(axis=1))
