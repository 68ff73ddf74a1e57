"""This file declares all the inputs of the ONNX model, and turns their raw values into codes.

It mirrors the serving code's `Coder`, for a request of one user.

A *code* is a value's embedding row, and an item's *number* is its index among a log's items.
*Stored* codes are those that the run holds for a user's or an item's features. A *context* feature
has none, since each row brings its own value.
"""

import numpy as np

from bst_jax.core.batch import DISPLAY_POSITION, UNKNOWN
from bst_jax.data.batches.histories import ReadyMadeHistories
from bst_jax.exporting.onnx.events import EventReader, read_ready_made, to_microseconds
from bst_jax.exporting.onnx.features import (
    CANDIDATES,
    ROWS,
    Codes,
    FeatureInputs,
    broadcast_axis,
    broadcast_rows,
    features_with_inputs,
    given_or_default,
    unknown_codes,
)
from bst_jax.exporting.onnx.graph import Graph, Value
from bst_jax.exporting.onnx.ids import IdTable
from bst_jax.exporting.onnx.item_groups import group_items
from bst_jax.serving.coder import Coder


class RawRequest:
    """A `RawRequest` holds the graph's values for one user, their events and their candidates.

    Attributes:
        items: The candidates' ids.
        candidate_count: The number of candidates.
        store_items: Each candidate's number in the run's store, or −1.
        known_items: Each candidate's number in `known`, or −1.
        known: The log of all users' events, including any that were observed after training.
        shared: The codes of the user, and those of the context as the client gave it: in one row
            for all the candidates, or in one row for each.
        stored_widths: The width of the stored codes of each field of the users and the items.
        time: The request's time in microseconds.
        events: The user's past events.
        item_groups: They say which candidates and events have the same item.
    """

    def __init__(self, graph: Graph, coder: Coder) -> None:
        self.graph = graph
        self.known = coder.known
        self._coder = coder
        self._inputs = FeatureInputs(graph, coder)
        columns = coder.data.columns

        item_table = IdTable(graph, coder, "item")
        self.items = item_table.read(columns.item, CANDIDATES)
        self.candidate_count = graph("Size", self.items.texts)
        self.store_items = item_table.store_numbers[self.items.indices]
        self.known_items = graph.value(self.known.items.lookup(item_table.ids))[self.items.indices]
        stored_item_codes = item_table.codes_at(self.items.indices)
        self._candidate_codes = self._with_given_values(stored_item_codes, CANDIDATES)

        user_table = IdTable(graph, coder, "user")
        user = user_table.read(columns.user, 1)
        stored_user_codes = user_table.codes_at(user.indices)
        self.shared = self._with_given_values(stored_user_codes, "users")
        self.stored_widths = item_table.widths | user_table.widths

        self._context_rows: dict[str, Value] = {}  # each candidate's row in a context's codes
        self._read_context()
        self._read_positions()
        self.time = to_microseconds(graph.input(columns.timestamp, np.float64, (1,)), coder)

        histories = coder.batcher.histories
        if isinstance(histories, ReadyMadeHistories):
            self.events = read_ready_made(graph, coder, histories)
        else:
            self.events = EventReader(graph, coder, item_table, stored_user_codes).read(self.time)
        self.item_groups = group_items(self.items, self.events.items)

    def targets(self) -> Codes:
        """Returns the codes of the candidates. The user's keep their one row."""
        codes = self.shared | self._candidate_codes
        for field, rows in self._context_rows.items():
            codes[field] = self.shared[field][rows]
        return codes

    def _with_given_values(self, stored_codes: Codes, axis: str) -> Codes:
        """Overrides the user's or the items' stored codes wherever the client gives a value."""
        codes = dict(stored_codes)
        for feature in features_with_inputs(self._coder):
            field = feature.field
            if field in stored_codes:
                cells = self._inputs.optional(feature, feature.column, axis)
                codes[field] = given_or_default(cells, stored_codes[field], feature.column, axis)
        return codes

    def _read_context(self) -> None:
        """Declares the required inputs of the context features, and adds them to `shared`."""
        self.shared["action"] = self.graph.value([[UNKNOWN]])  # A target's action is always hidden.
        store = self._coder.store
        for feature in store.features:
            is_position = feature.field in store.schema.top_codes
            if feature.scope != "context" or feature.field == "action" or is_position:
                continue
            name = feature.column
            codes = self._inputs.required(feature, name, broadcast_axis(name, CANDIDATES))
            self.shared[feature.field] = codes
            rows = broadcast_rows(codes, self.candidate_count, name, CANDIDATES)
            self._context_rows[feature.field] = rows

    def _read_positions(self) -> None:
        """Declares the optional input of the display positions. A blank means shown first.

        A run learns the position either as a bias or as an ordinary context feature.
        """
        store = self._coder.store
        schema = store.schema
        unknown = unknown_codes(like=self.items.indices)
        if schema.position_bias:
            name = schema.position_column
            cells = self._inputs.positions(name, ROWS, schema.position_bias.edges)
            self._candidate_codes[DISPLAY_POSITION] = given_or_default(cells, unknown, name, ROWS)
        for feature in store.features:
            if feature.scope == "context" and feature.field in schema.top_codes:
                cells = self._inputs.optional(feature, feature.column, ROWS)
                codes = given_or_default(cells, unknown, feature.column, ROWS)
                top_code = schema.top_codes[feature.field]
                self._candidate_codes[feature.field] = (codes > UNKNOWN).where(codes, top_code)
