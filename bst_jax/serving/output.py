"""Writes scored rows as CSV, TSV or Parquet. The file appears whole or not at all.

`destination.py` says beforehand whether the file may be written.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from bst_jax.data.reading.output_records import writing_output
from bst_jax.evaluation.rows import score_columns
from bst_jax.reports.text_tables import FORMULA, NUMBER

# This maps each allowed suffix to the separator of its fields. Parquet has none.
SEPARATORS = {".csv": ",", ".tsv": "\t", ".parquet": None}


class ScoredRows(NamedTuple):
    """A chunk of a result: some rows, and their scores as [rows, labels]."""

    rows: pa.Table
    scores: np.ndarray


def write_scored(
    path: Path,
    schema: pa.Schema,
    chunks: Iterable[ScoredRows],
    list_separator: str,
    outcomes: tuple[str, ...] = (),
) -> int:
    """Writes rows with their scores as the last columns, and returns the number of rows.

    Args:
        path: The output. Its suffix picks the format.
        schema: The columns of the rows, without the scores.
        chunks: The rows and their scores.
        list_separator: What a text file puts between the values of a list.
        outcomes: The labels' names, if the run has several. Each gets a column `score_NAME`.
    """
    separator = SEPARATORS[path.suffix.lower()]
    no_scores = np.empty((0, len(outcomes) or 1))
    header = _header(schema.names, list(score_columns(outcomes, no_scores)))
    if separator:
        header = _escape_formulas(pa.array(header)).to_pylist()

    def output_table(rows: pa.Table, scores: np.ndarray) -> pa.Table:
        columns = rows.columns
        if separator:
            columns = [_escape_formulas(_flatten(column, list_separator)) for column in columns]
        for column in score_columns(outcomes, scores).values():
            columns.append(pa.array(column, from_pandas=True))  # NaN becomes an empty cell.
        return pa.table(columns, header)

    output_schema = output_table(schema.empty_table(), no_scores).schema
    row_count = 0
    with (
        writing_output(path) as partial,
        partial.open("wb") as file,
        _open_writer(file, output_schema, separator) as writer,
    ):
        for rows, scores in chunks:
            table = output_table(rows, scores)
            writer.write_table(table)
            row_count += table.num_rows
    return row_count


def write_lists(path: Path, chunks: Iterator[ScoredRows], list_separator: str) -> int:
    """Writes the result of `recommend` or `similar`, whose first chunk only shows the columns."""
    schema = next(chunks).rows.schema
    return write_scored(path, schema, chunks, list_separator)


def _header(input_names: list[str], score_names: list[str]) -> list[str]:
    """Returns the output's column names. An input's column `score` becomes `input_score`."""
    names = list(input_names)
    for index, name in enumerate(input_names):
        if name in score_names:
            taken_names = {*score_names, *names}
            while names[index] in taken_names:
                names[index] = f"input_{names[index]}"
    return names + score_names


def _open_writer(
    file: BinaryIO, schema: pa.Schema, separator: str | None
) -> pyarrow.csv.CSVWriter | pq.ParquetWriter:
    if separator is None:
        return pq.ParquetWriter(file, schema)
    options = pyarrow.csv.WriteOptions(delimiter=separator)
    return pyarrow.csv.CSVWriter(file, schema, write_options=options)


def _escape_formulas(column: pa.ChunkedArray | pa.Array) -> pa.ChunkedArray | pa.Array:
    """Puts an apostrophe before each text that a spreadsheet would run as a formula.

    It does for a whole column what `reports.text_tables.spreadsheet_cell` does for one cell.
    """
    if pa.types.is_dictionary(column.type) or column.type in (pa.large_string(), pa.string_view()):
        column = column.cast(pa.string())
    if not pa.types.is_string(column.type):
        return column
    starts_like_formula = pc.match_substring_regex(column, FORMULA)
    is_number = pc.match_substring_regex(column, NUMBER)
    escaped = pc.binary_join_element_wise("'", column, "")
    return pc.if_else(pc.and_not(starts_like_formula, is_number), escaped, column)


def _flatten(column: pa.ChunkedArray, list_separator: str) -> pa.ChunkedArray | pa.Array:
    """Turns bytes and nested values into text. A list is written the way that training reads it."""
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
