"""A shop's cap on the items of one category that a list may hold."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from bst_jax.core.batch import FIRST_CODE
from bst_jax.core.errors import UserError
from bst_jax.data.reading.spelling import as_texts, plain_name
from bst_jax.evaluation.top import Top
from bst_jax.scoring.scorer import Catalogue
from bst_jax.serving.coder import Coder, Columns
from bst_jax.serving.details import Details

_DEPTH = 4  # A capped list is picked from this many times its length, in each round.


def categories(
    coder: Coder, name: str | None, details: Details, given: Columns, items: Catalogue
) -> np.ndarray:
    """A number for each item's value of this column, or −1 where it has none.

    The value comes from the `details`, or else from the `given` items, or else from the run.
    """
    name = name or coder.data.columns.category or "category"
    own = (f for f in coder.features if f.field in items.codes and not f.is_vector)
    feature = next((f for f in own if plain_name(f.column) == plain_name(name)), None)
    if (column := details.column(name)) is None and not feature:
        raise UserError(
            f"A cap needs each item's {name!r}, which neither the run nor `details` has. Give a "
            "table with it as details, or name another column as cap_by."
        )
    codes = items.codes[feature.field][:, 0].copy() if feature else 0 * items.numbers
    field = feature.field if feature and feature.kind == "categorical" else ""
    stated = {at: text for at, text in enumerate(given.get(field, ())) if text}
    if column is not None:
        if pa.types.is_nested(column.type):
            raise UserError(f"cap_by is {name!r}, which holds lists. Give a column of one value.")
        texts = coder.spelling.of_column(name).values(as_texts(column.to_pylist()))
        stated |= {at: text for at, text in enumerate(texts) if text}
    values = [*dict.fromkeys(stated.values())]
    known = coder.vocabularies[field].codes(values) if field else np.zeros(len(values), int)
    new = max(codes.max(), known.max(initial=FIRST_CODE)) + 1 + np.arange(len(values))
    code_of = dict(zip(values, np.where(known >= FIRST_CODE, known, new), strict=True))
    codes[[*stated]] = [code_of[text] for text in stated.values()]
    return np.maximum(codes - FIRST_CODE, -1)


def capped(
    top_of: Callable[[np.ndarray, int, np.ndarray], Top],
    barred: np.ndarray,
    k: int,
    groups: np.ndarray,
    cap: int,
) -> Top:
    """Each user's best `k`, passing over an item whose group has `cap` better ones.

    `top_of` takes places among the users, a length, and their rows of the mask `barred`.
    """
    shape, short = (len(barred), min(k, len(groups))), np.arange(len(barred))
    columns, scores = np.full(shape, -1), np.full(shape, -np.inf, np.float32)
    while len(short):
        top, again = top_of(short, _DEPTH * k, barred[short]), []
        for user, own, own_scores in zip(short, *top, strict=True):
            own, own_scores = own[own >= 0], own_scores[own >= 0]
            order, earlier = np.argsort(groups[own], kind="stable"), np.empty(len(own), int)
            in_order = groups[own][order]
            earlier[order] = np.arange(len(own)) - in_order.searchsorted(in_order)
            fits = (earlier < cap) | (groups[own] < 0)
            count = min(fits.sum(), k)
            columns[user, :count], scores[user, :count] = own[fits][:k], own_scores[fits][:k]
            if count < k and len(own) == _DEPTH * k:
                barred[user] |= np.isin(groups, groups[own[~fits]])
                barred[user, own[fits]] = False
                again.append(user)
        short = np.array(again, int)
    return Top(columns, scores)
