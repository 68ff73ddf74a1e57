"""This file declares the graph's inputs for the user's past events, and codes them.

A client gives the events in any order. The graph drops those that training would not have let the
request see, and sorts the others.

An *example* is an event that training scores. *Behaviour*, such as a page view, only enters
histories. A *code* is a value's embedding row. A feature's *stored* value is the one that the run
holds for a user or an item.
"""

import re
from typing import NamedTuple

import numpy as np

from bst_jax.core.batch import DISPLAY_POSITION, FIRST_CODE, UNKNOWN
from bst_jax.data.batches.histories import ReadyMadeHistories
from bst_jax.data.features import Feature
from bst_jax.data.reading.behaviour import BEHAVIOUR, DEFAULT_ACTIONS, IS_BEHAVIOUR
from bst_jax.data.reading.spelling import other_spellings, plain_name
from bst_jax.data.reading.times import MICROSECONDS
from bst_jax.exporting.onnx.features import (
    EVENTS,
    PAST,
    Cells,
    Codes,
    FeatureInputs,
    features_with_inputs,
    given_or_default,
    unknown_codes,
)
from bst_jax.exporting.onnx.graph import Graph, Value
from bst_jax.exporting.onnx.ids import Ids, IdTable
from bst_jax.exporting.onnx.texts import is_among, is_given, matches, normalise
from bst_jax.serving.coder import Coder

_MISSING_LABEL = -1


class Events(NamedTuple):
    """`Events` are the user's coded events, in the client's order.

    Row 0 of each array is a *blank event*, and the client's events follow it. It stands for padding
    and for "no such event", and it keeps the arrays from being empty.
    """

    codes: Codes
    items: Ids
    times: Value  # in microseconds
    labels: Value  # 1 for a positive example
    behaviour: Value  # 1 for an event that only enters histories, and 0 for an example
    visible_rows: Value  # the blank event and then those that the request may see, oldest first

    def latest_rows(self, count: int, positive_only: bool) -> Value:
        """Returns the blank event's row, and then those of the latest `count` visible events.

        Under `positive_only`, only positive examples and behaviour are taken.
        """
        rows = self.visible_rows
        graph = rows.graph
        if positive_only:
            is_blank_event = rows < 1
            is_taken = (self.labels[rows] > 0) | (self.behaviour[rows] > 0) | is_blank_event
            rows = graph("Compress", rows, is_taken)
        start = graph("Max", graph("Shape", rows) - count, 1)
        return graph("Pad", graph("Slice", rows, start, graph("Shape", rows)), [1, 0])


def time_unit(coder: Coder) -> float:
    """Returns the inputs' unit of time in microseconds: the log's, or a second if it has dates."""
    return MICROSECONDS.get(coder.store.schema.time_format, MICROSECONDS["s"])


def to_microseconds(times: Value, coder: Coder) -> Value:
    """Converts an input of times to whole microseconds."""
    return times.graph("Round", times * time_unit(coder)).astype(np.int64)


def label_column(coder: Coder) -> str:
    """Returns the column that the run read its label from, as the config spells it."""
    columns = coder.data.columns
    stored_name = coder.store.schema.label_column
    for name in (*map(str, columns.labels), columns.label, columns.action):
        if plain_name(name) == plain_name(stored_name):
            return name
    return stored_name


