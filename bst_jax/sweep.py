"""Runs an experiment's trials, and compares them.

python -m bst_jax.sweep --config=experiments/depth.py[:quick] --workdir=DIR [--config.KEY=VALUE ...]
"""

from pathlib import Path

from absl import flags

from bst_jax import cli
from bst_jax.analysis import text_tables
from bst_jax.config.experiments import load_experiment
from bst_jax.errors import UserError
from bst_jax.sweeps import response, runner
from bst_jax.sweeps.results import write_results
from bst_jax.sweeps.trials import Setting, plan, shard_of

_CONFIG = flags.DEFINE_string("config", None, "An experiment: FILE.py, or FILE.py:quick.")
_WORKDIR = flags.DEFINE_string("workdir", None, "The sweep's folder.")
_SHARD = flags.DEFINE_string("shard", "0/1", "I/N runs one of N shares; I counts from 0.")
_DRY_RUN = flags.DEFINE_bool("dry_run", False, "List the trials, and run none.")


def main(overrides: cli.Overrides) -> int:
    if not _CONFIG.value or not _WORKDIR.value:
        raise UserError("Give --config=experiments/depth.py (or another) and --workdir=DIR.")
    experiment, workdir = load_experiment(_CONFIG.value, overrides), Path(_WORKDIR.value)
    settings = plan(experiment, workdir)
    trials = shard_of(settings, _SHARD.value)
    folders = {trial.folder for trial in trials}
    if _DRY_RUN.value:
        print(_listing(settings, folders))
        return 0
    runner.claim(workdir, experiment)
    failures = runner.run_missing(trials)
    firsts = ((setting, setting.trials[0]) for setting in settings)
    response.time_missing([s for s, first in firsts if first.finished and first.folder in folders])
    print(f"\n{write_results(experiment, settings, workdir)}\nReport: {workdir / 'report.html'}")
    return 1 if failures else 0


def _listing(settings: list[Setting], folders: set[Path]) -> str:
    rows = [
        {key: str(value) for key, value in setting.values.items()}
        | {"seed": str(trial.config.seed), "status": "finished" if trial.finished else "to run"}
        for setting in settings
        for trial in setting.trials
        if trial.folder in folders
    ]
    return f"{text_tables.plain(rows) if rows else ''}\n{len(rows)} trials."


if __name__ == "__main__":
    cli.run_command(main)
