"""The catalogue is the items that can be recommended.

An item's *number* is its index among all the items of a *store*, which is a log in its prepared
form. Its *code* is its embedding row, and its *column* is its index in the catalogue.
"""

from typing import NamedTuple, Protocol

import numpy as np

from bst_jax.data.batches.batcher import Batcher
from bst_jax.evaluation.top import Top, UserBatch


class Catalogue(NamedTuple):
    """A `Catalogue` holds what a model reads of each item."""

    codes: dict[str, np.ndarray]  # [items, K] for each field that describes an item
    numbers: np.ndarray  # each item's number in the run's store, or −1 if the store lacks it

    @classmethod
    def from_store(cls, batcher: Batcher, rows: np.ndarray) -> "Catalogue":
        """Returns every item of the log. Item i takes its features from the event `rows[i]`."""
        codes = {field: batcher.store.target_codes(field, rows) for field in batcher.fields.item}
        return cls(codes, np.arange(len(rows)))

    def take(self, columns: np.ndarray) -> "Catalogue":
        """Returns some of the items. The last item stands in for any column past the end."""
        codes = {field: x.take(columns, axis=0, mode="clip") for field, x in self.codes.items()}
        return Catalogue(codes, self.numbers.take(columns, mode="clip"))


class VectorSpace(Protocol):
    """A `VectorSpace` gives unit vectors for users and items.

    Their dot products order the items that a user has not had in the same way as the network does.
    """

    def item_vectors(self) -> np.ndarray:
        """Returns a vector for each item of the catalogue."""

    def user_vectors(self, users: UserBatch) -> np.ndarray:
        """Returns a vector for each of these users."""

    def nearest_items(self, vectors: np.ndarray, k: int, is_hidden: np.ndarray) -> Top:
        """Returns the k items with the highest cosine for each unit vector.

        `is_hidden` is a mask of [vectors, items] that is True for an item to leave out.
        """
