"""A store's `Schema` says what its arrays hold, and what the reader understood of its log.

It is saved as the store's `facts.json`, so the names of its attributes are a stored format. All its
times and delays are in microseconds, and times count from 1970, UTC.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from bst_jax.data.features import Feature
from bst_jax.data.reading.conventions import Conventions
from bst_jax.data.reading.exclusions import Exclusion
from bst_jax.data.store.position_bias import PositionBias


@dataclass(frozen=True)
class FieldInfo:
    """A `FieldInfo` holds the sizes of one field. Those that do not apply keep their defaults."""

    rows: int  # the rows of its embedding table
    distinct: int = 0  # for the user and the item: how many the whole log has
    in_training: int = 0  # and how many of those occur in training
    edges: Sequence[float] = ()  # for a number: the edges between its buckets
    longest_in_training: int = 1  # for a list or a vector: the most values in a training row


@dataclass(frozen=True)
class SplitInfo:
    """A `SplitInfo` sums up the examples of one split."""

    events: int
    positives: int
    start: int  # the time of the first one
    end: int  # the time of the last one


@dataclass(frozen=True)
class Schema:
    """A `Schema` describes one event store. docs/contributing.md follows a row into the store.

    A store of an older format may lack the attributes that have a default.
    """

    content: str  # the digest of the log's files
    spelling: str  # the name of the rules by which the cells' texts were normalised
    labelled: bool  # False if the log holds only positive events
    label_column: str  # the name of the main label's column
    outcomes: Sequence[str]  # the labels' names, if there are several
    has_truth: bool  # whether the rows have their true click probabilities, as simulated ones do
    weighted: bool  # whether the rows have weights
    ready_made: list[str]  # the fields whose histories came as a list with each row
    time_format: str  # how the log writes its times
    dropped: dict[str, int]  # how many rows were left out, by reason
    dropped_from: list[int]  # the indexes of the log's files that held those rows
    notes: Sequence[str]  # the reader's warnings, which are logged whenever the store is prepared
    likely_labels: Sequence[str]  # the columns that look like labels, in a log that has none set
    conventions: Conventions  # the log's habits, by which later files of its kind are read too
    features: list[Feature]
    homes: dict[str, str]  # by a feature's field, the table that has it: events, users or items
    fields: dict[str, FieldInfo]
    splits: dict[str, SplitInfo]  # only those that have rows
    era_edges: list[int]  # the times that cut the training period into equally full eras
    # For each earlier run that this one trains on from, oldest first: each field's table rows.
    earlier_rows: list[dict[str, int]]
    trained_until: int | None  # in an update, the latest time that its starting weights have seen

    # For each column of the log's files: its table, its name, and the role that it was given.
    columns: Sequence[Sequence[str]] = ()
    # Whether the display positions, or else the order of the rows, give the order that users saw.
    tells_order: bool = True
    has_requests: bool = False  # whether the log has a column of request ids
    shows_lists: bool = False  # whether the training requests have two rows or more, on average
    behaviour_events: int = 0  # how many events are behaviour, and no examples
    # The fields that the behaviour has values for, and "request" if it has request ids.
    behaviour_columns: Sequence[str] = ()
    longest_silence: int = 0  # the longest time from one training row to the next
    history_delay: int = 0  # from an example's time until it enters its user's history
    # From an example's time until it enters the trends. With None, it does at its request's start.
    trend_delay: int | None = None
    # The present time, to judge by the examples that a loaded model was given. 0 if there are none.
    observed_until: int = 0
    position_column: str = ""  # the name of the log's column of display positions
    position_bias: PositionBias | None = None  # the bias that the model and the counts allow for
    # For each feature that holds the display position, by its field: its code for the top position.
    top_codes: dict[str, int] = field(default_factory=dict)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Returns the schema that the content of a `facts.json` describes."""
        exclusions = tuple(Exclusion(*values) for values in stored["conventions"]["exclusions"])
        nested: dict[str, Any] = {
            "conventions": Conventions(**(stored["conventions"] | {"exclusions": exclusions})),
            "features": [Feature(**values) for values in stored["features"]],
            "fields": {name: FieldInfo(**values) for name, values in stored["fields"].items()},
            "splits": {name: SplitInfo(**values) for name, values in stored["splits"].items()},
        }
        if stored.get("position_bias"):
            nested["position_bias"] = PositionBias(**stored["position_bias"])
        return cls(**(stored | nested))

    @property
    def start(self) -> int:
        """This is the time of the log's first example."""
        return min(split.start for split in self.splits.values())

    @property
    def end(self) -> int:
        """This is the time of the log's last example."""
        return max(split.end for split in self.splits.values())

    @property
    def known_until(self) -> int:
        """This is the time up to which events are known, from the log or from later observation."""
        return max(self.end, self.observed_until) if self.observed_until else self.end

    @property
    def examples(self) -> int:
        """This is the number of examples in all splits."""
        return sum(split.events for split in self.splits.values())

    @property
    def side_tables(self) -> set[str]:
        """These are the side tables that hold any feature: "users", "items", both or neither."""
        return set(self.homes.values()) - {"events"}

    @property
    def generations(self) -> list[dict[str, int]]:
        """These are the `earlier_rows`, followed by each field's table rows in this store."""
        return [*self.earlier_rows, {name: info.rows for name, info in self.fields.items()}]

    def fields_of(self, scope: str) -> set[str]:
        """Returns the fields that describe a "user" or an "item": its id and its features."""
        return {scope} | {feature.field for feature in self.features if feature.scope == scope}
