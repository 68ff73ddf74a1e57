"""A few users' histories and lists, for a person to judge. The users stay unnamed."""

from collections.abc import Callable
from itertools import zip_longest

import numpy as np
import pyarrow as pa

from bst_jax.evaluation.ranking import SHOWN_ITEMS, Shown
from bst_jax.reports.text_tables import Rows

_HEADINGS = ("Latest events", "Recommended", "Next basket")
_LONGEST_TITLE = 70


def shown_tables(
    users: list[Shown], ids: pa.ChunkedArray, titles_of: Callable[[list[str]], dict[str, str]]
) -> list[Rows]:
    """`ids` are those of the store's items."""
    if not users:
        return []
    items = np.unique(np.concatenate([part for user in users for part in user]))
    id_of = dict(zip(items, ids.take(items).to_pylist(), strict=True))
    titles = titles_of([*id_of.values()])

    def name(item: int, hit: bool = False) -> str:
        title = titles.get(id_of[item], "")[:_LONGEST_TITLE]
        return "✓ " * hit + (f"{title} ({id_of[item]})" if title else id_of[item])

    def rows(user: Shown) -> Rows:
        basket = [name(item) for item in user.basket]
        if len(basket) > SHOWN_ITEMS:
            basket[SHOWN_ITEMS - 1 :] = [f"and {len(basket) - SHOWN_ITEMS + 1:,} more"]
        listed = [name(item, item in user.basket) for item in user.listed]
        lines = zip_longest(map(name, user.past), listed, basket, fillvalue="")
        return [dict(zip(_HEADINGS, line, strict=True)) for line in lines]

    return [rows(user) for user in users]
