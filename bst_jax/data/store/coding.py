"""The one way from a value's text to its code.

The store is written through these classes, requests are coded by them, and the exports' tables are
filled from their answers.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bst_jax.core.batch import FIRST_CODE, PADDING, UNKNOWN
from bst_jax.core.errors import UserError
from bst_jax.data.features import Feature
from bst_jax.data.reading.log import non_number
from bst_jax.data.reading.spelling import LIST_GAP, LIST_JOINER, SPACES, nearest, other_spellings
from bst_jax.data.reading.tables import MISSING_NUMBERS

Texts = Sequence[str | None]
MAX_LIST_LENGTH = 1000


class TextIndex:
    """Finds texts among distinct values."""

    def __init__(self, values: pa.ChunkedArray) -> None:
        self._values = values

    @cached_property
    def _places(self) -> dict[str | None, int]:
        return {value: place for place, value in enumerate(self.values())}

    @cached_property
    def _nearby_places(self) -> dict[str, int]:
        """The values that a data frame would have changed, by what it makes of them."""
        values, changed = self._values, r"\.|^(?i:true|false)$|:00$|^'|[^[:ascii:]]"
        places = pc.indices_nonzero(pc.match_substring_regex(values, changed))
        texts = values.take(places).to_pylist()
        return dict(zip(map(nearest, texts), places.to_pylist(), strict=True))

    @cached_property
    def _zero_padded(self) -> dict[str, str]:
        padded = self._values.filter(pc.match_substring_regex(self._values, r"^0\d+$"))
        return {value.lstrip("0"): value for value in padded.to_pylist()}

    def with_other_zeros(self, text: str) -> str | None:
        """The value that differs from this number in its leading zeros alone, if there is one."""
        bare = text.lstrip("0")
        if not text.isdigit():
            return None
        return bare if bare in self._places else self._zero_padded.get(bare)

    def values(self) -> list[str]:
        return self._values.to_pylist()

    def extended(self, texts: list[str]) -> "TextIndex":
        """A copy with further values."""
        if not texts:
            return self
        more = TextIndex(
            pa.chunked_array(
                [pa.concat_arrays([*self._values.chunks, pa.array(texts, self._values.type)])]
            )
        )
        more._places = self._places | {text: len(self._values) + n for n, text in enumerate(texts)}
        return more

    def table(self) -> pa.Table:
        return pa.table({"value": self._values})

    def places(self, texts: Texts) -> np.ndarray:
        """Each text's position among the values, or −1."""
        exact = self._places
        places = np.array([exact.get(text, -1) for text in texts], np.int64)
        for at in np.flatnonzero(places < 0).tolist():
            if text := texts[at]:
                near = nearest(text)
                places[at] = exact.get(near, self._nearby_places.get(near, -1))
        return places

    def spellings(self) -> dict[str, int]:
        """`places` of the values and their other spellings, for an export that only looks up."""
        near = [*map(nearest, values := self.values())]
        others = [own for text in near for own in other_spellings(text)]
        texts = [*dict.fromkeys([*values, *near, *others])]
        return dict(zip(texts, self.places(texts).tolist(), strict=True))


class Vocabulary(TextIndex):
    """A field's values and their codes. For users and items it lists every id of the log."""

    def __init__(self, table: pa.Table, absent: pa.Table | None = None) -> None:
        """`absent` holds ids that an earlier run knew, and that this log lacks."""
        super().__init__(table["value"])
        self.absent = Vocabulary(absent) if absent else None
        self._codes = np.r_[table["code"].to_numpy(), UNKNOWN].astype(np.int32)

    def codes(self, texts: Texts) -> np.ndarray:
        return self.codes_at(self.places(texts), texts)

    def codes_at(self, places: np.ndarray, texts: Texts) -> np.ndarray:
        codes = self._codes[places]
        return np.where(places < 0, self.absent.codes(texts), codes) if self.absent else codes

    def padded(self, lists: list[list[str]], width: int, on_the_left: bool = False) -> np.ndarray:
        lengths = np.array([len(values) for values in lists], np.int64)[:, None]
        slots = np.arange(width)
        filled = slots >= width - lengths if on_the_left else slots < lengths
        codes = np.full(filled.shape, PADDING, np.int32)
        codes[filled] = self.codes([value for values in lists for value in values])
        return codes


@dataclass(frozen=True)
class Buckets:
    """A number's code is FIRST_CODE plus the count of the edges at or below it."""

    feature: Feature
    edges: Sequence[float]

    def codes(self, texts: Texts) -> np.ndarray:
        return self.of_numbers(np.array([*map(self._number, texts)], np.float64))

    def of_numbers(self, numbers: np.ndarray) -> np.ndarray:
        codes = FIRST_CODE + np.searchsorted(self.edges, numbers, "right")
        return np.where(np.isnan(numbers), UNKNOWN, codes).astype(np.int32)

    def _number(self, text: str | None) -> float:
        try:
            return np.nan if text is None or text.lower() in MISSING_NUMBERS else float(text)
        except ValueError:
            raise non_number("The input", self.feature, str(text)) from None


@dataclass(frozen=True)
class Lists:
    """A list's codes are those of its values, and then padding."""

    feature: Feature
    vocabulary: Vocabulary
    separator: str
    width: int  # Longer lists double it, so that there are few widths to compile for.

    def codes(self, texts: Texts) -> np.ndarray:
        lists, width = split_lists(texts, self.separator), self.width
        if (longest := max(map(len, lists))) > MAX_LIST_LENGTH:
            raise UserError(
                f"Column {self.feature.column!r} has a list of {longest:,} values; the limit is "
                f"{MAX_LIST_LENGTH:,}. Shorten it, or check data.features.list_separator."
            )
        while width < longest:
            width *= 2
        codes = self.vocabulary.padded(lists, width)
        codes[codes[:, 0] == PADDING, 0] = self.feature.code_of_empty_list
        return codes


def split_lists(texts: Texts, separator: str) -> list[list[str]]:
    joined = ((text or "").replace(separator, LIST_JOINER).split(LIST_JOINER) for text in texts)
    return [[value for part in parts if (value := part.strip(SPACES))] for parts in joined]


def ready_made_histories(
    columns: dict[str, Texts], vocabularies: dict[str, Vocabulary], separator: str, length: int
) -> dict[str, np.ndarray]:
    """The last `length` codes of each row's lists of items and, perhaps, categories."""
    lists = {field: split_lists(texts, separator) for field, texts in columns.items()}
    for items, categories in zip(lists["item"], lists.get("category", ()), strict=False):
        if len(items) != len(categories):
            raise UserError(
                f"A history has {len(items)} items ({items[:3]}...) and {len(categories)} "
                "categories. Check data.columns.category_history and data.features.list_separator."
            )

    def latest(values: list[str], items: list[str]) -> list[str]:
        if LIST_GAP in items:  # A missing item is padding, not an event.
            values = [v for v, item in zip(values, items, strict=True) if item != LIST_GAP]
        return values[-length:]

    return {
        field: vocabularies[field].padded(
            [*map(latest, own, lists["item"])], length, on_the_left=True
        )
        for field, own in lists.items()
    }
