"""Small runs, and clients of a service that runs in this process or in its own."""

import re
import shlex
from contextlib import contextmanager
from unittest import mock

import httpx
from prometheus_client.parser import text_string_to_metric_families
from starlette.testclient import TestClient

from bst_jax import load_config
from bst_jax.service.app import create_app
from bst_jax.service.live import LiveModel
from bst_jax.service.metrics import Metrics
from tests.commands import start
from tests.helpers import ROOT, START, TIMELINE, impressions, untrained_run

NOW = START + 50 * 240  # just after the log's last request
JSON = {"Content-Type": "application/json"}


def write_shop(folder, **options):
    """A run with requests, positions, behaviour, categories and a context feature."""
    shown, viewed = impressions()
    options = TIMELINE | {"data.features.context": "device"} | options
    untrained_run(load_config("log.py:timeline", options), folder, events=shown, behaviour=viewed)
    return folder


def shown_rows(user, items, time, clicked=()):
    request = {"request_id": f"{user} {time}", "user_id": user, "timestamp": time, "device": "desk"}
    return [
        request | {"item_id": item, "position": position, "label": int(item in clicked)}
        for position, item in enumerate(items)
    ]


@contextmanager
def in_process(run, state):
    """Yields a live model that neither warms up nor learns, and its metrics."""
    metrics = Metrics()
    with (
        mock.patch("bst_jax.service.live._warm_up"),
        LiveModel(run, state, learn_every=0, listener=metrics) as live,
    ):
        yield live, metrics


def client_of(live, metrics, token=None):
    return TestClient(create_app(live, metrics, token=token), "http://127.0.0.1")


@contextmanager
def serving(*arguments, cwd=ROOT, **environment):
    """Starts `bst_jax.serve` on a free port. Once it listens, yields its process and a client."""
    with start("bst_jax.serve", *arguments, "--port=0", cwd=cwd, **environment) as process:
        try:
            url = wait_for_line(process, r"Serving .* on (http://\S+)")[1]
            with httpx.Client(base_url=url, timeout=300, trust_env=False) as client:
                yield process, client
        finally:
            process.kill()


def wait_for_line(process, pattern):
    """Reads a process's output up to the first line that matches, and returns the match."""
    lines = []
    for line in process.stdout:
        lines.append(line)
        if match := re.search(pattern, line):
            return match
    raise AssertionError("".join(lines))


def run_curl(client, command):
    """Makes the call of a documented `curl URL -H HEADER -d BODY`, and returns its answer."""
    _, url, *options = shlex.split(command.replace("\\\n", ""))
    options = dict(zip(options[::2], options[1::2], strict=True))
    headers = [options.pop("-H").split(": ")]
    path = url.removeprefix("localhost:8000")
    answer = client.post(path, content=options.pop("-d"), headers=headers)
    assert answer.status_code == 200 and not options, answer.text
    return answer.json()


def curl_commands(page):
    return re.findall(r"^curl .*?}'$", page.read_text(), re.DOTALL | re.MULTILINE)


def metric(client, name, **labels):
    """Returns the value of one sample of /metrics, or 0 if it has not been counted yet."""
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return next((s.value for s in samples if (s.name, s.labels) == (name, labels)), 0)
