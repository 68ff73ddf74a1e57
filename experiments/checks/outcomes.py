"""This check compares one model for four outcomes of KuaiRand with a separate model for each.

    python -m experiments.checks.outcomes --path=kuairand-pure --workdir=runs/outcomes

All the models read the same inputs, in which a history event's action is its click. A separate
model picks its checkpoint by its outcome, and the shared model picks it by the click.
"""

from pathlib import Path

from absl import app, flags

from bst_jax import load_config, train_and_evaluate
from bst_jax.reports.sweep_tables import with_interval
from bst_jax.reports.text_tables import markdown
from experiments.checks.predictions import Predictions, auc_gain

_PATH = flags.DEFINE_string("path", None, "The folder of KuaiRand-Pure.", required=True)
_WORKDIR = flags.DEFINE_string("workdir", None, "Finished runs in it are reused.", required=True)
_SEEDS = flags.DEFINE_integer("seeds", 3, "The number of seeds, at least 2.")

OUTCOMES = ("is_click", "long_view", "is_profile_enter", "is_like")


def train_seeds(name: str, label_keys: dict) -> list[Path]:
    """Trains a run for each seed with these config keys, and returns the runs' folders."""
    runs = [Path(_WORKDIR.value, f"{name}-{seed}") for seed in range(_SEEDS.value)]
    for seed, run in enumerate(runs):
        options = {"data.path": _PATH.value, "data.columns.action": "is_click", "seed": seed}
        train_and_evaluate(load_config("kuairand.py", options | label_keys), run)
    return runs


def main(_: list[str]) -> None:
    """Prints each outcome's test AUC under both kinds of model."""
    shared_runs = train_seeds("together", {"data.columns.labels": OUTCOMES})
    rows = []
    for outcome in OUTCOMES:
        alone = Predictions.read(train_seeds(outcome, {"data.columns.label": outcome}))
        shared = Predictions.read(shared_runs, suffix=f"_{outcome}")
        rows.append(
            {
                "Outcome": outcome,
                "Rate": f"{alone.labels_R.mean():.1%}",
                "Its own model": f"{alone.auc:.4f}",
                "One model for all": f"{shared.auc:.4f}",
                "Gain (95%)": with_interval(auc_gain([shared], [alone])),
            }
        )
    print(markdown(rows))


if __name__ == "__main__":
    app.run(main)
