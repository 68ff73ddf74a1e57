"""Runs an experiment's trials, and compares them.

python -m bst_jax.sweep --config=experiments/depth.py[:FORM] --workdir=DIR [--config.KEY=VALUE ...]
"""

from pathlib import Path

from absl import flags

from bst_jax import cli
from bst_jax.config.experiments import Experiment, load_experiment
from bst_jax.config.overrides import flatten
from bst_jax.core.errors import UserError
from bst_jax.reports import text_tables
from bst_jax.sweeps import cost, runner
from bst_jax.sweeps.planning import plan
from bst_jax.sweeps.results import write_results
from bst_jax.sweeps.shards import Shard
from bst_jax.sweeps.trial_tables import status
from bst_jax.sweeps.trials import Setting

_CONFIG = flags.DEFINE_string(
    "config", None, "An experiment: FILE.py, FILE.py:quick or FILE.py:tuned."
)
_WORKDIR = flags.DEFINE_string("workdir", None, "The sweep's folder.")
_WORKERS = flags.DEFINE_integer(
    "workers", 1, "How many trials run at a time; on a TPU, only 1.", lower_bound=1
)
_SHARD = flags.DEFINE_string("shard", "0/1", "I/N runs one of N shares; I counts from 0.")
_TUNE_ONLY = flags.DEFINE_bool("tune_only", False, "Stop after tuning, with test unscored.")
_DRY_RUN = flags.DEFINE_bool("dry_run", False, "List the trials and estimate their time.")


def main(overrides: cli.Overrides) -> int:
    if not _CONFIG.value or not _WORKDIR.value:
        raise UserError("Give --config=experiments/depth.py (or another) and --workdir=DIR.")
    experiment, workdir = load_experiment(_CONFIG.value, overrides), Path(_WORKDIR.value)
    shard, tune_only = Shard.of(_SHARD.value), _TUNE_ONLY.value
    if tune_only and not experiment.tune:
        raise UserError("--tune_only needs an experiment that tunes, such as depth.py:tuned.")
    if _DRY_RUN.value:
        _print_plan(experiment, plan(experiment, workdir), shard, tune_only)
        return 0
    settings = runner.run_shard(experiment, workdir, shard, _WORKERS.value, tune_only)
    final = [] if tune_only else shard.final_trials(settings)
    own = {trial.folder for trial in final if trial.finished}
    cost.time_responses([s for s in settings if s.trials and s.trials[0].folder in own])
    print(f"\n{write_results(experiment, settings, workdir)}\nReport: {workdir / 'report.html'}")
    failed = any(trial.failed for trial in shard.depends_on(settings))
    undecided = any(setting.tuning_tasks for setting in settings)
    return int(failed or undecided or not all(trial.finished for trial in final))


def _print_plan(
    experiment: Experiment, settings: list[Setting], shard: Shard, tune_only: bool
) -> None:
    keys = [*settings[0].values, *experiment.tune]
    keys += ["data.split.period", "seed"] if experiment.periods > 1 else ["seed"]
    own = {trial.folder for trial in shard.trials(settings)}
    rows = [
        {key: str((setting.values | flatten(trial.config)).get(key)) for key in keys}
        | {"status": status(trial).replace("missing", "to run")}
        for setting in settings
        for trial in (*setting.tuning_trials, *setting.trials)
        if trial.folder in own
    ]
    print(f"{text_tables.plain(rows) if rows else ''}\n{len(rows)} trials.", flush=True)
    if not all(setting.trials for setting in settings):
        count = experiment.periods * len(set(experiment.seeds))
        print(f"After its tuning, each setting runs {count} more.", flush=True)
    if seconds := cost.seconds_left(experiment, settings, shard, tune_only):
        print(
            f"Estimated time: {cost.in_words(seconds)} with one worker on this machine. Early "
            "stopping can shorten that, and ranking the catalogue adds to it."
        )


if __name__ == "__main__":
    cli.run_command(main)
