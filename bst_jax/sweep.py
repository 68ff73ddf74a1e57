"""Runs an experiment's trials, and compares them.

python -m bst_jax.sweep --config=experiments/depth.py[:FORM] --workdir=DIR [--config.KEY=VALUE ...]
"""

from pathlib import Path

from absl import flags

from bst_jax import cli
from bst_jax.analysis import text_tables
from bst_jax.config.experiments import Experiment, load_experiment
from bst_jax.config.overrides import flatten
from bst_jax.errors import UserError
from bst_jax.sweeps import response, runner
from bst_jax.sweeps.results import write_results
from bst_jax.sweeps.trials import Setting, plan, shard_of

_CONFIG = flags.DEFINE_string(
    "config", None, "An experiment: FILE.py, FILE.py:quick or FILE.py:tuned."
)
_WORKDIR = flags.DEFINE_string("workdir", None, "The sweep's folder.")
_SHARD = flags.DEFINE_string("shard", "0/1", "I/N runs one of N shares; I counts from 0.")
_DRY_RUN = flags.DEFINE_bool("dry_run", False, "List the trials, and run none.")


def main(overrides: cli.Overrides) -> int:
    if not _CONFIG.value or not _WORKDIR.value:
        raise UserError("Give --config=experiments/depth.py (or another) and --workdir=DIR.")
    experiment, workdir = load_experiment(_CONFIG.value, overrides), Path(_WORKDIR.value)
    if _DRY_RUN.value:
        print(_listing(experiment, plan(experiment, workdir)))
        return 0
    settings, failures = runner.run_shard(experiment, workdir, _SHARD.value)
    own = {trial.folder for trial in shard_of(settings, _SHARD.value) if trial.finished}
    response.time_missing([s for s in settings if s.trials and s.trials[0].folder in own])
    print(f"\n{write_results(experiment, settings, workdir)}\nReport: {workdir / 'report.html'}")
    return 1 if failures else 0


def _listing(experiment: Experiment, settings: list[Setting]) -> str:
    keys = [
        *settings[0].values,
        *experiment.tune,
        *["data.split.period"] * (experiment.periods > 1),
    ]
    rows = [
        {key: str(flatten(trial.config).get(key)) for key in (*keys, "seed")}
        | {"status": "finished" if trial.finished else "to run"}
        for trial in shard_of(settings, _SHARD.value)
    ]
    listing = f"{text_tables.plain(rows) if rows else ''}\n{len(rows)} trials."
    if not all(setting.trials for setting in settings):
        count = experiment.periods * len(set(experiment.seeds))
        listing += f" After its tuning, each setting runs {count} more."
    return listing


if __name__ == "__main__":
    cli.run_command(main)
