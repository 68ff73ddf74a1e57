"""The next-item model's time to the best validation NDCG@10 of RecTools' SASRec, on Beauty.

python -m experiments.peers.race_sasrec --path=amazon-beauty --python=rectools/bin/python

Neither side reads the items' attributes.
"""

import subprocess
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from absl import app, flags

from bst_jax import load_config, load_dataset
from experiments.peers.race import Curve, report

_PATH = flags.DEFINE_string("path", None, "Amazon Beauty.", required=True)
_PYTHON = flags.DEFINE_string(
    "python", None, "One with RecTools, which needs NumPy 1.", required=True
)


def main(_: list[str]) -> None:
    options = {
        "data.path": _PATH.value,
        "data.same_time": "file_order",
        "data.columns.category": "",
    }
    config, curve = load_config("configs/amazon.py:next_item", options), Curve()
    store = load_dataset(config).store
    events = pa.table({"user_id": store["user"], "item_id": store["item"], "split": store["split"]})
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(events, path := Path(folder, "events.parquet"))
        command = [
            str(Path(_PYTHON.value).absolute()),
            str(Path(__file__).with_name("sasrec.py")),
            str(path),
        ]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=folder) as peer:
            for line in peer.stdout or ():
                seconds, value = map(float, line.split())
                curve.append((seconds, value))
                print(f"Peer: {value:.4f} at {seconds:.1f} s", flush=True)
    if peer.returncode:
        raise SystemExit("The peer failed.")
    report(config, curve)


if __name__ == "__main__":
    app.run(main)
