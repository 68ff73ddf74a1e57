"""What a log was found to mean by its cells and its rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from bst_jax.data.reading.exclusions import Exclusion


@dataclass(frozen=True)
class Conventions:
    """A run keeps these, so that the events that it is given later are read as its log was."""

    item_separator: str = ""  # between the items of a cell
    marked_items: bool = False  # whether each of them ends in its label, as in `N12-1`
    order_lines: bool = False  # whether only an order's first line has its user and time
    exclusions: tuple[Exclusion, ...] = ()
    clicked_lists: Sequence[str] = ()  # the label columns that list a row's clicked items
    label_lists: Sequence[str] = ()  # those that list a label for each of its items
    blank_negatives: Sequence[str] = ()  # those in which a blank stands for 0
    click_rows: bool = False  # whether the log has a row for each click, beside its impression's
    click_file: bool = False  # whether a second file had those rows
    behaviour_unit: int = 0  # the microseconds to which the behaviour's times are cut, if they are
    behaviour_offsets: Sequence[int] = ()  # of those units' starts from UTC's

    @property
    def lists_have_labels(self) -> bool:
        """Each item of a list has a label of its own, which a basket's items do not."""
        return bool(self.marked_items or self.clicked_lists or self.label_lists)

    def sparing(self, column: str) -> Self:
        """A copy under which no row is left out for its value in this column."""
        return replace(self, exclusions=tuple(e for e in self.exclusions if e.column != column))


PLAIN = Conventions()  # those of a log in which each row is one event, as it stands
