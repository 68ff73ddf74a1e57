"""Collects what a caller should be told of their input: what was unknown, and what was not used.

Unknown ids are scored all the same, so a wrong column or spelling would otherwise go unnoticed.
"""

import logging
import warnings
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from bst_jax.core.batch import ITEM_COUNTS, UNKNOWN, Batch
from bst_jax.core.errors import InputWarning
from bst_jax.data.reading.time_formats import YEAR
from bst_jax.data.reading.times import format_time
from bst_jax.data.store.coding import TextIndex, Texts
from bst_jax.data.store.events import EventStore

logger = logging.getLogger(__name__)
_HISTORY_ITEMS = "item history"  # They are counted like a field, under this key.
_ID_TITLES = {"user": "user ids", "item": "item ids", _HISTORY_ITEMS: "items in the histories"}
_MAX_CHECKED_FOR_ZEROS = 1000


class ValueCounts(NamedTuple):
    """`ValueCounts` say how many values of one field a call got, and how many were unknown."""

    given: int
    unknown: int


class InputWarnings:
    """`InputWarnings` counts over all chunks of one call, so `warn` says each thing once."""

    def __init__(self, store: EventStore) -> None:
        self._store = store
        self._given_counts: defaultdict[str, int] = defaultdict(int)
        self._unknown_counts: defaultdict[str, int] = defaultdict(int)
        self._unknown_examples: dict[str, str] = {}
        self._leading_zero_notes: dict[str, str] = {}
        self._notes: dict[str, None] = {}  # a set that keeps its order

    def count_unknown(
        self,
        field: str,
        texts: Texts,
        is_unknown: np.ndarray,
        known: TextIndex | None = None,
        repeats: np.ndarray | None = None,
    ) -> None:
        """Counts a field's given and unknown values.

        A blank feature is meant to be unknown, and is not counted. A blank id is.

        Args:
            field: The field.
            texts: Its given values.
            is_unknown: True for each value that the model does not know.
            known: The known values, among which a value is sought with other leading zeros.
            repeats: How often each value was given, if not once.
        """
        unknown_rows = is_unknown.nonzero()[0].tolist()
        blank_rows = []
        if field not in ("user", "item") and None in texts:
            blank_rows = [row for row, text in enumerate(texts) if text is None]
            unknown_rows = [row for row in unknown_rows if texts[row] is not None]
        if repeats is None:
            self._given_counts[field] += len(texts) - len(blank_rows)
        else:
            self._given_counts[field] += int(repeats.sum() - repeats[blank_rows].sum())
        if not unknown_rows:
            return
        unknown_count = len(unknown_rows) if repeats is None else int(repeats[unknown_rows].sum())
        self._unknown_counts[field] += unknown_count
        self._unknown_examples.setdefault(field, texts[unknown_rows[0]] or "")
        if known and field not in self._leading_zero_notes:
            sample = {texts[row] or "" for row in unknown_rows[:_MAX_CHECKED_FOR_ZEROS]}
            self._check_leading_zeros(field, sample, known)

    def count_history_items(self, batch: Batch) -> None:
        """Counts the items in a batch's histories, and those without an embedding of their own."""
        if ITEM_COUNTS in batch.target and self._store.schema.shows_lists:
            return  # Such a model relies on its counts, and most items may have no embedding.
        self._given_counts[_HISTORY_ITEMS] += int(np.count_nonzero(batch.mask))
        self._unknown_counts[_HISTORY_ITEMS] += int(
            np.count_nonzero(batch.history["item"] == UNKNOWN)
        )

    def check_times(self, times: np.ndarray) -> None:
        """Notes if most times lie over a year before the run's log, which suggests a wrong unit."""
        early_times = times[times < self._store.schema.start - YEAR]
        if len(early_times) > len(times) / 2:
            self._add_note(
                f"The time {format_time(int(early_times[0]))} UTC lies over a year before "
                "the run's log, so there are no earlier events. Write times as the log had them."
            )

    def note_ignored(self, what: str, reason: str) -> None:
        """Notes that an argument or a column was not used."""
        self._add_note(f"The given {what} was ignored, since {reason}.")

    def note_missing_feature(self, column: str, advice: str) -> None:
        """Notes that the candidates lack a feature that differed among them in training."""
        self._add_note(
            f"This run has learned from each candidate's {column!r}, and orders worse without it. "
            f"{advice}"
        )

    def counts(self) -> dict[str, ValueCounts]:
        """Returns the counts of each field that got values.

        The keys are `user`, `item`, `item history` and the fields of the run's features.
        """
        return {
            field: ValueCounts(given, self._unknown_counts[field])
            for field, given in self._given_counts.items()
            if given
        }

    def notes(self) -> list[str]:
        """Returns the messages other than the counts, such as that an argument was ignored.

        They quote no id, so a service may log them.
        """
        zero_notes = [
            f"Some {self._title(field)} differ from the run's only in their leading zeros."
            for field in self._leading_zero_notes
        ]
        return [*zero_notes, *self._notes]

    def log_unknown_shares(self) -> None:
        """Logs the share of unknown users, items and categories, however small it is."""
        shares = [
            f"{field} {self._unknown_counts[field] / self._given_counts[field]:.1%}"
            for field in ("user", "item", "category")
            if self._given_counts[field]
        ]
        if shares:
            logger.info("Rows with an unknown id: %s.", ", ".join(shares))

    def warn(self) -> None:
        """Gives an `InputWarning` for each field that was mostly unknown, and for each note.

        Call it directly from the public method, so that the warning points at that one's caller.
        """
        messages = [
            self._describe_unknown(field)
            for field, count in self._unknown_counts.items()
            if 2 * count > self._given_counts[field]
        ]
        for message in (*messages, *self._leading_zero_notes.values(), *self._notes):
            warnings.warn(message, InputWarning, stacklevel=3)

    def _title(self, field: str) -> str:
        """Returns what messages call the values of a field."""
        for feature in self._store.features:
            if feature.field == field:
                return f"values of {feature.column!r}"
        return _ID_TITLES[field]

    def _add_note(self, message: str) -> None:
        self._notes[message] = None

    def _check_leading_zeros(self, field: str, unknown_texts: set[str], known: TextIndex) -> None:
        """Notes an unknown value like 7 where the run has 007. Data frames often drop the zeros."""
        for text in unknown_texts:
            known_text = known.with_other_zeros(text)
            if known_text not in (None, text):
                self._leading_zero_notes[field] = (
                    f"Among the {self._title(field)}, {text[:40]!r} is unknown, though the run "
                    f"has {known_text!r:.42}. Leading zeros count: read the column as text."
                )

    def _describe_unknown(self, field: str) -> str:
        counts = f"{self._unknown_counts[field]:,} of {self._given_counts[field]:,}"
        state = "have no events to make a history of" if field == "user" else "are unknown"
        message = f"{counts} {self._title(field)} {state}"
        if field in self._unknown_examples:
            message += f", such as {self._unknown_examples[field][:40]!r}"
        vocabulary = self._store.vocabulary_table("item" if field == _HISTORY_ITEMS else field)
        if not vocabulary:
            return f"{message}."
        examples = " and ".join(repr(value[:40]) for value in vocabulary["value"][:2].to_pylist())
        return f"{message}. The run's own look like {examples}."
