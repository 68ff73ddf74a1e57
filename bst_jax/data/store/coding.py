"""This module turns a value's text into its *code*, which is its row in an embedding table.

These classes code the training log, the requests in serving, and the lookup tables of an export. So
training and serving cannot disagree.

    Vocabulary   codes an id or a categorical value
    Buckets      codes a number
    Lists        codes a cell that holds several categorical values
"""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bst_jax.core.batch import FIRST_CODE, PADDING, UNKNOWN
from bst_jax.core.errors import UserError
from bst_jax.data.features import Feature
from bst_jax.data.reading.log import non_number_error
from bst_jax.data.reading.spelling import (
    LIST_GAP,
    LIST_JOINER,
    SPACES,
    data_frame_spelling,
    other_spellings,
)
from bst_jax.data.reading.tables import MISSING_NUMBERS

Texts = Sequence[str | None]
MAX_LIST_LENGTH = 1000
_MAX_ADDED_VALUES = 4096
_PLAIN_WHOLE_NUMBER = re.compile(r"[1-9][0-9]{0,14}")  # A float holds it exactly.
# `data_frame_spelling` can change only a text that matches this: a decimal number, a boolean, a
# date at midnight, a text with a spreadsheet's leading quote, or one that is not ASCII.
_MAY_BE_RESPELT = r"\.|^(?i:true|false)$|:00$|^'|[^[:ascii:]]"


class _Indexes:
    """These dicts give the index of each of some values. Each is built when it is first needed."""

    def __init__(self, values: pa.ChunkedArray) -> None:
        self.values = values

    @cached_property
    def by_value(self) -> dict[str | None, int]:
        return {value: index for index, value in enumerate(self.values.to_pylist())}

    @cached_property
    def by_normal_form(self) -> dict[str, int]:
        """This dict holds only the values that may differ from their normal form."""
        may_differ = pc.match_substring_regex(self.values, _MAY_BE_RESPELT)
        # PyArrow 25 crashes on the indices of a column without chunks, as an empty one may be.
        indexes = pc.indices_nonzero(may_differ.combine_chunks())
        texts = self.values.take(indexes).to_pylist()
        return dict(zip(map(data_frame_spelling, texts), indexes.to_pylist(), strict=True))

    @cached_property
    def zero_padded(self) -> dict[str, str]:
        """This dict holds the values such as "007", under their digits without the zeros."""
        padded = self.values.filter(pc.match_substring_regex(self.values, r"^0\d+$"))
        return {value.lstrip("0"): value for value in padded.to_pylist()}


class TextIndex:
    """A `TextIndex` finds texts in a list of distinct values.

    A value that went through a data frame may come back in another spelling, as "1.5" does for
    "1.50". So a text that is not in the list is looked up again in its normal form,
    which `data_frame_spelling` gives.
    """

    def __init__(self, values: pa.ChunkedArray) -> None:
        self._values = values
        self._indexes = _Indexes(values)
        # The latest values have small dicts of their own, so `extended` need not copy a large one.
        self._added: dict[str | None, int] = {}
        self._added_normal_forms: dict[str, int] = {}

    def value_count(self) -> int:
        """Returns the number of values."""
        return len(self._values)

    def values(self) -> list[str]:
        """Returns the values, in their order."""
        return self._values.to_pylist()

    def values_at(self, indexes: np.ndarray) -> list[str]:
        """Returns the values at a few indexes."""
        # Arrow's `take` would first join the chunks, which copies all the values.
        return [self._values[index].as_py() for index in indexes.tolist()]

    def table(self) -> pa.Table:
        """Returns the values as a table with the one column `value`."""
        return pa.table({"value": self._values})

    def lookup(self, texts: Texts) -> np.ndarray:
        """Returns each text's index among the values, or −1 if it is none of them."""
        exact = self._indexes.by_value
        indexes = [exact.get(text, -1) for text in texts]
        if -1 in indexes:
            for row, text in enumerate(texts):
                if text and indexes[row] < 0:
                    is_added = text in self._added
                    indexes[row] = (
                        self._added[text] if is_added else self._index_of_normal_form(text)
                    )
        return np.array(indexes, np.int64)

    def _index_of_normal_form(self, text: str) -> int:
        normal_form = data_frame_spelling(text)
        for indexes in (self._indexes.by_value, self._added, self._added_normal_forms):
            if normal_form in indexes:
                return indexes[normal_form]
        return self._indexes.by_normal_form.get(normal_form, -1)

    def spellings(self) -> dict[str, int]:
        """Returns the index of every value and of its other spellings.

        An exported model needs them, since it can look a text up but cannot normalise it.
        """
        values = self.values()
        spellings = {}
        texts = []
        for index, value in enumerate(values):
            if _PLAIN_WHOLE_NUMBER.fullmatch(value):  # Most ids are such, and need no search.
                spellings[f"{value}.0"] = index
            else:
                normal_form = data_frame_spelling(value)
                texts += [normal_form, *other_spellings(normal_form)]
        texts = list(dict.fromkeys(values + texts))
        return spellings | dict(zip(texts, self.lookup(texts).tolist(), strict=True))

    def with_other_zeros(self, text: str) -> str | None:
        """Returns the value that equals this text up to leading zeros ("007" for "7"), or None."""
        if not text.isdigit():
            return None
        unpadded = text.lstrip("0")
        is_known = unpadded in self._indexes.by_value or unpadded in self._added
        return unpadded if is_known else self._indexes.zero_padded.get(unpadded)

    def extended(self, texts: list[str]) -> Self:
        """Returns an index that has these new values after the present ones.

        Averaged over many calls, its cost hardly depends on the number of present values.
        """
        if not texts:
            return self
        other = copy.copy(self)
        numbered_texts = list(enumerate(texts, len(self._values)))
        other._added = self._added | {text: index for index, text in numbered_texts}
        first_chunks = self._indexes.values.chunks
        added_chunks = self._values.chunks[len(first_chunks) :]
        added = pa.concat_arrays([*added_chunks, pa.array(texts, self._values.type)])
        if len(added) <= _MAX_ADDED_VALUES:
            other._values = pa.chunked_array([*first_chunks, added])
            respelt = {
                normal_form: index
                for index, text in numbered_texts
                if (normal_form := data_frame_spelling(text)) != text
            }
            other._added_normal_forms = self._added_normal_forms | respelt
            return other

        other._values = pa.chunked_array([pa.concat_arrays([*first_chunks, added])])
        other._indexes = _Indexes(other._values)
        # Copying the dict is much quicker than building it again from the values.
        other._indexes.by_value = self._indexes.by_value | other._added
        other._added = {}
        other._added_normal_forms = {}
        return other


