"""Holds a long column of text as its distinct values, so that Python handles each only once.

A large table repeats its ids and its features' values many times. Spelling a value and looking up
its code take Python a microsecond, which is about what the model needs for a whole row.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from bst_jax.data.store.coding import Texts


@dataclass(frozen=True, eq=False)
class EncodedTexts(Sequence[str | None]):
    """`EncodedTexts` are a dictionary-encoded column. Any code may read them as a list of texts."""

    values: list[str | None]  # in the order of their first rows
    indices: np.ndarray  # each row's index in `values`

    @classmethod
    def of(cls, cells: pa.Array, as_texts: Callable[[pa.Array], list] = pa.Array.to_pylist) -> Self:
        """Encodes a column. `as_texts` gives the text of each of its distinct values."""
        encoded = cells.dictionary_encode(null_encoding="encode")
        return cls(as_texts(encoded.dictionary), encoded.indices.to_numpy())

    @classmethod
    def blank(cls, count: int) -> Self:
        """Returns a column of this many blank cells."""
        return cls([None], np.zeros(count, np.int32))

    def take(self, rows: np.ndarray) -> "EncodedTexts":
        """Returns some of the rows, without the values that none of them has."""

        def values_at(indices: pa.Array) -> list[str | None]:
            return [self.values[index] for index in indices.to_numpy().tolist()]

        return self.of(pa.array(self.indices[rows]), values_at)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self.values[value_index] for value_index in self.indices[index].tolist()]
        return self.values[self.indices[index]]

    def __iter__(self) -> Iterator[str | None]:
        return map(self.values.__getitem__, self.indices.tolist())


def distinct_texts(texts: Texts) -> Texts:
    """Returns each of a column's texts at least once."""
    return texts.values if isinstance(texts, EncodedTexts) else texts


def take_texts(texts: Texts, rows: np.ndarray) -> Texts:
    """Returns some rows of a column."""
    if isinstance(texts, EncodedTexts):
        return texts.take(rows)
    return [texts[row] for row in rows.tolist()]


def map_texts(function: Callable[[Texts], np.ndarray], texts: Texts) -> np.ndarray:
    """Returns `function(texts)`, for a function that gives a row of an array for each text."""
    if isinstance(texts, EncodedTexts):
        return function(texts.values)[texts.indices]
    return function(texts)


def distinct_rows(columns: dict[str, Texts]) -> tuple[dict[str, Texts], np.ndarray | None]:
    """Returns the distinct rows of one or two encoded columns, and each row's index among them.

    Other columns are returned as they are, with None for the indices.
    """
    encoded = {name: texts for name, texts in columns.items() if isinstance(texts, EncodedTexts)}
    if len(encoded) < len(columns):
        return columns, None
    if len(encoded) == 1:
        ((name, texts),) = encoded.items()
        return {name: texts.values}, texts.indices

    sizes = [len(texts.values) for texts in encoded.values()]
    keys = np.ravel_multi_index([texts.indices for texts in encoded.values()], sizes)
    rows = pa.array(keys).dictionary_encode()
    value_indices = np.unravel_index(rows.dictionary.to_numpy(), sizes)
    distinct: dict[str, Texts] = {
        name: list(EncodedTexts(texts.values, indices))
        for (name, texts), indices in zip(encoded.items(), value_indices, strict=True)
    }
    return distinct, rows.indices.to_numpy()
