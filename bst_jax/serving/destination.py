"""Checks a command's `--output` before any work is done.

The rule is that a command replaces only its own outputs. It knows one by the hidden record beside
it, which holds the file's digest, and never by its content. The same records keep an output from
being read as part of a log (see `data/reading/output_records.py`).

Even so, a command writes neither over one of its inputs, nor among the files that a run or a sweep
keeps for itself.
"""

from collections.abc import Mapping
from pathlib import Path

from bst_jax.core.errors import UserError
from bst_jax.data.reading.output_records import is_unchanged_output
from bst_jax.data.reading.sources import find_table
from bst_jax.runs import staging
from bst_jax.serving.output import SEPARATORS

# A folder with a run.json or a sweep.json keeps these names for itself.
_RESERVED_NAMES = {
    "run": staging.OUTPUTS,
    "sweep": ("results.csv", "tuning.csv", "figures", "timings"),
}


def check_output(path: Path, inputs: Mapping[str, str | None]) -> None:
    """Raises a `UserError` unless a table may be written to `path`.

    Args:
        path: The value of `--output`.
        inputs: The files, folders or globs that the command reads, by their flags.
    """
    if path.suffix.lower() not in SEPARATORS:
        raise UserError(f"--output is {path}. Give a name that ends in {', '.join(SEPARATORS)}.")
    _refuse_reserved_path(path)
    existing = path.resolve()
    if not existing.exists():
        return
    for flag, text in inputs.items():
        if text and any(existing.samefile(file) for file in find_table(text, flag).paths):
            raise _refusal(path, f"would overwrite a file of {flag}")
    is_empty_file = existing.is_file() and existing.stat().st_size == 0
    if not (is_empty_file or is_unchanged_output(existing)):
        raise UserError(
            f"--output={path} exists, and is not an earlier output of predict, recommend or "
            "similar by its record: it has none, or has changed since. Give another --output, or "
            "delete the file if it is not needed."
        )


def check_export(folder: Path) -> None:
    """Raises a `UserError` unless an export may be written to `folder`. It replaces nothing."""
    existing = folder.resolve()
    if existing.exists() and (existing.is_file() or any(existing.iterdir())):
        raise UserError(f"{folder} exists and is not empty. Give a new --output.")
    _refuse_reserved_path(folder)


def _refuse_reserved_path(path: Path) -> None:
    """Refuses a path that is, or lies under, one of the reserved names of a run or a sweep."""
    # Writing replaces a link itself, so both the link's location and its target count.
    location = path.parent.resolve() / path.name
    target = path.resolve()
    for entry in (location, *location.parents, target, *target.parents):
        for kind, names in _RESERVED_NAMES.items():
            if entry.name.lower() in names and (entry.parent / f"{kind}.json").exists():
                owner = f"the {kind} in {entry.parent}"
                raise _refusal(path, f"would overwrite or add to the files of {owner}")


def _refusal(path: Path, reason: str) -> UserError:
    return UserError(f"--output={path} {reason}. Give another --output.")
