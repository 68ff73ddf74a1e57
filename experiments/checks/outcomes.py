"""One model for four outcomes of KuaiRand, against a model for each.

python -m experiments.checks.outcomes --path=kuairand-pure --workdir=runs/outcomes

All the models read the same inputs: a past event's action is its click. Each outcome's own model
picks its checkpoint by that outcome, and the shared one by the click.
"""

from pathlib import Path

from absl import app, flags

from bst_jax import load_config, train_and_evaluate
from bst_jax.reports.sweep_tables import with_interval
from bst_jax.reports.text_tables import markdown
from experiments.checks.predictions import Predictions, gain

_PATH = flags.DEFINE_string("path", None, "KuaiRand-Pure.", required=True)
_WORKDIR = flags.DEFINE_string("workdir", None, "Finished runs in it are kept.", required=True)
_SEEDS = flags.DEFINE_integer("seeds", 3, "At least 2.")

OUTCOMES = ("is_click", "long_view", "is_profile_enter", "is_like")


def trained(name: str, labels: dict) -> list[Path]:
    runs = [Path(_WORKDIR.value, f"{name}-{seed}") for seed in range(_SEEDS.value)]
    for seed, run in enumerate(runs):
        options = {"data.path": _PATH.value, "data.columns.action": "is_click", "seed": seed}
        train_and_evaluate(load_config("kuairand.py", options | labels), run)
    return runs


def main(_: list[str]) -> None:
    together, rows = trained("together", {"data.columns.labels": OUTCOMES}), []
    for outcome in OUTCOMES:
        alone = Predictions.of(trained(outcome, {"data.columns.label": outcome}))
        shared = Predictions.of(together, f"_{outcome}")
        rows.append(
            {
                "Outcome": outcome,
                "Rate": f"{alone.labels_R.mean():.1%}",
                "Its own model": f"{alone.auc:.4f}",
                "One model for all": f"{shared.auc:.4f}",
                "Gain (95%)": with_interval(gain([shared], [alone])),
            }
        )
    print(markdown(rows))


if __name__ == "__main__":
    app.run(main)
