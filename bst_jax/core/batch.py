"""What the data hands to the model."""

from typing import Any, NamedTuple

# The first two rows of every embedding table are reserved. Real values start at FIRST_CODE.
PADDING = 0
UNKNOWN = 1
FIRST_CODE = 2

LABEL = "label"  # The name of the outcome that a model with one label predicts.

# Fields that the timeline model reads as numbers, without a table.
CLOCK = "clock"  # whole seconds since 1970, modulo CLOCK_PERIOD
CLOCK_PERIOD = 2**31
WINDOW_USER = "window_user"  # tells apart the users who share a window
WINDOW_STOP = "window_stop"  # of a target: how many of its window's slots lie before it
# How often and how lately the user had the target, over their whole past. See `Repeats.describe`.
REPEATS = "repeats"
# What item-to-item counts say of the user's past and the target. See `Counts.describe`.
AFFINITIES = "affinities"
# Live counts of the target's item among all users, and of its user with and without that item.
ITEM_COUNTS, USER_COUNTS = "item_counts", "user_counts"
# A user's counts are a table with a row each for their impressions, clicks and behaviour.
USER_COUNTS_SHAPE = (3, 5)
EVENTS, LATEST_AGE, EVENTS_WITH_ITEM, AGE_WITH_ITEM, EVENTS_SINCE_ITEM = range(5)  # its columns
WINDOWS = (1, 4, 16, 64, 256, 1024)  # how many of an item's latest rows are counted
WHOLE_SHARE = 2**16  # A row's share of its list's attention is counted in these units.
LATEST_CLICKS = (1, 4, 16)  # its clicks whose ages are told, counted from the latest
# Numbers that are equal where the items' raw ids are, even if training never saw them.
IDENTITY = "identity"
# The bucket of the position at which a target was shown. UNKNOWN stands for the top.
DISPLAY_POSITION = "display_position"
LATEST_CLICK_POSITION = "latest_click_position"  # the same of the user's latest click

Array = Any  # NumPy on the host, JAX on a device.


class Batch(NamedTuple):
    """Integer-coded examples, by field name.

    Histories are oldest first and padded on the left. A history with one row is shared by all
    the targets, as when ranking candidates for one user. The timeline model also takes W windows
    of events in place of B histories. Each window then serves B / W consecutive targets.
    """

    history: dict[str, Array]  # [B, L] or [1, L]; [B, L, K] if the field is multi-valued
    target: dict[str, Array]  # [B, K]; K is 1 unless the field is multi-valued
    mask: Array  # [B, L] or [1, L]; False at padding


class Supervision(NamedTuple):
    """What the loss compares a batch's logits with. The model never sees it."""

    labels: dict[str, Array]  # [B] floats, by the outcome's name; NaN where missing
    weights: Array | None  # [B], with a mean of 1 over the training rows; None without weights


class RequestSupervision(NamedTuple):
    """The `Supervision` of a batch in which the rows of each request are adjacent."""

    labels: dict[str, Array]
    weights: Array
    starts: Array  # [B]; True at a request's first row, and at each row that only fills up
