"""Trains and evaluates a model.

python -m bst_jax.main --config=configs/base.py [--workdir=DIR] [--config.KEY=VALUE ...]
"""

from pathlib import Path

from absl import flags
from ml_collections import ConfigDict

from bst_jax import cli
from bst_jax.config.files import load_config, split_name
from bst_jax.families import family_of
from bst_jax.reports import request_table, text_tables
from bst_jax.reports.comparisons import standing_of
from bst_jax.reports.data_summary import data_summary
from bst_jax.reports.log_checks import log_warnings
from bst_jax.reports.run_report import delivered_model, metric_rows, ranking_section, waiting
from bst_jax.reports.verdict import verdict_on
from bst_jax.runs.building import build_trainer, load_dataset
from bst_jax.runs.folder import default_folder
from bst_jax.runs.parent import completed
from bst_jax.runs.stored import StoredRun
from bst_jax.runs.train import train_and_evaluate
from bst_jax.training import hosts

_CONFIG = flags.DEFINE_string("config", "configs/base.py", "FILE.py, or FILE.py:RECIPE.")
_WORKDIR = flags.DEFINE_string("workdir", None, "Default: runs/<config>-<hash of its settings>.")
_DRY_RUN = flags.DEFINE_bool("dry_run", False, "Print what was understood of the log, and stop.")
_COORDINATOR = flags.DEFINE_string(
    "coordinator", None, "For several hosts: the first one's HOST:PORT, or auto (Slurm, TPU pods)."
)
_NUM_PROCESSES = flags.DEFINE_integer("num_processes", None, "With --coordinator=HOST:PORT.")
_PROCESS_ID = flags.DEFINE_integer("process_id", None, "This process's number, from 0.")


def main(overrides: cli.Overrides) -> None:
    config = load_config(_CONFIG.value, overrides)
    if _DRY_RUN.value:
        return _print_understanding(config)
    if _COORDINATOR.value:
        hosts.join(_COORDINATOR.value, _NUM_PROCESSES.value, _PROCESS_ID.value)
    stem = split_name(_CONFIG.value)[0].stem
    workdir = Path(_WORKDIR.value or default_folder(stem, config)).expanduser()
    train_and_evaluate(config, workdir)
    if not hosts.is_lead():
        return
    metrics = StoredRun(workdir).metrics
    print(f"\n{text_tables.plain(metric_rows(metrics))}\n")
    for ranked in filter(None, (request_table.section(metrics), ranking_section(metrics))):
        print(f"{text_tables.plain(ranked['rows'])}\n{ranked['scope']}\n")
    verdict = verdict_on(standing_of(metrics))
    print(f"Should we ship this? {verdict.answer}", *verdict.findings)
    print(f"Validation chose step {metrics['best_step']:,} of {metrics['steps']:,}.")
    print(*filter(None, (waiting(metrics), delivered_model(metrics))), sep="\n")
    print(f"Results: {workdir}\nReport:  {workdir / 'report.html'}")


def _print_understanding(config: ConfigDict) -> None:
    dataset = load_dataset(config := completed(config))
    build_trainer(config, dataset)  # It refuses a model or an optimizer that cannot work.
    for title, rows in data_summary(dataset).items():
        print(f"\n{title}\n{text_tables.plain(rows)}")
    print("" if dataset.store.schema.dropped else "\nNo row was dropped.")
    for warning in family_of(config).key_warnings() + log_warnings(dataset):
        print(f"Warning: {warning}")


if __name__ == "__main__":
    cli.run_command(main)
