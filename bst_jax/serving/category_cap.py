"""Applies the argument `cap`, which limits the items of one category in a list.

The column `cap_by` may take the category's place, so the code speaks of an item's *group*.
"""

from collections.abc import Callable

import numpy as np

from bst_jax.core.batch import FIRST_CODE
from bst_jax.core.errors import UserError
from bst_jax.data.features import Feature
from bst_jax.data.reading.spelling import plain_name
from bst_jax.data.store.coding import Texts
from bst_jax.evaluation.top import Top
from bst_jax.scoring.catalogue import Catalogue
from bst_jax.serving.coder import Coder, Columns
from bst_jax.serving.request import require_count

_CANDIDATES_PER_SLOT = 4  # In each round, a list is picked from this many times its length.


def check_cap(cap: int | None, cap_by: str | None) -> None:
    """Raises a `UserError` unless these two arguments make a cap, or are both left out."""
    if cap is not None:
        require_count("cap", cap)
    elif cap_by:
        raise UserError("cap_by needs cap, the most items of one value that a list may hold.")


def group_column(coder: Coder, cap_by: str | None) -> str:
    """Returns the name of the column that holds the items' groups."""
    return cap_by or coder.data.columns.category or "category"


def item_groups(
    coder: Coder,
    name: str,
    stated: Texts | None,
    given_items: Columns,
    catalogue: Catalogue,
    advice: str,
) -> np.ndarray:
    """Returns the number of each catalogue item's group, or −1 for an item without one.

    An item's group comes from `stated`, or else from `given_items`, or else from the run. Each
    later source fills only what the earlier ones leave blank.

    Args:
        coder: The coder of this call.
        name: The column that holds the groups. It need not be a feature of the run.
        stated: Each item's cell in that column of the caller's table, if the table has it.
        given_items: The features that the caller gave with the items.
        catalogue: The items' codes.
        advice: How the caller can give the column, for the error if no source has it.
    """
    feature = _find_item_feature(coder, name, catalogue)
    if stated is None and feature is None:
        raise UserError(
            f"A cap needs each item's {name!r}, which the run does not have. {advice}, or name "
            "another column as cap_by."
        )
    if feature is None:
        codes = np.zeros_like(catalogue.numbers)
    else:
        codes = catalogue.codes[feature.field][:, 0].copy()

    # Values that the run does not know all have one code, but each must be a group of its own. So
    # each such text gets a new code, above those in use.
    field = feature.field if feature and feature.kind == "categorical" else ""
    stated_texts = {index: text for index, text in enumerate(given_items.get(field, ())) if text}
    stated_texts |= {index: text for index, text in enumerate(stated or ()) if text}

    values = list(dict.fromkeys(stated_texts.values()))
    run_codes = coder.vocabularies[field].codes(values) if field else np.zeros(len(values), int)
    first_unused_code = max(codes.max(), run_codes.max(initial=FIRST_CODE)) + 1
    unused_codes = first_unused_code + np.arange(len(values))
    value_codes = np.where(run_codes >= FIRST_CODE, run_codes, unused_codes)
    code_by_value = dict(zip(values, value_codes, strict=True))
    codes[list(stated_texts)] = [code_by_value[text] for text in stated_texts.values()]
    return np.maximum(codes - FIRST_CODE, -1)


def _find_item_feature(coder: Coder, column: str, catalogue: Catalogue) -> Feature | None:
    """Returns the run's item feature that has this column, unless it is a vector."""
    for feature in coder.features:
        has_groups = feature.field in catalogue.codes and not feature.is_vector
        if has_groups and plain_name(feature.column) == plain_name(column):
            return feature
    return None


def capped_top(
    find_top: Callable[[np.ndarray, int, np.ndarray], Top],
    barred: np.ndarray,
    k: int,
    groups: np.ndarray,
    cap: int,
) -> Top:
    """Returns each user's best `k` items, passing over any whose group has `cap` better ones.

    It asks for a few times `k` items and filters them. If too few are left for a user, it bars the
    other items of the groups that have overflowed, and asks again.

    Args:
        find_top: It takes indices of users, a length, and those users' rows of `barred`. It returns
            their best items without any cap.
        barred: A mask of [users, items] that is True for an item to leave out. It is changed.
        k: The length of a list.
        groups: Each item's group, or −1 for an item that no cap applies to.
        cap: The most items of one group in a list.
    """
    shape = (len(barred), min(k, len(groups)))
    columns = np.full(shape, -1)
    scores = np.full(shape, -np.inf, np.float32)
    depth = _CANDIDATES_PER_SLOT * k
    pending_users = np.arange(len(barred))
    while len(pending_users):
        top = find_top(pending_users, depth, barred[pending_users])
        still_pending = []
        for user, items, item_scores in zip(pending_users, top.columns, top.scores, strict=True):
            item_scores = item_scores[items >= 0]
            items = items[items >= 0]
            fits = within_cap(groups[items], cap)
            count = min(fits.sum(), k)
            columns[user, :count] = items[fits][:k]
            scores[user, :count] = item_scores[fits][:k]
            may_have_more_items = len(items) == depth
            if count < k and may_have_more_items:
                barred[user] |= np.isin(groups, groups[items[~fits]])
                barred[user, items[fits]] = False
                still_pending.append(user)
        pending_users = np.array(still_pending, int)
    return Top(columns, scores)


def within_cap(groups: np.ndarray, cap: int) -> np.ndarray:
    """Returns whether each item of a list, best first, has under `cap` better ones of its group."""
    return (_count_earlier_equals(groups) < cap) | (groups < 0)


def _count_earlier_equals(values: np.ndarray) -> np.ndarray:
    """Returns how often each value has occurred before it: [7, 3, 7, 7] gives [0, 0, 1, 2]."""
    order = np.argsort(values, kind="stable")
    sorted_values = values[order]
    counts = np.empty(len(values), int)
    counts[order] = np.arange(len(values)) - sorted_values.searchsorted(sorted_values)
    return counts
