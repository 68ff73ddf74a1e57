"""The ONNX model's inputs, and their codes. It mirrors `Coder`, for one user's request."""

import re

import numpy as np

from bst_jax.core.batch import FIRST_CODE, PADDING, UNKNOWN
from bst_jax.core.errors import UserError
from bst_jax.data.batches.histories import ReadyMadeHistories
from bst_jax.data.features import Feature
from bst_jax.data.reading.behaviour import BEHAVIOUR, IS_BEHAVIOUR, STAND_INS
from bst_jax.data.reading.spelling import other_spellings, plain_name
from bst_jax.data.reading.times import MICROSECONDS
from bst_jax.serving.coder import Coder
from bst_jax.serving.portable.graph import Graph, Value
from bst_jax.serving.portable.texts import is_given, matches, places, spelled

Codes = dict[str, Value]  # [rows, K] by field


class RawRequest:
    """The past's arrays start with a blank event, which stands for padding."""

    def __init__(self, graph: Graph, coder: Coder) -> None:
        self.graph, self._coder, columns = graph, coder, coder.data.columns
        self._items, self._item_codes, numbers = self._tables("item")
        self.known = coder.known
        self.item_ids, self.item_places = self._found("", columns.item, "candidates", self._items)
        self.items = {field: x[self.item_places] for field, x in self._item_codes.items()}
        self.item_numbers = numbers[self.item_places]
        known = graph.value(self.known.items.places([*self._items, None]))
        self.known_items = known[self.item_places]  # their numbers in the log of all users
        users, user_codes, _ = self._tables("user")
        _, user = self._found("", columns.user, 1, users)
        self.shared = {field: x[user] for field, x in user_codes.items()}
        context = [feature for feature in coder.store.features if feature.scope == "context"]
        self.lists = [f.field for f in context if f.kind == "multi"]  # of any width
        self.shared |= {f.field: self._feature(f, "", 1) for f in context if f.field != "action"}
        self.shared["action"] = graph.value([[UNKNOWN]])
        self.time = self._microseconds(graph.input(columns.timestamp, np.float64, (1,)))
        if isinstance(histories := coder.batcher.histories, ReadyMadeHistories):
            self._read_ready_made(histories)
        else:
            self._read_events([f for f in context if f.field in histories.fields])

    def _read_events(self, context: list[Feature]) -> None:
        graph, columns = self.graph, self._coder.data.columns
        ids, found = self._found("past_", columns.item, "events", self._items)
        past = {f.field: self._feature(f, "past_", "events") for f in context}
        given = graph.input(f"past_{columns.timestamp}", np.float64, ("events",))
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
                graph.input(f"past_{name}", str, ("events",)), self._coder.spelling.of_column(name)
            )
            stand_ins = (
                self._coder.vocabularies["action"].codes([*STAND_INS, None]).astype(np.int64)
            )
            past["action"] = (
                is_given(given)
                .expanded(1)
                .where(past["action"], graph.value(stand_ins)[kinds].expanded(1))
            )
        self.past_ids = graph("Concat", np.array([""], object), ids, axis=0)
        self.past = {field: graph("Pad", x, [1, 0, 0, 0]) for field, x in past.items()}
        for field in self._coder.batcher.fields.user:
            self.past[field] = self.shared[field][graph("Pad", times * 0, [1, 0])]
        self.past_places = graph("Pad", found, [1, 0], -1)
        undescribed = self._coder.of_item_examples - {*self._coder.store.schema.behaviour_columns}
        of_examples = graph("Pad", behaviour.where(-1, found), [1, 0], -1)
        for field, codes in self._item_codes.items():
            self.past[field] = codes[of_examples if field in undescribed else self.past_places]
        self.past_times, self.past_labels = (graph("Pad", x, [1, 0]) for x in (times, labels))
        self.past_behaviour = graph("Pad", behaviour.astype(np.int64), [1, 0])
        limits = np.iinfo(np.int64)  # An incomplete event lies after any request.
        keys = graph(
            "Pad",
            whole.where(times * 2 + behaviour.astype(np.int64), limits.max),
            [1, 0],
            limits.min,
        )
        ordered, order = graph("TopK", keys, graph("Shape", keys), largest=0, outputs=2)
        self.earlier = graph("Compress", order, ordered < self.time * 2)  # the blank event too

    def _is_behaviour(self, labels: Value) -> Value:
        store = self._coder.store
        if not store.schema.behaviour_events:
            return labels > 1
        if store.labelled and not store.outcomes:
            return labels < 0
        return self.graph.input(f"past_{IS_BEHAVIOUR}", np.float64, ("events",)) > 0.0

    def _without_excluded(self, kept: Value, context: list[Feature]) -> Value:
        """Placeholders and removals are no events, as far as the inputs of text show them."""
        graph, coder = self.graph, self._coder
        names = [coder.data.columns.item, *(f.column for f in context if f.kind == "categorical")]
        for rule in coder.store.schema.conventions.exclusions:
            for name in (name for name in names if plain_name(name) == plain_name(rule.column)):
                given = graph.input(f"past_{name}", str, ("events",))
                texts = spelled(given, coder.spelling.of_column(name))
                spared = graph.look_up(texts, dict.fromkeys(rule.but, 1), 0) > 0
                kept = kept & graph("Or", graph("Not", matches(texts, rule.pattern)), spared)
        return kept

    def _read_ready_made(self, histories: ReadyMadeHistories) -> None:
        graph, own, present = self.graph, {}, {}
        for field in histories.listed:
            column = self._coder.data.columns[f"{field}_history"]
            present[field], codes = self._coded(
                field, column, graph.input(column, str, ("events",))
            )
            own[field] = graph("Pad", codes, [1, 0]).expanded(1)
        self.past = dict.fromkeys(histories.fields, own["item"] * 0 + UNKNOWN) | own
        self.past_labels = self.past_times = own["item"].reshape(-1) * 0
        kept = graph("Concat", [True], present["item"], axis=0)
        self.earlier = graph("NonZero", kept).reshape(-1)

    def _labels(self) -> Value:
        """1, 0, or −1 for a missing one."""
        data, graph = self._coder.data, self.graph
        named = [*map(str, data.columns.labels), data.columns.label, data.columns.action]
        read = self._coder.store.schema.label_column
        name, rule = (
            "past_" + next((n for n in named if plain_name(n) == plain_name(read)), read),
            data.label,
        )
        if rule.positive_values:
            spelling = self._coder.spelling.of_column(name.removeprefix("past_"))
            texts = spelled(graph.input(name, str, ("events",)), spelling)
            words = (spelling.value(value) or "" for value in rule.positive_values)
            forms = "|".join(re.escape(own) for w in words for own in (w, *other_spellings(w)))
            positive = matches(texts, f"(?i){forms}")
            return is_given(texts).where(positive.astype(np.int64), -1)
        numbers = graph.input(name, np.float64, ("events",))
        positive = numbers >= float(1 if rule.threshold is None else rule.threshold)
        return graph("IsNaN", numbers).where(-1, positive.astype(np.int64))

    def _microseconds(self, times: Value) -> Value:
        """From the log's own unit, or from seconds if the log has dates."""
        unit = MICROSECONDS.get(self._coder.store.schema.time_format, MICROSECONDS["s"])
        return self.graph("Round", times * unit).astype(np.int64)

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
        numbers = self.graph.value(coder.vocabularies[scope].places(ids))
        return known, {field: self.graph.value(x) for field, x in codes.items()}, numbers

    def _found(
        self, prefix: str, column: str, rows: int | str, known: list[str]
    ) -> tuple[Value, Value]:
        """An input's ids as they are spelled, and their places among the known ones."""
        given = self.graph.input(prefix + column, str, (rows,))
        ids = spelled(given, self._coder.spelling.of_column(column))
        return ids, places(given, ids, known)

    def _feature(self, feature: Feature, prefix: str, rows: int | str) -> Value:
        graph, store, field = self.graph, self._coder.store, feature.field
        name = prefix + feature.column
        if feature.kind == "text":
            raise UserError(
                f"The context {feature.column!r} is text, and an ONNX export holds no sentence "
                "encoder. Train with its vectors as a column of the kind vector."
            )
        if feature.kind == "vector":
            basis = store[f"{field}_basis"]
            given = graph.input(name, np.float64, (rows, len(basis) - 1))
            vectors = (graph("MatMul", given, basis[:-1]) + basis[-1]).astype(np.float32)
            return graph("IsNaN", vectors).where(np.float32(0), vectors)
        if feature.kind == "multi":
            return self._list(feature, graph.input(name, str, (rows, f"{name}_values")))
        if feature.kind == "numeric":
            numbers = graph.input(name, np.float64, (rows,))
            codes = bucket(numbers, np.array(store.schema.fields[field].edges, np.float64))
            return graph("IsNaN", numbers).where(UNKNOWN, codes).expanded(1)
        return self._coded(field, feature.column, graph.input(name, str, (rows,)))[1].expanded(1)

    def _list(self, feature: Feature, texts: Value) -> Value:
        """The codes of each row's values and then padding, as wide as the longest row needs."""
        graph = self.graph
        present, codes = self._coded(feature.field, feature.column, texts.reshape(-1))
        codes = graph("Reshape", present.where(codes, PADDING), graph("Shape", texts), allowzero=1)
        codes = graph("Pad", codes, [0, 0, 1, 1])  # so that no axis is empty
        counts = (codes > PADDING).count(1)
        longest = graph("Max", graph("ReduceMax", counts), 1)
        _, first = graph("TopK", (codes > PADDING).astype(np.int64), longest, outputs=2)
        starts = graph("Range", 0, longest[0], 1) < 1
        empty = ((counts < 1).expanded(1) & starts).astype(np.int64) * feature.code_of_empty_list
        return graph("Slice", graph("GatherElements", codes, first, axis=1) + empty, [0], [-1])

    def _coded(self, field: str, column: str, given: Value) -> tuple[Value, Value]:
        """Whether each text has a value, and its code."""
        table = self._coder.store.tables[field].to_pydict()
        texts = spelled(given, self._coder.spelling.of_column(column))
        codes = self.graph.value([*table["code"], UNKNOWN])
        return is_given(texts), codes[places(given, texts, table["value"])]


def bucket(values: Value, edges: np.ndarray) -> Value:
    """FIRST_CODE + the number of edges at or below each value."""
    return (values.expanded(-1) >= edges).count(-1) + FIRST_CODE
