"""This command times this checkout against an earlier commit, on real logs.

    python -m experiments.speed.release --data=FOLDER [--only=PATTERN] [--output=FILE]

The folder has a subfolder for each log that logs.py lists. The work on a missing log is skipped.
The last column is above 1 where this checkout is the faster. The commit must be 6f5a20e or later.
"""

import compileall
import re
import sys
import tempfile
import time
from pathlib import Path

from absl import app, flags

from bst_jax.reports import text_tables
from experiments.speed.checkouts import ROOT, unpack_commit
from experiments.speed.release.logs import Logs
from experiments.speed.release.plan import INTERFACE_LOGS, all_tasks
from experiments.speed.release.results import take_turns
from experiments.speed.release.sides import Side

_DATA = flags.DEFINE_string("data", None, "The folder of the logs.", required=True)
_COMMIT = flags.DEFINE_string("commit", "6f5a20e", "The commit to compare this checkout with.")
_ROUNDS = flags.DEFINE_integer("rounds", 3, "The measurements of each quick row.", lower_bound=1)
_ONLY = flags.DEFINE_string("only", "", "Run only the tasks whose name matches this pattern.")
_LOGS = flags.DEFINE_list("logs", INTERFACE_LOGS, "The logs on which every interface is timed.")
_LIST = flags.DEFINE_bool("list", False, "Print the tasks' names, and stop.")
_OUTPUT = flags.DEFINE_string("output", None, "A file for the table, renewed after each task.")


def main(_: list[str]) -> int:
    """Runs the tasks that `--only` picks. Returns the exit status, which is 1 if any failed."""
    tasks = [task for task in all_tasks(_LOGS.value) if re.search(_ONLY.value, task.name)]
    if _LIST.value:
        print("\n".join(task.name for task in tasks))
        return 0

    table: text_tables.Rows = []
    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        logs = Logs(Path(_DATA.value).expanduser().absolute(), folder / "logs")
        ours = Side("This checkout", ROOT, folder / "ours")
        earlier = Side(_COMMIT.value, unpack_commit(_COMMIT.value, folder), folder / "theirs")
        # An installation compiles the byte code, so neither side is timed doing that.
        for side in (ours, earlier):
            compileall.compile_dir(side.checkout / "bst_jax", quiet=1)

        for task in tasks:
            if missing := logs.missing_file(task.log):
                print(f"Skipped {task.name}, since there is no {missing}.", flush=True)
                continue
            start_time = time.perf_counter()
            figures = {
                side.name: task.figures(side, logs, _ROUNDS.value) for side in (ours, earlier)
            }
            rows, error = take_turns(task.subject, figures)
            print(f"\n{task.name} took {time.perf_counter() - start_time:.0f} s.")
            print(text_tables.plain(rows) if rows else "", flush=True)
            if error:
                print(error, file=sys.stderr)
                failed.append(task.name)
            table += rows
            if _OUTPUT.value and table:
                Path(_OUTPUT.value).write_text(text_tables.markdown(table) + "\n")

    if table:
        print(f"\n{text_tables.markdown(table)}")
    if failed:
        print(f"\nThese tasks failed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    app.run(main)
