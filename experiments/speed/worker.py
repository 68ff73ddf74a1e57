"""One side of the benchmark in a process of its own, so that its peak memory is its own."""

import multiprocessing
import os
import resource
import sys
import time
from dataclasses import replace
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from experiments.speed.workload import Work


class Worker:
    """`side` is "ours", or the peer: "dense" or "sparse" tables, or our "own". It starts warm."""

    def __init__(self, side: str, work: Work, folder: Path) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(theirs, side, work, folder), daemon=True
        )
        self._process.start()
        theirs.close()
        self.devices: list[str] = self._pipe.recv()  # such as ["gpu"]
        self._compile_seconds = self._pipe.recv()

    def rate(self, seconds: float) -> float:
        """Examples a second, over at least this long."""
        self._pipe.send(seconds)
        return self._pipe.recv()

    def finish(self) -> dict[str, float]:
        self._pipe.send(None)
        facts = self._pipe.recv()
        self._process.join()
        return facts | {"compile_seconds": self._compile_seconds}


def show_one_gpu() -> None:
    """Hides all GPUs but the first from the workers. The peer uses one, and JAX would use all."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    os.environ["CUDA_VISIBLE_DEVICES"] = visible.partition(",")[0]


def start_workers(work: Work, folder: Path) -> dict[str, Worker]:
    """Starts our side, and each other side that runs on the same devices."""
    ours = Worker("ours", work, folder)
    workers = {"ours": ours}
    for side in _peer_sides(work):
        peer = Worker(side, work, folder)
        if peer.devices != ours.devices:
            print(f"  The peer is left out: it runs on {peer.devices}, and we on {ours.devices}.")
            peer.finish()
            break
        workers[side] = peer
    return workers


def _peer_sides(work: Work) -> list[str]:
    """Returns the other sides of this work, of which the fastest counts."""
    if work.against:
        return ["own"]
    if not (find_spec("torch") and find_spec("torch_rechub")):
        print("  The peer is left out, since the extra `bench` is not installed.")
        return []
    if work.items > 10**6:  # Dense tables would update all 4 million rows a step.
        return ["sparse"]
    return ["dense"] if work.scoring else ["dense", "sparse"]


def _serve(pipe: Connection, side: str, work: Work, folder: Path) -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The sides may share one GPU.
    runner: Any
    if side in ("ours", "own"):
        sys.modules["torch"] = None  # type: ignore[assignment]  # Or tensorboardX loads it.
        from experiments.speed.ours import our_side

        runner = our_side(work if side == "ours" else replace(work, **work.against), folder)
    else:
        from experiments.speed.peer import Peer

        runner = Peer(work, folder, sparse=side == "sparse")
    pipe.send(runner.devices())
    first, second = (_run(runner, 0)[1] for _ in range(2))
    _run(runner, 0.5)
    pipe.send(first - second)
    while (seconds := pipe.recv()) is not None:
        examples, took = _run(runner, seconds)
        pipe.send(examples / took)
    peak = _peak_memory_gb()
    pipe.send(runner.facts() | {"peak_memory_gb": peak})


def _run(runner: Any, seconds: float) -> tuple[int, float]:
    started, examples = time.perf_counter(), 0
    while not examples or time.perf_counter() - started < seconds:
        examples += runner.advance()
    runner.wait()
    return examples, time.perf_counter() - started


def _peak_memory_gb() -> float:
    # Linux's ru_maxrss starts from the parent's peak; VmHWM does not.
    status = Path("/proc/self/status")
    if not status.exists():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9
    return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9
