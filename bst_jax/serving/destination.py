"""Where a command may write: never over or into a log, an input, a run or a sweep."""

import glob
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from fnmatch import fnmatch
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
from scipy.special import logit

from bst_jax.core.errors import UserError
from bst_jax.data.layouts import find_files
from bst_jax.data.reading.parts import is_hidden
from bst_jax.data.reading.sources import find_source
from bst_jax.data.store.content import content_digest
from bst_jax.evaluation.row_metrics import probabilities
from bst_jax.runs import staging
from bst_jax.runs.stored import StoredRun
from bst_jax.serving.output import MARK, SEPARATORS
from bst_jax.serving.vectors import SIMILAR
from bst_jax.settings import PATH_KEYS, DataSettings

_PREDICTIONS = ["user_id", "item_id", "timestamp", "label"]
# What a folder with this stamp keeps for itself.
_OWN_NAMES = {
    "run.json": staging.OUTPUTS,
    "sweep.json": ("results.csv", "tuning.csv", "figures", "timings"),
}


def check_output(path: Path, workdirs: Iterable[Path], inputs: dict[str, str | None]) -> None:
    """For a table. `inputs` holds the command's other paths, by their flags."""
    if path.suffix.lower() not in SEPARATORS:
        raise UserError(f"--output is {path}. Give a name that ends in {', '.join(SEPARATORS)}.")
    for flag, text in inputs.items():
        if text and _is_among(path, find_source(text, flag).paths):
            raise _refusal(path, f"would overwrite a file of {flag}")
    _check_place(path, workdirs)
    if (real := path.resolve()).exists() and not _is_earlier_output(real, path.suffix.lower()):
        raise _refusal(path, "exists, and is no earlier output of predict, recommend or similar")


def check_export(folder: Path, workdir: Path) -> None:
    if (real := folder.resolve()).exists() and (real.is_file() or any(real.iterdir())):
        raise UserError(f"{folder} exists and is not empty. Give a new --output.")
    _check_place(folder / "item.parquet", [workdir], folder)


def _refusal(path: Path, reason: str) -> UserError:
    return UserError(f"--output={path} {reason}. Give another --output.")


def _is_among(path: Path, others: Iterable[Path]) -> bool:
    real = path.resolve()
    return real.exists() and any(other.exists() and real.samefile(other) for other in others)


def _check_place(path: Path, workdirs: Iterable[Path], shown: Path | None = None) -> None:
    # Writing replaces a link itself, so both its place and its target's count.
    for place in {path.parent.resolve() / path.name, path.resolve()}:
        for part in (place, *place.parents):
            for stamp, names in _OWN_NAMES.items():
                if part.name.lower() in names and (part.parent / stamp).exists():
                    owner = f"the {stamp.removesuffix('.json')} in {part.parent}"
                    raise _refusal(shown or path, f"would overwrite or add to the files of {owner}")
        for workdir in _with_earlier_runs(workdirs):
            if key := _key_that_reads(place, workdir):
                reason = f"would overwrite or add to {key}, which {workdir} was trained on"
                raise _refusal(shown or path, reason)


def _with_earlier_runs(workdirs: Iterable[Path]) -> list[Path]:
    found = [workdir.resolve() for workdir in workdirs]
    for workdir in found:  # It grows on the way.
        earlier = Path(StoredRun.finished(workdir).config.train.init_from).expanduser()
        for folder in ((base / earlier).resolve() for base in (Path.cwd(), *workdir.parents)):
            with suppress(UserError):
                if earlier.parts and folder not in found and StoredRun.finished(folder):
                    found.append(folder)
    return found


def _key_that_reads(place: Path, workdir: Path) -> str | None:
    """A run does not say which folder its paths start from, so the likely ones are tried."""
    data = DataSettings.of(StoredRun.finished(workdir).config.data)
    for base in dict.fromkeys((Path.cwd(), *workdir.parents, *place.parents)):
        paths: dict[str, Any] = {
            k: str(base / Path(data[k]).expanduser()) for k in PATH_KEYS if data[k]
        }
        for key in (key for key in paths if _reads(paths[key], place, data.layout, key)):
            first = next(iter(Path(data[key]).parts), "..")
            named_beside = base in workdir.parents and first != ".." and (base / first).is_dir()
            with suppress(UserError):
                if (
                    base == Path.cwd()
                    or named_beside
                    or _is_data_of(workdir, replace(data, **paths))
                ):
                    return f"data.{key}={data[key]}"
    return None


def _is_data_of(workdir: Path, data: DataSettings) -> bool:
    return content_digest(find_files(data), data) == StoredRun(workdir).stamp.data


def _reads(text: str, place: Path, layout: str, key: str) -> bool:
    """Whether this file, folder or glob would take in a file at `place`."""
    named, parts = Path(text).resolve(), [place, *_visible_folders(place)]
    if key == "path" and layout != "log":  # Such a layout picks its files by their names.
        splits = layout == "split_files" and place.name.startswith(("train", "valid", "test"))
        return place == named or (splits and place.parent == named)
    if glob.has_magic(text) and not named.exists():
        deep = str(named).replace("**/", "*") if "**" in text else ""
        return any(part.match(str(named)) or fnmatch(str(part), deep) for part in parts)
    return named in parts or _is_among(place, [named])


def _visible_folders(place: Path) -> Iterator[Path]:
    """The folders whose reading would reach this file."""
    while place.name and not is_hidden(Path(place.name)):
        yield (place := place.parent)


def _is_earlier_output(path: Path, suffix: str) -> bool:
    if not path.is_file():
        return False
    if not path.stat().st_size:
        return True
    try:
        head = _first_rows(path, SEPARATORS[suffix])
        if "score" not in head.column_names or head.column_names[-1].partition("_")[0] != "score":
            return False
        scores = head.columns[-1].cast(pa.float64()).drop_null().to_numpy()
    except (ValueError, OSError, pa.ArrowException):
        return False
    if not head.num_rows:
        return True
    if head.column_names[:3] == SIMILAR.names:  # Its cosines have single precision.
        return bool((scores.astype(np.float32) == scores).all() and (scores % 2**-8).any())
    # A saved copy of a run's predictions differs from an output only in the mark.
    if suffix == ".parquet" and head.column_names[:4] == _PREDICTIONS:
        return MARK in (head.schema.metadata or {}) and _are_a_models(scores)
    return _are_a_models(scores)


def _are_a_models(scores: np.ndarray) -> bool:
    """A log may end in a `score` too. Only a model's come from single-precision logits."""
    again = probabilities(logit(scores).astype(np.float32))
    return np.allclose(again, scores, rtol=1e-13, atol=0) and bool((scores % 0.5).any())


def _first_rows(path: Path, separator: str | None) -> pa.Table:
    with path.open("rb") as file:
        if separator:
            parsing = pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True)
            blocks = pyarrow.csv.ReadOptions(block_size=2**23, use_threads=False)
            batches = pyarrow.csv.open_csv(file, blocks, parsing)
            schema = batches.schema
        else:
            parquet = pq.ParquetFile(file)
            batches, schema = parquet.iter_batches(), parquet.schema_arrow
        return pa.Table.from_batches(islice(batches, 1), schema)
