"""Applies the arguments `exclude` and `cap` of `rank` to one request's ordered candidates.

They mean what they mean to `recommend`, with the candidates as the catalogue.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from bst_jax.data.store.coding import Texts
from bst_jax.serving import category_cap
from bst_jax.serving.catalogue import given_catalogue
from bst_jax.serving.details import Details
from bst_jax.serving.excluded import read_excluded
from bst_jax.serving.plain import NeedsReader, PlainTable
from bst_jax.serving.request import Request


def allowed_candidates(
    request: Request, order: np.ndarray, exclude: Any, cap: int | None, cap_by: str | None
) -> np.ndarray:
    """Returns those of the candidates' indices in `order`, best first, that the rules allow."""
    category_cap.check_cap(cap, cap_by)
    if exclude is not None and request.items:
        order = order[~_is_excluded(request, exclude)[order]]
    if cap and request.items:
        order = order[category_cap.within_cap(_groups(request, cap_by)[order], cap)]
    return order


def _is_excluded(request: Request, exclude: Any) -> np.ndarray:
    # A catalogue holds each item once, but a candidate may be listed twice.
    item_ids = pa.array(request.columns["item_id"], pa.string()).fill_null("").dictionary_encode()
    excluded = read_excluded(request.coder, exclude, [request.user], item_ids.dictionary)
    return excluded.mask(slice(None))[0, item_ids.indices.to_numpy()]


def _groups(request: Request, cap_by: str | None) -> np.ndarray:
    # Scoring has counted the unknown values already, so this coder's warnings are not reported.
    coder = request.coder.for_request(request.coder.data)
    _, catalogue = given_catalogue(coder, request.columns)
    column = category_cap.group_column(coder, cap_by)
    stated = _given_cells(request, column)
    advice = "Give the candidates as a table that has it"
    return category_cap.item_groups(coder, column, stated, request.columns, catalogue, advice)


def _given_cells(request: Request, name: str) -> Texts | None:
    """Returns a column of the candidates' table, if they came as a table that has it."""
    if request.table is None:
        return None
    try:
        plain = PlainTable(request.coder, request.table, "candidates")
        column = plain.table.find(name, "cap_by")
        return plain.texts(column) if column else None
    except NeedsReader:
        item_ids = pa.array(request.columns["item_id"], pa.string())
        return Details(request.coder, request.table, item_ids).texts(name)
