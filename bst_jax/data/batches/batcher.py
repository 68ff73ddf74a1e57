"""Gathering examples and their histories from the store, a batch at a time."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bst_jax.core.batch import FIRST_CODE, PADDING, UNKNOWN, Batch
from bst_jax.core.errors import UserError
from bst_jax.data.batches.id_dropout import IdDropout
from bst_jax.data.derived.interface import DerivedFeature, Field, Past, Targets
from bst_jax.data.draws import first_not_below
from bst_jax.data.store.events import EventStore
from bst_jax.settings import DataSettings


class Examples(NamedTuple):
    rows: np.ndarray  # the event that gives the user, the time and the context
    item_rows: np.ndarray  # the event that gives the item and its features
    labels: np.ndarray


class Spans(NamedTuple):
    """Where histories lie in the sequence of all the events that may enter one."""

    users: np.ndarray
    stop: np.ndarray
    length: np.ndarray


class Batcher:
    """Makes batches of the store's fields and of the derived features.

    A batch's histories hold `context` more events than `data.max_history`. A user's past ends at a
    `stop`, which is the first of the store's rows that it lacks. The user −1 has no past.
    """

    fills_windows = False  # whether training and scoring pack their examples into windows

    def __init__(
        self,
        store: EventStore,
        data: DataSettings,
        derived: Sequence[DerivedFeature] = (),
        context: int = 0,
    ) -> None:
        self.store, self.max_history, self.context = store, data.max_history, context
        self.data, self.length = data, data.max_history + context
        self.positive_only = store.labelled and data.history == "positive"
        self.item_fields = {"item"} | {f.field for f in store.features if f.scope == "item"}
        self.list_fields = {f.field for f in store.features if f.holds_lists}
        self.user_fields = {"user"} | {f.field for f in store.features if f.scope == "user"}
        tokens = self._tokens()
        self.token_fields = [field for field in store.facts["fields"] if field in tokens]
        self.ready_made: list[str] = store.facts["ready_made"]
        if (data.history == "positive" or self.ready_made) and store.has("action"):
            self.token_fields.remove("action")
        self.derived = {feature: feature.fields() for feature in derived}
        self.derived_fields: dict[str, Field] = {}
        for field in (field for fields in self.derived.values() for field in fields):
            if store.has(field.name) or field.name in self.derived_fields:
                raise UserError(f"A derived feature's field cannot be named {field.name!r} too.")
            self.derived_fields[field.name] = field

    def table_rows(self, field: str) -> int:
        derived = self.derived_fields.get(field)
        return derived.rows if derived else self.store.table_rows(field)

    def first_table_rows(self, field: str) -> int:
        """In the first of a line of runs that train on. It decides scales and widths for all."""
        derived, first = self.derived_fields.get(field), self.store.generations[0]
        if derived and derived.role == "cross" and derived.parts:
            return min(derived.rows, FIRST_CODE + math.prod(first[part] for part in derived.parts))
        return derived.rows if derived else first[field]

    @property
    def reads_labels(self) -> bool:
        """Whether the past events' labels matter, other than as their actions."""
        return self.positive_only

    @cached_property
    def training_item_rows(self) -> np.ndarray:
        """The event that describes each item without a look ahead.

        With labels, that is its latest training row, or else its first row.
        """
        store = self.store
        if not store.labelled:
            return store["item_rows"]
        found, rows = store["item_rows"].copy(), np.lexsort((-store["time"], store["item"]))
        trained = rows[store["split"].take(rows) == 0]
        for own in (rows[::-1], trained):
            items, first = np.unique(store["item"].take(own), return_index=True)
            found[items] = own[first]
        return found

    def blank_codes(self, count: int) -> dict[str, np.ndarray]:
        """Of targets that have no value in any field."""
        codes = {
            field: np.full((count, 1), UNKNOWN, np.int32) for field in self.store.facts["fields"]
        }
        for feature in (feature for feature in self.store.features if feature.holds_lists):
            lists = self.store[f"{feature.field}_lists"]
            codes[feature.field] = np.zeros((count, lists.shape[1]), lists.dtype)
            codes[feature.field][:, 0] = 0 if feature.is_vector else feature.code_of_empty_list
        return codes

    def over(self, store: EventStore) -> "Batcher":
        """For the histories of another log, which is in this one's codes."""
        return type(self)(store, self.data, context=self.context)

    def stops_before(self, users: np.ndarray, times: np.ndarray) -> np.ndarray:
        offsets = self.store["all_offsets"]
        start, end = (offsets.take(np.maximum(users, 0) + i) for i in (0, 1))
        return first_not_below(self.store["time"], start, end, times)

    def stops_of(self, rows: np.ndarray) -> np.ndarray:
        if self.data.same_time == "file_order":
            return rows.astype(np.int64)
        return self.stops_before(self.store["user"].take(rows), self.store["time"].take(rows))

    def spans_until(self, users: np.ndarray, stops: np.ndarray) -> Spans:
        """The latest events of each past."""
        store, known = self.store, np.maximum(users, 0)
        start = store["all_offsets"].take(known)
        if self.positive_only:
            start, end = (store["positive_offsets"].take(known + i) for i in (0, 1))
            stops = first_not_below(store["positive_rows"], start, end, stops)
        return Spans(users, stops, np.minimum(stops - start, self.length) * (users >= 0))

    def spans_of(self, rows: np.ndarray) -> Spans:
        return self.spans_until(self.store["user"].take(rows), self.stops_of(rows))

    def rows_in(self, spans: Spans) -> tuple[np.ndarray, np.ndarray]:
        """The store's rows, padded on the left, and their mask."""
        back = np.arange(self.length, 0, -1)
        mask = back <= spans.length[:, None]
        return self.rows_at(spans.stop[:, None] - back, mask), mask

    def rows_at(self, places: np.ndarray, mask: np.ndarray) -> np.ndarray:
        places = places * mask
        if self.positive_only and mask.any():
            return self.store["positive_rows"].take(places)
        return places

    def past_in(self, spans: Spans, times: np.ndarray, training: bool = False) -> Past:
        return self.past_at(*self.rows_in(spans), times[:, None], training)

    def past_at(self, rows: np.ndarray, mask: np.ndarray, now: Any, training: bool) -> Past:
        """These events, coded, with their gaps to `now`."""
        codes = {field: self._codes(field, rows, training) for field in self.token_fields}
        times = self.store["time"].take(rows)
        return Past(codes, mask, (now - times) * mask, times * mask)

    def attended_past(self, rows: np.ndarray) -> Past:
        """These rows' histories without the context."""
        return self.past_of(rows).latest(self.max_history)

    def past_of(self, rows: np.ndarray, training: bool = False) -> Past:
        store = self.store
        if not self.ready_made:
            return self.past_in(self.spans_of(rows), store["time"].take(rows), training)
        lists = {f: store[f"past_{f}"].reshape(-1, self.length)[rows] for f in self.ready_made}
        return self.ready_made_past(lists)

    def ready_made_past(self, lists: dict[str, np.ndarray]) -> Past:
        unknown = {field: np.full_like(lists["item"], UNKNOWN) for field in self.token_fields}
        codes = {
            f: x[..., None] if f in self.list_fields else x for f, x in (unknown | lists).items()
        }
        zeros = np.zeros(lists["item"].shape, np.int64)
        return Past(codes, lists["item"] != PADDING, zeros, zeros)

    def gather(self, examples: Examples, dropout: IdDropout | None = None) -> Batch:
        """A batch of every field. Training passes its `dropout`."""
        past = self.past_of(examples.rows, training=dropout is not None)
        targets = self.targets(examples.rows, examples.item_rows, training=dropout is not None)
        if dropout:
            dropout.apply(past.codes, "history")
            dropout.apply(targets.codes, "target")
        return self.complete(past, self.related(targets, examples.rows))

    def candidates(self, row: int, item_rows: np.ndarray) -> Batch:
        """Many items for the user, time and context of one row. They share its one history."""
        rows = np.full_like(item_rows, row)
        targets = self.related(self.targets(rows, item_rows, training=False), rows)
        return self.complete(self.past_of(np.array([row])), targets)

    def sample(self) -> Batch:
        """A batch of one row, which shows the fields and their shapes."""
        row = self.store["train_rows"][:1]
        return self.candidates(row[0], row)

    def complete(self, past: Past, targets: Targets) -> Batch:
        """Hides the target's action, adds the derived features, and zeroes the padding."""
        hidden = {"action": np.full_like(targets.codes["item"], UNKNOWN)}
        targets = targets._replace(codes=targets.codes | hidden)
        history = {name: (codes.T * past.mask.T).T for name, codes in past.codes.items()}
        for name in self.list_fields.intersection(history):
            width = max(history[name].shape[2], targets.codes[name].shape[1])
            history[name] = widened(history[name], width)
            targets.codes[name] = widened(targets.codes[name], width)
        past, target = past._replace(codes=dict(history)), dict(targets.codes)
        for feature, fields in self.derived.items():
            own, earlier = feature.target_codes(targets, past), feature.history_codes(past)
            for field in fields:
                codes = _checked(feature.target_codes, field, own.get(field.name))
                target[field.name] = codes.reshape(len(targets.items), -1)
                if field.role in ("token", "position", "raw"):
                    codes = _checked(
                        feature.history_codes, field, earlier.get(field.name), past.mask
                    )
                    history[field.name] = codes
                    if target[field.name].shape[1] > 1:
                        raise UserError(
                            f"The token field {field.name!r} needs one code for each row."
                        )
        return Batch(history, target, past.mask)

    def targets(self, rows: np.ndarray, item_rows: np.ndarray, training: bool) -> Targets:
        store = self.store
        codes = {
            name: self.target_codes(name, item_rows if name in self.item_fields else rows, training)
            for name in store.facts["fields"]
        }
        return Targets(codes, store["item"].take(item_rows), store["time"].take(rows))

    def related(self, targets: Targets, rows: np.ndarray) -> Targets:
        """The targets of these rows, with what the model reads of the users' whole past."""
        return targets

    def related_to(
        self, targets: Targets, users: np.ndarray, items: np.ndarray, stops: np.ndarray
    ) -> Targets:
        """`related`, for any pasts and items of this store."""
        return targets

    def _tokens(self) -> set[str]:
        return {"item", "action"} | {f.field for f in self.store.features if f.in_token}

    def target_codes(self, field: str, rows: np.ndarray, training: bool = False) -> np.ndarray:
        codes = self._codes(field, rows, training)
        return codes if field in self.list_fields else codes[:, None]

    def _codes(self, field: str, rows: np.ndarray, training: bool) -> np.ndarray:
        """Shaped like `rows`, with one more axis if the field holds lists."""
        codes = self.store.codes(field, rows)
        if field not in self.list_fields:
            return codes
        width = self.store.facts["fields"][field]["longest_in_training"] if training else None
        return self.store[f"{field}_lists"][codes, :width]


def widened(lists: np.ndarray, width: int) -> np.ndarray:
    return np.pad(lists, [(0, 0)] * (lists.ndim - 1) + [(0, width - lists.shape[-1])])


def _checked(
    method: Any, field: Field, codes: np.ndarray | None, mask: np.ndarray | bool = True
) -> np.ndarray:
    """The codes, with padding zeroed. A code past its table would silently read another row."""
    if codes is not None and (codes := np.asarray(codes) * mask).dtype.kind in "iu":  # noqa: SIM102
        if codes.min() >= 0 and codes.max() < field.rows:
            return codes.astype(np.int32, copy=False)
    raise UserError(
        f"{type(method.__self__).__name__}.{method.__name__} must give the field {field.name!r} "
        f"integer codes from 0 to {field.rows - 1}."
    )
