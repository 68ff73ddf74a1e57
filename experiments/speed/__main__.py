"""This command times our whole loop against torch-rechub's bare step, and prints a table.

    python -m experiments.speed [--batch_sizes=256,1024,4096] [--dtype=bfloat16] [--output=FILE]

The sides take turns in short rounds, so a change in the machine's load affects both. Both get one
GPU, or the CPU. The peer is left out if it is not installed, or cannot use our devices.
"""

import os
import platform
import re
import statistics
import tempfile
from dataclasses import asdict
from functools import partial
from importlib.metadata import distributions
from pathlib import Path

import jax
from absl import app, flags

from bst_jax.core.files import write_json
from bst_jax.reports import text_tables
from experiments.speed.ours import prepare
from experiments.speed.worker import show_one_gpu, start_workers
from experiments.speed.workload import Work, spread

_LIBRARIES = ("jax", "torch", "torch-rechub")
_ROUNDS = flags.DEFINE_integer("rounds", 7, "The number of timed rounds of each side.")
_SECONDS = flags.DEFINE_float("seconds", 1.5, "The minimum length of a round.")
_BATCH_SIZES = flags.DEFINE_list("batch_sizes", "64,1024,4096", "The sizes to time besides 256.")
_DTYPE = flags.DEFINE_enum("dtype", "float32", ["float32", "bfloat16"], "The compute type.")
_ONLY = flags.DEFINE_string("only", "", "Run only the rows whose title matches this pattern.")
_OUTPUT = flags.DEFINE_string("output", None, "A JSON file for every round's figures.")


def all_works(dtype: str) -> list[Work]:
    """Returns the work of each row of the table."""
    timeline = partial(Work, recipe="timeline", blocks=2, history=200)
    with_counts = partial(timeline, live_counts=True, against={"live_counts": False})
    return [
        Work("Training, 4,000 items", dtype=dtype),
        Work("Training, 4 million items", items=4_000_000, dtype=dtype),
        Work("Training, 2 blocks", blocks=2, dtype=dtype),
        Work("Training, 3 blocks", blocks=3, dtype=dtype),
        Work("Scoring 1,000 candidates", scoring=True),
        *(Work(f"Batches of {n}", batch_size=int(n), dtype=dtype) for n in _BATCH_SIZES.value),
        timeline("Timeline, training", dtype=dtype),
        timeline("Timeline, ranking", scoring=True),
        with_counts("Timeline, training with live counts", dtype=dtype),
        with_counts("Timeline, ranking with live counts", scoring=True),
        timeline("Timeline, history 1,000", history=1000, against={"history": 100}, dtype=dtype),
        Work(
            "Recommending, users/s",
            items=30_000,
            recipe="next_item",
            history=50,
            call="recommend",
            against={"recipe": "", "history": 20, "call": "rank_all"},
        ),
        *(
            Work(f"Requests/s, {call}", recipe="", call=call, against={"call": "rank_user"})
            for call in ("rank_history", "rank_table", "score_row")
        ),
    ]


def measure(work: Work, folder: Path) -> dict:
    """Times every side of one work. The fastest of the other sides is named as the peer."""
    # The log is prepared in this process, so that a worker's peak memory is that of training.
    prepare(work, folder)
    workers = start_workers(work, folder)
    rates: dict[str, list[float]] = {side: [] for side in workers}
    for _ in range(_ROUNDS.value):
        for side, worker in workers.items():
            rates[side].append(worker.rate(_SECONDS.value))

    sides = {side: worker.finish() | {"rates": rates[side]} for side, worker in workers.items()}
    other_sides = [side for side in workers if side != "ours"]
    peer = max(other_sides, key=lambda side: statistics.median(rates[side]), default=None)
    return {"work": asdict(work), "peer": peer, "sides": sides}


def matmul_share(work: Work, examples_per_second: float, peak_gflops: float) -> float:
    """Returns our rate of matrix products, as a share of the best that the machine reaches."""
    passes = 1 if work.scoring else 3  # The backward pass costs twice as much as the forward pass.
    flops_per_example = 2 * work.multiply_adds() * passes
    return examples_per_second * flops_per_example / 1e9 / peak_gflops


def table_row(result: dict, peak_gflops: float) -> dict[str, str]:
    """Returns the table's row for one result of `measure`. A cell that does not apply is empty."""
    work = Work(**result["work"])
    ours = result["sides"]["ours"]
    compile_seconds = ours["compile_seconds"] + ours.get("starting_seconds", 0)
    row = {
        "Work": work.title,
        "Ours, examples/s": spread(ours["rates"], ",.0f"),
        "Peer": "",
        "Ratio": "",
        "Matmul share": "",
        "Compile, s": f"{compile_seconds:.1f}",
        "Checkpoint, s": "",
        "Peak GB, ours / peer": f"{ours['peak_memory_gb']:.1f}",
    }
    if not work.call:
        share = matmul_share(work, statistics.median(ours["rates"]), peak_gflops)
        row["Matmul share"] = f"{share:.0%}"
    if "checkpoint_seconds" in ours:
        row["Checkpoint, s"] = f"{ours['checkpoint_seconds']:.1f}"
    if result["peer"]:
        peer = result["sides"][result["peer"]]
        rounds = zip(ours["rates"], peer["rates"], strict=True)
        ratios = [our_rate / peer_rate for our_rate, peer_rate in rounds]
        peer_rates = spread(peer["rates"], ",.1f" if work.call else ",.0f")
        row["Peer"] = f"{peer_rates} {result['peer']}"
        row["Ratio"] = spread(ratios, ".2f" if work.against else ".1f")
        row["Peak GB, ours / peer"] += f" / {peer['peak_memory_gb']:.1f}"
    return row


def main(_: list[str]) -> None:
    """Times the rows that `--only` picks, and prints the machine and the table."""
    show_one_gpu()
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for work in all_works(_DTYPE.value):
            if re.search(_ONLY.value, work.title):
                print(work.title, flush=True)
                results.append(measure(work, Path(folder)))

    sides = [side for result in results for side in result["sides"].values()]
    peak_gflops = max(side["matmul_gflops"] for side in sides)
    libraries = [package for package in distributions() if package.name in _LIBRARIES]
    machine = {
        "devices": [device.device_kind for device in jax.local_devices()],
        "processor": f"{os.cpu_count()} cores, {platform.machine()}",
        "matmul_gflops": round(peak_gflops),
        "versions": {library.name: library.version for library in libraries},
    }
    print(f"\n{machine}\nMedians, with the range over {_ROUNDS.value} rounds:\n")
    print(text_tables.markdown([table_row(result, peak_gflops) for result in results]))
    if _OUTPUT.value:
        write_json(Path(_OUTPUT.value), {"machine": machine, "results": results})


if __name__ == "__main__":
    app.run(main)
