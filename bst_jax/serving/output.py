"""Writing scored rows as CSV or Parquet, whole or not at all."""

import logging
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from bst_jax import files
from bst_jax.analysis.text_tables import FORMULA, NUMBER
from bst_jax.errors import UserError
from bst_jax.evaluation import score_columns

logger = logging.getLogger(__name__)
_SEPARATORS = {".csv": ",", ".tsv": "\t", ".parquet": None}


def check_output(path: Path, inputs: Iterable[Path]) -> None:
    if path.suffix.lower() not in _SEPARATORS:
        raise UserError(f"--output is {path}. Give a name that ends in {', '.join(_SEPARATORS)}.")
    if path.exists() and any(path.samefile(other) for other in inputs if other.exists()):
        raise UserError(f"--output would overwrite {path}, which is in use. Give another name.")


def write_scored(
    path: Path,
    schema: pa.Schema,
    chunks: Iterable[tuple[pa.Table, np.ndarray]],
    list_separator: str,
    outcomes: tuple[str, ...] = (),
) -> int:
    """Returns the number of rows."""
    count, separator = 0, _SEPARATORS[path.suffix.lower()]
    names = list(schema.names)
    nothing = np.empty((0, len(outcomes) or 1))
    added = [*score_columns(outcomes, nothing)]
    for at in (at for at, name in enumerate(schema.names) if name in added):
        while names[at] in (*added, *names[:at], *names[at + 1 :]):  # An earlier score is kept.
            names[at] = f"input_{names[at]}"

    def scored(table: pa.Table, scores: np.ndarray) -> pa.Table:
        columns = [_flat(c, list_separator) if separator else c for c in table.columns]
        columns += [pa.array(x, from_pandas=True) for x in score_columns(outcomes, scores).values()]
        return pa.table(columns, [*names, *added])

    schema = scored(schema.empty_table(), nothing).schema
    path.parent.mkdir(parents=True, exist_ok=True)
    with files.atomic(path) as partial, partial.open("wb") as file:
        if separator:
            options = pyarrow.csv.WriteOptions(delimiter=separator)
            writer = pyarrow.csv.CSVWriter(file, schema, write_options=options)
        else:
            writer = pq.ParquetWriter(file, schema)
        with writer:
            formulas = _formulas(pa.table([names], ["name"]))[:1]
            for chunk in chunks:
                writer.write_table(table := scored(*chunk))
                formulas = formulas or _formulas(table)
                count += table.num_rows
    if separator and formulas:
        logger.warning(
            "Warning: %s keeps cells such as %r as they came, and a spreadsheet would run them as "
            "formulas. Import its columns as text, or write a .parquet file.",
            path,
            formulas[0][:40],
        )
    return count


def _formulas(table: pa.Table) -> list[str]:
    """The first cell of each column that a spreadsheet would take for a formula."""
    found = []
    for column in (column for column in table.columns if pa.types.is_string(column.type)):
        cells = column.filter(pc.match_substring_regex(column, FORMULA))
        found += cells.filter(pc.invert(pc.match_substring_regex(cells, NUMBER)))[:1].to_pylist()
    return found


def _flat(column: pa.ChunkedArray, list_separator: str) -> pa.ChunkedArray | pa.Array:
    """CSV has no lists, so they are written the way that training reads them."""
    if pa.types.is_binary(column.type):
        texts = [value and value.decode(errors="backslashreplace") for value in column.to_pylist()]
        return pa.array(texts, pa.string())
    if not pa.types.is_nested(column.type):
        return column
    texts = [
        list_separator.join(map(str, value)) if isinstance(value, list) else value and str(value)
        for value in column.to_pylist()
    ]
    return pa.array(texts, pa.string())
