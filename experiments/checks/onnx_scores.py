"""How far an ONNX export's scores are from `predict`'s, for each recipe trained on a real log.

python -m experiments.checks.onnx_scores --path=ml-latest-small/ratings.csv --workdir=runs/onnx

The export is called by the client that docs/export.md prints.
"""

import contextlib
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow as pa
from absl import app, flags
from pyarrow import csv

from bst_jax import load_config, train_and_evaluate
from bst_jax.reports.text_tables import markdown

_PATH = flags.DEFINE_string("path", None, "MovieLens latest-small's ratings.", required=True)
_WORKDIR = flags.DEFINE_string("workdir", None, "Finished runs in it are kept.", required=True)
_ROWS = flags.DEFINE_integer("rows", 1000, "Drawn from the log, and scored both ways.")

RECIPES = ("", "paper", "best", "timeline", "next_item")
OPTIONS = {
    "data.columns.user": "userId",
    "data.columns.item": "movieId",
    "data.columns.label": "rating",
    "data.label.threshold": 4,
    "model.candidates": 0,  # An export holds no second stage.
}


def command(module: str, *arguments: str) -> None:
    subprocess.run([sys.executable, "-m", module, *arguments], check=True)


def main(_: list[str]) -> None:
    client = re.findall(r"```python\n(.*?)```", Path("docs/export.md").read_text(), re.DOTALL)[0]
    path, workdir = Path(_PATH.value).absolute(), Path(_WORKDIR.value).absolute()
    events, past = csv.read_csv(path).to_pylist(), defaultdict(list)
    for event in events:
        past[event["userId"]].append(event)
    rows = [events[at] for at in np.random.default_rng(0).permutation(len(events))[: _ROWS.value]]
    gaps = []
    for recipe in RECIPES:
        folder = workdir / (recipe or "default")
        config = load_config(f"log.py:{recipe}", OPTIONS | {"data.path": str(path)})
        train_and_evaluate(config, folder / "run")
        with contextlib.chdir(folder):
            csv.write_csv(pa.Table.from_pylist(rows), "rows.csv")
            command("bst_jax.predict", "--workdir=run", "--input=rows.csv", "--output=scored.csv")
            shutil.rmtree("exported", ignore_errors=True)  # An export needs an empty folder.
            command("bst_jax.export", "--workdir=run", "--format=onnx", "--output=exported")
            predicted = csv.read_csv("scored.csv")["score"].to_numpy()
            names: dict = {}
            exec(client, names)
        exported = [names["score"](r, [r["movieId"]], past[r["userId"]])["score"][0] for r in rows]
        gap = np.abs(exported - predicted)
        gaps.append(
            {
                "Recipe": folder.name,
                "Largest difference": f"{gap.max():.1e}",
                "As a share of the score": f"{(gap / predicted).max():.1e}",
            }
        )
    print(markdown(gaps))


if __name__ == "__main__":
    app.run(main)
