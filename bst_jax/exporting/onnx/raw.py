"""The ONNX model's inputs, and their codes. It mirrors `Coder`, for one user's request."""

import re

import numpy as np

from bst_jax.core.batch import DISPLAY_POSITION, FIRST_CODE, UNKNOWN
from bst_jax.data.batches.histories import ReadyMadeHistories
from bst_jax.data.features import Feature
from bst_jax.data.reading.behaviour import BEHAVIOUR, IS_BEHAVIOUR, STAND_INS
from bst_jax.data.reading.spelling import other_spellings, plain_name
from bst_jax.data.reading.times import MICROSECONDS
from bst_jax.exporting.onnx.features import (
    CANDIDATES,
    EVENTS,
    PAST,
    ROWS,
    Cells,
    FeatureInputs,
    features_with_inputs,
    given_or_stored,
    one_or_each,
    row_of_each,
)
from bst_jax.exporting.onnx.graph import Graph, Value
from bst_jax.exporting.onnx.texts import is_given, matches, places, spelled
from bst_jax.serving.coder import Coder

Codes = dict[str, Value]  # [rows, K] by field


def time_unit(coder: Coder) -> float:
    """The microseconds in the inputs' unit of time: the log's, or a second if that has dates."""
    return MICROSECONDS.get(coder.store.schema.time_format, MICROSECONDS["s"])


def label_column(coder: Coder) -> str:
    """The column that the run read its label from, as the config spells it."""
    columns = coder.data.columns
    read = coder.store.schema.label_column
    named = [*map(str, columns.labels), columns.label, columns.action]
    return next((name for name in named if plain_name(name) == plain_name(read)), read)


def _unknown_like(rows: Value) -> Value:
    """Codes [rows, 1] that are all unknown."""
    return (rows * 0 + UNKNOWN).expanded(1)


