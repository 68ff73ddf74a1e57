"""This file declares the graph's input for a feature, and turns its raw values into codes.

It mirrors `Coder.feature_codes`. A *cell* is one row of such an input. It is *blank* if it has no
value, which a client says with an empty text or with NaN.

A *code* is a value's embedding row. A *context* feature comes with each row, while a user's or an
item's feature also has a *stored* value in the run. In the shapes, K is the number of values in a
cell, which is 1 except for lists and vectors.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bst_jax.core.batch import FIRST_CODE, ITEM_COUNTS, PADDING, UNKNOWN
from bst_jax.core.errors import UserError
from bst_jax.data.features import Feature
from bst_jax.data.reading.behaviour import IS_BEHAVIOUR
from bst_jax.data.store.events import ID_FIELDS
from bst_jax.evaluation.rows import score_columns
from bst_jax.exporting.onnx.graph import Graph, Value
from bst_jax.exporting.onnx.texts import TextLookup, is_given, normalise
from bst_jax.serving.coder import Coder

PAST = "past_"  # This starts the name of an input that describes the user's events.
# Clients tell the inputs apart by these names of their first axes.
CANDIDATES = "candidates"
EVENTS = "events"
# The display position has a row for each candidate too. Its axis has another name, so that a client
# does not take it for a feature of the items.
ROWS = "rows"

Codes = dict[str, Value]  # [rows, K] for each field


class Cells(NamedTuple):
    """`Cells` are the coded rows of one feature's input."""

    codes: Value  # [rows, K]; for a vector feature these are its projected floats
    given: Value  # [rows]; False where a cell is blank


def output_indices(coder: Coder) -> dict[str, int]:
    """Returns the names of the graph's outputs, each with the index of the label that it scores."""
    outcomes = coder.store.outcomes
    # `score_columns` names the columns of a [rows, labels] matrix of scores. Given one row that
    # holds 0, 1, 2, ..., it returns each label's index under that label's name.
    label_indices = np.arange(len(outcomes) or 1)[None]
    return {name: int(index[0]) for name, index in score_columns(outcomes, label_indices).items()}


def features_with_inputs(coder: Coder) -> list[Feature]:
    """Returns the features that a client can give. For the others, the run's stored values apply.

    All context features are listed, since they have no stored values. A user's or an item's feature
    is left out if it is text, which needs the sentence encoder, or if its column's name has another
    meaning in the graph. A feature that the model never reads is later pruned from the inputs.
    """
    features = coder.store.features
    context = [feature for feature in features if feature.scope == "context"]
    used_names = _reserved_names(coder) | {feature.column for feature in context}
    optional = []
    declarations = set[tuple[str, str, str]]()
    for feature in features:
        name = feature.column
        # A feature `x` takes the inputs `x` and `past_x`, so neither name may be in use. And a
        # feature that is itself called `past_x` would clash with the second input of an `x`.
        is_free = used_names.isdisjoint((name, PAST + name, name.removeprefix(PAST)))
        # A column that is declared twice in the same way, as the category may be, has one input.
        declaration = (name, feature.scope, feature.kind)
        if feature.kind != "text" and (is_free or declaration in declarations):
            used_names.add(name)
            declarations.add(declaration)
            optional.append(feature)
    return context + optional


def _reserved_names(coder: Coder) -> set[str]:
    """Returns the names of the graph's outputs, and of the inputs that are not features."""
    columns = coder.data.columns
    names = {columns.user, columns.item, columns.timestamp, *map(str, columns.all_labels)}
    names |= {coder.store.schema.label_column, IS_BEHAVIOUR, ITEM_COUNTS}
    names |= {columns[role] for role in coder.batcher.histories.columns}
    return names | set(output_indices(coder))


