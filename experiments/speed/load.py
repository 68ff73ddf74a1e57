"""This module sends a service a steady load, from a process of its own.

With a rate, each call's latency counts from the moment at which it was due. So a stall counts
against every call that it holds up, and not only against the one that was under way.
"""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass
from itertools import count

from experiments.speed.checkouts import ROOT
from experiments.speed.served import Client


@dataclass(frozen=True)
class Load:
    """A `Load` is calls of one route for some time. It goes through its bodies again and again."""

    port: int
    route: str
    bodies: list[dict]
    seconds: float
    connections: int = 1
    rate: float = 0  # calls a second. With 0, each connection calls again as soon as it can.

    def measure(self) -> list[float]:
        """Sends the load from a new process, and returns each call's latency in seconds."""
        command = [sys.executable, "-m", __name__]
        description = json.dumps(asdict(self)).encode()
        return json.loads(subprocess.check_output(command, cwd=ROOT, input=description))

    def send(self) -> list[float]:
        """Sends the load from this process, and returns each call's latency in seconds."""
        numbers = count()
        start_time = time.perf_counter()
        with ThreadPoolExecutor(self.connections) as pool:
            parts = [pool.submit(self._call, numbers, start_time) for _ in range(self.connections)]
        return [latency for part in parts for latency in part.result()]

    def _call(self, numbers: Iterator[int], start_time: float) -> list[float]:
        """Makes calls over one connection. All connections take their numbers from one counter."""
        latencies = []
        with closing(Client(self.port)) as client:
            for number in numbers:
                due_time = start_time + number / self.rate if self.rate else time.perf_counter()
                if due_time >= start_time + self.seconds:
                    break
                time.sleep(max(due_time - time.perf_counter(), 0))
                client.call(self.route, self.bodies[number % len(self.bodies)])
                latencies.append(time.perf_counter() - due_time)
        return latencies


if __name__ == "__main__":
    json.dump(Load(**json.load(sys.stdin)).send(), sys.stdout)
