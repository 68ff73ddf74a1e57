"""The ONNX model's inputs for features, and their codes. It mirrors `Coder.feature`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bst_jax.core.batch import FIRST_CODE, ITEM_COUNTS, PADDING, UNKNOWN
from bst_jax.core.errors import UserError
from bst_jax.data.features import Feature
from bst_jax.data.reading.behaviour import IS_BEHAVIOUR
from bst_jax.evaluation.rows import score_columns
from bst_jax.exporting.onnx.graph import Graph, Value
from bst_jax.exporting.onnx.texts import is_given, places, spelled
from bst_jax.serving.coder import Coder

PAST = "past_"  # starts the name of an input that describes the user's events
CANDIDATES = "candidates"  # Clients tell the inputs apart by these names of their first axes.
EVENTS = "events"
ROWS = "rows"  # The position has one for each candidate too, but it describes no item.


class Cells(NamedTuple):
    """The rows of one feature's input."""

    codes: Value  # [rows, K]
    given: Value  # [rows]; False where a cell is blank


def features_with_inputs(coder: Coder) -> list[Feature]:
    """The features that a client can give. For the others, the run's stored values apply.

    A user's or an item's feature has no input if it is text, which needs the sentence encoder, or
    if its column's name has another meaning in the graph.
    """
    store = coder.store
    columns = coder.data.columns
    context = [feature for feature in store.features if feature.scope == "context"]
    taken = {columns.user, columns.item, columns.timestamp, *map(str, columns.all_labels)}
    taken |= {store.schema.label_column, IS_BEHAVIOUR, ITEM_COUNTS}
    taken |= {feature.column for feature in context}
    taken |= set(score_columns(store.outcomes, np.zeros((1, len(store.outcomes) or 1))))
    taken |= {columns[role] for role in coder.batcher.histories.columns}
    optional: list[Feature] = []
    for feature in store.features:
        name = feature.column
        is_free = taken.isdisjoint((name, PAST + name, name.removeprefix(PAST)))
        # A column that is declared twice in one way, as the category may be, has one input.
        is_twin = (name, feature.scope, feature.kind) in (
            (f.column, f.scope, f.kind) for f in optional
        )
        if feature.kind != "text" and (is_free or is_twin):
            taken.add(name)
            optional.append(feature)
    return context + optional


def one_or_each(name: str, of: str) -> str:
    """The name of an input's first axis, if that has one row for all or a row for each.

    ONNX takes axes of one name to have one length, so each input gets a name of its own.
    """
    return f"{of} or 1 ({name})"


def row_of_each(values: Value, count: Value, name: str, of: str) -> Value:
    """For each of `count` candidates or events, its row in the input `name`.

    Any other number of rows than 1 or `count` fails in a node whose name says so.
    """
    graph = values.graph
    rule = f"{name} takes one value, or one for each of the {of}"
    rows = graph("Range", 0, graph("Shape", values)[0], 1)
    shape = count.reshape(1)
    repeated = graph("Expand", rows, shape, name=graph.unique(rule))
    return graph("Reshape", repeated, shape, allowzero=1, name=graph.unique(rule))


def padded_lists(lists: Value, width: Value | int) -> Value:
    """Lists of codes with padding up to this width. Wider ones stay as they are."""
    graph = lists.graph
    lacking = graph("Max", graph.value(width) - graph("Shape", lists)[1], 0)
    return graph("Pad", lists, lacking * np.array([0, 0, 0, 1]))


def bucket(values: Value, edges: np.ndarray) -> Value:
    """FIRST_CODE + the number of edges at or below each value."""
    return (values.expanded(-1) >= edges).count(-1) + FIRST_CODE


