"""This command races the next-item model against RecTools' SASRec, on Amazon Beauty.

    python -m experiments.peers.race_sasrec --path=amazon-beauty --python=rectools/bin/python

It prints how much sooner the next-item model reaches the peer's best validation NDCG@10. Neither
side reads the items' attributes. RecTools needs NumPy 1, so the peer, sasrec.py, runs in another
Python environment.
"""

import os
import subprocess
import tempfile
from pathlib import Path

import pyarrow as pa
from absl import app, flags
from pyarrow import csv

from bst_jax import load_config, load_dataset
from experiments.peers.race import Curve, Point, race_against, use_the_cpu

_PATH = flags.DEFINE_string("path", None, "The folder of Amazon Beauty.", required=True)
_PYTHON = flags.DEFINE_string("python", None, "A Python that has RecTools.", required=True)
# The peer's logits take 93 MB a step, which glibc would otherwise map and fault in each time.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**33)}


def peer_curve(events: pa.Table) -> Curve:
    """Runs sasrec.py on these events, and returns the curve that it prints."""
    curve = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "events.csv")
        csv.write_csv(events, path)
        command = [Path(_PYTHON.value).absolute(), Path(__file__).with_name("sasrec.py"), path]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, cwd=folder, env=os.environ | KEEP_MEMORY
        ) as peer:
            for line in peer.stdout or ():
                point = Point(*map(float, line.split()))
                curve.append(point)
                print(f"Peer: {point.value:.4f} at {point.seconds:.1f} s", flush=True)
    if peer.returncode:
        raise SystemExit("The peer failed.")
    return curve


def main(_: list[str]) -> None:
    """Gives the peer our events and our split, and races against it."""
    use_the_cpu()
    options = {
        "data.path": _PATH.value,
        "data.same_time": "file_order",
        "data.columns.category": "",
    }
    config = load_config("configs/amazon.py:next_item", options)
    store = load_dataset(config).store
    columns = {"user_id": store.users, "item_id": store.items, "split": store.split_numbers}
    race_against(config, peer_curve(pa.table(columns)))


if __name__ == "__main__":
    app.run(main)
