"""This module defines the two kinds of feature that are computed for each batch.

A `DerivedFeature` turns a batch's histories (`Past`) and candidates (`Targets`) into codes, which
get embedding tables. Users can write their own; docs/extending.md shows how.

A `PairFeature` turns `Pairs` of a user and an item into numbers, and may read the whole log for it.

A *field* is one input of the model, and a *code* is a row of its embedding table. An item's or a
user's *number* is its index among all the ids in a *store*, which is a log saved as arrays. A
*token* is what the transformer reads for one event of the history, or for the target.

In shapes, B counts the targets, L the events of a history, and K the values of a list.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, get_args

import numpy as np
import pyarrow as pa

from bst_jax.core.errors import UserError
from bst_jax.data.store.events import EventStore

# A field's role says where the model reads it:
#   other      It is embedded for the target, and goes to the MLP as one of the "other features".
#   token      It is embedded as a part of every token.
#   position   It is embedded as the token's position.
#   cross      It is embedded like "other", and is a combination of other fields.
#   raw        It has no embedding, and the model reads it as a number.
Role = Literal["other", "token", "position", "cross", "raw"]


class Past(NamedTuple):
    """A `Past` holds the histories of a batch, with the oldest event first.

    Its arrays have the shape [B, L], or [1, L] if one history serves all the targets.
    """

    codes: dict[str, np.ndarray]  # by the tokens' fields; [B, L, K] for a field that holds lists
    mask: np.ndarray  # False at padding, where a derived feature sees codes, gaps and times of 0
    gaps: np.ndarray  # microseconds from each event to the target
    times: np.ndarray  # microseconds since 1970, UTC

    def latest(self, count: int) -> "Past":
        """Returns the histories, cut to their last `count` events."""
        return Past(
            codes={field: codes[:, -count:] for field, codes in self.codes.items()},
            mask=self.mask[:, -count:],
            gaps=self.gaps[:, -count:],
            times=self.times[:, -count:],
        )

    def repeated(self, counts: np.ndarray | int) -> "Past":
        """Returns each history several times in a row."""
        return Past(
            codes={field: codes.repeat(counts, axis=0) for field, codes in self.codes.items()},
            mask=self.mask.repeat(counts, axis=0),
            gaps=self.gaps.repeat(counts, axis=0),
            times=self.times.repeat(counts, axis=0),
        )


class Targets(NamedTuple):
    """These are a batch's candidate items. They have no labels, so no feature can leak one."""

    codes: dict[str, np.ndarray]  # [B, K] for each field; K is 1 unless the field holds a list
    items: np.ndarray  # [B]: each item's number in the store, or −1 for one that the log lacks
    times: np.ndarray  # [B]: microseconds since 1970, UTC

    def select(self, indices: np.ndarray) -> "Targets":
        """Returns the targets at these indices."""
        codes = {field: values.take(indices, axis=0) for field, values in self.codes.items()}
        return Targets(codes, self.items.take(indices), self.times.take(indices))


@dataclass(frozen=True)
class Field:
    """A `Field` is one integer input that a derived feature adds, with its embedding table."""

    name: str
    rows: int  # All codes lie below this. 0 is padding, 1 is unknown, and values start at 2.
    width: int = 0  # the embedding's width; 0 stands for model.feature_dim
    role: Role = "other"
    title: str = ""  # what reports call the field, if its name says too little
    parts: tuple[str, ...] = ()  # the fields that an export's client needs to compute this one

    def __post_init__(self) -> None:
        if self.role not in get_args(Role):
            raise UserError(
                f"The field {self.name!r} has the role {self.role!r}. Use other or token."
            )


class DerivedFeature:
    """A `DerivedFeature` computes further codes from a batch.

    A subclass defines `fields` and `target_codes`, and also `history_codes` if a field is a part of
    the tokens. Training, serving and exporting all call the same methods.
    """

    # False promises that a target's codes depend on that target alone, and an event's codes on
    # that event's codes and time alone. The timeline model can then share events among targets.
    relates_past_to_target = True

    def __init__(self, store: EventStore) -> None:
        self.store = store

    def field_of(self, column: str) -> str:
        """Returns the key in `targets.codes` and `past.codes` of a declared feature's column."""
        fields = {feature.column: feature.field for feature in self.store.features}
        if column in fields:
            return fields[column]
        if column == self.store.schema.position_column:
            raise UserError(
                f"{type(self).__name__} needs {column!r}, which is learned as a bias and is no "
                "feature. Set data.position_bias=False, and declare it in data.features.context."
            )
        raise UserError(f"{type(self).__name__} needs {column!r}. Declare it in data.features.")

    def fields(self) -> list[Field]:
        """Returns the fields that this feature adds."""
        raise NotImplementedError

    def target_codes(self, targets: Targets, past: Past) -> dict[str, np.ndarray]:
        """Returns integer codes of shape [B] or [B, K] for each field."""
        raise NotImplementedError

    def history_codes(self, past: Past) -> dict[str, np.ndarray]:
        """Returns integer codes shaped like `past.mask`, for each field that is in the tokens."""
        return {}

    def expect(self, rows: np.ndarray) -> None:
        """Announces the store's rows that the model is about to learn from, round by round.

        Only a feature that counts the training rows needs this method and `advance`.
        """

    def advance(self, time: int) -> None:
        """Announces that the model has learned from the expected rows up to this time."""

    def describe(self, field: str) -> dict[str, Any]:
        """Returns the field's entry in an export's inputs.json, which says how to compute it."""
        return {"kind": "derived", "class": f"{type(self).__module__}:{type(self).__qualname__}"}

    def export_tables(self) -> dict[str, pa.Table]:
        """Returns the tables that an export's client needs to compute the fields, by file name."""
        return {}


class StoreItems(NamedTuple):
    """These are some items, as their numbers in one store. −1 is an item that the store lacks."""

    store: EventStore
    items: np.ndarray


class Pairs(NamedTuple):
    """These are B pairs of a user and an item to score, with the stores that know about them.

    In training, one store serves both purposes. In serving, a request may bring its user's history,
    which then lies in a small store of its own, where the items have other numbers.
    """

    history: StoreItems  # the items, in the store that the users' histories come from
    users: np.ndarray  # the users' numbers in that store
    stops: np.ndarray  # the row after each history's last, in that store's `in_known_order`
    times: np.ndarray  # when each pair is scored, in microseconds
    everyone: StoreItems  # the items, in the store with all users' events


class PairFeature(Protocol):
    """A `PairFeature` computes numbers about a user and an item, from all the earlier events.

    It differs from a derived feature in three ways. It may read those events' labels. It also
    counts the new events that a loaded model is given in serving. And it has no embedding table.
    """

    field: str

    def values(self, pairs: Pairs) -> np.ndarray:
        """Returns numbers of shape [B, F]."""

    def describe(self, everyone: EventStore) -> dict[str, Any]:
        """Returns the field's entry in an export's inputs.json."""
