"""This probe times requests to an exported model in ONNX Runtime.

A request is made from a random row of the log's latest events, and brings all of its user's older
events. The inputs are made beforehand, since that is the client's work. A figure is a round's mean.
"""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

_REQUESTS = 40  # in a round


def figures(model: str, old: dict, new: dict, rounds: int) -> Iterator[tuple]:
    """Times requests of two sizes. `old` and `new` are the config keys of the log's two parts."""
    onnxruntime.set_default_logger_severity(3)
    paths = [old[key] for key in ("data.path", "data.behaviour_path") if key in old]
    events = pa.concat_tables(map(pq.read_table, paths), promote_options="permissive")
    new_rows = pq.read_table(new["data.path"])
    rng = np.random.default_rng(0)

    start_time = time.perf_counter()
    session = onnxruntime.InferenceSession(model)
    yield "Loading the model in ONNX Runtime", time.perf_counter() - start_time, "s"

    def random_feed(candidates: int) -> dict[str, np.ndarray]:
        row = new_rows.slice(rng.integers(len(new_rows)), 1)
        past = events.filter(pc.field("user_id") == row["user_id"][0])
        items = new_rows["item_id"].take(rng.integers(len(new_rows), size=candidates))
        columns = {name: row[name] for name in row.column_names} | {"item_id": items}
        columns |= {f"past_{name}": past[name] for name in past.column_names}
        return {spec.name: _as_input(columns[spec.name], spec) for spec in session.get_inputs()}

    session.run(None, random_feed(25))
    for candidates in (25, 1000):
        for _ in range(rounds):
            feeds = [random_feed(candidates) for _ in range(_REQUESTS)]
            start_time = time.perf_counter()
            for feed in feeds:
                session.run(None, feed)
            milliseconds = 1000 * (time.perf_counter() - start_time) / _REQUESTS
            # The runtime's threads spin for a while, which would slow the other side.
            time.sleep(0.1)
            yield f"An ONNX request of {candidates:,} candidates", milliseconds, "ms"


def _as_input(column: pa.ChunkedArray, spec: Any) -> np.ndarray:
    """Returns a column as texts or as doubles, whichever the input takes. Times become seconds."""
    if pa.types.is_timestamp(column.type):
        return column.cast(pa.timestamp("us")).cast(pa.int64()).to_numpy() / 1e6
    if spec.type == "tensor(string)":
        return column.cast(pa.string()).fill_null("").to_numpy()
    return column.cast(pa.float64()).to_numpy()
