"""This module runs each side of the benchmark in a separate process.

That keeps the sides' peak memory apart. A side has one of these names, which the table prints:

    "ours"      bst_jax
    "dense"     the peer, with dense gradients for its embedding tables
    "sparse"    the peer, with sparse gradients for them
    "own"       bst_jax again, with the changes that `Work.against` gives
"""

import multiprocessing
import os
import resource
import sys
import time
from dataclasses import replace
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path

from experiments.speed.workload import Runner, Work


class Worker:
    """A `Worker` is the handle of one side's process, which runs `_serve`."""

    def __init__(self, side: str, work: Work, folder: Path) -> None:
        """Starts the process, and waits until it has compiled and warmed up."""
        context = multiprocessing.get_context("spawn")
        self._pipe, child_pipe = context.Pipe()
        self._process = context.Process(
            target=_serve, args=(child_pipe, side, work, folder), daemon=True
        )
        self._process.start()
        child_pipe.close()
        self.devices: list[str] = self._pipe.recv()  # such as ["gpu"]
        self._compile_seconds = self._pipe.recv()

    def rate(self, seconds: float) -> float:
        """Runs one round of at least this length, and returns its examples per second."""
        self._pipe.send(seconds)
        return self._pipe.recv()

    def finish(self) -> dict[str, float]:
        """Ends the process, and returns its other measurements, such as its peak memory."""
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
    """Returns the sides that ours is compared with. The fastest of them is reported."""
    if work.against:
        return ["own"]
    if not (find_spec("torch") and find_spec("torch_rechub")):
        print("  The peer is left out, since the extra `bench` is not installed.")
        return []
    if work.items > 10**6:  # Dense tables would update all 4 million rows a step.
        return ["sparse"]
    return ["dense"] if work.scoring else ["dense", "sparse"]


def _serve(pipe: Connection, side: str, work: Work, folder: Path) -> None:
    """Runs in the worker's process, and answers its `Worker`.

    It sends its devices and its compile time. It then answers each number of seconds with the rate
    of a round of that length. It answers None with its other measurements, and ends.
    """
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The sides may share one GPU.
    runner = _build_runner(side, work, folder)
    pipe.send(runner.devices())

    # Only the first call compiles, so its extra time is the compile time.
    _, first_seconds = _run_for(runner, 0)
    _, second_seconds = _run_for(runner, 0)
    _run_for(runner, 0.5)  # This warms up.
    pipe.send(first_seconds - second_seconds)

    for min_seconds in iter(pipe.recv, None):
        examples, seconds = _run_for(runner, min_seconds)
        pipe.send(examples / seconds)

    peak_memory_gb = _peak_memory_gb()  # It is read first, since `facts` allocates memory.
    pipe.send(runner.facts() | {"peak_memory_gb": peak_memory_gb})


def _build_runner(side: str, work: Work, folder: Path) -> Runner:
    """Returns the side's runner. The imports are here, so that only the peer loads PyTorch."""
    if side in ("dense", "sparse"):
        from experiments.speed.peer import Peer

        return Peer(work, folder, sparse=side == "sparse")

    # Otherwise tensorboardX would import PyTorch, which would count toward our memory.
    sys.modules["torch"] = None  # type: ignore[assignment]
    from experiments.speed.ours import our_side

    if side == "own":
        work = replace(work, **work.against)
    return our_side(work, folder)


def _run_for(runner: Runner, min_seconds: float) -> tuple[float, float]:
    """Advances at least once and for at least this long. Returns the examples and the seconds."""
    start_time = time.perf_counter()
    examples = 0.0
    while not examples or time.perf_counter() - start_time < min_seconds:
        examples += runner.advance()
    runner.wait()
    return examples, time.perf_counter() - start_time


def _peak_memory_gb() -> float:
    """Returns the peak resident memory of this process."""
    # Linux's ru_maxrss starts from the parent's peak, and its VmHWM does not.
    status = Path("/proc/self/status")
    if not status.exists():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9
    kibibytes = int(status.read_text().split("VmHWM:")[1].split()[0])
    return kibibytes * 1024 / 1e9
