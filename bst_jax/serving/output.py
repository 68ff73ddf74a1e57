"""Writing scored rows as CSV or Parquet, whole or not at all."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from bst_jax.core import files
from bst_jax.evaluation.rows import score_columns
from bst_jax.reports.text_tables import FORMULA, NUMBER

SEPARATORS = {".csv": ",", ".tsv": "\t", ".parquet": None}
MARK = b"bst_jax_output"  # a key of a Parquet output's metadata


def write_scored(
    path: Path,
    schema: pa.Schema,
    chunks: Iterable[tuple[pa.Table, np.ndarray]],
    list_separator: str,
    outcomes: tuple[str, ...] = (),
) -> int:
    """Returns the number of rows."""
    count, separator = 0, SEPARATORS[path.suffix.lower()]
    names = list(schema.names)
    nothing = np.empty((0, len(outcomes) or 1))
    added = [*score_columns(outcomes, nothing)]
    for at in (at for at, name in enumerate(schema.names) if name in added):
        while names[at] in (*added, *names[:at], *names[at + 1 :]):  # An earlier score is kept.
            names[at] = f"input_{names[at]}"
    header = pa.array([*names, *added])

    def scored(table: pa.Table, scores: np.ndarray) -> pa.Table:
        columns = [_inert(_flat(c, list_separator)) if separator else c for c in table.columns]
        columns += [pa.array(x, from_pandas=True) for x in score_columns(outcomes, scores).values()]
        return pa.table(columns, _inert(header).to_pylist() if separator else header.to_pylist())

    schema = scored(schema.empty_table(), nothing).schema
    path.parent.mkdir(parents=True, exist_ok=True)
    with files.atomic(path) as partial, partial.open("wb") as file:
        if separator:
            options = pyarrow.csv.WriteOptions(delimiter=separator)
            writer = pyarrow.csv.CSVWriter(file, schema, write_options=options)
        else:
            writer = pq.ParquetWriter(file, schema.with_metadata({MARK: b""}))
        with writer:
            for chunk in chunks:
                writer.write_table(table := scored(*chunk))
                count += table.num_rows
    return count


def write_lists(path: Path, chunks: Iterator[tuple[pa.Table, np.ndarray]], separator: str) -> int:
    """The first chunk has no rows, and shows the columns."""
    return write_scored(path, next(chunks)[0].schema, chunks, separator)


def _inert(column: pa.ChunkedArray | pa.Array) -> pa.ChunkedArray | pa.Array:
    """`spreadsheet_cell` for a whole column."""
    if pa.types.is_dictionary(column.type) or column.type in (pa.large_string(), pa.string_view()):
        column = column.cast(pa.string())
    if not pa.types.is_string(column.type):
        return column
    runs = pc.and_not(*(pc.match_substring_regex(column, form) for form in (FORMULA, NUMBER)))
    return pc.if_else(runs, pc.binary_join_element_wise("'", column, ""), column)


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