class EventReader:
    """An `EventReader` declares the inputs whose names start with `past_`, and codes them.

    Args:
        graph: The graph to add to.
        coder: The run's coder.
        items: The table of the known items.
        user_codes: The stored codes of the request's user, with one row.
    """

    def __init__(self, graph: Graph, coder: Coder, items: IdTable, user_codes: Codes) -> None:
        self._graph = graph
        self._coder = coder
        self._schema = coder.store.schema
        self._items = items
        self._user_codes = user_codes
        self._inputs = FeatureInputs(graph, coder)
        self._context = [
            feature
            for feature in coder.store.features
            if feature.scope == "context" and feature.field in coder.batcher.histories.fields
        ]

    def read(self, request_time: Value) -> Events:
        """Returns the events, of which those that were known before this time are visible."""
        graph = self._graph
        columns = self._coder.data.columns
        items = self._items.read(columns.item, EVENTS, prefix=PAST)
        codes = {
            feature.field: self._inputs.required(feature, PAST + feature.column, EVENTS)
            for feature in self._context
        }
        raw_times = graph.input(PAST + columns.timestamp, np.float64, (EVENTS,))
        times = to_microseconds(raw_times, self._coder)

        # In a log without labels, every example is a positive.
        given_labels = self._read_labels() if self._coder.store.labelled else times * 0 + 1
        is_behaviour = self._is_behaviour(given_labels)
        labels = is_behaviour.where(0, given_labels)

        is_valid = is_given(items.texts) & ~graph("IsNaN", raw_times)
        if self._coder.label_is_needed and not columns.outcomes:
            is_valid = is_valid & (labels > _MISSING_LABEL)
        is_valid = self._without_excluded(is_valid)

        kinds = is_behaviour.where(BEHAVIOUR, labels)
        codes["action"] = self._action_codes(codes.get("action"), kinds)
        if self._schema.position_bias:
            name = PAST + self._schema.position_column
            cells = self._inputs.positions(name, EVENTS, self._schema.position_bias.edges)
            unknown = unknown_codes(like=items.indices)
            codes[DISPLAY_POSITION] = given_or_default(cells, unknown, name, EVENTS)
        codes |= self._user_and_item_codes(items.indices, is_behaviour)

        return Events(
            codes={field: graph("Pad", values, [1, 0, 0, 0]) for field, values in codes.items()},
            items=_with_blank_item(items),
            times=graph("Pad", times, [1, 0]),
            labels=graph("Pad", labels, [1, 0]),
            behaviour=graph("Pad", is_behaviour.astype(np.int64), [1, 0]),
            visible_rows=self._visible_rows(request_time, times, is_behaviour, is_valid),
        )

    def _read_texts(self, column: str) -> Value:
        """Returns the events' normalised texts in a column."""
        texts = self._graph.input(PAST + column, str, (EVENTS,))
        return normalise(texts, self._coder.spelling.for_column(column))

    def _read_labels(self) -> Value:
        """Returns each event's label by the run's rule: 1, 0, or −1 if it is missing."""
        graph = self._graph
        column = label_column(self._coder)
        rule = self._coder.data.label
        if rule.positive_values:
            spelling = self._coder.spelling.for_column(column)
            words = []
            for value in rule.positive_values:
                word = spelling.value(value) or ""
                words += [word, *other_spellings(word)]
            texts = self._read_texts(column)
            is_positive = matches(texts, "(?i)" + "|".join(map(re.escape, words)))
            return is_given(texts).where(is_positive.astype(np.int64), _MISSING_LABEL)

        if graph.takes_text(PAST + column):  # The column is the action too, and may have blanks.
            texts = self._read_texts(column)
            numbers = is_given(texts).where(texts, "nan").astype(np.float64)
        else:
            numbers = graph.input(PAST + column, np.float64, (EVENTS,))
        is_positive = numbers >= float(1 if rule.threshold is None else rule.threshold)
        return graph("IsNaN", numbers).where(_MISSING_LABEL, is_positive.astype(np.int64))

    def _is_behaviour(self, labels: Value) -> Value:
        """Returns which events are behaviour, and not examples."""
        store = self._coder.store
        if not self._schema.behaviour_events:
            return labels > 1  # This is False for every event.
        if store.labelled and not store.outcomes:
            return labels.equals(_MISSING_LABEL)
        # With no label or with several, a missing one does not tell, so the client has to.
        return self._graph.input(PAST + IS_BEHAVIOUR, np.float64, (EVENTS,)) > 0.0

    def _without_excluded(self, is_valid: Value) -> Value:
        """Clears `is_valid` for events that training's reader drops, such as placeholder items.

        Only the rules about a column that the graph takes as text can be applied.
        """
        text_columns = [self._coder.data.columns.item]
        text_columns += [f.column for f in self._context if f.kind == "categorical"]
        for rule in self._schema.conventions.exclusions:
            for column in text_columns:
                if plain_name(column) == plain_name(rule.column):
                    texts = self._read_texts(column)
                    is_excluded = matches(texts, rule.pattern) & ~is_among(
                        texts, rule.exempt_values
                    )
                    is_valid = is_valid & ~is_excluded
        return is_valid

    def _action_codes(self, given_codes: Value | None, kinds: Value) -> Value:
        """Returns each event's action.

        Args:
            given_codes: The codes of the log's column of actions, if it has one.
            kinds: Each event's label, or BEHAVIOUR. It stands in for an action that is not given.
        """
        if given_codes is None:
            return (kinds + FIRST_CODE).unsqueeze(1)
        if not self._schema.behaviour_events:
            return given_codes
        column = next(feature.column for feature in self._context if feature.field == "action")
        has_action = is_given(self._read_texts(column))
        # A missing label has the kind −1, which picks the None at the end.
        code_by_kind = self._coder.vocabularies["action"].codes([*DEFAULT_ACTIONS, None])
        stand_ins = self._graph.value(code_by_kind.astype(np.int64))[kinds]
        return has_action.unsqueeze(1).where(given_codes, stand_ins.unsqueeze(1))

    def _user_and_item_codes(self, item_indices: Value, is_behaviour: Value) -> Codes:
        """Returns the codes of each event's user and item. A given value wins over a stored one."""
        coder = self._coder
        zeros = item_indices * 0
        codes = {field: user_row[zeros] for field, user_row in self._user_codes.items()}
        codes |= self._items.codes_at(item_indices)
        with_inputs = features_with_inputs(coder)
        for feature in coder.store.features:
            if feature.scope == "context":
                continue
            field = feature.field
            name = PAST + feature.column
            cells = self._inputs.optional(feature, name, EVENTS) if feature in with_inputs else None
            if field in coder.item_fields_from_examples:
                as_unknown_item = self._ignores_stored_value(feature, cells, is_behaviour)
                codes[field] = self._items.codes[field][as_unknown_item.where(-1, item_indices)]
            if cells is not None:
                codes[field] = given_or_default(cells, codes[field], name, EVENTS)
        return codes

    def _ignores_stored_value(
        self, feature: Feature, cells: Cells | None, is_behaviour: Value
    ) -> Value:
        """Returns which events must not take an item feature that came from the item's examples.

        In training, behaviour had only the values that its own log gave. But if that log had the
        column and the client leaves it out, then the item's stored value is the best stand-in.
        """
        if feature.field not in self._schema.behaviour_columns:
            return is_behaviour
        if cells is None:
            return is_behaviour & np.False_
        has_input = self._graph("Size", cells.given) > 0
        return is_behaviour & has_input

    def _visible_rows(
        self, request_time: Value, times: Value, is_behaviour: Value, is_valid: Value
    ) -> Value:
        """Returns `Events.visible_rows`, by the rules of `in_known_order`.

        Events are ordered by when they became known, and within one timestamp behaviour comes last.
        """
        graph = self._graph
        known_at = is_behaviour.where(times, times + self._schema.history_delay)
        # Doubling the time frees the lowest bit, which breaks ties in favour of examples.
        sort_keys = known_at * 2 + is_behaviour.astype(np.int64)
        # An invalid event sorts after any request, and the blank event before any.
        limits = np.iinfo(np.int64)
        sort_keys = is_valid.where(sort_keys, limits.max)
        sort_keys = graph("Pad", sort_keys, [1, 0], limits.min)
        count = graph("Shape", sort_keys)
        sorted_keys, rows = graph("TopK", sort_keys, count, largest=0, outputs=2)
        return graph("Compress", rows, sorted_keys < request_time * 2)


