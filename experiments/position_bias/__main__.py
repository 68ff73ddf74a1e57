"""This command checks whether a run undoes position bias, and estimates its click lift rightly.

    python -m experiments.position_bias --path=ranklens --workdir=runs/position_bias --seeds=5

Each simulated site of simulation.py writes a log for each seed, and a run trains on it. The model
that the run delivers then ranks the lists of other users, and is judged by their real likes. The
true lift is that of these other users, while the run estimates it on its test rows.
"""

import json
from pathlib import Path

import numpy as np
from absl import app, flags

from bst_jax import load_config, load_run, train_and_evaluate
from bst_jax.reports.text_tables import markdown
from experiments.position_bias import judging
from experiments.position_bias.simulation import LIST_LENGTH, SITES, Lists, read_lists, simulate

_PATH = flags.DEFINE_string("path", None, "The folder of RankLens.", required=True)
_WORKDIR = flags.DEFINE_string("workdir", None, "Finished runs in it are reused.", required=True)
_SITES = flags.DEFINE_list("sites", [*SITES], "The simulated sites.")
_SEEDS = flags.DEFINE_integer("seeds", 5, "The number of logs of each site.")
_KEYS = flags.DEFINE_string("keys", "{}", "Config keys to change, as JSON. Use a new --workdir.")

CHECKED_POSITIONS = np.array([2, 5, 10])  # The attention is checked at these. The top is 1.
FILM_FEATURES = (
    "genres:multi",
    "popularity:numeric",
    "vote_avg:numeric",
    "vote_count:numeric",
    "release_year:numeric",
)
_PROBED_LISTS = 20  # the number of lists from whose scores the model's attention is read


def measure(lists: Lists, name: str, seed: int, folder: Path) -> dict:
    """Trains on one simulated log, and returns what the run reports together with the truth."""
    site = SITES[name]
    simulated = simulate(lists, site, seed)
    keys = {
        "seed": seed,
        "data.items_path": str(Path(_PATH.value, "items.parquet")),
        "data.features.item": FILM_FEATURES,
    }
    config = load_config("log.py:timeline", keys | json.loads(_KEYS.value))
    events = simulated.logged.table(simulated.logged_clicks)
    metrics = train_and_evaluate(config, folder, events=events)
    reported = metrics["test"]["requests"]

    model = load_run(folder)
    judged = simulated.judged
    served = judging.served_scores(model, simulated)
    # The lists are in the old ranker's order, so scores that fall with the position reproduce it.
    old_scores = np.broadcast_to(-np.arange(LIST_LENGTH), served.shape)
    attention = judging.scored_attention(model, judged.select(np.arange(_PROBED_LISTS)))
    attention_errors = attention / site.attention - 1
    return {
        "true_auc": judging.true_auc(judged, served),
        "old_auc": judging.true_auc(judged, old_scores),
        "rule_auc": judging.true_auc(judged, judging.rule_scores(simulated, site.attention)),
        "attention_errors": attention_errors[CHECKED_POSITIONS - 1].tolist(),
        "true_lift": judging.true_lift(judged, served, site.attention),
        "click_lift": reported.get("click_lift"),
        "interval": reported["intervals"].get("click_lift"),
    }


def table_row(name: str, runs: list[dict]) -> dict[str, str]:
    """Returns a site's row of the table, from what `measure` returned for each of its seeds."""

    def mean(key: str) -> float:
        return float(np.mean([run[key] for run in runs]))

    errors = np.abs([run["attention_errors"] for run in runs])
    row = {
        "Site": name,
        "Logs": str(len(runs)),
        "True AUC of the old order": f"{mean('old_auc'):.3f}",
        "Of the rule": f"{mean('rule_auc'):.3f}",
        "Of the model": f"{mean('true_auc'):.3f}",
        "Error of the attention: mean, worst": f"{errors.mean():.1%}, {errors.max():.1%}",
        "True lift": f"{mean('true_lift'):+z.1%}",
        "Estimated": "no figure",
        "Intervals that hold it": "",
    }

    # A run gives no estimate of the lift if its log cannot support one.
    estimated = [run for run in runs if run["interval"]]
    if estimated:
        low, high = np.transpose([run["interval"] for run in estimated])
        truth = np.array([run["true_lift"] for run in estimated])
        mean_lift = np.mean([run["click_lift"] for run in estimated])
        row["Estimated"] = f"{mean_lift:+z.1%} ± {np.mean(high - low) / 2:.1%}"
        holds = (low <= truth) & (truth <= high)
        row["Intervals that hold it"] = f"{holds.sum()} of {len(holds)}"
    return row


def main(_: list[str]) -> None:
    """Prints a row for each site. Each measurement is saved, so a repeat does not redo it."""
    lists = read_lists(Path(_PATH.value))
    rows = []
    for name in _SITES.value:
        runs = []
        for seed in range(_SEEDS.value):
            folder = Path(_WORKDIR.value, f"{name}-{seed}")
            record = folder.with_suffix(".json")
            if not record.exists():
                record.write_text(json.dumps(measure(lists, name, seed, folder)))
            runs.append(json.loads(record.read_text()))
        rows.append(table_row(name, runs))
    print(markdown(rows))


if __name__ == "__main__":
    app.run(main)
