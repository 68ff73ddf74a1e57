"""What both sides of the benchmark are asked to do."""

import timeit
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

USERS, CATEGORIES, CANDIDATES = 10_000, 1_000, 1_000


@dataclass(frozen=True)
class Work:
    title: str
    items: int = 4_000
    blocks: int = 1
    batch_size: int = 256
    dtype: str = "float32"
    scoring: bool = False  # of CANDIDATES for one user; otherwise training

    def multiply_adds(self) -> int:
        """In the matrix products of one example's forward pass, with our shortcuts."""
        width, tokens, heads = 96, 21, 8
        full_block = tokens * (6 * width**2 + 2 * tokens * width)
        last_block = 6 * width**2 + 2 * heads * tokens * width
        mlp = (width + 32) * 1024 + 1024 * 512 + 512 * 256 + 256
        return (self.blocks - 1) * full_block + last_block + mlp


def generated_log(folder: Path, items: int) -> Path:
    """Random events, in which every item occurs in training."""
    path = folder / f"{items}.parquet"
    if not path.exists():
        rng, events = np.random.default_rng(0), max(items * 13 // 10, 1_000_000)
        item = np.resize(rng.permutation(items), events)
        columns = {
            "user_id": rng.integers(0, USERS, events),
            "item_id": item,
            "category": item % CATEGORIES,
            "timestamp": 1_700_000_000 + np.arange(events),
            "label": rng.integers(0, 2, events),
        }
        pq.write_table(pa.table(columns), path)
    return path


def matmul_gflops(multiply: Callable[[], object]) -> float:
    """The best rate of a function that multiplies two float32 matrices of 2,048 × 2,048."""
    return 2 * 2048**3 / min(timeit.repeat(multiply, number=1, repeat=6)) / 1e9
