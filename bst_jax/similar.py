"""This command writes each item's most similar items, by the vectors of a next-item model.

python -m bst_jax.similar --workdir=DIR --output=FILE [--k=10] [--items=FILE] [--details=FILE]
"""

from pathlib import Path

from absl import flags

from bst_jax import cli
from bst_jax.core.errors import UserError
from bst_jax.serving.destination import check_output
from bst_jax.serving.output import write_lists
from bst_jax.serving.saved import only_usable_advice, open_run
from bst_jax.serving.similar_items import similar_items

_WORKDIR = flags.DEFINE_string("workdir", None, "A finished run's folder.")
_OUTPUT = flags.DEFINE_string("output", None, "The .csv, .tsv or .parquet file to write.")
_K = flags.DEFINE_integer("k", 10, "Similar items for each item.")
_ITEMS = flags.DEFINE_string(
    "items", None, "A table of the items to find similar ones for. Default: all items."
)
_DETAILS = flags.DEFINE_string("details", None, "A table of items, whose columns are added.")


@only_usable_advice()  # Errors must not suggest a config key that the finished run has fixed.
def main(overrides: cli.Overrides) -> None:
    """Runs the command. `overrides` are the `--config.KEY` flags, which say how files are read."""
    if not (_WORKDIR.value and _OUTPUT.value):
        raise UserError("Give --workdir=DIR and --output=FILE.")
    output = Path(_OUTPUT.value).expanduser()
    check_output(output, {"--items": _ITEMS.value, "--details": _DETAILS.value})

    run = open_run(Path(_WORKDIR.value).expanduser(), overrides)
    items = Path(_ITEMS.value) if _ITEMS.value else None
    chunks = similar_items(run, items, _K.value, _DETAILS.value)
    count = write_lists(output, chunks, run.coder.data.features.list_separator)
    run.coder.warnings.warn()
    print(f"Wrote {count:,} pairs of items to {output}")


if __name__ == "__main__":
    cli.run_command(main)
