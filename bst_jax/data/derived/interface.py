"""What a derived feature is given, and what it has to provide."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, get_args

import numpy as np
import pyarrow as pa

from bst_jax.core.errors import UserError
from bst_jax.data.store.events import EventStore

Role = Literal["other", "token", "position", "cross", "raw"]


class Past(NamedTuple):
    """The histories of a batch, oldest event first. One row may serve all the targets."""

    codes: dict[str, np.ndarray]  # [B, L] or [1, L] by token field; [B, L, K] for one of lists
    mask: np.ndarray  # False at padding, where a derived feature sees codes, gaps and times of 0
    gaps: np.ndarray  # microseconds from each event to the target
    times: np.ndarray  # microseconds since 1970, UTC

    def latest(self, count: int) -> "Past":
        codes = {field: own[:, -count:] for field, own in self.codes.items()}
        return Past(codes, self.mask[:, -count:], self.gaps[:, -count:], self.times[:, -count:])


class Targets(NamedTuple):
    """The B candidate items of a batch. Their labels are left out, so no feature can leak them."""

    codes: dict[str, np.ndarray]  # [B, K] for each field; K is 1 unless the field holds a list
    items: np.ndarray  # [B]: each item's number in the store, or −1 for one that the log lacks
    times: np.ndarray  # [B]: microseconds since 1970, UTC


@dataclass(frozen=True)
class Field:
    """One integer input that a derived feature adds, and the embedding table that it needs."""

    name: str
    rows: int  # Codes lie below this. 0 is padding, 1 is unknown, and values start at 2.
    width: int = 0  # 0 stands for model.feature_dim
    role: Role = "other"
    title: str = ""  # for reports, if the name says too little
    parts: tuple[str, ...] = ()  # the fields that an export's client needs to compute this one

    def __post_init__(self) -> None:
        if self.role not in get_args(Role):
            raise UserError(
                f"The field {self.name!r} has the role {self.role!r}. Use other or token."
            )


class DerivedFeature:
    """A feature that is computed from a batch. Training, serving and export share one object."""

    # False promises that a target's codes depend on that target alone, and an event's codes on
    # that event's own codes and time. The timeline model can then share events among targets.
    relates_past_to_target = True

    def __init__(self, store: EventStore) -> None:
        self.store = store

    def field_of(self, column: str) -> str:
        """The key in `targets.codes` and `past.codes` of a column that the config declares."""
        fields = {feature.column: feature.field for feature in self.store.features}
        if column == self.store.schema.position_column and column not in fields:
            raise UserError(
                f"{type(self).__name__} needs {column!r}, which is learned as a bias and is no "
                "feature. Set data.position_bias=False, and declare it in data.features.context."
            )
        if column not in fields:
            raise UserError(f"{type(self).__name__} needs {column!r}. Declare it in data.features.")
        return fields[column]

    def fields(self) -> list[Field]:
        raise NotImplementedError

    def target_codes(self, targets: Targets, past: Past) -> dict[str, np.ndarray]:
        """Integer codes of shape [B] or [B, K], for each field."""
        raise NotImplementedError

    def history_codes(self, past: Past) -> dict[str, np.ndarray]:
        """Integer codes shaped like `past.mask`, for each field that is part of the tokens."""
        return {}

    def describe(self, field: str) -> dict[str, Any]:
        """The field's entry in an export's inputs.json, which tells clients how to compute it."""
        return {"kind": "derived", "class": f"{type(self).__module__}:{type(self).__qualname__}"}

    def export_tables(self) -> dict[str, pa.Table]:
        """Tables that such a client needs, by the name of their Parquet file."""
        return {}


class Located(NamedTuple):
    """Items by their numbers in a store. −1 is one that it lacks."""

    store: EventStore
    items: np.ndarray


class Pairs(NamedTuple):
    """The users and items to score, with the logs that hold their pasts."""

    own: Located  # in the log that histories come from
    users: np.ndarray  # in that log
    stops: np.ndarray  # the first row of its `pasts_of` that each past lacks
    times: np.ndarray
    everyone: Located  # in the log of all users' events


class PairFeature(Protocol):
    """Numbers about a user and an item, from all of a log's events before a row, with their labels.

    Unlike a derived feature it follows the events that are given or observed, and has no table.
    """

    field: str

    def values(self, pairs: Pairs) -> np.ndarray:
        """[B, F] numbers."""

    def describe(self, everyone: EventStore) -> dict[str, Any]:
        """The field's entry in an export's inputs.json."""
