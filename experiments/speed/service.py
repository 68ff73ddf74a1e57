"""This command times `observe` and the service, each against `rank` of 100 candidates.

    python -m experiments.speed.service --workdir=runs/globo [--large=runs/globo-large]

The run is one on Globo's sampled requests, whose files must still be where it found them. Calls
that are compared take turns, so that a ratio holds even if the machine's speed drifts.

The *large* model is the run with ten times its events. It has observed nine earlier copies of the
log, under other ids for the users and the requests.
"""

import signal
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from functools import partial
from itertools import groupby, product
from operator import itemgetter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from absl import app, flags

from bst_jax import TrainedModel, load_run
from bst_jax.core.console import log_plainly
from bst_jax.reports.text_tables import markdown
from experiments.speed.load import Load
from experiments.speed.served import Service

_WORKDIR = flags.DEFINE_string("workdir", None, "The folder of a run on Globo.", required=True)
_LARGE = flags.DEFINE_string("large", None, "A folder that keeps the large model for a next time.")
_TIMES = flags.DEFINE_integer("times", 10, "The large model has this many times the events.", 2)
_CALLS = flags.DEFINE_integer("calls", 3000, "The calls of `observe` for each model.", 12)
_SECONDS = flags.DEFINE_float("seconds", 40, "How long the service ranks, observes and learns.")
_RANK_RATE = flags.DEFINE_float("rank_rate", 50, "The calls of /rank a second, meanwhile.")
_OBSERVE_RATE = flags.DEFINE_float("observe_rate", 20, "The calls of /observe a second, meanwhile.")
_ROUND_SECONDS = flags.DEFINE_float("round_seconds", 4, "The time between two rounds, meanwhile.")

CANDIDATES = 100
CONNECTIONS = 8
NEW_USER_SHARE = 0.2  # of the requests, as in Globo's held-out hours
FORMS = ("with a label", "without a label, as behaviour", "without a label, with a request id")
KINDS = list(product(FORMS, ("known", "new")))
_LATEST_ROWS = 150_000  # The calls take their users and items from these rows of the log.
_UNUSED_ID = 10**7  # It is above all of Globo's ids.
_WARM_UP_CALLS = 20
_STREAM_REQUESTS = 7000  # These are enough for two merges of the recent events into the log.

Seconds = dict[object, list[float]]  # the time of each call, by what the calls have in common


class Traffic:
    """`Traffic` makes calls that are like the log's latest, and come just after its end."""

    def __init__(self, log: pa.Table) -> None:
        latest = log.sort_by([("timestamp", "ascending"), ("request_id", "ascending")])
        self._rows = latest[-_LATEST_ROWS:].to_pylist()
        self._items = np.unique([row["item_id"] for row in self._rows])
        self._end: datetime = self._rows[-1]["timestamp"]
        self._rng = np.random.default_rng(0)

    def ranking(self, user: int | None = None) -> dict:
        """Returns the arguments of a `rank`, by default for a user of the log."""
        candidates = self._rng.choice(self._items, CANDIDATES, replace=False).tolist()
        user = self._random_row()["user_id"] if user is None else user
        return {"candidates": candidates, "user": user}

    def event(self, number: int, form: str, ids: str) -> dict:
        """Returns the event of this number, in one of the `KINDS`."""
        timestamp = self._end + timedelta(seconds=1 + number / 10)
        event = self._random_row() | {"timestamp": timestamp.isoformat(), "event_id": number}
        event["request_id"] = -2 - number
        if ids == "new":
            event |= {"user_id": -2 - number, "item_id": _UNUSED_ID + number}
        absent = dict(zip(FORMS, [(), ("label", "request_id"), ("label",)], strict=True))[form]
        return {name: cell for name, cell in event.items() if name not in absent}

    def requests(self, count: int) -> tuple[list[dict], float]:
        """Returns bodies for /observe with one request each, and the seconds that they span."""
        requests = [list(rows) for _, rows in groupby(self._rows, itemgetter("request_id"))][1:]
        requests = requests[:count]
        start = requests[0][0]["timestamp"]
        shift = self._end - start + timedelta(seconds=1)
        bodies = []
        for rows in requests:
            shared = {
                "request_id": rows[0]["request_id"] + _UNUSED_ID,
                "timestamp": (rows[0]["timestamp"] + shift).isoformat(),
            }
            if self._rng.random() < NEW_USER_SHARE:
                shared["user_id"] = rows[0]["user_id"] + _UNUSED_ID
            ids = [{"event_id": f"{row['request_id']}-{row['item_id']}"} for row in rows]
            bodies.append({"events": [a | shared | b for a, b in zip(rows, ids, strict=True)]})
        return bodies, (requests[-1][0]["timestamp"] - start).total_seconds()

    def _random_row(self) -> dict:
        return self._rows[self._rng.integers(len(self._rows))]