class FeatureInputs:
    """This class declares features' inputs in the graph, and codes their values."""

    def __init__(self, graph: Graph, coder: Coder) -> None:
        self._graph = graph
        self._coder = coder

    def required(self, feature: Feature, name: str, axis: str) -> Value:
        """Declares an input that every client must give, and returns its codes [rows, K]."""
        dtype, cell_shape = self._cell_type(feature, name)
        values = self._graph.input(name, dtype, (axis, *cell_shape))
        return self._code(feature, values).codes

    def optional(self, feature: Feature, name: str, axis: str) -> Cells:
        """Declares an input that a client may leave out, in which case it has no rows.

        If given, it has a row for each candidate or event of `axis`, or one row that all share.
        """
        dtype, cell_shape = self._cell_type(feature, name)
        shape = (broadcast_axis(name, axis), *cell_shape)
        return self._code(feature, self._graph.optional_input(name, dtype, shape))

    def positions(self, name: str, axis: str, edges: Sequence[float]) -> Cells:
        """Declares an optional input of display positions, coded as `PositionBias` does."""
        values = self._graph.optional_input(name, np.float64, (broadcast_axis(name, axis),))
        positions = values.astype(np.float32)
        is_position = (positions >= np.float32(0)) & (positions < np.float32(np.inf))
        codes = bucket(positions, np.array(edges, np.float32))
        return Cells(codes.unsqueeze(1), is_position)

    def code_texts(self, field: str, column: str, texts: Value) -> tuple[Value, Value]:
        """Returns the code of each of a column's texts, and whether the text has a value."""
        store = self._coder.store
        # A rare id is listed too, so that it is not taken for another spelling of a known one.
        table = store.tables[field] if field in ID_FIELDS else store.coded_values(field)
        normalised = normalise(texts, self._coder.spelling.for_column(column))
        indices = TextLookup(table["value"].to_pylist()).indices(texts, normalised)
        codes = self._graph.value([*table["code"].to_pylist(), UNKNOWN])  # −1 picks the last.
        return codes[indices], is_given(normalised)

    def _cell_type(self, feature: Feature, name: str) -> tuple[type, tuple]:
        """Returns the input's dtype, and its axes after the first."""
        if feature.kind == "text":
            raise UserError(
                f"The context {feature.column!r} is text, and an ONNX export holds no sentence "
                "encoder. Train with its vectors as a column of the kind vector."
            )
        if feature.kind == "vector":
            width = len(self._coder.store.field_basis(feature.field)) - 1  # The last is an offset.
            return np.float64, (width,)
        if feature.kind == "multi":
            return str, (f"{name}_values",)
        if feature.kind == "numeric":
            return np.float64, ()
        return str, ()

    def _code(self, feature: Feature, values: Value) -> Cells:
        """Codes an input's values, by the feature's kind."""
        if feature.kind == "vector":
            return self._code_vectors(feature, values)
        if feature.kind == "multi":
            return self._code_lists(feature, values)
        if feature.kind == "numeric":
            return self._code_numbers(feature, values)
        codes, given = self.code_texts(feature.field, feature.column, values)
        return Cells(codes.unsqueeze(1), given)

    def _code_numbers(self, feature: Feature, numbers: Value) -> Cells:
        """Puts each number into its bucket."""
        edges = np.array(self._coder.store.schema.fields[feature.field].edges, np.float64)
        is_blank = self._graph("IsNaN", numbers)
        codes = is_blank.where(UNKNOWN, bucket(numbers, edges))
        return Cells(codes.unsqueeze(1), ~is_blank)

    def _code_vectors(self, feature: Feature, vectors: Value) -> Cells:
        """Projects each vector as training did. A blank becomes zeros."""
        basis = self._coder.store.field_basis(feature.field)
        projections = (self._graph("MatMul", vectors, basis[:-1]) + basis[-1]).astype(np.float32)
        is_nan = self._graph("IsNaN", projections)
        return Cells(is_nan.where(np.float32(0), projections), given=is_nan.sum(1) < 1)

    def _code_lists(self, feature: Feature, texts: Value) -> Cells:
        """Codes each row's texts, and moves them to the left. The longest row sets the width."""
        graph = self._graph
        flat_codes, given = self.code_texts(feature.field, feature.column, texts.reshape(-1))
        flat_codes = given.where(flat_codes, PADDING)
        codes = graph("Reshape", flat_codes, graph("Shape", texts), allowzero=1)
        # An input may have no rows or no columns, but ReduceMax and TopK below need at least one
        # value. So a row and a column of padding are added, and the row is dropped at the end.
        codes = graph("Pad", codes, [0, 0, 1, 1])

        has_value = codes > PADDING
        counts = has_value.sum(1)
        width = graph("Max", graph("ReduceMax", counts), 1)
        # TopK is stable, so it finds the columns with values in their original order.
        _, columns = graph("TopK", has_value.astype(np.int64), width, outputs=2)
        codes = graph("GatherElements", codes, columns, axis=1)

        is_first_column = graph("Range", 0, width[0], 1) < 1
        starts_empty_list = (counts < 1).unsqueeze(1) & is_first_column
        codes = starts_empty_list.where(feature.code_of_empty_list, codes)
        return Cells(codes.without_last_row(), given=counts.without_last_row() > 0)


