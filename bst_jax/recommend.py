"""This command writes each user's best items of the whole catalogue.

python -m bst_jax.recommend --workdir=DIR --output=FILE [--k=10] [--users=FILE] [--history=FILE]
"""

from pathlib import Path

from absl import flags

from bst_jax import cli
from bst_jax.core.errors import UserError
from bst_jax.serving.destination import check_output
from bst_jax.serving.excluded import path_or_ids
from bst_jax.serving.output import write_lists
from bst_jax.serving.recommending import RecommendOptions, recommendations
from bst_jax.serving.saved import only_usable_advice, open_run

_WORKDIR = flags.DEFINE_string("workdir", None, "A finished run's folder.")
_OUTPUT = flags.DEFINE_string("output", None, "The .csv, .tsv or .parquet file to write.")
_K = flags.DEFINE_integer("k", 10, "The length of each user's list.")
_TIME = flags.DEFINE_string(
    "time", None, "The time that the lists are for. Default: just after each user's last event."
)
_USERS = flags.DEFINE_string("users", None, "A table of users. Default: everyone with events.")
_HISTORY = flags.DEFINE_string(
    "history", None, "A log to take the users' histories from. Default: the run's own."
)
_SEEN = flags.DEFINE_enum(
    "seen",
    None,
    ["include", "exclude"],
    "Whether a list may hold items that its user has had. Default: as the run's data.seen says.",
)
_ITEMS = flags.DEFINE_string(
    "items", None, "A table of the allowed items. Default: all in the run's log."
)
_RERANK = flags.DEFINE_string(
    "rerank", None, "The folder of a second run, which reorders the best items."
)
_CANDIDATES = flags.DEFINE_integer("candidates", 100, "How many items --rerank gets for a user.")
_EXCLUDE = flags.DEFINE_string(
    "exclude",
    None,
    "Items to leave out. Give ids as A,B or a table of items to leave them out for everyone, or a "
    "table with a user column and an item column to leave them out for single users.",
)
_DETAILS = flags.DEFINE_string("details", None, "A table of items, whose columns are added.")
_CAP = flags.DEFINE_integer("cap", None, "The most items of one category in a list.")
_CAP_BY = flags.DEFINE_string(
    "cap_by", None, "The column whose values --cap limits. Default: the category."
)


@only_usable_advice()  # Errors must not suggest a config key that the finished run has fixed.
def main(overrides: cli.Overrides) -> None:
    """Runs the command. `overrides` are the `--config.KEY` flags, which say how files are read."""
    if not (_WORKDIR.value and _OUTPUT.value):
        raise UserError("Give --workdir=DIR and --output=FILE.")
    run = open_run(Path(_WORKDIR.value).expanduser(), overrides)
    rerank_run = open_run(Path(_RERANK.value).expanduser(), overrides) if _RERANK.value else None
    exclude = path_or_ids(run.coder, _EXCLUDE.value) if _EXCLUDE.value else None

    input_flags = [_USERS, _HISTORY, _ITEMS, _DETAILS]
    if isinstance(exclude, Path):
        input_flags.append(_EXCLUDE)
    output = Path(_OUTPUT.value).expanduser()
    check_output(output, {f"--{flag.name}": flag.value for flag in input_flags})

    options = RecommendOptions(
        users=Path(_USERS.value) if _USERS.value else None,
        k=_K.value,
        time=_TIME.value,
        history=_HISTORY.value,
        seen=_SEEN.value,
        items=_ITEMS.value,
        rerank=rerank_run,
        candidates=_CANDIDATES.value,
        exclude=exclude,
        details=_DETAILS.value,
        cap=_CAP.value,
        cap_by=_CAP_BY.value,
    )
    chunks = recommendations(run, options, progress=True)
    count = write_lists(output, chunks, run.coder.data.features.list_separator)
    run.coder.warnings.warn()
    print(f"Wrote {count:,} recommendations to {output}")


if __name__ == "__main__":
    cli.run_command(main)
