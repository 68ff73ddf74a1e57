"""This module defines the batch, which is all that the data hands to the model.

A batch holds *codes*: whole numbers that pick rows of embedding tables. They are kept by *field*,
which is the name of one input, such as "item" or "category". A *target* is the candidate item whose
click is predicted, together with its user and its context.

In shapes, B counts the targets, R the histories, L the events of a history, and K the values of a
list.
"""

from typing import Any, NamedTuple

# The first two rows of every embedding table are reserved. Real values start at FIRST_CODE.
PADDING = 0
UNKNOWN = 1
FIRST_CODE = 2

LABEL = "label"  # This is the name of the outcome that a model with one label predicts.

# The fields below have no embedding table. The models that use them read them as numbers.

# This field holds whole seconds since 1970, modulo CLOCK_PERIOD.
CLOCK = "clock"
CLOCK_PERIOD = 2**31
# The timeline model encodes a run of events once, for all the targets in it. It reads *windows*,
# which are fixed-length rows of events. One window may hold the events of several users.
WINDOW_USER = "window_user"  # tells apart the users who share a window
WINDOW_STOP = "window_stop"  # for a target, how many of its window's slots lie before it
# These numbers are equal where the items' raw ids are, even if training never saw those items.
IDENTITY = "identity"
# This field holds the bucket of the position at which a target was shown. The model takes UNKNOWN
# for the top.
DISPLAY_POSITION = "display_position"
LATEST_CLICK_POSITION = "latest_click_position"  # the same for the user's latest click
# This field holds what item-to-item counts say of the user's history and the target. See
# `data/counting/affinities.py`.
AFFINITIES = "affinities"

# `count_columns.py` names the columns of these three fields. *Live counts* are counts of the
# impressions and clicks that were known before the target's time.
REPEATS = "repeats"  # how often and how lately the user had the target, in their whole history
ITEM_COUNTS = "item_counts"  # the live counts of the target's item, among all users
USER_COUNTS = "user_counts"  # the live counts of the target's user, with any item and with this one

# The item counts cover the item's latest n impressions, for each n here. These windows are
# unrelated to the timeline model's.
WINDOWS = (1, 4, 16, 64, 256, 1024)
# They also hold the age of the item's n-th latest click, for each n here.
LATEST_CLICKS = (1, 4, 16)
# An impression's share of the attention that its list gets is kept in fixed point. This stands for
# 100%, so an even share in a list of four is WHOLE_SHARE / 4.
WHOLE_SHARE = 2**16

Array = Any  # This is a NumPy array on the host, and a JAX array on a device.


class Batch(NamedTuple):
    """A `Batch` holds integer-coded examples, by the name of their field.

    Histories are oldest first, and padded on the left. Each of the R histories serves B / R
    consecutive targets. So R is B if each target has its own, and 1 when candidates are ranked for
    one user. The timeline model also takes windows of events, which are padded on the right.
    """

    history: dict[str, Array]  # [R, L]; [R, L, K] if the field is multi-valued
    target: dict[str, Array]  # [B, K]; K is 1 unless the field is multi-valued
    mask: Array  # [R, L]; False at padding


class LengthGroup(NamedTuple):
    """A `LengthGroup` is some consecutive histories of a batch, with a bound on their lengths."""

    rows: int  # the number of histories, or of windows
    length: int  # None of them has more events.


class Supervision(NamedTuple):
    """This is what the loss compares a batch's logits with. The model never sees it."""

    labels: dict[str, Array]  # [B] floats, by the outcome's name; NaN where missing
    weights: Array | None  # [B], with a mean of 1 over the training rows; None without weights


class RequestSupervision(NamedTuple):
    """This is the `Supervision` of a batch in which the rows of each request are adjacent."""

    labels: dict[str, Array]
    weights: Array
    starts: Array  # [B]; True at a request's first row, and at each row that only pads the batch
