"""Times our whole loop against torch-rechub's bare step, in alternating rounds.

python -m experiments.speed [--batch_sizes=256,1024,4096] [--dtype=bfloat16] [--output=FILE]

Both sides get one GPU, or the CPU. A peer that is missing or cannot have our devices is left out.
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
_ROUNDS = flags.DEFINE_integer("rounds", 7, "Timed rounds of each side.")
_SECONDS = flags.DEFINE_float("seconds", 1.5, "The least length of a round.")
_BATCH_SIZES = flags.DEFINE_list("batch_sizes", "64,1024,4096", "Scanned beside the table's 256.")
_DTYPE = flags.DEFINE_enum("dtype", "float32", ["float32", "bfloat16"], "Of the computation.")
_ONLY = flags.DEFINE_string("only", "", "Run only the rows whose title matches this pattern.")
_OUTPUT = flags.DEFINE_string("output", None, "A JSON file for every round's figures.")


def works(dtype: str) -> list[Work]:
    timeline = partial(Work, recipe="timeline", blocks=2, history=200)
    counted = partial(timeline, live_counts=True, against={"live_counts": False})
    return [
        Work("Training, 4,000 items", dtype=dtype),
        Work("Training, 4 million items", items=4_000_000, dtype=dtype),
        Work("Training, 2 blocks", blocks=2, dtype=dtype),
        Work("Training, 3 blocks", blocks=3, dtype=dtype),
        Work("Scoring 1,000 candidates", scoring=True),
        *(Work(f"Batches of {n}", batch_size=int(n), dtype=dtype) for n in _BATCH_SIZES.value),
        timeline("Timeline, training", dtype=dtype),
        timeline("Timeline, ranking", scoring=True),
        counted("Timeline, training with live counts", dtype=dtype),
        counted("Timeline, ranking with live counts", scoring=True),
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
    prepare(work, folder)  # Here, so that the worker's peak memory is that of training.
    workers = start_workers(work, folder)
    rates: dict[str, list[float]] = {side: [] for side in workers}
    for _ in range(_ROUNDS.value):
        for side, worker in workers.items():
            rates[side].append(worker.rate(_SECONDS.value))
    sides = {side: worker.finish() | {"rates": rates[side]} for side, worker in workers.items()}
    others = [side for side in workers if side != "ours"]
    peer = max(others, key=lambda side: statistics.median(rates[side]), default=None)
    return {"work": asdict(work), "peer": peer, "sides": sides}


def summarize(result: dict, gflops: float) -> dict[str, str]:
    work = Work(**result["work"])
    ours = result["sides"]["ours"]
    flops = 2 * work.multiply_adds() * (1 if work.scoring else 3)  # Backward costs twice forward.
    row = {
        "Work": work.title,
        "Ours, examples/s": spread(ours["rates"], ",.0f"),
        "Peer": "",
        "Ratio": "",
        "Matmul share": f"{statistics.median(ours['rates']) * flops / 1e9 / gflops:.0%}"
        * (not work.call),
        "Compile, s": f"{ours['compile_seconds'] + ours.get('starting_seconds', 0):.1f}",
        "Checkpoint, s": f"{ours['checkpoint_seconds']:.1f}"
        if "checkpoint_seconds" in ours
        else "",
        "Peak GB, ours / peer": f"{ours['peak_memory_gb']:.1f}",
    }
    if result["peer"]:
        peer = result["sides"][result["peer"]]
        ratios = [a / b for a, b in zip(ours["rates"], peer["rates"], strict=True)]
        row["Peer"] = f"{spread(peer['rates'], ',.1f' if work.call else ',.0f')} {result['peer']}"
        row["Ratio"] = spread(ratios, ".2f" if work.against else ".1f")
        row["Peak GB, ours / peer"] += f" / {peer['peak_memory_gb']:.1f}"
    return row


def main(_: list[str]) -> None:
    show_one_gpu()
    results = []
    with tempfile.TemporaryDirectory() as folder:
        for work in works(_DTYPE.value):
            if re.search(_ONLY.value, work.title):
                print(work.title, flush=True)
                results.append(measure(work, Path(folder)))
    gflops = max(side["matmul_gflops"] for r in results for side in r["sides"].values())
    machine = {
        "devices": [device.device_kind for device in jax.local_devices()],
        "processor": f"{os.cpu_count()} cores, {platform.machine()}",
        "matmul_gflops": round(gflops),
        "versions": {d.name: d.version for d in distributions() if d.name in _LIBRARIES},
    }
    print(f"\n{machine}\nMedians, with the range over {_ROUNDS.value} rounds:\n")
    print(text_tables.markdown([summarize(result, gflops) for result in results]))
    if _OUTPUT.value:
        write_json(Path(_OUTPUT.value), {"machine": machine, "results": results})


if __name__ == "__main__":
    app.run(main)
