"""These classes run the service as a process of its own, and call it as a light client would."""

import http.client
import json
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any, Self

from experiments.speed.checkouts import ROOT

_HOST = "127.0.0.1"
_TIMEOUT_SECONDS = 600


class Client:
    """A `Client` keeps one connection to a service on this computer."""

    def __init__(self, port: int) -> None:
        self._connection = http.client.HTTPConnection(_HOST, port, timeout=_TIMEOUT_SECONDS)

    def call(self, route: str, body: dict | None = None) -> Any:
        """Posts a body, or else gets the route, and returns the answer. A refusal is an error."""
        content = None if body is None else json.dumps(body).encode()
        method = "GET" if body is None else "POST"
        self._connection.request(method, route, content, {"Content-Type": "application/json"})
        response = self._connection.getresponse()
        answer = response.read()
        if response.status != http.HTTPStatus.OK:
            raise RuntimeError(f"{route} answered {response.status}: {answer.decode()}")
        return json.loads(answer)

    def close(self) -> None:
        """Closes the connection. The next call opens a new one."""
        self._connection.close()


class Service:
    """A `Service` is `bst_jax.serve` with some flags, on a free port. It can be started again.

    Attributes:
        port: The port of its latest start.
        client: A client of its latest start.
        start_seconds: How long each start took, from the command until it listened.
    """

    def __init__(self, workdir: Path, state: Path, *flags: str) -> None:
        self._flags = [f"--workdir={workdir.absolute()}", f"--state={state.absolute()}", *flags]
        self.start_seconds: list[float] = []

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill(signal.SIGTERM)  # It can then still log the cause of a failed call.
        self.wait()

    def start(self) -> None:
        """Starts the process, and waits until it listens. Its output goes to ours."""
        start_time = time.perf_counter()
        command = [sys.executable, "-m", "bst_jax.serve", *self._flags, "--port=0"]
        self._process = subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True)
        output = self._process.stderr
        assert output
        for line in output:
            if match := re.search(r"Serving .* on http://.*:(\d+)", line):
                break
            sys.stderr.write(line)
        else:
            sys.exit("The service has not started.")
        self.start_seconds.append(time.perf_counter() - start_time)
        self.port = int(match[1])
        self.client = Client(self.port)
        self._echo = threading.Thread(target=sys.stderr.writelines, args=[output], daemon=True)
        self._echo.start()

    def kill(self, number: int = signal.SIGKILL) -> None:
        """Sends the process a signal, and returns at once."""
        self._process.send_signal(number)

    def wait(self) -> None:
        """Waits until the process has ended."""
        self.client.close()
        with self._process:  # This closes its pipe, and waits for it.
            self._echo.join()
