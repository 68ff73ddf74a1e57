"""This module names the columns of the three count features.

`data/derived/` computes each feature as an array of whole numbers, with one row for each pair of a
user and a target item. The models, the baselines and the ONNX export read it by these names.

    Feature        Field of the batch   Columns
    item counts    ITEM_COUNTS          `ItemCountColumns.split(counts).clicks`
    user counts    USER_COUNTS          `user_count_table(counts)[..., kind, column]`, with an
                                        `EventKind` and a `UserCountColumn`
    repeats        REPEATS              `repeats[..., RepeatColumn.ITEM_EVENTS]`

An *age* is 1 + the whole seconds since an event. An age of 0 means that there is no such event.
Everything here works on NumPy and on JAX arrays.
"""

from enum import IntEnum
from typing import NamedTuple, Self

from bst_jax.core.batch import LATEST_CLICKS, WINDOWS, Array

MAX_AGE_SECONDS = 2**31 - 2  # An age's seconds are cut here, so that it fits into an int32.

# An item's rows are counted over several windows: all of them, and then the latest few for each
# size in WINDOWS.
ITEM_WINDOW_COUNT = 1 + len(WINDOWS)
ITEM_COUNT_WIDTH = 1 + 3 * ITEM_WINDOW_COUNT + len(LATEST_CLICKS)


class ItemCountColumns(NamedTuple):
    """These are the item counts, cut into their groups of columns, in the order of the array.

    They describe the item's earlier impressions among all users. W is ITEM_WINDOW_COUNT. Where the
    item has too few impressions or clicks for a column, its earliest one stands in.
    """

    impressions: Array  # [..., 1] the number of all its impressions
    clicks: Array  # [..., W] the clicks in each window
    # [..., W] the mean share of its list's attention that an impression in the window had, in
    # units of 1 / WHOLE_SHARE. Without display positions, an item in a list of 4 has a quarter.
    mean_shares: Array
    window_ages: Array  # [..., W] the age of each window's oldest impression
    click_ages: Array  # [..., len(LATEST_CLICKS)] the age of the n-th latest click, for each n

    @classmethod
    def split(cls, counts: Array) -> Self:
        """Cuts an array of shape [..., ITEM_COUNT_WIDTH] into its groups."""
        clicks_start = 1
        shares_start = clicks_start + ITEM_WINDOW_COUNT
        window_ages_start = shares_start + ITEM_WINDOW_COUNT
        click_ages_start = window_ages_start + ITEM_WINDOW_COUNT
        return cls(
            impressions=counts[..., :clicks_start],
            clicks=counts[..., clicks_start:shares_start],
            mean_shares=counts[..., shares_start:window_ages_start],
            window_ages=counts[..., window_ages_start:click_ages_start],
            click_ages=counts[..., click_ages_start:],
        )


class EventKind(IntEnum):
    """These are the rows of the user counts, which count each kind of event separately."""

    IMPRESSIONS = 0  # the examples (events that are trained or scored on), clicked or not
    CLICKS = 1  # the positive examples
    BEHAVIOUR = 2  # events that only enter histories, such as views from a second log


class UserCountColumn(IntEnum):
    """These are the columns of the user counts. Each is about the user's events of one kind."""

    EVENTS = 0  # how many there are
    LATEST_AGE = 1  # the age of the latest one
    EVENTS_WITH_ITEM = 2  # how many of them have the target item
    AGE_WITH_ITEM = 3  # the age of the latest one with the target item
    EVENTS_SINCE_ITEM = 4  # how far back that one lies: 1 if it is the latest, 0 if there is none


USER_COUNTS_SHAPE = (len(EventKind), len(UserCountColumn))


def user_count_table(counts: Array) -> Array:
    """Unfolds the flat user counts of a batch into the shape [B, EventKind, UserCountColumn]."""
    return counts.reshape(-1, *USER_COUNTS_SHAPE)


class RepeatColumn(IntEnum):
    """These are the columns of the repeat features: how often and how lately a user had an item.

    All of them are 0 for an item that the user never had. A *basket* is all of a user's events with
    one timestamp. The user's latest basket lies 1 basket back, the one before it 2, and so on.
    """

    ITEM_EVENTS = 0  # the user's events with the item
    ITEM_POSITIVES = 1  # the positive ones among them
    USER_EVENTS = 2  # the user's events with any item
    USER_BASKETS = 3  # the user's baskets
    SECONDS_SINCE_ITEM = 4  # from the latest event with the item to the user's latest event
    BASKETS_SINCE_FIRST = 5  # how many baskets back the first event with the item lies
    BASKETS_SINCE_LATEST = 6  # the same for the latest event with the item
    BASKETS_SINCE_SECOND_LATEST = 7  # or 0 if the user had the item only once
    BASKETS_SINCE_THIRD_LATEST = 8  # or 0 if the user had the item at most twice


REPEAT_WIDTH = len(RepeatColumn)
# The last three repeat columns are about the n-th latest event with the item, for each n here.
LATEST_REPEATS = (1, 2, 3)
