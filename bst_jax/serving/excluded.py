"""Reads the argument `exclude`: the items that a list leaves out, for some users or all."""

from __future__ import annotations

import glob
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import scipy

from bst_jax.core.errors import UserError
from bst_jax.data.reading.reader import reading
from bst_jax.data.reading.spelling import as_texts, is_list
from bst_jax.data.store.coding import TextIndex, Texts
from bst_jax.serving.coder import Coder, Columns
from bst_jax.serving.plain import NeedsReader, PlainTable
from bst_jax.serving.request import read_candidates
from bst_jax.serving.rows import open_input, read_columns


class Excluded(NamedTuple):
    """`Excluded` holds two masks over the catalogue, which are True where an item is left out."""

    for_everyone: np.ndarray  # [items]
    by_user: scipy.sparse.csr_array  # [users, items]

    def mask(self, users: slice) -> np.ndarray:
        """Returns both masks as one new array of these users by all the items."""
        return self.by_user[users].toarray() | self.for_everyone


def read_excluded(
    coder: Coder, given: Any, user_ids: Texts, item_ids: pa.Array | pa.ChunkedArray
) -> Excluded:
    """Returns what `exclude` leaves out, for these users and for the catalogue's items."""
    for_everyone = np.zeros(len(item_ids), bool)
    by_user = scipy.sparse.csr_array((len(user_ids), len(item_ids)), dtype=bool)
    if given is None:
        return Excluded(for_everyone, by_user)
    columns = _read_ids(coder, given)
    item_indices = _find_ids(coder, "item", columns["item_id"], item_ids)
    if "user_id" in columns:
        if not any(user_ids):
            coder.warnings.note_ignored("exclude", "it is for single users, and no user is named")
        all_users = pa.chunked_array([user_ids], pa.string())
        user_indices = _find_ids(coder, "user", columns["user_id"], all_users)
        applies = (user_indices >= 0) & (item_indices >= 0)
        pairs = (user_indices[applies], item_indices[applies])
        by_user = scipy.sparse.csr_array((np.ones(applies.sum(), bool), pairs), by_user.shape)
    else:
        for_everyone[item_indices[item_indices >= 0]] = True
    return Excluded(for_everyone, by_user)


def path_or_ids(coder: Coder, text: str) -> Path | list[str]:
    """Takes a text as a table's path, or else as ids with commas between them.

    Each id must be one of the run's, so that a mistyped path cannot pass for an item.
    """
    if glob.has_magic(text) or _is_existing_path(text):
        return Path(text)
    ids = text.split(",")
    numbers = coder.vocabularies["item"].lookup(coder.spelling.values(as_texts(ids)))
    if (numbers < 0).any():
        raise UserError(
            f"exclude is {text!r:.80}, but there is no such file, and the run has no item "
            f"{ids[numbers.argmin()]!r:.80}. Give a table's path, or items of the run with commas "
            "between them."
        )
    return ids


def _is_existing_path(text: str) -> bool:
    try:
        return Path(text).expanduser().exists()
    except OSError:  # A long list of ids is too long for a file's name.
        return False


def _read_ids(coder: Coder, given: Any) -> Columns:
    """Returns `item_id`, with `user_id` if the items are left out for single users."""
    if isinstance(given, str):
        given = path_or_ids(coder, given)
    is_table = isinstance(given, Path | dict) or hasattr(given, "columns")
    if not is_table:
        given = _as_list(given)
        is_list_of_rows = bool(given) and isinstance(given[0], dict)
        if not is_list_of_rows:
            return read_candidates(coder, given, "exclude").columns
    try:
        return _read_plain_ids(PlainTable(coder, given, "exclude"))
    except NeedsReader:
        roles = ("user", "item") if _has_users(coder, given) else ("item",)
        _, columns = read_columns(coder, given, "exclude", *roles)
        return columns


def _read_plain_ids(plain: PlainTable) -> Columns:
    item_column = plain.column("item")
    columns = {"item_id": plain.texts(item_column)}
    if any(column.text != item_column for column in plain.table.columns):
        columns["user_id"] = plain.texts(plain.column("user"))
    return columns


def _as_list(given: Any) -> list:
    if hasattr(given, "to_pylist"):
        return given.to_pylist()
    return list(given) if is_list(given) else [given]


def _has_users(coder: Coder, given: Any) -> bool:
    """Returns whether a table holds pairs of a user and an item, and not just items.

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


def _find_ids(coder: Coder, role: str, texts: Texts, ids: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Returns each text's index among `ids`, or −1. Texts that the run lacks count as unknown."""
    indices = TextIndex(pa.chunked_array(ids)).lookup(texts)
    vocabulary = coder.vocabularies[role]
    is_unknown = (indices < 0) & (vocabulary.lookup(texts) < 0)
    coder.warnings.count_unknown(role, texts, is_unknown, vocabulary)
    return indices
