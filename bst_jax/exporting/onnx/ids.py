"""The graph holds a table of the users and one of the items that the run knows.

A client gives only an id, and the table supplies the codes of that user's or item's features.

A *code* is a value's embedding row. An id's *number* is its index among the ids of the run's log. A
*side table* is a separate file of users or items with their features.
"""

from typing import Any, NamedTuple

from bst_jax.exporting.onnx.features import Codes
from bst_jax.exporting.onnx.graph import Graph, Value
from bst_jax.exporting.onnx.texts import TextLookup, normalise
from bst_jax.serving.coder import Coder


class Ids(NamedTuple):
    """`Ids` are the values of one input of user ids or item ids."""

    texts: Value  # normalised
    indices: Value  # into their `IdTable`, or −1 for an id that it lacks


class IdTable:
    """An `IdTable` lists the known users or items, with a last row for all the unknown ones.

    The index −1 picks that last row, so an unknown id needs no special case.

    Args:
        graph: The graph that holds the table.
        coder: The run's coder.
        scope: "user" or "item".

    Attributes:
        ids: The id of each row, with None in the last.
        codes: Each row's codes, for the id's own field and for each feature of this scope.
        widths: The number of columns of each of those.
        store_numbers: Each row's number in the run's store, or −1.
    """

    def __init__(self, graph: Graph, coder: Coder, scope: str) -> None:
        self._graph = graph
        self._coder = coder
        known_ids = _known_ids(coder, scope)
        self._lookup = TextLookup(known_ids)
        self.ids: list[str | None] = [*known_ids, None]

        # The coder finds a feature's stored value when it is given nothing but the id.
        blanks = [None] * len(self.ids)
        columns: Any = {"user_id": blanks, "item_id": blanks, f"{scope}_id": self.ids}
        vocabulary = coder.vocabularies[scope]
        codes = {scope: vocabulary.codes(self.ids)[:, None]}
        for feature in coder.store.features:
            if feature.scope == scope:
                codes[feature.field] = coder.feature_codes(feature, columns)
        self.codes = {field: graph.value(array) for field, array in codes.items()}
        self.widths = {field: array.shape[1] for field, array in codes.items()}
        self.store_numbers = graph.value(vocabulary.lookup(self.ids))

    def read(self, column: str, rows: int | str, prefix: str = "") -> Ids:
        """Declares the input `prefix + column` with the axis `rows`, and looks up its ids."""
        texts = self._graph.input(prefix + column, str, (rows,))
        normalised = normalise(texts, self._coder.spelling.for_column(column))
        return Ids(normalised, self._lookup.indices(texts, normalised))

    def codes_at(self, indices: Value) -> Codes:
        """Returns the codes of these rows of the table."""
        return {field: codes[indices] for field, codes in self.codes.items()}


def _known_ids(coder: Coder, scope: str) -> list[str]:
    """Returns the distinct ids of the log, the parent run, the side table and observed events."""
    store = coder.store
    tables = [
        store.vocabulary_table(scope),
        store.absent_ids(scope),
        store.tables.get(f"{scope}s"),  # the side table, if the run has one
        coder.known.store.vocabulary_table(scope),
    ]
    ids = []
    for table in tables:
        if table is not None:
            ids += table.column(0).to_pylist()
    return list(dict.fromkeys(ids))
