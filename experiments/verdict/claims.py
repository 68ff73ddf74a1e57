"""This module states the paper's claims as pairs of models, and measures a pair on a log."""

import csv
from pathlib import Path
from typing import NamedTuple

from bst_jax.config.experiments import load_experiment
from bst_jax.evaluation.pairing import paired_runs
from bst_jax.evaluation.statistics import Difference

# These are the logs' names in the results' folders, with their titles.
LOGS = {"kuairand": "KuaiRand", "movielens": "ML-100K", "ml1m": "ML-1M"}
POOLED = "Pooled"  # the title of the mean over all the logs


class Pair(NamedTuple):
    """A `Pair` is two groups of one experiment, of which the paper has `worse` below `better`."""

    title: str
    experiment: str  # the name of a file in experiments/
    worse: str
    better: str

    @property
    def papers_gap(self) -> float:
        """This is the paper's AUC of `worse` minus that of `better`, so it is negative."""
        aucs = load_experiment(self.experiment, {}).paper_auc
        return aucs[self.worse] - aucs[self.better]


# A claim holds if, in each of its pairs, `worse` is indeed worse.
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
Differences = dict[Pair, dict[str, Difference]]  # by pair, and then by the log's title


def difference_on(log: str, pair: Pair, results: Path, workdir: Path) -> Difference | None:
    """Returns the test AUC of `pair.worse` minus that of `pair.better`, on one log.

    It compares the trials that the sweep's table under `results` lists. It returns None if there
    is no such table, or if `workdir` lacks any of those trials.
    """
    table = results / f"{pair.experiment}-{log}-tuned" / "results.csv"
    if not table.exists():
        return None

    folders: dict[str, dict[str, list[Path]]] = {}  # by group, then by period, then by seed
    with table.open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            folder = workdir / f"{log}-tuned" / row["folder"]
            if not (folder / "metrics.json").exists():
                return None
            by_period = folders.setdefault(row["group"], {})
            by_period.setdefault(row["period"], []).append(folder)
    worse_runs = list(folders[pair.worse].values())
    better_runs = list(folders[pair.better].values())
    return paired_runs(worse_runs, better_runs, "auc")
