"""This probe times the public methods of a loaded model.

A request is made from a random row of the log's latest events, so active users ask most often. Both
sides get the same requests, and no round repeats those of another. A figure is a round's mean.
"""

import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from bst_jax import load_run

Call = Callable[[dict], Any]  # It takes a row of the log.


def figures(
    run: str, table: str, new_events: str, recommends: bool, learns: bool, rounds: int
) -> Iterator[tuple]:
    """Times each method that the model has.

    Args:
        run: The run's folder.
        table: A file of rows to score.
        new_events: A file of events that are newer than the run's.
        recommends: Whether it is a next-item model.
        learns: Whether the run has learned from all of its log, so `learn` has only the new events.
        rounds: The number of timed rounds of each method.
    """
    large_table = pq.read_table(table)
    new_table = pq.read_table(new_events)
    new_rows = new_table.to_pylist()
    items = np.array(large_table["item_id"].unique().to_pylist())
    users = large_table["user_id"].unique().to_pylist()[:500]
    rng = np.random.default_rng(0)

    start_time = time.perf_counter()
    model = load_run(run)
    yield "load_run", time.perf_counter() - start_time, "s"
    context_columns = [feature.split(":")[0] for feature in model.config.data.features.context]

    def request(row: dict) -> dict[str, Any]:
        context = {column: row[column] for column in context_columns}
        return {"user": row["user_id"], "context": context}

    def rank(count: int) -> Call:
        return lambda row: model.rank(rng.choice(items, count).tolist(), **request(row))

    def timed(title: str, calls: int, call: Call, drawn: list = new_rows) -> Iterator[tuple]:
        for number in range(rounds + 1):
            rows = [drawn[index] for index in rng.integers(len(drawn), size=calls)]
            start_time = time.perf_counter()
            for row in rows:
                call(row)
            milliseconds = 1000 * (time.perf_counter() - start_time) / calls
            if number:  # The first round compiles.
                yield title, milliseconds, "ms"

    yield from timed("rank of 25 candidates", 100, rank(25))
    active_rows = _rows_of_active_users(large_table, new_rows)
    yield from timed("rank of 25, for the most active tenth", 100, rank(25), active_rows)
    yield from timed("rank of 1,000 candidates", 15, rank(1000))
    yield from timed("score of one row", 30, lambda row: model.score([row]))
    yield from timed("explain", 20, lambda row: model.explain(row["item_id"], **request(row)))
    if recommends:
        yield from timed("recommend to one user", 15, lambda row: model.recommend([row["user_id"]]))
        yield from timed(f"recommend to {len(users)} users", 1, lambda row: model.recommend(users))
        yield from timed("similar of one item", 15, lambda row: model.similar([row["item_id"]]))
    else:
        title = f"score of {len(large_table):,} rows"
        yield f"The first {title}", _seconds(model, "score", large_table), "s"
        yield from timed(title, 1, lambda row: model.score(large_table))
    yield from timed("observe of one event", 5, lambda row: model.observe([row]))

    # A model may put off some of the work of `observe` until the next request.
    start_time = time.perf_counter()
    model.observe(new_table)
    rank(25)(new_rows[-1])
    yield f"observe of {len(new_table):,} events, and a rank", time.perf_counter() - start_time, "s"

    if learns:
        yield "The first learn, of those events", _seconds(model, "learn"), "s"
    user = new_rows[-1]["user_id"]
    yield "events of one user", _seconds(model, "events", user), "s"
    yield "forget of one user", _seconds(model, "forget", user), "s"
    with tempfile.TemporaryDirectory() as folder:
        yield "save", _seconds(model, "save", f"{folder}/saved"), "s"


def _rows_of_active_users(table: Any, rows: list[dict]) -> list[dict]:
    """Returns the tenth of the rows whose users occur most often in the table."""
    counts = Counter(table["user_id"].to_pylist())
    return sorted(rows, key=lambda row: counts[row["user_id"]])[-len(rows) // 10 :]


def _seconds(model: Any, method: str, *arguments: Any) -> float | None:
    """Returns the seconds of one call, or None on a side that lacks the method."""
    if not hasattr(model, method):
        return None
    start_time = time.perf_counter()
    getattr(model, method)(*arguments)
    return time.perf_counter() - start_time
