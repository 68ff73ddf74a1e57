"""What a store's arrays hold, and what was understood of its log. It is kept as `facts.json`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from bst_jax.data.features import Feature
from bst_jax.data.reading.conventions import Conventions
from bst_jax.data.reading.exclusions import Exclusion
from bst_jax.data.store.position_bias import PositionBias


@dataclass(frozen=True)
class FieldInfo:
    rows: int  # of its embedding table
    distinct: int = 0  # users or items in the whole log
    in_training: int = 0
    edges: Sequence[float] = ()  # of a number's buckets
    longest_in_training: int = 1  # values of a list


@dataclass(frozen=True)
class SplitInfo:
    events: int
    positives: int
    start: int  # Times are microseconds since 1970, UTC.
    end: int


@dataclass(frozen=True)
class Schema:
    """docs/contributing.md follows a row into the store. `Log` explains the reader's findings."""

    content: str  # the digest of the log's files
    spelling: str
    labelled: bool
    label_column: str
    outcomes: Sequence[str]  # the labels' names, if there are several
    has_truth: bool
    weighted: bool
    ready_made: list[str]  # the fields whose histories came with each row
    time_format: str
    dropped: dict[str, int]
    dropped_from: list[int]
    notes: Sequence[str]
    likely_labels: Sequence[str]
    conventions: Conventions
    features: list[Feature]
    homes: dict[str, str]  # each feature's table, by its field
    fields: dict[str, FieldInfo]
    splits: dict[str, SplitInfo]
    era_edges: list[int]
    earlier_rows: list[dict[str, int]]  # each field's table rows in the runs before an update
    trained_until: int | None  # by the weights that an update starts from
    columns: Sequence[Sequence[str]] = ()  # of all the log's files: the table, the name, the role
    tells_order: bool = True  # whether `shown`, or else the rows' order, is the one users saw
    has_requests: bool = False  # whether the log has their column
    shows_lists: bool = False  # whether those of training have, on average, two rows or more
    behaviour_events: int = 0
    behaviour_columns: Sequence[str] = ()  # the fields that their own log has, and `request`
    longest_silence: int = 0  # between two training rows
    history_delay: int = 0  # from an example's time until it enters its user's past
    trend_delay: int | None = None  # until it enters the trends; None: from its request's start
    observed_until: int = 0  # the present, as the examples that a loaded model was given show it
    position_column: str = ""  # the log's name for the display positions, which `shown` holds
    position_bias: PositionBias | None = None  # that the model and the items' counts allow for
    # The features that hold the position, by field, with their code for the top.
    top_codes: dict[str, int] = field(default_factory=dict)

    @classmethod
    def of(cls, stored: dict[str, Any]) -> Self:
        exclusions = tuple(Exclusion(*own) for own in stored["conventions"]["exclusions"])
        typed: dict[str, Any] = {
            "conventions": Conventions(**stored["conventions"] | {"exclusions": exclusions}),
            "features": [Feature(**own) for own in stored["features"]],
            "fields": {name: FieldInfo(**own) for name, own in stored["fields"].items()},
            "splits": {name: SplitInfo(**own) for name, own in stored["splits"].items()},
        }
        if bias := stored.get("position_bias"):
            typed["position_bias"] = PositionBias(**bias)
        return cls(**stored | typed)

    @property
    def start(self) -> int:
        return min(split.start for split in self.splits.values())

    @property
    def end(self) -> int:
        return max(split.end for split in self.splits.values())

    @property
    def known_until(self) -> int:
        return max(self.end, self.observed_until) if self.observed_until else self.end

    @property
    def examples(self) -> int:
        return sum(split.events for split in self.splits.values())

    @property
    def side_tables(self) -> set[str]:
        return {*self.homes.values()} - {"events"}

    @property
    def generations(self) -> list[dict[str, int]]:
        """Each field's table rows in the runs that this one trains on from, and then in its own."""
        return [*self.earlier_rows, {name: info.rows for name, info in self.fields.items()}]

    def fields_of(self, scope: str) -> set[str]:
        """The id and the features of a user or an item."""
        return {scope} | {feature.field for feature in self.features if feature.scope == scope}