class Vocabulary(TextIndex):
    """A `Vocabulary` holds a field's values and their codes. Any other text gets UNKNOWN.

    It lists every value of the log, and the rare ones have the code UNKNOWN.
    """

    def __init__(self, table: pa.Table, absent: pa.Table | None = None) -> None:
        """Takes tables of `value` and `code`. `absent` has ids that only an earlier run knew."""
        super().__init__(table["value"])
        self.absent = Vocabulary(absent) if absent else None
        # The index −1, which stands for a text that was not found, picks the last entry.
        self._codes = np.r_[table["code"].to_numpy(), UNKNOWN].astype(np.int32)
        # `_codes` is the start of this array, whose rest is UNKNOWN. So new values need no copy.
        self._code_buffer = self._codes

    def table(self) -> pa.Table:
        """Returns the table of `value` and `code`, as a store keeps it."""
        return pa.table({"value": self._values, "code": self._codes[:-1]})

    def extended(self, texts: list[str]) -> Self:
        """Returns a vocabulary that has these new values last, with the codes that they get now."""
        if not texts:
            return self
        other = super().extended(texts)
        new_codes = self.codes_at(np.full(len(texts), -1), texts)
        length = len(self._codes) + len(texts)
        if length > len(self._code_buffer) or (new_codes != UNKNOWN).any():
            spare_codes = np.full(_MAX_ADDED_VALUES, UNKNOWN, np.int32)
            other._code_buffer = np.concatenate([self._codes[:-1], new_codes, spare_codes])
        other._codes = other._code_buffer[:length]
        return other

    def with_codes(self, codes: np.ndarray) -> Self:
        """Returns a vocabulary in which the same values have these codes."""
        other = copy.copy(self)
        other._codes = np.r_[codes, UNKNOWN].astype(np.int32)
        other._code_buffer = other._codes
        return other

    def including(self, texts: Texts) -> "Vocabulary":
        """Returns a vocabulary in which each of these values of a feature is found.

        Those that are new follow the present ones, in sorted order and without a code.
        """
        values = sorted({text for text in texts if text and text != LIST_GAP})
        new_rows = np.flatnonzero(self.lookup(values) < 0)
        return self.extended([values[row] for row in new_rows])

    def numbering(self) -> Self:
        """Returns a feature's vocabulary with each value's number in the place of its code.

        Its `codes` and `padded`, and `Lists` that use it, give what a store's arrays hold.
        """
        return self.with_codes(FIRST_CODE + np.arange(len(self._values)))

    def feature_numbers(self, texts: Texts) -> np.ndarray:
        """Returns what a store's array holds for each text of a categorical feature."""
        indexes = self.lookup(texts)
        return np.where(indexes < 0, UNKNOWN, FIRST_CODE + indexes)

    def feature_codes(self) -> np.ndarray:
        """Returns the code of each of a feature's numbers, which is a store's `id_codes`."""
        return np.r_[PADDING, UNKNOWN, self._codes[:-1]].astype(np.int32)

    def codes(self, texts: Texts) -> np.ndarray:
        """Returns the code of each text."""
        return self.codes_at(self.lookup(texts), texts)

    def codes_at(self, indexes: np.ndarray, texts: Texts) -> np.ndarray:
        """Returns the code of each text, given the indexes that were already looked up for them."""
        codes = self._codes[indexes]
        if self.absent:
            return np.where(indexes < 0, self.absent.codes(texts), codes)
        return codes

    def padded(self, lists: list[list[str]], width: int, on_the_left: bool = False) -> np.ndarray:
        """Returns each list's codes as a row of this width, which PADDING fills up."""
        lengths = np.array([len(values) for values in lists], np.int64)[:, None]
        slots = np.arange(width)
        is_filled = slots >= width - lengths if on_the_left else slots < lengths
        codes = np.full(is_filled.shape, PADDING, np.int32)
        codes[is_filled] = self.codes([value for values in lists for value in values])
        return codes


