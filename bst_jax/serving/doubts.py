"""What a caller should know of a request: the parts that are unknown, or that were not used."""

import logging
import warnings
from collections import Counter

import numpy as np

from bst_jax.batch import UNKNOWN
from bst_jax.data.derived.interface import Past
from bst_jax.data.store.coding import Texts
from bst_jax.data.store.events import EventStore
from bst_jax.errors import InputWarning

logger = logging.getLogger(__name__)
_HISTORY = "item history"


class Doubts:
    """Counts over all the chunks of a request, and warns once at its end."""

    def __init__(self, store: EventStore) -> None:
        self._store = store
        self._names = {"user": "user ids", "item": "item ids", _HISTORY: "items in the histories"}
        self._names |= {f.field: f"values of {f.column!r}" for f in store.features}
        self._given: Counter[str] = Counter()
        self._unknown: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self._ignored: dict[str, None] = {}

    def count(self, field: str, texts: Texts, unknown: np.ndarray) -> None:
        """A feature without a value is meant to be unknown. An id is not."""
        given = np.array([text is not None for text in texts]) | (field in ("user", "item"))
        self._given[field] += int(given.sum())
        if len(odd := np.flatnonzero(unknown & given)):
            self._unknown[field] += len(odd)
            self._examples.setdefault(field, texts[odd[0]] or "")

    def count_codes(self, field: str, texts: Texts, codes: np.ndarray) -> None:
        self.count(field, texts, codes.max(1) <= UNKNOWN)

    def count_history(self, past: Past) -> None:
        self._given[_HISTORY] += int(past.mask.sum())
        self._unknown[_HISTORY] += int((past.codes["item"][past.mask] == UNKNOWN).sum())

    def ignored(self, what: str, reason: str) -> None:
        self._ignored[f"The given {what} was ignored, since {reason}."] = None

    def log_shares(self) -> None:
        fields = [field for field in ("user", "item", "category") if self._given[field]]
        if shares := [f"{f} {self._unknown[f] / self._given[f]:.1%}" for f in fields]:
            logger.info("Rows with an unknown id: %s.", ", ".join(shares))

    def warn(self) -> None:
        """Call this from the public method, so that the warning points at its caller."""
        mostly = [field for field, count in self._unknown.items() if 2 * count > self._given[field]]
        for message in (*map(self._describe, mostly), *self._ignored):
            warnings.warn(message, InputWarning, stacklevel=3)

    def _describe(self, field: str) -> str:
        state = "have no events to make a history of" if field == "user" else "are unknown"
        message = f"{self._unknown[field]:,} of {self._given[field]:,} {self._names[field]} {state}"
        if field in self._examples:
            message += f", such as {self._examples[field][:40]!r}"
        table = self._store.tables.get("item" if field == _HISTORY else field)
        known = table["value"][:2].to_pylist() if table else []
        like = " and ".join(repr(value[:40]) for value in known)
        return f"{message}." + f" The run's own look like {like}." * bool(known)
