"""The items that `recommend` leaves out: for everyone, or for single users."""

import glob
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse

from bst_jax.core.errors import UserError
from bst_jax.data.reading.reader import reading
from bst_jax.data.reading.spelling import as_texts, is_list
from bst_jax.data.store.coding import TextIndex, Texts
from bst_jax.serving.coder import Coder, Columns
from bst_jax.serving.request import candidate_columns
from bst_jax.serving.rows import open_input, read_columns


class Excluded(NamedTuple):
    """Both masks are True where an item is left out."""

    for_everyone: np.ndarray  # [items]
    by_user: sparse.csr_array  # [users, items]

    def mask(self, users: slice) -> np.ndarray:
        """Returns a new array of these users by all the items."""
        return self.by_user[users].toarray() | self.for_everyone


def excluded_of(coder: Coder, given: Any, users: Texts, items: Any) -> Excluded:
    """Reads the argument `exclude`, for these ids of the users and of the catalogue's items."""
    for_everyone = np.zeros(len(items), bool)
    by_user = sparse.csr_array((len(users), len(items)), dtype=bool)
    if given is None:
        return Excluded(for_everyone, by_user)
    columns = _columns(coder, given)
    item_places = _places(coder, "item", columns["item_id"], items)
    if "user_id" in columns:
        user_ids = pa.chunked_array([users], pa.string())
        user_places = _places(coder, "user", columns["user_id"], user_ids)
        found = (user_places >= 0) & (item_places >= 0)
        pairs = (user_places[found], item_places[found])
        by_user = sparse.csr_array((np.ones(found.sum(), bool), pairs), by_user.shape)
    else:
        for_everyone[item_places[item_places >= 0]] = True
    return Excluded(for_everyone, by_user)


def path_or_ids(coder: Coder, text: str) -> Path | list[str]:
    """Takes a text as a table's path, or else as ids with commas between them.

    Each id must be one of the run's, so that a mistyped path cannot pass for an item.
    """
    if glob.has_magic(text) or _exists(text):
        return Path(text)
    ids = text.split(",")
    places = coder.vocabularies["item"].places(coder.spelling.values(as_texts(ids)))
    if (places < 0).any():
        raise UserError(
            f"exclude is {text!r:.80}, but there is no such file, and the run has no item "
            f"{ids[places.argmin()]!r:.80}. Give a table's path, or items of the run with commas "
            "between them."
        )
    return ids


def _exists(text: str) -> bool:
    try:
        return Path(text).expanduser().exists()
    except OSError:  # A long list of ids is too long for a file's name.
        return False


def _columns(coder: Coder, given: Any) -> Columns:
    """Returns `item_id`, with `user_id` if the items are left out for single users."""
    if isinstance(given, str):
        given = path_or_ids(coder, given)
    if not (isinstance(given, Path | dict) or hasattr(given, "columns")):
        given = _as_list(given)
        if not given or not isinstance(given[0], dict):
            return candidate_columns(coder, given, "exclude")[0]
    roles = ("user", "item") if _has_users(coder, given) else ("item",)
    return read_columns(coder, given, "exclude", *roles)[1]


def _as_list(given: Any) -> list:
    if hasattr(given, "to_pylist"):
        return given.to_pylist()
    return list(given) if is_list(given) else [given]


def _has_users(coder: Coder, given: Any) -> bool:
    """Tells a table of pairs from one of items.

    Any other column could be the users under another name, so a table of items must have none.
    """
    user_column = coder.data.columns.user
    with reading(coder.data, "exclude") as reader:
        table = open_input(reader, coder, given, "exclude")
    if table.find(user_column, "data.columns.user"):
        return True
    names = [column.name for column in table.columns if column.original]
    if len(names) > 1:
        raise UserError(
            f"{table.label} has no column {user_column!r}, only {', '.join(map(repr, names))}. "
            "To leave items out for single users, give their column that name. To leave them out "
            "for everyone, give the item column alone."
        )
    return False


def _places(coder: Coder, role: str, texts: Texts, ids: Any) -> np.ndarray:
    """Returns each text's place among the ids, or −1. One that the run lacks too is counted."""
    places = TextIndex(pa.chunked_array(ids)).places(texts)
    known = coder.vocabularies[role]
    coder.warnings.count(role, texts, (places < 0) & (known.places(texts) < 0), known)
    return places
