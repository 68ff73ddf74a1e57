"""This check sends a run's test requests through the service, and kills it along the way.

    python -m experiments.checks.service_replay --workdir=runs/globo --served=runs/globo-before-test

The service must order the requests as well as the run's own replay did, and lose no event. The run
needs a replay, a split by time, and a log with request ids and with a label in each impression.

The *served* run must not know the test rows. So it is the same run on the log before them, which
delivers the model that the replay had at that moment. It is trained unless its folder holds it.
"""

import copy
import http.client
import random
import sys
import tempfile
import threading
import time
from dataclasses import replace
from numbers import Real
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from absl import app, flags
from tqdm import tqdm

from bst_jax import train_and_evaluate
from bst_jax.config.overrides import override
from bst_jax.core.console import log_plainly
from bst_jax.data.layouts import find_files
from bst_jax.data.reading.labels import label_sql
from bst_jax.data.reading.log import expected_columns
from bst_jax.data.reading.reader import reading
from bst_jax.data.reading.sources import find_table
from bst_jax.data.reading.sql import first_row
from bst_jax.data.reading.times import in_log_unit, with_times
from bst_jax.evaluation.pairing import PREDICTIONS
from bst_jax.evaluation.request_metrics import by_request
from bst_jax.runs.stored import StoredRun
from bst_jax.serving.given_second_logs import with_main_log_names
from bst_jax.settings import ColumnNames, DataSettings
from experiments.speed.served import Service

_WORKDIR = flags.DEFINE_string("workdir", None, "The folder of the whole run.", required=True)
_SERVED = flags.DEFINE_string("served", None, "The folder of the served run.", required=True)
_KILLS = flags.DEFINE_integer("kills", 4, "How often the service gets a SIGKILL.")
_TOLERANCE = flags.DEFINE_float("tolerance", 0.002, "The request AUCs may differ by this much.")

_POLL_SECONDS = 0.01
_MAX_KILL_DELAY = 0.02  # in seconds; it spreads the kills over the steps of a few calls


class Step(NamedTuple):
    """A `Step` is one request of the log, or one row."""

    time: int  # in microseconds
    is_behaviour: bool
    rows: list[dict]
    labels: list[int]


def first_time(run: StoredRun, file_name: str) -> int:
    """Returns the earliest time in one of a run's files of predictions, in microseconds."""
    data = DataSettings.of(run.config.data)
    with reading(data, file_name) as reader:
        source = find_table(str(run.folder / file_name), "--workdir")
        data = replace(data, columns=ColumnNames(), time_format="")
        table, _ = with_times(reader.db, reader.open(source), data)
        return first_row(reader.db, f"SELECT min(time) FROM {table.relation}")[0]


def train_served_run(run: StoredRun, folder: Path, test_start: int) -> None:
    """Trains the run's config on the log before the test, and checks that it got the same model."""
    if not StoredRun(folder).has_finished:
        valid_start = first_time(run, PREDICTIONS["valid"])
        config = copy.deepcopy(run.config)
        override(config, "data.end", str(np.datetime64(test_start, "us")))
        override(config, "data.split.valid_start", str(np.datetime64(valid_start, "us")))
        override(config, "data.split.test_start", "")
        override(config, "data.split.test_fraction", 0.0)
        override(config, "train.refit", True)
        train_and_evaluate(config, folder)
    served, whole = (each.metrics["valid"]["replay"] for each in (StoredRun(folder), run))
    if served["rows"] != whole["rows"] or abs(served["auc"] - whole["auc"]) > _TOLERANCE.value / 10:
        sys.exit(
            f"{folder} is not the run before its test: its replay of {served['rows']:,} validation "
            f"rows has the AUC {served['auc']:.5f}, and the run's of {whole['rows']:,} has "
            f"{whole['auc']:.5f}."
        )


def read_rows(run: StoredRun, file: str, start: int) -> list[Step]:
    """Returns each row of the log's "events" or "behaviour" from a time on, as a step."""
    data = DataSettings.of(run.config.data)
    source = find_files(data).sources.get(file)
    if source is None:
        return []
    with reading(data, file) as reader:
        table = reader.open(source, expected_columns(data))
        if file == "behaviour":
            table = with_main_log_names(table, data, file)
            data = replace(data, time_format=data.behaviour.time_format or data.time_format)
        table, time_format = with_times(reader.db, table, data)
        cells = ", ".join(column.text for column in table.columns)
        label = table.find(run.store.schema.label_column, "data.columns.label") or "NULL::VARCHAR"
        query = f"SELECT time, {label_sql(label, data.label)}, {cells} FROM {table.relation}"
        rows = reader.db.sql(f"{query} WHERE time >= {start}").fetchall()

    names = [column.name for column in table.columns]
    logged_times = in_log_unit(np.array([row[0] for row in rows], int), time_format).to_pylist()
    steps = []
    for number, (row_time, row_label, *texts) in enumerate(rows):
        logged = logged_times[number]
        row = dict(zip(names, texts, strict=True)) | {"event_id": f"{file} {number}"}
        row[data.columns.timestamp] = logged if isinstance(logged, Real) else logged.isoformat()
        steps.append(Step(row_time, file == "behaviour", [row], [row_label]))
    return steps


def read_steps(run: StoredRun, start: int) -> list[Step]:
    """Returns the log from a time on, in order. A request precedes the behaviour of its time."""
    names = run.config.data.columns
    requests: dict[tuple, Step] = {}
    for step in sorted(read_rows(run, "events", start), key=attrgetter("time")):
        (row,) = step.rows
        key = row[names.user], row[names.request]
        request = requests.setdefault(key, Step(step.time, False, [], []))
        request.rows.append(row)
        request.labels.extend(step.labels)
    return sorted(
        [*requests.values(), *read_rows(run, "behaviour", start)],
        key=attrgetter("time", "is_behaviour"),
    )


