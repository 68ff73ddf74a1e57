"""These tables show a few users' recommendations, for a person to judge. No user is named.

"Shown" means printed in the run's report, and has nothing to do with impressions in the log. A
basket is a user's positive events at one timestamp. The next basket is the held-out one that the
recommendations try to predict.
"""

from collections.abc import Callable
from itertools import zip_longest

import numpy as np
import pyarrow as pa

from bst_jax.evaluation.ranking import SHOWN_ITEMS, ExampleList
from bst_jax.reports.text_tables import Rows

_HEADINGS = ("Latest events", "Recommended", "Next basket")
_MAX_TITLE_LENGTH = 70


def shown_tables(
    users: list[ExampleList], ids: pa.ChunkedArray, titles_of: Callable[[list[str]], dict[str, str]]
) -> list[Rows]:
    """Returns a table for each user, with their history, their list and their next basket.

    Args:
        users: Each user's three lists of items. An item is given by its index in `ids`.
        ids: All of the log's item ids.
        titles_of: Given some ids, it returns the title of each that has one.
    """
    if not users:
        return []
    # An `ExampleList` is a named tuple, so iterating over it gives its three arrays of items.
    items = np.unique(np.concatenate([items for user in users for items in user]))
    item_ids = ids.take(items).to_pylist()
    titles = titles_of(item_ids)
    names = {}
    for item, item_id in zip(items, item_ids, strict=True):
        title = titles.get(item_id, "")[:_MAX_TITLE_LENGTH]
        names[item] = f"{title} ({item_id})" if title else item_id
    return [_user_table(user, names) for user in users]


def _user_table(user: ExampleList, names: dict[int, str]) -> Rows:
    """Sets three lists side by side. A tick marks a recommended item that the user then took."""
    history = [names[item] for item in user.history]
    recommended = [
        f"✓ {names[item]}" if item in user.basket else names[item] for item in user.listed
    ]
    basket = [names[item] for item in user.basket]
    if len(basket) > SHOWN_ITEMS:
        left_out = len(basket) - SHOWN_ITEMS + 1
        basket = [*basket[: SHOWN_ITEMS - 1], f"and {left_out:,} more"]
    lines = zip_longest(history, recommended, basket, fillvalue="")
    return [dict(zip(_HEADINGS, line, strict=True)) for line in lines]
