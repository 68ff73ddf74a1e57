"""What the paper claims, and our differences on each log."""

import csv
from pathlib import Path
from typing import NamedTuple

from bst_jax.analysis.pairing import paired_runs
from bst_jax.analysis.statistics import Difference
from bst_jax.config.experiments import load_experiment

LOGS = {"kuairand": "KuaiRand", "movielens": "ML-100K", "ml1m": "ML-1M"}
POOLED = "Pooled"
ONE, TWO, THREE = "BST, 1 block", "BST, 2 blocks", "BST, 3 blocks"
_DEPTHS = {"num_blocks=1": ONE, "num_blocks=2": TWO}


class Pair(NamedTuple):
    """The paper has `worse` below `better`."""

    title: str
    worse: str
    better: str

    @property
    def papers_gap(self) -> float:
        aucs = load_experiment("baselines", {}).paper_auc
        return aucs[self.worse] - aucs[self.better]


CLAIMS = {
    "One block is best": (Pair("2 blocks less 1", TWO, ONE), Pair("3 blocks less 1", THREE, ONE)),
    "BST > DIN > WDL(+Seq) > WDL": (
        Pair("DIN less BST", "DIN", ONE),
        Pair("WDL(+Seq) less DIN", "WDL(+Seq)", "DIN"),
        Pair("WDL less WDL(+Seq)", "WDL", "WDL(+Seq)"),
    ),
}
PAIRS = [pair for pairs in CLAIMS.values() for pair in pairs]
Differences = dict[Pair, dict[str, Difference]]  # by the log's title


def differences_on(log: str, results: Path, workdir: Path) -> dict[Pair, Difference]:
    """Of the pairs whose trials have all finished, on every seed that both models have."""
    folders, found = _finished_trials(log, results, workdir / f"{log}-tuned"), {}
    for pair in PAIRS:
        if pair.worse in folders and pair.better in folders:
            sides = folders[pair.worse], folders[pair.better]
            places = sides[0].keys() & sides[1].keys()
            periods, seeds = (sorted(set(own)) for own in zip(*places, strict=True))
            worse, better = ([[side[p, s] for s in seeds] for p in periods] for side in sides)
            found[pair] = paired_runs(worse, better, "auc")
    return found


def _finished_trials(log: str, results: Path, sweep: Path) -> dict[str, dict[tuple, Path]]:
    """By model, and then by period and seed."""
    folders: dict[str, dict[tuple, Path]] = {}
    for table in results.glob(f"*-{log}-tuned/results.csv"):
        with table.open(encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
        if all((sweep / row["folder"] / "metrics.json").exists() for row in rows):
            for row in rows:
                own = folders.setdefault(_DEPTHS.get(row["group"], row["group"]), {})
                own[int(row["period"]), int(row["seed"])] = sweep / row["folder"]
    return folders