def bucket(values: Value, edges: np.ndarray) -> Value:
    """Returns FIRST_CODE + the number of edges at or below each value."""
    graph = values.graph
    counts = (values.reshape(-1, 1) >= edges).sum(1)
    return graph("Reshape", counts, graph("Shape", values), allowzero=1) + FIRST_CODE


def broadcast_axis(name: str, axis: str) -> str:
    """Returns the first axis's name for an input with one row for all, or one for each of `axis`.

    ONNX assumes that axes with one name have one length, so each such input gets a name of its own.
    """
    return f"{axis} or 1 ({name})"


def broadcast_rows(values: Value, count: Value, name: str, axis: str) -> Value:
    """Returns the row of the input `name` that applies to each of `count` candidates or events.

    That is 0, 0, 0, ... for an input of one row, and 0, 1, 2, ... for one of `count` rows. Any
    other number of rows makes a node fail, and that node's name serves as the error message.
    """
    graph = values.graph
    rule = f"{name} takes one value, or one for each of the {axis}"
    rows = graph("Range", 0, values.size(0), 1)
    shape = count.reshape(1)
    repeated = graph("Expand", rows, shape, name=graph.node_name(rule))
    # Expand also lets many rows pass for a count of 1, which this Reshape refuses.
    return graph("Reshape", repeated, shape, allowzero=1, name=graph.node_name(rule))


def padded_lists(lists: Value, width: Value | int) -> Value:
    """Pads lists of codes [rows, K] on the right up to this width. Wider ones stay as they are."""
    graph = lists.graph
    extra_columns = graph("Max", graph.value(width) - lists.size(1), 0)
    return graph("Pad", lists, extra_columns * np.array([0, 0, 0, 1]))


def given_or_default(cells: Cells, default_codes: Value, name: str, axis: str) -> Value:
    """Returns the codes of an optional input's cells, and the defaults [rows, K] for blank ones."""
    graph = default_codes.graph
    # An input that was left out counts as one blank cell, which all the rows share.
    extra_rows = (graph("Size", cells.given) < 1).astype(np.int64)
    given = graph("Pad", cells.given.astype(np.int64), extra_rows * np.array([0, 1])) > 0
    codes = graph("Pad", cells.codes, extra_rows * np.array([0, 0, 1, 0]))
    rows = broadcast_rows(given, default_codes.size(0), name, axis)

    # The two sides need one type and one width.
    default_codes = padded_lists(graph("CastLike", default_codes, codes), codes.size(1))
    codes = padded_lists(codes, default_codes.size(1))
    return given[rows].unsqueeze(1).where(codes[rows], default_codes)


def unknown_codes(like: Value) -> Value:
    """Returns [rows, 1] codes that are all UNKNOWN, given any int64 vector with that many rows."""
    return (like * 0 + UNKNOWN).unsqueeze(1)
