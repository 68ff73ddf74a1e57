"""These functions normalise texts in the graph, and look them up in a vocabulary.

They mirror `Spelling.value` and `TextIndex.lookup`, so that " 2.0" is the same value as "2".

ONNX can split, join and match texts, but it cannot edit them. So the graph strips only spaces and
trailing zeros, of which there may be any number. Its lookup tables list all the other spellings.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bst_jax.data.reading.spelling import (
    DECIMAL,
    SPACES,
    WHOLE_FLOAT,
    Spelling,
    data_frame_spelling,
    other_spellings,
)
from bst_jax.data.store.coding import TextIndex
from bst_jax.exporting.onnx.graph import Value

_NO_BREAK_SPACE = "\xa0"
_BOUNDARY = "\uffff"  # No text holds this character, so it can mark both ends of one.
# This matches a text with a space at either end, or with a no-break space anywhere.
_NEEDS_STRIPPING = f"(?s)[{SPACES}].*|.*[{SPACES}]|.*{_NO_BREAK_SPACE}.*"


def normalise(texts: Value, spelling: Spelling) -> Value:
    """Normalises a vector of texts. One that stands for a missing value becomes empty."""
    graph = texts.graph

    def any_needs_stripping(current: Value) -> Value:
        return matches(current, _NEEDS_STRIPPING).sum(0) > 0

    texts = graph.while_loop(any_needs_stripping, _strip_once, texts)
    # "2.00" becomes "2".
    texts = matches(texts, WHOLE_FLOAT).where(_partition(texts, ".").before, texts)

    missing_words = []
    for word in sorted(spelling.missing):
        missing_words += [word, *other_spellings(word)]
    return is_among(texts, missing_words).where("", texts)


def is_given(normalised_texts: Value) -> Value:
    """Returns whether each text has a value, which means that it is not empty."""
    return matches(normalised_texts, "(?s).+")


def matches(texts: Value, pattern: str) -> Value:
    """Returns whether each whole text matches a regular expression."""
    return texts.graph("RegexFullMatch", texts, pattern=pattern)


def is_among(texts: Value, words: Iterable[str]) -> Value:
    """Returns whether each text is exactly one of these words."""
    return texts.graph.look_up(texts, dict.fromkeys(words, 1), default=0) > 0


class TextLookup:
    """A `TextLookup` finds texts among some distinct values, under any of their spellings."""

    def __init__(self, values: list[str]) -> None:
        self._index_by_spelling = TextIndex(pa.chunked_array([values], pa.string())).spellings()
        self._index_by_number = {}
        for text in map(data_frame_spelling, values):
            number = _as_number(text)
            if number is not None:
                self._index_by_number[number] = self._index_by_spelling[text]

    def indices(self, texts: Value, normalised_texts: Value) -> Value:
        """Returns each text's index among the values, or −1 if it is none of them.

        It tries the text as it came, then its normalised form, and then its value as a number. The
        exact text goes first, because an older run may hold "2" and "2.0" as different values.
        """
        graph = texts.graph
        # One node looks up both forms, so that the model holds the table only once.
        both_forms = graph("Concat", texts.unsqueeze(0), normalised_texts.unsqueeze(0), axis=0)
        both_indices = graph.look_up(both_forms, self._index_by_spelling, default=-1)
        exact_indices = both_indices[0]
        indices = (exact_indices < 0).where(both_indices[1], exact_indices)
        if not self._index_by_number:
            return indices

        is_decimal = matches(normalised_texts, DECIMAL)
        numbers = is_decimal.where(normalised_texts, "0").astype(np.float64)
        indices_by_number = graph.look_up(numbers, self._index_by_number, default=-1)
        return (is_decimal & (indices < 0)).where(indices_by_number, indices)


def _as_number(text: str) -> float | None:
    """Returns the number that `data_frame_spelling` writes as exactly this text, if any."""
    try:
        number = float(text)
    except ValueError:
        return None
    is_canonical = str(number).removesuffix(".0") == text
    return number if is_canonical and text != "nan" else None


def _strip_once(texts: Value) -> Value:
    """Strips one space of each kind from either end, and makes one no-break space a plain one."""
    marked = _concatenate(texts.graph.value(_BOUNDARY), texts, _BOUNDARY)
    for space in SPACES:
        marked = _replace_first(marked, _BOUNDARY + space, _BOUNDARY)
        marked = _replace_first(marked, space + _BOUNDARY, _BOUNDARY)
    marked = _replace_first(marked, _NO_BREAK_SPACE, " ")
    without_first_mark = _partition(marked, _BOUNDARY).after
    return _partition(without_first_mark, _BOUNDARY).before


def _replace_first(texts: Value, old: str, new: str) -> Value:
    """Replaces the first occurrence of `old` in each text."""
    parts = _partition(texts, old)
    return parts.has_separator.where(_concatenate(parts.before, new, parts.after), texts)


def _concatenate(first: Value, second: Value | str, third: Value | str) -> Value:
    graph = first.graph
    return graph("StringConcat", graph("StringConcat", first, second), third)


class _Partition(NamedTuple):
    """These are the parts of each text around the first occurrence of a separator."""

    before: Value
    after: Value
    has_separator: Value


def _partition(texts: Value, separator: str) -> _Partition:
    """Cuts each text at the first separator, as `str.partition` does."""
    graph = texts.graph
    # The split has a second column only if some text holds the separator, so a dummy one is added.
    with_extra = graph("Concat", texts, [f"a{separator}a"], axis=0)
    parts, counts = graph("StringSplit", with_extra, delimiter=separator, maxsplit=1, outputs=2)
    parts = parts.without_last_row()
    return _Partition(
        before=graph("Gather", parts, 0, axis=1),
        after=graph("Gather", parts, 1, axis=1),
        has_separator=counts.without_last_row() > 1,
    )