def read_ready_made(graph: Graph, coder: Coder, histories: ReadyMadeHistories) -> Events:
    """Declares the inputs of a history that comes as lists of ids, and returns it as events.

    Such events have no times and no labels, and no count feature reads them.
    """
    inputs = FeatureInputs(graph, coder)
    texts = {}
    codes = {}
    has_value = {}
    for field in histories.listed_fields:
        column = coder.data.columns[f"{field}_history"]
        texts[field] = graph.input(column, str, (EVENTS,))
        listed_codes, has_value[field] = inputs.code_texts(field, column, texts[field])
        codes[field] = graph("Pad", listed_codes, [1, 0]).unsqueeze(1)

    zeros = codes["item"].reshape(-1) * 0
    is_visible = graph("Concat", [True], has_value["item"], axis=0)
    return Events(
        codes=dict.fromkeys(histories.fields, (zeros + UNKNOWN).unsqueeze(1)) | codes,
        items=Ids(_with_blank_text(texts["item"]), indices=zeros - 1),
        times=zeros,
        labels=zeros,
        behaviour=zeros,
        visible_rows=graph("NonZero", is_visible).reshape(-1),
    )


def _with_blank_item(items: Ids) -> Ids:
    """Puts the blank event's item, which is unknown, before these items."""
    indices = items.indices.graph("Pad", items.indices, [1, 0], -1)
    return Ids(_with_blank_text(items.texts), indices)


def _with_blank_text(texts: Value) -> Value:
    return texts.graph("Concat", np.array([""], object), texts, axis=0)