class RawRequest:
    """The codes of one user, their past and their candidates.

    `shared` holds the codes of the user, and those of the context as it was given: one row for all
    the candidates, or one for each. The past's arrays start with a blank event, which stands for
    padding.
    """

    def __init__(self, graph: Graph, coder: Coder) -> None:
        self.graph = graph
        self.known = coder.known
        self._coder = coder
        self._inputs = FeatureInputs(graph, coder)
        self._with_inputs = features_with_inputs(coder)
        self.stored_widths: dict[str, int] = {}  # of the users' and items' codes, by field
        self._read_candidates()
        self._read_user()
        context = [feature for feature in coder.store.features if feature.scope == "context"]
        at_top = coder.store.schema.top_codes
        self._read_context([f for f in context if f.field != "action" and f.field not in at_top])
        self._read_positions([feature for feature in context if feature.field in at_top])
        self.time = self._microseconds(graph.input(coder.data.columns.timestamp, np.float64, (1,)))
        if isinstance(histories := coder.batcher.histories, ReadyMadeHistories):
            self._read_ready_made(histories)
        else:
            self._read_events([f for f in context if f.field in histories.fields])

    def targets(self, places: Value) -> Codes:
        """The codes of the candidates at these places. What all of them share has one row."""
        codes = self.shared | {field: x[places] for field, x in self._candidate_codes.items()}
        for field, rows in self._context_rows.items():
            codes[field] = self.shared[field][rows[places]]
        return codes

    def _read_candidates(self) -> None:
        column = self._coder.data.columns.item
        self._items, self._item_codes, numbers = self._tables("item")
        self.item_ids, self.item_places = self._found("", column, CANDIDATES, self._items)
        self.candidates = self.graph("Size", self.item_ids)
        self.item_numbers = numbers[self.item_places]
        known = self.graph.value(self.known.items.places([*self._items, None]))
        self.known_items = known[self.item_places]  # their numbers in the log of all users
        stored = {field: x[self.item_places] for field, x in self._item_codes.items()}
        self._candidate_codes = self._with_given_values(stored, CANDIDATES)

    def _read_user(self) -> None:
        users, codes, _ = self._tables("user")
        _, place = self._found("", self._coder.data.columns.user, 1, users)
        self._user_codes = {field: x[place] for field, x in codes.items()}
        self.shared = self._with_given_values(self._user_codes, "users")

    def _with_given_values(self, stored: Codes, of: str) -> Codes:
        """The stored codes of a user or of items, but where the client gives a feature's value."""
        codes = dict(stored)
        for feature in self._with_inputs:
            if feature.field in stored:
                cells = self._inputs.optional(feature, feature.column, of)
                codes[feature.field] = given_or_stored(
                    cells, stored[feature.field], feature.column, of
                )
        return codes

    def _read_context(self, context: list[Feature]) -> None:
        self.shared["action"] = self.graph.value([[UNKNOWN]])
        self._context_rows: dict[str, Value] = {}
        for feature in context:
            name = feature.column
            codes = self._inputs.required(feature, name, one_or_each(name, CANDIDATES))
            self.shared[feature.field] = codes
            self._context_rows[feature.field] = row_of_each(
                codes, self.candidates, name, CANDIDATES
            )

    def _read_positions(self, features: list[Feature]) -> None:
        """The candidates' positions, as a bias or as these features. A blank is the top."""
        schema = self._coder.store.schema
        unknown = _unknown_like(self.item_places)
        if bias := schema.position_bias:
            name = schema.position_column
            cells = self._inputs.positions(name, ROWS, bias.edges)
            self._candidate_codes[DISPLAY_POSITION] = given_or_stored(cells, unknown, name, ROWS)
        for feature in features:
            cells = self._inputs.optional(feature, feature.column, ROWS)
            codes = given_or_stored(cells, unknown, feature.column, ROWS)
            top = schema.top_codes[feature.field]
            self._candidate_codes[feature.field] = (codes > UNKNOWN).where(codes, top)

    def _read_events(self, context: list[Feature]) -> None:
        graph, columns = self.graph, self._coder.data.columns
        ids, found = self._found(PAST, columns.item, EVENTS, self._items)
        past = {f.field: self._inputs.required(f, PAST + f.column, EVENTS) for f in context}
        given = graph.input(PAST + columns.timestamp, np.float64, (EVENTS,))
        times, whole = (
            self._microseconds(given),
            is_given(ids) & graph("Not", graph("IsNaN", given)),
        )
        labels = self._labels() if self._coder.store.labelled else times * 0 + 1
        behaviour = self._is_behaviour(labels)
        labels, kinds = behaviour.where(0, labels), behaviour.where(BEHAVIOUR, labels)
        if self._coder.label_is_needed and not columns.outcomes:
            whole = whole & (labels >= 0)
        whole = self._without_excluded(whole, context)
        if "action" not in past:
            past["action"] = (kinds + FIRST_CODE).expanded(1)
        elif self._coder.store.schema.behaviour_events:
            name = next(feature.column for feature in context if feature.field == "action")
            given = spelled(
                graph.input(PAST + name, str, (EVENTS,)), self._coder.spelling.of_column(name)
            )
            stand_ins = (
                self._coder.vocabularies["action"].codes([*STAND_INS, None]).astype(np.int64)
            )
            past["action"] = (
                is_given(given)
                .expanded(1)
                .where(past["action"], graph.value(stand_ins)[kinds].expanded(1))
            )
        if bias := self._coder.store.schema.position_bias:
            name = PAST + self._coder.store.schema.position_column
            cells = self._inputs.positions(name, EVENTS, bias.edges)
            past[DISPLAY_POSITION] = given_or_stored(cells, _unknown_like(found), name, EVENTS)
        self.past_ids = graph("Concat", np.array([""], object), ids, axis=0)
        past |= self._past_users_and_items(found, behaviour)
        self.past = {field: graph("Pad", x, [1, 0, 0, 0]) for field, x in past.items()}
        self.past_places = graph("Pad", found, [1, 0], -1)
        self.past_times, self.past_labels = (graph("Pad", x, [1, 0]) for x in (times, labels))
        self.past_behaviour = graph("Pad", behaviour.astype(np.int64), [1, 0])
        self.earlier = self._known_events(times, behaviour, whole)

    def _known_events(self, times: Value, behaviour: Value, complete: Value) -> Value:
        """The places of the blank event and of those that the request may know, as in `pasts_of`.

        They are ordered by when they became known, and within an instant behaviour comes last.
        """
        graph = self.graph
        known_at = behaviour.where(times, times + self._coder.store.schema.history_delay)
        limits = np.iinfo(np.int64)
        # An incomplete event lies after any request, and the blank one before any.
        keys = complete.where(known_at * 2 + behaviour.astype(np.int64), limits.max)
        keys = graph("Pad", keys, [1, 0], limits.min)
        ordered, order = graph("TopK", keys, graph("Shape", keys), largest=0, outputs=2)
        return graph("Compress", order, ordered < self.time * 2)

    def _past_users_and_items(self, items: Value, behaviour: Value) -> Codes:
        """The codes of each event's user and item, by the items' places among the known ones."""
        coder = self._coder
        codes = {field: x[items * 0] for field, x in self._user_codes.items()}
        codes |= {field: x[items] for field, x in self._item_codes.items()}
        for feature in coder.store.features:
            if feature.scope == "context":
                continue
            name = PAST + feature.column
            cells = None
            if feature in self._with_inputs:
                cells = self._inputs.optional(feature, name, EVENTS)
            if feature.field in coder.of_item_examples:
                sources = self._undescribed(feature, cells, behaviour).where(-1, items)
                codes[feature.field] = self._item_codes[feature.field][sources]
            if cells is not None:
                codes[feature.field] = given_or_stored(cells, codes[feature.field], name, EVENTS)
        return codes

    def _undescribed(self, feature: Feature, cells: Cells | None, behaviour: Value) -> Value:
        """The events that do not take this feature from their item's examples.

        As in training, those are the behaviour. But where its log had the column and the client
        leaves that out, the item's value is the best stand-in.
        """
        if feature.field not in self._coder.store.schema.behaviour_columns:
            return behaviour
        if cells is None:
            return behaviour & np.False_
        return behaviour & (self.graph("Size", cells.given) > 0)

    def _is_behaviour(self, labels: Value) -> Value:
        store = self._coder.store
        if not store.schema.behaviour_events:
            return labels > 1
        if store.labelled and not store.outcomes:
            return labels < 0
        return self.graph.input(PAST + IS_BEHAVIOUR, np.float64, (EVENTS,)) > 0.0

    def _without_excluded(self, kept: Value, context: list[Feature]) -> Value:
        """Placeholders and removals are no events, as far as the inputs of text show them."""
        graph, coder = self.graph, self._coder
        names = [coder.data.columns.item, *(f.column for f in context if f.kind == "categorical")]
        for rule in coder.store.schema.conventions.exclusions:
            for name in (name for name in names if plain_name(name) == plain_name(rule.column)):
                given = graph.input(PAST + name, str, (EVENTS,))
                texts = spelled(given, coder.spelling.of_column(name))
                spared = graph.look_up(texts, dict.fromkeys(rule.but, 1), 0) > 0
                kept = kept & graph("Or", graph("Not", matches(texts, rule.pattern)), spared)
        return kept

    def _read_ready_made(self, histories: ReadyMadeHistories) -> None:
        graph, own, present = self.graph, {}, {}
        for field in histories.listed:
            column = self._coder.data.columns[f"{field}_history"]
            present[field], codes = self._inputs.texts(
                field, column, graph.input(column, str, (EVENTS,))
            )
            own[field] = graph("Pad", codes, [1, 0]).expanded(1)
        self.past = dict.fromkeys(histories.fields, own["item"] * 0 + UNKNOWN) | own
        self.past_labels = self.past_times = own["item"].reshape(-1) * 0
        kept = graph("Concat", [True], present["item"], axis=0)
        self.earlier = graph("NonZero", kept).reshape(-1)

    def _labels(self) -> Value:
        """1, 0, or −1 for a missing one."""
        data, graph = self._coder.data, self.graph
        name = PAST + label_column(self._coder)
        rule = data.label
        spelling = self._coder.spelling.of_column(label_column(self._coder))
        if rule.positive_values:
            texts = spelled(graph.input(name, str, (EVENTS,)), spelling)
            words = (spelling.value(value) or "" for value in rule.positive_values)
            forms = "|".join(re.escape(own) for w in words for own in (w, *other_spellings(w)))
            positive = matches(texts, f"(?i){forms}")
            return is_given(texts).where(positive.astype(np.int64), -1)
        if graph.takes_text(name):  # The column is the action too, and may have blank cells.
            texts = spelled(graph.input(name, str, (EVENTS,)), spelling)
            numbers = is_given(texts).where(texts, "nan").astype(np.float64)
        else:
            numbers = graph.input(name, np.float64, (EVENTS,))
        positive = numbers >= float(1 if rule.threshold is None else rule.threshold)
        return graph("IsNaN", numbers).where(-1, positive.astype(np.int64))

    def _microseconds(self, times: Value) -> Value:
        return self.graph("Round", times * time_unit(self._coder)).astype(np.int64)

    def _tables(self, scope: str) -> tuple[list[str], Codes, Value]:
        """The users or items, with their codes and numbers. A last row is for unknown ones."""
        coder, store = self._coder, self._coder.store
        tables = [
            store.tables[n] for n in (scope, f"{scope}_absent", f"{scope}s") if n in store.tables
        ]
        tables.append(coder.known.store.tables[scope])
        known = list(dict.fromkeys(text for table in tables for text in table[0].to_pylist()))
        ids: list[str | None] = [*known, None]
        columns = {"user_id": [None] * len(ids), "item_id": [None] * len(ids), f"{scope}_id": ids}
        codes = {scope: coder.vocabularies[scope].codes(ids)[:, None]}
        for feature in (feature for feature in store.features if feature.scope == scope):
            codes[feature.field] = coder.feature(feature, columns)  # type: ignore[arg-type]
        self.stored_widths |= {field: x.shape[1] for field, x in codes.items()}
        numbers = self.graph.value(coder.vocabularies[scope].places(ids))
        return known, {field: self.graph.value(x) for field, x in codes.items()}, numbers

    def _found(
        self, prefix: str, column: str, rows: int | str, known: list[str]
    ) -> tuple[Value, Value]:
        """An input's ids as they are spelled, and their places among the known ones."""
        given = self.graph.input(prefix + column, str, (rows,))
        ids = spelled(given, self._coder.spelling.of_column(column))
        return ids, places(given, ids, known)