class FeatureInputs:
    """It declares a feature's input in the graph, and codes the values."""

    def __init__(self, graph: Graph, coder: Coder) -> None:
        self._graph = graph
        self._coder = coder

    def required(self, feature: Feature, name: str, axis: str) -> Value:
        """The codes [rows, K] of an input that every client must give."""
        dtype, shape = self._form(feature, name)
        return self._coded(feature, self._graph.input(name, dtype, (axis, *shape))).codes

    def optional(self, feature: Feature, name: str, of: str) -> Cells:
        """The cells of an input that has no rows if the client leaves it out."""
        dtype, shape = self._form(feature, name)
        values = self._graph.optional_input(name, dtype, (one_or_each(name, of), *shape))
        return self._coded(feature, values)

    def positions(self, name: str, of: str, edges: Sequence[float]) -> Cells:
        """The cells of an optional input of display positions, coded as in `PositionBias`."""
        given = self._graph.optional_input(name, np.float64, (one_or_each(name, of),))
        numbers = given.astype(np.float32)
        is_position = (numbers >= np.float32(0)) & (numbers < np.float32(np.inf))
        return Cells(bucket(numbers, np.array(edges, np.float32)).expanded(1), is_position)

    def texts(self, field: str, column: str, texts: Value) -> tuple[Value, Value]:
        """Whether each text has a value, and its code."""
        table = self._coder.store.tables[field].to_pydict()
        spelled_texts = spelled(texts, self._coder.spelling.of_column(column))
        codes = self._graph.value([*table["code"], UNKNOWN])
        return is_given(spelled_texts), codes[places(texts, spelled_texts, table["value"])]

    def _form(self, feature: Feature, name: str) -> tuple[type, tuple]:
        """The input's type, and its axes after the first."""
        if feature.kind == "text":
            raise UserError(
                f"The context {feature.column!r} is text, and an ONNX export holds no sentence "
                "encoder. Train with its vectors as a column of the kind vector."
            )
        if feature.kind == "vector":
            return np.float64, (len(self._coder.store.field_basis(feature.field)) - 1,)
        if feature.kind == "multi":
            return str, (f"{name}_values",)
        return (np.float64 if feature.kind == "numeric" else str), ()

    def _coded(self, feature: Feature, values: Value) -> Cells:
        if feature.kind == "vector":
            return self._vectors(feature, values)
        if feature.kind == "multi":
            return self._lists(feature, values)
        if feature.kind == "numeric":
            return self._numbers(feature, values)
        given, codes = self.texts(feature.field, feature.column, values)
        return Cells(codes.expanded(1), given)

    def _numbers(self, feature: Feature, numbers: Value) -> Cells:
        edges = np.array(self._coder.store.schema.fields[feature.field].edges, np.float64)
        blank = self._graph("IsNaN", numbers)
        codes = blank.where(UNKNOWN, bucket(numbers, edges))
        return Cells(codes.expanded(1), self._graph("Not", blank))

    def _vectors(self, feature: Feature, numbers: Value) -> Cells:
        basis = self._coder.store.field_basis(feature.field)
        vectors = (self._graph("MatMul", numbers, basis[:-1]) + basis[-1]).astype(np.float32)
        blank = self._graph("IsNaN", vectors)
        return Cells(blank.where(np.float32(0), vectors), blank.count(1) < 1)

    def _lists(self, feature: Feature, texts: Value) -> Cells:
        """The codes of each row's values and then padding, as wide as the longest row needs."""
        graph = self._graph
        present, codes = self.texts(feature.field, feature.column, texts.reshape(-1))
        codes = graph("Reshape", present.where(codes, PADDING), graph("Shape", texts), allowzero=1)
        codes = graph("Pad", codes, [0, 0, 1, 1])  # so that no axis is empty
        counts = (codes > PADDING).count(1)
        longest = graph("Max", graph("ReduceMax", counts), 1)
        _, first = graph("TopK", (codes > PADDING).astype(np.int64), longest, outputs=2)
        starts = graph("Range", 0, longest[0], 1) < 1
        empty = ((counts < 1).expanded(1) & starts).astype(np.int64) * feature.code_of_empty_list
        codes = graph("GatherElements", codes, first, axis=1) + empty
        return Cells(graph("Slice", codes, [0], [-1]), graph("Slice", counts, [0], [-1]) > 0)


def given_or_stored(cells: Cells, stored: Value, name: str, of: str) -> Value:
    """The `stored` codes [rows, K], but for the rows whose cell has a value."""
    graph = stored.graph
    # An input that was left out counts as one blank cell, which all the rows share.
    blank_rows = (graph("Size", cells.given) < 1).astype(np.int64)
    given = graph("Pad", cells.given.astype(np.int64), blank_rows * np.array([0, 1])) > 0
    codes = graph("Pad", cells.codes, blank_rows * np.array([0, 0, 1, 0]))
    rows = row_of_each(given, graph("Shape", stored)[0], name, of)
    stored = padded_lists(graph("CastLike", stored, codes), graph("Shape", codes)[1])
    codes = padded_lists(codes, graph("Shape", stored)[1])
    return given[rows].expanded(1).where(codes[rows], stored)
