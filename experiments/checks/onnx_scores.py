"""This check measures how far an ONNX export's scores are from those of `bst_jax.predict`.

    python -m experiments.checks.onnx_scores --path=ml-latest-small/ratings.csv --workdir=runs/onnx

It trains each recipe on a real log, and scores the same rows both ways. It calls the export with
the example client in docs/export.md, so run it from the repository's root.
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
_WORKDIR = flags.DEFINE_string("workdir", None, "Finished runs in it are reused.", required=True)
_ROWS = flags.DEFINE_integer("rows", 1000, "The number of the log's rows to score both ways.")

RECIPES = ("", "paper", "best", "timeline", "next_item")
OPTIONS = {
    "data.columns.user": "userId",
    "data.columns.item": "movieId",
    "data.columns.label": "rating",
    "data.label.threshold": 4,
}


def run_command(module: str, *arguments: str) -> None:
    """Runs `python -m module`, and raises if it fails."""
    subprocess.run([sys.executable, "-m", module, *arguments], check=True)


def documented_client() -> str:
    """Returns the first Python example of docs/export.md, which defines the function `score`."""
    page = Path("docs/export.md").read_text()
    return re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0]


def predicted_scores(folder: Path, rows: list[dict]) -> np.ndarray:
    """Returns the scores that `bst_jax.predict` gives these rows, with the run in `folder`."""
    with contextlib.chdir(folder):
        csv.write_csv(pa.Table.from_pylist(rows), "rows.csv")
        run_command("bst_jax.predict", "--workdir=run", "--input=rows.csv", "--output=scored.csv")
        return csv.read_csv("scored.csv")["score"].to_numpy()


def exported_scores(folder: Path, rows: list[dict], histories: dict[int, list[dict]]) -> np.ndarray:
    """Exports the run in `folder`, and returns the scores that the client gives these rows."""
    client_code = documented_client()
    client: dict = {}
    with contextlib.chdir(folder):
        shutil.rmtree("exported", ignore_errors=True)  # An export needs an empty folder.
        run_command("bst_jax.export", "--workdir=run", "--format=onnx", "--output=exported")
        exec(client_code, client)

    scores = []
    for row in rows:
        outputs = client["score"](row, [row["movieId"]], histories[row["userId"]])
        scores.append(outputs["score"][0])
    return np.array(scores)


def main(_: list[str]) -> None:
    """Prints the largest difference for each recipe."""
    path = Path(_PATH.value).absolute()
    workdir = Path(_WORKDIR.value).absolute()
    events = csv.read_csv(path).to_pylist()
    histories = defaultdict(list)
    for event in events:
        histories[event["userId"]].append(event)
    sample = np.random.default_rng(0).permutation(len(events))[: _ROWS.value]
    rows = [events[index] for index in sample]

    table = []
    for recipe in RECIPES:
        folder = workdir / (recipe or "default")
        config = load_config(f"log.py:{recipe}", OPTIONS | {"data.path": str(path)})
        train_and_evaluate(config, folder / "run")
        predicted = predicted_scores(folder, rows)
        errors = np.abs(exported_scores(folder, rows, histories) - predicted)
        table.append(
            {
                "Recipe": folder.name,
                "Largest difference": f"{errors.max():.1e}",
                "As a share of the score": f"{(errors / predicted).max():.1e}",
            }
        )
    print(markdown(table))


if __name__ == "__main__":
    app.run(main)