def ranking_of(run: StoredRun, rows: list[dict]) -> dict:
    """Returns the body for /rank of a request's rows. It has their features, and no label."""
    names = run.config.data.columns
    features = [feature.column for feature in run.store.features if feature.field != "action"]
    columns = [name for name in (names.item, *features) if name in rows[0]]
    return {
        "candidates": [{name: row[name] for name in columns} for row in rows],
        "user": rows[0][names.user],
        "time": rows[0][names.timestamp],
    }


class Caller:
    """A `Caller` repeats a call until it is answered, and restarts a service that it has killed.

    Attributes:
        repeated_routes: The route of each call that a kill has left without an answer.
    """

    def __init__(self, service: Service) -> None:
        self._service = service
        self._rng = random.Random(0)
        self._kill: threading.Timer | None = None
        self.repeated_routes: list[str] = []

    def call(self, route: str, body: dict | None = None) -> Any:
        """Returns the service's answer."""
        try:
            return self._service.client.call(route, body)
        except (ConnectionError, http.client.HTTPException):
            if self._kill is None:
                raise
        self.repeated_routes.append(route)
        self.restart_if_killed()
        return self.call(route, body)

    def kill_soon(self) -> None:
        """Has the service killed at some moment of the next calls."""
        self.restart_if_killed()
        self._kill = threading.Timer(self._rng.uniform(0, _MAX_KILL_DELAY), self._service.kill)
        self._kill.start()

    def restart_if_killed(self) -> None:
        """Waits for any kill that is under way, and then starts the service again."""
        if self._kill is not None:
            self._service.wait()
            self._service.start()
            self._kill = None


def replay(run: StoredRun, steps: list[Step], caller: Caller) -> list[dict[str, float]]:
    """Sends the steps, and returns each request's scores by item.

    The log goes by faster than it was written, so each step waits for any round that is due. Every
    second kill waits for such a round, and falls into it.
    """
    kill_steps = np.linspace(0, len(steps), _KILLS.value + 2)[1:-1].astype(int).tolist()
    answers = []
    for number, step in enumerate(tqdm(steps, unit="step", disable=None)):
        if not step.is_behaviour:
            ranked = caller.call("/rank", ranking_of(run, step.rows))["items"]
            answers.append({row["item_id"]: row["score"] for row in ranked})
        caller.call("/observe", {"events": step.rows})

        health = caller.call("/health")
        is_kill_due = kill_steps and number >= kill_steps[0]
        if is_kill_due and (health["is_learning"] or len(kill_steps) % 2):
            kill_steps.pop(0)
            caller.kill_soon()
        while health["is_learning"] and not health["error"]:
            time.sleep(_POLL_SECONDS)
            health = caller.call("/health")
        if health["error"]:
            sys.exit(f"The service has failed: {health['error']}")
    caller.restart_if_killed()
    return answers


def request_auc(run: StoredRun, steps: list[Step], answers: list[dict[str, float]]) -> float:
    """Returns the mean AUC of the answers, over the requests that have both labels."""
    item_column = run.config.data.columns.item
    requests = [step for step in steps if not step.is_behaviour]
    labelled_scores = [
        (label, scores[row[item_column]], number)
        for number, (request, scores) in enumerate(zip(requests, answers, strict=True))
        for row, label in zip(request.rows, request.labels, strict=True)
    ]
    labels, scores, numbers = map(np.array, zip(*labelled_scores, strict=True))
    return float(by_request(labels, scores, numbers).values["auc"].mean())


def measured_auc(metrics: dict) -> float:
    """Returns the request AUC that a run has measured for the order of `rank`."""
    requests = metrics["requests"]
    return requests.get("served", requests)["auc"]  # They differ if the model reads positions.


def main(_: list[str]) -> None:
    """Prints both AUCs, and fails if they differ or if an event is missing."""
    log_plainly()
    run = StoredRun.finished(Path(_WORKDIR.value))
    if "requests" not in run.metrics.get("test", {}).get("replay", {}):
        sys.exit(f"{run.folder} has no replay of test requests. Train with train.learn_every.")
    test_start = first_time(run, PREDICTIONS["test"])
    train_served_run(run, Path(_SERVED.value), test_start)
    steps = read_steps(run, test_start)

    start_time = time.perf_counter()
    with (
        tempfile.TemporaryDirectory() as state,
        Service(Path(_SERVED.value), Path(state)) as service,
    ):
        caller = Caller(service)
        answers = replay(run, steps, caller)
        health = caller.call("/health")
    minutes = (time.perf_counter() - start_time) / 60

    auc = request_auc(run, steps, answers)
    expected = measured_auc(run.metrics["test"]["replay"])
    restarts = ", ".join(f"{seconds:.1f} s" for seconds in service.start_seconds[1:])
    print(f"Sent {len(answers):,} requests in {minutes:.1f} min, with {health['rounds']} rounds.")
    print(f"Kills: {len(service.start_seconds) - 1}. Restarts: {restarts}.")
    print(f"Calls that were repeated: {', '.join(caller.repeated_routes)}.")
    print(f"Events: {health['events']:,} in the service, {run.stamp.events:,} in the run.")
    print(f"Request AUC: {auc:.4f} through HTTP, {expected:.4f} in the run's replay.")
    print(f"The frozen model had {measured_auc(run.metrics['test']):.4f}.")
    if health["events"] != run.stamp.events:
        sys.exit("The service has other events than the run.")
    if abs(auc - expected) > _TOLERANCE.value:
        sys.exit(f"The AUCs differ by {auc - expected:+.4f}.")


if __name__ == "__main__":
    app.run(main)
