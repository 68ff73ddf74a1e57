"""This command trains an experiment's trials, and compares them.

python -m bst_jax.sweep --config=experiments/depth.py[:FORM] --workdir=DIR [--config.KEY=VALUE ...]
"""

from pathlib import Path

from absl import flags

from bst_jax import cli
from bst_jax.config.experiments import Experiment, load_experiment
from bst_jax.config.overrides import flatten
from bst_jax.core.errors import UserError
from bst_jax.reports import text_tables
from bst_jax.sweeps import estimate, response_time, runner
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
    """Runs the command. Returns the exit status, which is 1 unless all the shard's work is done."""
    if not _CONFIG.value or not _WORKDIR.value:
        raise UserError("Give --config=experiments/depth.py (or another) and --workdir=DIR.")
    experiment = load_experiment(_CONFIG.value, overrides)
    workdir = Path(_WORKDIR.value).expanduser()
    shard = Shard.of(_SHARD.value)
    tune_only = _TUNE_ONLY.value
    if tune_only and not experiment.tune:
        raise UserError("--tune_only needs an experiment that tunes, such as depth.py:tuned.")
    if _DRY_RUN.value:
        _print_plan(experiment, plan(experiment, workdir), shard, tune_only)
        return 0

    settings = runner.run_shard(experiment, workdir, shard, _WORKERS.value, tune_only)

    # Each setting's response is timed once, by the shard that has the setting's first trial.
    final_trials = [] if tune_only else shard.final_trials(settings)
    finished_folders = {trial.folder for trial in final_trials if trial.finished}
    settings_to_time = [
        setting
        for setting in settings
        if setting.trials and setting.trials[0].folder in finished_folders
    ]
    response_time.time_responses(settings_to_time)

    summary = write_results(experiment, settings, workdir)
    print(f"\n{summary}\nReport: {workdir / 'report.html'}")

    any_failed = any(trial.failed for trial in shard.required_trials(settings))
    still_tuning = any(setting.tuning_tasks for setting in settings)
    any_unfinished = not all(trial.finished for trial in final_trials)
    return 1 if any_failed or still_tuning or any_unfinished else 0


def _print_plan(
    experiment: Experiment, settings: list[Setting], shard: Shard, tune_only: bool
) -> None:
    """Prints the shard's trials with their status, and an estimate of the time that they need."""
    rows = _plan_rows(experiment, settings, shard)
    table = text_tables.plain(rows) if rows else ""
    print(f"{table}\n{len(rows)} trials.", flush=True)  # The estimate takes a while.
    if not all(setting.trials for setting in settings):
        num_final_trials = experiment.periods * len(set(experiment.seeds))
        print(f"After its tuning, each setting runs {num_final_trials} more.", flush=True)

    if seconds := estimate.seconds_left(experiment, settings, shard, tune_only):
        print(
            f"Estimated time: {estimate.format_duration(seconds)} with one worker on this machine. "
            "Early stopping can shorten that. Ranking the catalogue and a replay add to it."
        )


def _plan_rows(
    experiment: Experiment, settings: list[Setting], shard: Shard
) -> list[dict[str, str]]:
    """Returns a row for each of the shard's trials, with the keys that tell it from the others."""
    columns = [*settings[0].values, *experiment.tune]
    if experiment.periods > 1:
        columns.append("data.split.period")
    columns.append("seed")

    shard_folders = {trial.folder for trial in shard.trials(settings)}
    rows = []
    for setting in settings:
        for trial in (*setting.tuning_trials, *setting.trials):
            if trial.folder in shard_folders:
                keys = setting.values | flatten(trial.config)
                row = {column: str(keys.get(column)) for column in columns}
                row["status"] = status(trial).replace("missing", "to run")
                rows.append(row)
    return rows


if __name__ == "__main__":
    cli.run_command(main)
