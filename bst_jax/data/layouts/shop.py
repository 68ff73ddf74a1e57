"""A simulated shop, whose true click probability is known.

A user is likelier to click a category that they clicked lately, and less likely to click one
that they skipped lately. Both effects fade with the time gap. The item, the user's age, the
display slot, the price and gender × category add to them.
"""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy.special import expit

from bst_jax.data.cache import cache_root, cached_folder
from bst_jax.data.reading.sources import LogFiles, Source
from bst_jax.settings import DataSettings

TABLES = ("events", "users", "items")
ITEMS, CATEGORIES, SHOPS, TAGS, SLOTS = 400, 10, 25, 12, 6
MEMORY_EVENTS = 10
FADE_SECONDS = 3 * 3600
START = 1_700_000_000


def files(data: DataSettings) -> LogFiles:
    def write(folder: Path) -> None:
        for name, table in zip(TABLES, simulate(**vars(data.shop)), strict=True):
            pq.write_table(table, folder / f"{name}.parquet")

    folder = cached_folder(cache_root(data.cache_dir) / "shop", vars(data.shop), write)
    events, users, items = (Source((folder / f"{n}.parquet",), generated=True) for n in TABLES)
    return LogFiles(events, users, items)


def simulate(users: int, events_per_user: int, seed: int) -> tuple[pa.Table, pa.Table, pa.Table]:
    """The events, users and items tables."""
    rng = np.random.default_rng(seed)
    shape = (users, events_per_user)
    age, gender = rng.integers(18, 70, users), rng.integers(0, 2, users)
    price = np.round(rng.lognormal(3, 0.8, ITEMS), 2)
    appeal = rng.normal(0, 0.5, ITEMS) - 0.3 * (np.log(price) - 3)
    taste = rng.normal(0, 0.4, (2, CATEGORIES))

    pause = np.where(rng.random(shape) < 0.2, 86_400, 120)  # between visits, or within one
    time = START + np.cumsum(1 + (pause * rng.lognormal(0, 1, shape)).astype(np.int64), axis=1)
    slot = rng.integers(0, SLOTS, shape)
    item, clicked, probability = np.zeros(shape, int), np.zeros(shape, int), np.zeros(shape)
    for now in range(events_per_user):
        category = rng.integers(0, CATEGORIES, users)
        if now:  # The shop often shows a category again.
            earlier = item[np.arange(users), np.maximum(now - rng.integers(1, 5, users), 0)]
            category = np.where(rng.random(users) < 0.6, earlier % CATEGORIES, category)
        item[:, now] = rng.integers(0, ITEMS // CATEGORIES, users) * CATEGORIES + category

        past = slice(max(now - MEMORY_EVENTS, 0), now)
        same = item[:, past] % CATEGORIES == category[:, None]
        fade = np.exp(-(time[:, now, None] - time[:, past]) / FADE_SECONDS)
        interest = np.tanh((same * fade * (2 * clicked[:, past] - 1)).sum(1))
        context = 0.1 - 0.15 * slot[:, now] + 0.01 * (44 - age)
        logit = 2.5 * interest + appeal[item[:, now]] + taste[gender, category] + context
        probability[:, now] = expit(logit)
        clicked[:, now] = rng.random(users) < probability[:, now]

    events = {
        "user_id": np.repeat(np.arange(users), events_per_user),
        "item_id": item.ravel(),
        "timestamp": time.ravel(),
        "slot": slot.ravel(),
        "label": clicked.ravel(),
        # A float64's last bits differ between processors, and would make it other data.
        "true_probability": probability.ravel().astype(np.float32),
    }
    people = {"user_id": np.arange(users), "age": age, "gender": np.array(["f", "m"])[gender]}
    goods = {
        "item_id": np.arange(ITEMS),
        "category": np.arange(ITEMS) % CATEGORIES,
        "shop": rng.integers(0, SHOPS, ITEMS),
        "price": price,
        "tags": [rng.permutation(TAGS)[: rng.integers(0, 4)].tolist() for _ in range(ITEMS)],
    }
    return pa.table(events), pa.table(people), pa.table(goods)
