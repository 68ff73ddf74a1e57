"""Coding text with a store's saved vocabularies, as `vocabulary.py` coded the log itself."""

from collections.abc import Sequence
from functools import cached_property
from unicodedata import is_normalized

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bst_jax.core.batch import FIRST_CODE, PADDING, UNKNOWN
from bst_jax.core.errors import UserError
from bst_jax.data.features import Feature
from bst_jax.data.reading.log import non_number
from bst_jax.data.reading.spelling import LIST_GAP, LIST_JOINER, Uncomposed, nearest
from bst_jax.data.reading.tables import MISSING_NUMBERS
from bst_jax.data.store.events import EventStore
from bst_jax.settings import DataSettings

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

    def places(self, texts: Texts) -> np.ndarray:
        """Each text's position among the values, or −1."""
        exact = self._places
        places = np.array([exact.get(text, -1) for text in texts], np.int64)
        for at in np.flatnonzero(places < 0).tolist():
            if text := texts[at]:
                near = nearest(text)
                places[at] = exact.get(near, self._nearby_places.get(near, -1))
        return places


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


def spelling_as_in(store: EventStore, data: DataSettings) -> DataSettings:
    """The settings under which new text finds the store's, which may not be composed."""
    columns = (c for table in store.tables.values() for c in table.columns if c.type == pa.string())
    beyond_ascii = (column.filter(pc.invert(pc.string_is_ascii(column))) for column in columns)
    composed = all(is_normalized("NFC", text) for own in beyond_ascii for text in own.to_pylist())
    return data if composed else Uncomposed(**vars(data))


def split_lists(texts: Texts, separator: str) -> list[list[str]]:
    joined = ((text or "").replace(separator, LIST_JOINER).split(LIST_JOINER) for text in texts)
    return [[part.strip(" ") for part in parts if part.strip(" ")] for parts in joined]


def refuse_long_list(feature: Feature, length: int) -> None:
    if length > MAX_LIST_LENGTH:
        raise UserError(
            f"Column {feature.column!r} has a list of {length:,} values; the limit is "
            f"{MAX_LIST_LENGTH:,}. Shorten it, or check data.features.list_separator."
        )


def bucket_codes(texts: Texts, edges: list[float], feature: Feature, label: str) -> np.ndarray:
    def number(text: str | None) -> float:
        try:
            return np.nan if text is None or text.lower() in MISSING_NUMBERS else float(text)
        except ValueError:
            raise non_number(label, feature, str(text)) from None

    numbers = np.array([number(text) for text in texts], np.float64)
    codes = FIRST_CODE + np.searchsorted(edges, numbers, "right")
    return np.where(np.isnan(numbers), UNKNOWN, codes).astype(np.int32)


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
