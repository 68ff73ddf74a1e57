"""This command writes the events that a service has observed, as a log that training reads.

python -m bst_jax.journal --state=DIR --output=FOLDER [--with_log]
"""

import shlex
from pathlib import Path

from absl import flags

from bst_jax import cli
from bst_jax.core.errors import UserError
from bst_jax.service.journal import JournalReader, StateError
from bst_jax.service.journal_log.original import original_log
from bst_jax.service.journal_log.writing import WrittenLog, write_log
from bst_jax.service.state import StateFolder
from bst_jax.serving.saved import SavedRun, open_run

_STATE = flags.DEFINE_string("state", None, "The service's state. The service may be running.")
_OUTPUT = flags.DEFINE_string("output", None, "A new or empty folder for the log's files.")
_WITH_LOG = flags.DEFINE_bool(
    "with_log", False, "Also write the rows of the run's own log, to train on both from scratch."
)


def main(overrides: cli.Overrides) -> None:
    """Runs the command. `overrides` are flags such as `--config.data.path`, for `--with_log`."""
    if not (_STATE.value and _OUTPUT.value):
        raise UserError("Give --state=DIR and --output=FOLDER.")
    if overrides and not _WITH_LOG.value:
        raise UserError(f"--config.{min(overrides)} has no use without --with_log.")
    state = StateFolder.existing(Path(_STATE.value).expanduser())
    output = Path(_OUTPUT.value).expanduser()
    if output.resolve().is_relative_to(state.path.resolve()):
        raise UserError(f"{output} lies in the state {state.path}. Give an --output outside it.")
    try:
        run = _open_snapshot(state)
        original = original_log(run, overrides) if _WITH_LOG.value else {}
        log = write_log(run, JournalReader(state.journal_path), output, original)
    except StateError as error:
        raise UserError(str(error)) from None
    _report(log)


def _open_snapshot(state: StateFolder) -> SavedRun:
    """Opens the newest snapshot. If the service replaces it meanwhile, it opens the next."""
    while True:
        folder = state.snapshot()
        try:
            return open_run(folder)
        except (UserError, OSError, ValueError):
            if state.snapshot() == folder:
                raise


def _report(log: WrittenLog) -> None:
    for path, count in log.row_counts.items():
        print(f"Wrote {count:,} rows to {path}")
    if log.unlabelled_count:
        print(f"Left out {log.unlabelled_count:,} events that never got a label.")
    settings = log.settings
    if _WITH_LOG.value:
        print("To train from scratch, add these flags to the served run's command:")
    else:
        print("To update the served run, which keeps its events, add these flags to its command:")
        settings = {"train.init_from": "RUN"} | settings
    print(shlex.join(f"--config.{key}={value}" for key, value in settings.items()))
    if not _WITH_LOG.value:
        print("RUN is that run's folder. To train from scratch, write the log with --with_log.")


if __name__ == "__main__":
    cli.run_command(main)
