"""What a caller should know of a request: the parts that are unknown, or that were not used."""

import logging
import warnings
from collections import Counter

import numpy as np

from bst_jax.core.batch import ITEM_COUNTS, UNKNOWN, Batch
from bst_jax.core.errors import InputWarning
from bst_jax.data.reading.times import describe
from bst_jax.data.store.coding import TextIndex, Texts
from bst_jax.data.store.events import EventStore

logger = logging.getLogger(__name__)
_HISTORY = "item history"
_YEAR = 365 * 86_400 * 10**6


class InputWarnings:
    """Counts over all the chunks of a request, and warns once at its end."""

    def __init__(self, store: EventStore) -> None:
        self._store = store
        self._names = {"user": "user ids", "item": "item ids", _HISTORY: "items in the histories"}
        self._names |= {f.field: f"values of {f.column!r}" for f in store.features}
        self._given: Counter[str] = Counter()
        self._unknown: Counter[str] = Counter()
        self._examples: dict[str, str] = {}
        self._notes: dict[str, None] = {}
        self._zeros: dict[str, str] = {}

    def count(
        self, field: str, texts: Texts, unknown: np.ndarray, known: TextIndex | None = None
    ) -> None:
        """A feature without a value is meant to be unknown. An id is not."""
        given = np.array([text is not None for text in texts], bool) | (field in ("user", "item"))
        self._given[field] += int(given.sum())
        if odd := np.flatnonzero(unknown & given).tolist():
            self._unknown[field] += len(odd)
            self._examples.setdefault(field, texts[odd[0]] or "")
        if known and field not in self._zeros:
            for text in {texts[at] or "" for at in odd[:1000]}:
                if (own := known.with_other_zeros(text)) not in (None, text):
                    self._zeros[field] = (
                        f"Among the {self._names[field]}, {text[:40]!r} is unknown, though the run "
                        f"has {own!r:.42}. Leading zeros count: read the column as text."
                    )

    def count_times(self, times: np.ndarray) -> None:
        if len(early := times[times < self._store.schema.start - _YEAR]) > len(times) / 2:
            self._notes[
                f"The time {describe(int(early[0]))} UTC lies over a year before the run's log, "
                "so there are no earlier events. Write times as the log had them."
            ] = None

    def count_history(self, batch: Batch) -> None:
        if ITEM_COUNTS in batch.target and self._store.schema.shows_lists:
            return  # Most items may have no embedding there.
        self._given[_HISTORY] += int(batch.mask.sum())
        self._unknown[_HISTORY] += int((batch.history["item"] == UNKNOWN).sum())

    def ignored(self, what: str, reason: str) -> None:
        self._notes[f"The given {what} was ignored, since {reason}."] = None

    def left_out(self, column: str, advice: str) -> None:
        self._notes[
            f"This run has learned from each candidate's {column!r}, and orders worse without it. "
            f"{advice}"
        ] = None

    def log_shares(self) -> None:
        fields = [field for field in ("user", "item", "category") if self._given[field]]
        if shares := [f"{f} {self._unknown[f] / self._given[f]:.1%}" for f in fields]:
            logger.info("Rows with an unknown id: %s.", ", ".join(shares))

    def warn(self) -> None:
        """Call this from the public method, so that the warning points at its caller."""
        mostly = [field for field, count in self._unknown.items() if 2 * count > self._given[field]]
        for message in (*map(self._describe, mostly), *self._zeros.values(), *self._notes):
            warnings.warn(message, InputWarning, stacklevel=3)

    def _describe(self, field: str) -> str:
        state = "have no events to make a history of" if field == "user" else "are unknown"
        message = f"{self._unknown[field]:,} of {self._given[field]:,} {self._names[field]} {state}"
        if field in self._examples:
            message += f", such as {self._examples[field][:40]!r}"
        table = self._store.tables.get("item" if field == _HISTORY else field)
        known = table["value"][:2].to_pylist() if table else []
        like = " and ".join(repr(value[:40]) for value in known)
        return f"{message}. The run's own look like {like}." if known else f"{message}."