def load_quietly(folder: Path) -> TrainedModel:
    """Loads a model that does not warn of unknown ids, as a service's does not."""
    model = load_run(folder)
    model.report_input = lambda warnings: None
    return model


def write_large_model(model: TrainedModel, folder: Path) -> None:
    """Saves the model with the earlier copies of its log."""
    paths = (model.config.data.path, model.config.data.behaviour_path)
    logs = [pq.read_table(path) for path in paths]
    start, end = pc.min_max(logs[0]["timestamp"]).as_py().values()
    for log in logs:
        copies = []
        for number in range(1, _TIMES.value):
            columns = dict(zip(log.column_names, log.columns, strict=True))
            columns["timestamp"] = pc.subtract(log["timestamp"], number * (end - start))
            for name in columns.keys() & {"user_id", "request_id"}:
                columns[name] = pc.add(log[name], number * _UNUSED_ID)
            copies.append(pa.table(columns))
        model.observe(pa.concat_tables(copies))
    model.save(folder)


def seconds_of(call: Callable[[], object]) -> float:
    """Makes a call, and returns how long it took."""
    start_time = time.perf_counter()
    call()
    return time.perf_counter() - start_time


def time_observing(run: TrainedModel, large: TrainedModel, traffic: Traffic) -> Seconds:
    """Times `observe`, the `rank` right after it, and a `rank` by a model that observes nothing."""
    models = [("run", run.copy()), ("large", large)]
    seconds: Seconds = defaultdict(list)
    for number in range(_WARM_UP_CALLS + _CALLS.value):
        if number == _WARM_UP_CALLS:
            seconds.clear()
        kind = KINDS[number % len(KINDS)]
        event = traffic.event(number, *kind)
        ranking = traffic.ranking(event["user_id"])
        if kind == KINDS[0]:
            models.reverse()
        for size, model in models:
            observing = seconds_of(partial(model.observe, [event]))
            seconds[size, kind].append(observing)
            seconds[size, "observe"].append(observing)
            seconds[size, "rank"].append(seconds_of(partial(model.rank, **ranking)))
        seconds["rank"].append(seconds_of(partial(run.rank, **traffic.ranking())))
    return seconds


def time_stream(run: TrainedModel, large: TrainedModel, traffic: Traffic) -> Seconds:
    """Times `observe` of whole requests, for so long that the rare slow calls count too."""
    models = {"run": run.copy(), "large": large.copy()}
    seconds: Seconds = defaultdict(list)
    bodies, _ = traffic.requests(_STREAM_REQUESTS)
    for body in bodies:
        for size, model in models.items():
            seconds[size, "stream"].append(seconds_of(partial(model.observe, **body)))
    return seconds


def observing_table(seconds: Seconds) -> list[dict[str, str]]:
    """Returns a row for each kind of call, with its median, its mean and its longest time."""
    titles: dict[object, str] = {
        (form, ids): f"observe {form}, {ids} ids" for form, ids in KINDS
    } | {"observe": "observe, all of these", "rank": "rank right after observe"}
    titles["stream"] = "observe a request's rows, in a long stream"
    rows = []
    for key, title in titles.items():
        calls = seconds["run", key]
        large_calls = seconds["large", key]
        row = {"Call, by median / mean": title}
        row["ms"] = f"{np.median(calls) * 1000:.2f} / {np.mean(calls) * 1000:.2f}"
        row["Over rank"] = _ratios(calls, seconds["rank"])
        row["Large over the run"] = _ratios(large_calls, calls)
        row["Longest ms: run, large"] = f"{max(calls) * 1000:.0f}, {max(large_calls) * 1000:.0f}"
        rows.append(row)
    return rows


def _ratios(seconds: list[float], other: list[float]) -> str:
    return " / ".join(f"{of(seconds) / of(other):.2f}×" for of in (np.median, np.mean))


