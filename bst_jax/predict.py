"""This command scores a file of rows with a finished run, and writes them with a `score` column.

python -m bst_jax.predict --workdir=DIR --input=FILE --output=FILE [--history=FILE]
"""

from pathlib import Path

from absl import flags

from bst_jax import cli
from bst_jax.core.errors import UserError
from bst_jax.serving.destination import check_output
from bst_jax.serving.output import write_scored
from bst_jax.serving.saved import only_usable_advice, open_run
from bst_jax.serving.streaming import open_rows, scored_chunks

_WORKDIR = flags.DEFINE_string("workdir", None, "A finished run's folder.")
_INPUT = flags.DEFINE_string("input", None, "The rows to score, in any format that training reads.")
_OUTPUT = flags.DEFINE_string("output", None, "The .csv, .tsv or .parquet file to write.")
_HISTORY = flags.DEFINE_string(
    "history", None, "A log to take the users' histories from. Default: the run's own."
)


@only_usable_advice()  # Errors must not suggest a config key that the finished run has fixed.
def main(overrides: cli.Overrides) -> None:
    """Runs the command. `overrides` are the `--config.KEY` flags, which say how files are read."""
    if not (_WORKDIR.value and _INPUT.value and _OUTPUT.value):
        raise UserError("Give --workdir=DIR, --input=FILE and --output=FILE.")
    output = Path(_OUTPUT.value).expanduser()
    check_output(output, {"--input": _INPUT.value, "--history": _HISTORY.value})

    run = open_run(Path(_WORKDIR.value).expanduser(), overrides)
    list_separator = run.config.data.features.list_separator
    with open_rows(run, _INPUT.value, _HISTORY.value, "--input", "--history") as (rows, history):
        chunks = scored_chunks(run, rows, history, is_command=True)
        write_scored(output, rows.schema(), chunks, list_separator, run.coder.store.outcomes)
    run.coder.warnings.warn()
    print(f"Wrote {rows.count:,} rows to {output}")


if __name__ == "__main__":
    cli.run_command(main)
