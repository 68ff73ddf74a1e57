"""This module says what the sides of the benchmark are asked to do, and generates their logs.

It imports neither JAX nor PyTorch, so either side's process can use it.
"""

import statistics
import timeit
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

CATEGORIES = 1_000  # In a generated log, an item's category is its id modulo this.
CANDIDATES = 1_000  # the number of items that one call scores for a user
MATMUL_SIZE = 2048  # the side of the square matrices that measure the machine's speed


class Sizes(NamedTuple):
    """`Sizes` are the dimensions of a recipe's model, which the peer copies."""

    token: dict[str, int]  # the embedding width of each field of a token
    user: int  # the width of the user's embedding
    heads: int
    mlp: tuple[int, ...]  # the widths of the MLP's hidden layers
    dropout_rate: float
    users: int  # the number of users in the generated log


SIZES = {
    "paper": Sizes(
        token={"item": 32, "category": 32, "gap": 32},
        user=32,
        heads=8,
        mlp=(1024, 512, 256),
        dropout_rate=0.2,
        users=10_000,
    ),
    "timeline": Sizes(
        token={"item": 16, "category": 16},
        user=8,
        heads=4,
        mlp=(128, 64),
        dropout_rate=0.1,
        users=200,
    ),
    # The peer never copies these two, so only their number of users matters.
    "": Sizes(token={}, user=0, heads=0, mlp=(), dropout_rate=0, users=10_000),
    "next_item": Sizes(token={}, user=0, heads=0, mlp=(), dropout_rate=0, users=10_000),
}


@dataclass(frozen=True)
class Work:
    """A `Work` is what one row of the benchmark's table times. By default, that is training."""

    title: str
    items: int = 4_000  # the size of the catalogue
    blocks: int = 1
    batch_size: int = 256  # Only the recipe `paper` takes it. The others keep their recipe's.
    dtype: str = "float32"
    scoring: bool = False  # If set, CANDIDATES items are scored for one user.
    recipe: str = "paper"
    history: int = 20  # the number of events in a history
    live_counts: bool = False  # If set, the timeline model reads live counts in place of trends.
    call: str = ""  # If set, this function of `calls.CALLS` is timed.
    # If set, the other side is not torch-rechub, but this same work with these fields changed.
    against: dict = field(default_factory=dict)

    @property
    def sizes(self) -> Sizes:
        """These are the dimensions of the recipe's model."""
        return SIZES[self.recipe]

    def multiply_adds(self) -> int:
        """Returns the multiply-adds in the matrix products of one example's forward pass.

        It counts what our models compute with their shortcuts, which is less than the plain form.
        """
        sizes = self.sizes
        width = sum(sizes.token.values())
        layer_widths = (width + sizes.user, *sizes.mlp, 1)
        mlp = sum(inputs * outputs for inputs, outputs in pairwise(layer_widths))

        if self.recipe == "timeline":
            # This assumes that no window repeats an event of another, and that none has padding.
            candidate_block = 3 * width**2 + 2 * self.history * width
            event = 0 if self.scoring else (5 * self.blocks - 3) * width**2
            return self.blocks * candidate_block + event + mlp

        tokens = self.history + 1
        full_block = tokens * (6 * width**2 + 2 * tokens * width)
        # The last block computes only the target's output.
        last_block = 6 * width**2 + 2 * sizes.heads * tokens * width
        return (self.blocks - 1) * full_block + last_block + mlp


class Runner(Protocol):
    """A `Runner` does one side's work, a little at a time."""

    def advance(self) -> float:
        """Starts a little work, and returns the number of examples in it."""

    def wait(self) -> None:
        """Returns once all the work that was started has finished."""

    def devices(self) -> list[str]:
        """Returns the platform of each device that it uses, such as ["gpu"]."""

    def facts(self) -> dict[str, float]:
        """Returns further measurements by name. It is called once, after the last round."""


def generated_log(folder: Path, items: int, users: int) -> Path:
    """Returns the path of a log of random labelled events, which it writes if it is missing.

    The log has at least a million events, and enough for every item to occur in training.
    """
    path = folder / f"{items}-{users}.parquet"
    if path.exists():
        return path

    rng = np.random.default_rng(0)
    event_count = max(items * 13 // 10, 1_000_000)
    item_ids = np.resize(rng.permutation(items), event_count)  # It cycles through all the items.
    columns = {
        "user_id": rng.integers(0, users, event_count),
        "item_id": item_ids,
        "category": item_ids % CATEGORIES,
        "timestamp": 1_700_000_000 + np.arange(event_count),
        "label": rng.integers(0, 2, event_count),
    }
    pq.write_table(pa.table(columns), path)
    return path


def generated_baskets(folder: Path) -> Path:
    """Returns the path of a log of random purchases, which it writes if it is missing.

    It has a million purchases of 30,000 items, with 8 in a basket on average. Two in five are of
    one of the user's 40 favourite items. The others lean toward popular items.
    """
    path = folder / "baskets.parquet"
    if path.exists():
        return path

    rng = np.random.default_rng(0)
    event_count = 1_000_000
    item_count = 30_000
    user_count = 10_000
    favourites_per_user = 40

    basket_sizes = rng.geometric(1 / 8, event_count)
    baskets = np.repeat(np.arange(event_count), basket_sizes)[:event_count]
    user_ids = rng.integers(0, user_count, event_count)[baskets]

    favourites = rng.integers(0, item_count, (user_count, favourites_per_user))
    favourite_items = favourites[user_ids, rng.integers(0, favourites_per_user, event_count)]
    is_favourite = rng.random(event_count) < 0.4
    popular_items = (item_count * rng.random(event_count) ** 3).astype(int)
    item_ids = np.where(is_favourite, favourite_items, popular_items)

    columns = {
        "user_id": user_ids,
        "item_id": item_ids,
        "category": item_ids % CATEGORIES,
        "timestamp": 1_700_000_000 + 60 * baskets,
    }
    pq.write_table(pa.table(columns), path)
    return path


def matmul_gflops(multiply: Callable[[], object]) -> float:
    """Returns the best GFLOP/s of a function that multiplies float32 matrices of MATMUL_SIZE."""
    best_seconds = min(timeit.repeat(multiply, number=1, repeat=6))
    return 2 * MATMUL_SIZE**3 / best_seconds / 1e9


def spread(values: list[float], style: str) -> str:
    """Returns the values' median and range in this format, as in "2.1 (1.9–2.4)"."""
    return f"{statistics.median(values):{style}} ({min(values):{style}}–{max(values):{style}})"