def time_service(run: TrainedModel, traffic: Traffic, state: Path) -> dict[str, str]:
    """Times the service when it is idle, busy and flooded, and then its restarts."""
    busy_seconds = _SECONDS.value
    requests, log_seconds = traffic.requests(int(_OBSERVE_RATE.value * busy_seconds) + 1)
    # The events come faster than they were logged, and `learn_every` counts the log's time.
    learn_every = log_seconds * _ROUND_SECONDS.value / busy_seconds
    rankings = [traffic.ranking() for _ in range(_WARM_UP_CALLS + _CALLS.value // 3)]

    with Service(Path(_WORKDIR.value), state, f"--learn_every={learn_every}") as service:
        in_python = []
        over_http = []
        for ranking in rankings:
            in_python.append(seconds_of(partial(run.rank, **ranking)))
            over_http.append(seconds_of(partial(service.client.call, "/rank", ranking)))
        python_median = np.median(in_python[_WARM_UP_CALLS:])
        http_median = np.median(over_http[_WARM_UP_CALLS:])
        service.client.close()  # The service would drop it while it is idle.

        ranking_load = partial(Load, service.port, "/rank", rankings, connections=CONNECTIONS)
        idle = ranking_load(busy_seconds / 4, rate=_RANK_RATE.value).measure()
        flooded = ranking_load(busy_seconds / 4).measure()
        loads = (
            ranking_load(busy_seconds, rate=_RANK_RATE.value),
            Load(service.port, "/observe", requests, busy_seconds, rate=_OBSERVE_RATE.value),
        )
        with ThreadPoolExecutor(len(loads)) as pool:
            busy, observing = pool.map(Load.measure, loads)
        health = service.client.call("/health")
        if health["error"]:
            sys.exit(f"The service has failed: {health['error']}")
        for number in (signal.SIGKILL, signal.SIGTERM):
            service.kill(number)
            service.wait()
            service.start()

    event_rate = np.mean([len(body["events"]) for body in requests]) * _OBSERVE_RATE.value
    first_start, after_kill, after_stop = service.start_seconds
    return {
        "rank in Python, median": f"{python_median * 1000:.2f} ms",
        "/rank, median": f"{http_median * 1000:.2f} ms",
        "/rank over rank": f"{http_median / python_median:.2f}×",
        f"/rank at {_RANK_RATE.value:g} a second, idle": _percentiles(idle),
        "The same while it observes and learns": _percentiles(busy),
        "Its 99th percentile over the idle median": (
            f"{np.percentile(busy, 99) / np.median(idle):.2f}×"
        ),
        f"/observe meanwhile, at {_OBSERVE_RATE.value:g} a second with {event_rate:.0f} events": (
            _percentiles(observing)
        ),
        f"Rounds in those {busy_seconds:g} s": str(health["rounds"]),
        f"/rank from {CONNECTIONS} connections without a pause": (
            f"{len(flooded) / (busy_seconds / 4):.0f} a second; {_percentiles(flooded)}"
        ),
        "First start": f"{first_start:.1f} s",
        "Restart after SIGKILL": f"{after_kill:.1f} s",
        "Restart after SIGTERM": f"{after_stop:.1f} s",
    }


def _percentiles(seconds: list[float]) -> str:
    median, high, longest = np.percentile(seconds, [50, 99, 100]) * 1000
    return f"median {median:.2f} ms, 99% {high:.1f} ms, longest {longest:.0f} ms"


def main(_: list[str]) -> None:
    """Prints a table for `observe`, and one for the service."""
    log_plainly()
    run = load_quietly(Path(_WORKDIR.value))
    traffic = Traffic(pq.read_table(run.config.data.path))
    with tempfile.TemporaryDirectory() as scratch:
        large_folder = Path(_LARGE.value or Path(scratch, "large"))
        if not (large_folder / "metrics.json").exists():
            write_large_model(run.copy(), large_folder)
        large = load_quietly(large_folder)
        print(f"The run has {run.event_count:,} events, and the large model {large.event_count:,}.")
        seconds = time_stream(run, large, traffic) | time_observing(run, large, traffic)
        print(f"rank of {CANDIDATES} candidates takes {np.median(seconds['rank']) * 1000:.2f} ms.")
        print(markdown(observing_table(seconds)), flush=True)
        del large

        figures = time_service(run, traffic, Path(scratch, "state"))
    print(markdown([{"The service": name, "Result": text} for name, text in figures.items()]))


if __name__ == "__main__":
    app.run(main)
