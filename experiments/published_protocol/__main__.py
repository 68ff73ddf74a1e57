"""This command measures finished runs by the published protocol. See `__init__.py` for how.

python -m experiments.published_protocol --workdir=DIR [--config.KEY=VALUE ...] SWEEP_OR_RUN ...
"""

from pathlib import Path

from absl import flags

from bst_jax import cli
from bst_jax.core.errors import UserError
from experiments.published_protocol.measuring import PublishedProtocol
from experiments.published_protocol.runs import given_runs, train_auxiliary
from experiments.published_protocol.tables import (
    result_of_best_rule,
    results_of_seeds,
    write_results,
)

_WORKDIR = flags.DEFINE_string("workdir", None, "The folder for the auxiliary run and the results.")


def main(overrides: cli.Overrides, *folders: str) -> None:
    """Trains the auxiliary run, with the overrides, and measures the runs in these folders."""
    if not _WORKDIR.value:
        raise UserError("Give --workdir=DIR, for the auxiliary run and the results.")
    workdir = Path(_WORKDIR.value).expanduser()
    if (workdir / "sweep.json").exists():
        raise UserError(
            f"{workdir} holds a sweep, whose results would be lost. Give a new --workdir."
        )
    runs = given_runs([Path(folder).expanduser() for folder in folders])
    train_auxiliary(runs[0], overrides, workdir / "auxiliary")

    protocol = PublishedProtocol(runs[0], workdir / "auxiliary")
    measured = [protocol.measure_run(run.folder) for run in runs]
    seeds = [run.config.seed for run in runs]
    results = [
        *results_of_seeds("the model", seeds, [model for model, _ in measured]),
        *results_of_seeds("its network alone", seeds, [network for _, network in measured]),
        result_of_best_rule(protocol.measure_rules()),
    ]
    print(f"\n{write_results(results, workdir)}\nResults: {workdir}")


if __name__ == "__main__":
    cli.run_command(main, takes_arguments=True)