@dataclass(frozen=True)
class Buckets:
    """`Buckets` codes a number as FIRST_CODE plus the count of the edges at or below it.

    A missing number gets UNKNOWN.
    """

    feature: Feature
    edges: Sequence[float]

    def codes(self, texts: Texts) -> np.ndarray:
        """Returns the code of each text. A text that is not a number raises a `UserError`."""
        return self.number_codes(np.array([self._parse(text) for text in texts], np.float64))

    def number_codes(self, numbers: np.ndarray) -> np.ndarray:
        """Returns the code of each number, where NaN stands for a missing one."""
        codes = FIRST_CODE + np.searchsorted(self.edges, numbers, "right")
        return np.where(np.isnan(numbers), UNKNOWN, codes).astype(np.int32)

    def _parse(self, text: str | None) -> float:
        if text is None or text.lower() in MISSING_NUMBERS:
            return np.nan
        try:
            return float(text)
        except ValueError:
            raise non_number_error("The input", self.feature, text) from None


@dataclass(frozen=True)
class Lists:
    """`Lists` codes a cell that holds a list, as its values' codes followed by padding."""

    feature: Feature
    vocabulary: Vocabulary
    separator: str
    width: int  # It is doubled until every list fits, so that there are few widths to compile for.

    def codes(self, texts: Texts) -> np.ndarray:
        """Returns a row of codes for each cell."""
        lists = split_lists(texts, self.separator)
        longest = max(len(values) for values in lists)
        if longest > MAX_LIST_LENGTH:
            raise UserError(
                f"Column {self.feature.column!r} has a list of {longest:,} values; the limit is "
                f"{MAX_LIST_LENGTH:,}. Shorten it, or check data.features.list_separator."
            )
        width = self.width
        while width < longest:
            width *= 2
        codes = self.vocabulary.padded(lists, width)
        is_empty = codes[:, 0] == PADDING
        codes[is_empty, 0] = self.feature.code_of_empty_list
        return codes


def split_lists(texts: Texts, separator: str) -> list[list[str]]:
    """Splits each cell into its values, without the blank ones.

    Both `separator` and LIST_JOINER, which the reader puts between a list's values, end a value.
    """
    lists = []
    for text in texts:
        parts = (text or "").replace(separator, LIST_JOINER).split(LIST_JOINER)
        values = [part.strip(SPACES) for part in parts]
        lists.append(list(filter(None, values)))
    return lists


def ready_made_histories(
    columns: dict[str, Texts], vocabularies: dict[str, Vocabulary], separator: str, length: int
) -> dict[str, np.ndarray]:
    """Codes the histories that come with some rows, as lists of items and perhaps of categories.

    Args:
        columns: The cells of the field "item", and perhaps those of "category".
        vocabularies: The vocabulary of each of these fields.
        separator: The text between a list's values.
        length: How many of each history's latest events are kept.

    Returns:
        Codes of shape [rows, length] for each field, padded on the left.
    """
    lists = {field: split_lists(texts, separator) for field, texts in columns.items()}
    for items, categories in zip(lists["item"], lists.get("category", ()), strict=False):
        if len(items) != len(categories):
            raise UserError(
                f"A history has {len(items)} items ({items[:3]}...) and {len(categories)} "
                "categories. Check data.columns.category_history and data.features.list_separator."
            )

    def latest_values(values: list[str], items: list[str]) -> list[str]:
        if LIST_GAP in items:  # A missing item is padding rather than an event.
            values = [value for value, item in zip(values, items, strict=True) if item != LIST_GAP]
        return values[-length:]

    histories = {}
    for field, field_lists in lists.items():
        latest = list(map(latest_values, field_lists, lists["item"]))
        histories[field] = vocabularies[field].padded(latest, length, on_the_left=True)
    return histories
