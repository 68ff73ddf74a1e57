"""What the paper claims, and our differences on each log."""

import csv
from pathlib import Path
from typing import NamedTuple

from bst_jax.config.experiments import load_experiment
from bst_jax.evaluation.pairing import paired_runs
from bst_jax.evaluation.statistics import Difference

LOGS = {"kuairand": "KuaiRand", "movielens": "ML-100K", "ml1m": "ML-1M"}
POOLED = "Pooled"


class Pair(NamedTuple):
    """Two groups of one experiment. The paper has `worse` below `better`."""

    title: str
    experiment: str
    worse: str
    better: str

    @property
    def papers_gap(self) -> float:
        aucs = load_experiment(self.experiment, {}).paper_auc
        return aucs[self.worse] - aucs[self.better]


CLAIMS = {
    "One block is best": (
        Pair("2 blocks less 1", "depth", "num_blocks=2", "num_blocks=1"),
        Pair("3 blocks less 1", "baselines", "BST, 3 blocks", "BST, 1 block"),
    ),
    "BST > DIN > WDL(+Seq) > WDL": (
        Pair("DIN less BST", "baselines", "DIN", "BST, 1 block"),
        Pair("WDL(+Seq) less DIN", "baselines", "WDL(+Seq)", "DIN"),
        Pair("WDL less WDL(+Seq)", "baselines", "WDL", "WDL(+Seq)"),
    ),
}
PAIRS = [pair for pairs in CLAIMS.values() for pair in pairs]
Differences = dict[Pair, dict[str, Difference]]  # by the log's title


def difference_on(log: str, pair: Pair, results: Path, workdir: Path) -> Difference | None:
    """Of the trials that the sweep's table lists, if `workdir` has them all."""
    table = results / f"{pair.experiment}-{log}-tuned" / "results.csv"
    if not table.exists():
        return None
    groups: dict[str, dict[str, list[Path]]] = {}
    with table.open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            folder = workdir / f"{log}-tuned" / row["folder"]
            if not (folder / "metrics.json").exists():
                return None
            groups.setdefault(row["group"], {}).setdefault(row["period"], []).append(folder)
    worse, better = (list(groups[name].values()) for name in (pair.worse, pair.better))
    return paired_runs(worse, better, "auc")
