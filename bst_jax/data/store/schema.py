"""A store's `Schema` says what its arrays hold, and what the reader understood of its log.

A store is a log that was integer-coded and saved as arrays. The schema is saved as its
`facts.json`, so the names of its attributes are a stored format. All its times and delays are in
microseconds, and times count from 1970, UTC.

An *example* is an event that is trained or scored on, and *behaviour* is an event that only enters
histories. A *field* is one input of the model, such as the item. The *trends* are features that
count an item's earlier training rows. An *update* is a run that continues training an earlier run's
model on a newer log.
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

    rows: int  # the rows of its embedding table, of which the last may be spare
    distinct: int = 0  # for the user and the item: how many the whole log has
    in_training: int = 0  # and how many of those occur in training
    edges: Sequence[float] = ()  # for a numeric feature: the edges between its buckets
    longest_in_training: int = 1  # for a list or a vector: the most values in a training row


@dataclass(frozen=True)
class SplitInfo:
    """A `SplitInfo` sums up the examples of one split."""

    events: int  # the number of examples; behaviour is not counted
    positives: int  # how many of them have the label 1
    start: int  # the time of the first example
    end: int  # the time of the last example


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
    conventions: Conventions  # how the log is written; later files are read in the same way
    features: list[Feature]
    homes: dict[str, str]  # for each feature's field, its table: events, users or items
    fields: dict[str, FieldInfo]
    splits: dict[str, SplitInfo]  # only those that have rows
    # The times that cut the training period into *eras*, which are spans with equally many rows. A
    # model can embed an event's era. An update keeps the earlier store's edges.
    era_edges: list[int]
    # Embedding tables grow when their rows run out. These are their sizes by field before each time
    # that any grew, oldest first. After one update it may be [{"item": 900, ...}].
    earlier_rows: list[dict[str, int]]
    trained_until: int | None  # in an update, the latest time that its starting weights have seen

    # For each column of the log's files: its table, its name, and what it was read as.
    columns: Sequence[Sequence[str]] = ()
    # Whether the display positions, or else the order of the rows, give the order that users saw.
    tells_order: bool = True
    has_requests: bool = False  # whether the log has a column of request ids
    shows_lists: bool = False  # whether the training requests have two rows or more, on average
    behaviour_events: int = 0  # how many events are behaviour rather than examples
    # The fields that the behaviour has values for, and "request" if it has request ids.
    behaviour_columns: Sequence[str] = ()
    # The longest time from one training row to the next. In serving, a much longer gap is taken to
    # mean that events are missing or wrongly dated.
    longest_silence: int = 0
    history_delay: int = 0  # from an example's time until it enters its user's history
    # From an example's time until it enters the trends. It is None only in an older store, whose
    # trends count each example from the start of its request, without waiting for its label.
    trend_delay: int | None = None
    # The latest credible time among the examples that a loaded model was given, or 0 without any.
    # Only serving sets it, on a copy in memory. It is here so that the features that compute ages
    # find the present in the store, as they do in training.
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
        # A plain maximum would take the 0 for a time, and be wrong for a log that ends before 1970.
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
        """These are the embedding tables' sizes by field: all earlier ones, then the present.

        The first entry is from the original training run, and each growth of a table adds one.
        """
        return [*self.earlier_rows, _table_rows(self.fields)]

    def rows_before(self, fields: dict[str, FieldInfo]) -> list[dict[str, int]]:
        """Returns the `earlier_rows` of a store that builds on this one, and has these fields."""
        has_grown = _table_rows(fields) != _table_rows(self.fields)
        return self.generations if has_grown else self.earlier_rows

    def fields_of(self, scope: str) -> set[str]:
        """Returns the fields that describe a "user" or an "item": its id and its features."""
        return {scope} | {feature.field for feature in self.features if feature.scope == scope}


def _table_rows(fields: dict[str, FieldInfo]) -> dict[str, int]:
    return {name: info.rows for name, info in fields.items()}
