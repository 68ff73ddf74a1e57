"""This module records what the reader inferred about how a log is written."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from bst_jax.data.reading.exclusions import Exclusion


@dataclass(frozen=True)
class Conventions:
    """`Conventions` are the habits of a log that the reader inferred from its cells and rows.

    A run stores them in its schema, under these names. The events that its model is given later
    are often too few to infer anything from, so they are read under the same conventions.

    Attributes:
        item_separator: What stands between the items of a cell. It is empty if a cell is one id.
        marked_items: Whether each listed item ends in its label, as in `N12-1 N7-0`.
        order_lines: Whether only the first line of a purchase order has its user and its time.
        exclusions: The rules for rows that are not events, such as refunds.
        clicked_lists: The label columns that list the ids of a row's clicked items.
        label_lists: The label columns that list a label for each of a row's items.
        blank_negatives: The label columns in which a blank stands for 0.
        click_rows: Whether the log has a row for each click, as well as one for its impression.
        click_file: Whether the clicks came in a second file.
        behaviour_unit: The microseconds to which the times of behaviour are rounded down, or 0.
            Behaviour is the events that only enter users' histories.
        behaviour_offsets: The microseconds by which those units start after UTC's do, such as 5
            hours for New York's days in winter.
    """

    item_separator: str = ""
    marked_items: bool = False
    order_lines: bool = False
    exclusions: tuple[Exclusion, ...] = ()
    clicked_lists: Sequence[str] = ()
    label_lists: Sequence[str] = ()
    blank_negatives: Sequence[str] = ()
    click_rows: bool = False
    click_file: bool = False
    behaviour_unit: int = 0
    behaviour_offsets: Sequence[int] = ()

    @property
    def lists_have_labels(self) -> bool:
        """Says whether each item of a list has its own label. A purchase's items have none."""
        return bool(self.marked_items or self.clicked_lists or self.label_lists)

    def without_exclusions_on(self, column: str) -> Self:
        """Returns a copy under which no row is excluded for its value in this column."""
        remaining = tuple(rule for rule in self.exclusions if rule.column != column)
        return replace(self, exclusions=remaining)


# The conventions of a log in which each row is one event, as it stands.
PLAIN = Conventions()
