"""This probe times a new process until its first `rank` has returned."""

import time
from collections.abc import Iterator

import pyarrow.parquet as pq

from bst_jax import load_run


def figures(run: str, table: str, start_time: float) -> Iterator[tuple]:
    """Ranks a table's first 25 items for its first user. The process began at `start_time`."""
    rows = next(pq.ParquetFile(table).iter_batches(25, columns=["user_id", "item_id"])).to_pydict()
    load_run(run).rank(rows["item_id"], user=rows["user_id"][0]).to_pylist()
    yield "A new process to its first rank", time.time() - start_time, "s"
