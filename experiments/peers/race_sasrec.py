"""The next-item model's time to the best validation NDCG@10 of RecTools' SASRec, on Beauty.

python -m experiments.peers.race_sasrec --path=amazon-beauty --python=rectools/bin/python

Neither side reads the items' attributes.
"""

import os
import subprocess
import tempfile
from pathlib import Path

import pyarrow as pa
from absl import app, flags
from pyarrow import csv

from bst_jax import load_config, load_dataset
from experiments.peers.race import Curve, report, use_the_cpu

_PATH = flags.DEFINE_string("path", None, "Amazon Beauty.", required=True)
_PYTHON = flags.DEFINE_string(
    "python", None, "One with RecTools, which needs NumPy 1.", required=True
)
# The peer's logits take 93 MB a step, which glibc would otherwise map and fault in each time.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**33)}


def main(_: list[str]) -> None:
    use_the_cpu()
    options = {
        "data.path": _PATH.value,
        "data.same_time": "file_order",
        "data.columns.category": "",
    }
    config, curve = load_config("configs/amazon.py:next_item", options), Curve()
    store = load_dataset(config).store
    events = pa.table(
        {"user_id": store.users, "item_id": store.items, "split": store.split_numbers}
    )
    with tempfile.TemporaryDirectory() as folder:
        csv.write_csv(events, path := Path(folder, "events.csv"))
        command = [
            str(Path(_PYTHON.value).absolute()),
            str(Path(__file__).with_name("sasrec.py")),
            str(path),
        ]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, cwd=folder, env=os.environ | KEEP_MEMORY
        ) as peer:
            for line in peer.stdout or ():
                seconds, value = map(float, line.split())
                curve.append((seconds, value))
                print(f"Peer: {value:.4f} at {seconds:.1f} s", flush=True)
    if peer.returncode:
        raise SystemExit("The peer failed.")
    report(config, curve)


if __name__ == "__main__":
    app.run(main)
