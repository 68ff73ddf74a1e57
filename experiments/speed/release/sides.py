"""This module runs commands and probes on one side's code, each in a fresh process."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

_PROBES = Path(__file__).parent / "probes"


class Figure(NamedTuple):
    """A `Figure` is one measurement."""

    title: str
    value: float | None  # It is None if the side cannot do this work.
    unit: str  # A unit that ends in "/s" is a rate, and any other is a duration.


class SideError(Exception):
    """A side's process has failed. The message ends with its last lines."""


class Side:
    """A `Side` is one commit's code, with a folder for its runs and its caches."""

    def __init__(self, name: str, checkout: Path, folder: Path) -> None:
        self.name = name
        self.checkout = checkout
        self.folder = folder
        folder.mkdir()

    def new_folder(self) -> Path:
        """Returns a new, empty folder."""
        return Path(tempfile.mkdtemp(dir=self.folder))

    def command_seconds(self, command: str, cache: Path, **flags: object) -> float:
        """Runs `python -m bst_jax.COMMAND` with these flags, and returns how long that took."""
        arguments = ["-m", f"bst_jax.{command}"]
        arguments += [f"--{name}={value}" for name, value in flags.items()]
        start_time = time.perf_counter()
        with tempfile.TemporaryFile("w+") as output:
            process = self._start(arguments, cache, stdout=output, stderr=output)
            self._require_success(process, output)
        return time.perf_counter() - start_time

    def probe(self, name: str, cache: Path, **arguments: object) -> Iterator[Figure]:
        """Yields the figures of a module of probes/. Its process rests between two figures."""
        # With -P, the scripts' folder does not hide modules of the same names.
        command = ["-P", _PROBES / "runner.py", _PROBES / f"{name}.py"]
        command.append(json.dumps(arguments, default=str))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with (
            tempfile.TemporaryFile("w+") as errors,
            self._start(command, cache, stderr=errors, **pipes) as process,
        ):
            assert process.stdin and process.stdout
            for line in process.stdout:
                yield Figure(*json.loads(line))
                print(file=process.stdin, flush=True)
            self._require_success(process, errors)

    def _start(self, arguments: list, cache: Path, **streams: Any) -> subprocess.Popen:
        environment = os.environ | {"BST_JAX_CACHE": str(cache), "PYTHONPATH": str(self.checkout)}
        command = [sys.executable, *arguments]
        return subprocess.Popen(command, cwd=self.checkout, env=environment, text=True, **streams)

    def _require_success(self, process: subprocess.Popen, output: Any) -> None:
        if process.wait():
            output.seek(0)
            last_lines = "".join(output.readlines()[-20:])
            raise SideError(f"{self.name} failed in {process.args!r}:\n{last_lines}")
