"""Coding text with a store's saved vocabularies, as `vocabulary.py` coded the log itself."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from bst_jax.batch import FIRST_CODE, PADDING, UNKNOWN
from bst_jax.data.features import Feature
from bst_jax.data.reading.log import non_number
from bst_jax.data.reading.tables import LIST_JOINER, MISSING_NUMBERS
from bst_jax.errors import UserError

Texts = Sequence[str | None]
MAX_LIST_LENGTH = 1000


class Vocabulary:
    """A field's values and their codes. For users and items it lists every id of the log."""

    def __init__(self, folder: Path, field: str) -> None:
        with (folder / f"{field}.parquet").open("rb") as file:
            self._table = pq.read_table(file)
        self._codes = np.r_[self._table["code"].to_numpy(), UNKNOWN].astype(np.int32)

    @cached_property
    def _places(self) -> dict[str | None, int]:
        return {value: place for place, value in enumerate(self.values())}

    def values(self) -> list[str]:
        return self._table["value"].to_pylist()

    def places(self, texts: Texts) -> np.ndarray:
        """Each text's position in the vocabulary, or −1 for a value that the log lacks."""
        places = self._places
        return np.array([places.get(text, -1) for text in texts], np.int64)

    def codes(self, texts: Texts) -> np.ndarray:
        return self.codes_at(self.places(texts))

    def codes_at(self, places: np.ndarray) -> np.ndarray:
        return self._codes[places]

    def padded(self, lists: list[list[str]], width: int, on_the_left: bool = False) -> np.ndarray:
        lengths = np.array([len(values) for values in lists], np.int64)[:, None]
        slots = np.arange(width)
        filled = slots >= width - lengths if on_the_left else slots < lengths
        codes = np.full(filled.shape, PADDING, np.int32)
        codes[filled] = self.codes([value for values in lists for value in values])
        return codes


def as_text(value: object) -> str | None:
    """A Python value as the readers would give it."""
    if isinstance(value, list | tuple | np.ndarray):
        return LIST_JOINER.join(as_text(part) or "" for part in value)
    if isinstance(value, float | np.floating):
        return None if np.isnan(value) else str(value).removesuffix(".0")
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    return None if value is None else str(value).strip(" ") or None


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
    return {
        field: vocabularies[field].padded([v[-length:] for v in values], length, on_the_left=True)
        for field, values in lists.items()
    }
