"""The ONNX model's inputs, and their codes. It mirrors `Coder`, for one user's request."""

import numpy as np

from bst_jax.batch import FIRST_CODE, PADDING, UNKNOWN
from bst_jax.data.features import Feature
from bst_jax.data.reading.spelling import other_spellings, plain_name
from bst_jax.data.reading.times import MICROSECONDS
from bst_jax.errors import UserError
from bst_jax.serving.coder import Coder
from bst_jax.serving.doubts import Doubts
from bst_jax.serving.portable.graph import Graph, Value

Codes = dict[str, Value]  # [rows, K] by field


class RawRequest:
    """The past's arrays start with a blank event, which stands for padding."""

    def __init__(self, graph: Graph, coder: Coder) -> None:
        self.graph, self._coder, columns = graph, coder, coder.data.columns
        self._item_tables = self._tables("item")
        self.item_ids = graph.input(columns.item, str, ("candidates",))
        self.items, self.item_numbers = self._described(self.item_ids, *self._item_tables)
        self.shared = self._described(graph.input(columns.user, str, (1,)), *self._tables("user"))[
            0
        ]
        context = [feature for feature in coder.store.features if feature.scope == "context"]
        self.shared |= {
            f.field: self._feature(f, f.column, 1) for f in context if f.field != "action"
        }
        self.shared["action"] = graph.value([[UNKNOWN]])
        self.time = self._microseconds(graph.input(columns.timestamp, np.float64, (1,)))
        if coder.batcher.ready_made:
            self._read_ready_made()
        else:
            self._read_events([f for f in context if f.field in coder.batcher.token_fields])

    def _read_events(self, context: list[Feature]) -> None:
        graph, columns = self.graph, self._coder.data.columns
        ids = graph.input(f"past_{columns.item}", str, ("events",))
        past = {f.field: self._feature(f, f"past_{f.column}", "events") for f in context}
        times = self._microseconds(
            graph.input(f"past_{columns.timestamp}", np.float64, ("events",))
        )
        labels = self._labels() if self._coder.store.labelled else times * 0 + 1
        past = {"action": (labels + FIRST_CODE).expanded(1)} | past
        self.past_ids = graph("Concat", np.array([""], object), ids, axis=0)
        self.past = {field: graph("Pad", x, [1, 0, 0, 0]) for field, x in past.items()}
        for field in self._coder.batcher.user_fields:
            self.past[field] = self.shared[field][graph("Pad", times * 0, [1, 0])]
        self.past |= self._described(self.past_ids, *self._item_tables)[0]
        self.past_times, self.past_labels = (graph("Pad", x, [1, 0]) for x in (times, labels))
        keys = graph("Pad", times, [1, 0], np.iinfo(np.int64).min)
        ordered, order = graph("TopK", keys, graph("Shape", keys), largest=0, outputs=2)
        self.earlier = graph("Compress", order, ordered < self.time)  # the blank event too

    def _read_ready_made(self) -> None:
        graph, batcher = self.graph, self._coder.batcher
        own = {}
        for field in batcher.ready_made:
            texts = graph.input(self._coder.data.columns[f"{field}_history"], str, ("events",))
            own[field] = graph("Pad", self._looked_up(field, texts), [1, 0]).expanded(1)
        self.past = dict.fromkeys(batcher.token_fields, own["item"] * 0 + UNKNOWN) | own
        self.past_labels = self.past_times = own["item"].reshape(-1) * 0
        self.earlier = graph("Range", 0, graph("Size", self.past_times), 1)

    def _labels(self) -> Value:
        """1, 0, or −1 for a missing one."""
        data, graph = self._coder.data, self.graph
        named = [*map(str, data.columns.labels), data.columns.label, data.columns.action]
        read = plain_name(self._coder.store.facts.get("label_column", named[0]))
        name, rule = (
            "past_" + next((n for n in named if plain_name(n) == read), named[0]),
            data.label,
        )
        if rule.positive_values:
            words = [str(value) for value in rule.positive_values]
            cases = [own for w in words for own in (w, w.lower(), w.upper(), w.title(), f"{w}.0")]
            codes = {"": -1} | dict.fromkeys(cases, 1)
            return graph.look_up(graph.input(name, str, ("events",)), codes, 0)
        numbers = graph.input(name, np.float64, ("events",))
        positive = numbers >= float(1 if rule.threshold is None else rule.threshold)
        return graph("IsNaN", numbers).where(-1, positive.astype(np.int64))

    def _microseconds(self, times: Value) -> Value:
        """From the log's own unit, or from seconds if the log has dates."""
        unit = MICROSECONDS.get(self._coder.store.facts["time_format"], MICROSECONDS["s"])
        return self.graph("Round", times * unit).astype(np.int64)

    def _tables(self, scope: str) -> tuple[dict[str, int], dict[str, Value], Value]:
        """Each user's or item's place, with its codes and number. The last place is unknown."""
        coder, store = self._coder, self._coder.store
        tables = [
            store.tables[n] for n in (scope, f"{scope}_absent", f"{scope}s") if n in store.tables
        ]
        known = list(dict.fromkeys(text for table in tables for text in table[0].to_pylist()))
        ids: list[str | None] = [*known, None]
        columns = {"user_id": [None] * len(ids), "item_id": [None] * len(ids), f"{scope}_id": ids}
        codes = {scope: coder.vocabularies[scope].codes(ids)[:, None]}
        for feature in (feature for feature in store.features if feature.scope == scope):
            codes[feature.field] = coder.feature(feature, columns, Doubts(store), True)  # type: ignore[arg-type]
        places = _with_other_spellings({text: place for place, text in enumerate(known)})
        numbers = self.graph.value(coder.vocabularies[scope].places(ids))
        return places, {field: self.graph.value(x) for field, x in codes.items()}, numbers

    def _described(
        self, ids: Value, places: dict[str, int], tables: Codes, numbers: Value
    ) -> tuple[Codes, Value]:
        found = self.graph.look_up(ids, places, -1)
        return {field: table[found] for field, table in tables.items()}, numbers[found]

    def _feature(self, feature: Feature, name: str, rows: int | str) -> Value:
        graph, store, field = self.graph, self._coder.store, feature.field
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
            width = store[f"{field}_lists"].shape[1]
            codes = self._looked_up(field, graph.input(name, str, (rows, width)), {"": PADDING})
            first = np.eye(width, dtype=np.int64)[0] * feature.code_of_empty_list
            return codes + ((codes > PADDING).count(1) < 1).astype(np.int64).expanded(1) * first
        if feature.kind == "numeric":
            numbers = graph.input(name, np.float64, (rows,))
            codes = bucket(numbers, np.array(store.facts["fields"][field]["edges"], np.float64))
            return graph("IsNaN", numbers).where(UNKNOWN, codes).expanded(1)
        return self._looked_up(field, graph.input(name, str, (rows,))).expanded(1)

    def _looked_up(self, field: str, texts: Value, more: dict[str, int] | None = None) -> Value:
        table = self._coder.store.tables[field].to_pydict()
        codes = _with_other_spellings(dict(zip(table["value"], table["code"], strict=True)))
        return self.graph.look_up(texts, codes | (more or {}), UNKNOWN)


def bucket(values: Value, edges: np.ndarray) -> Value:
    """FIRST_CODE + the number of edges at or below each value."""
    return (values.expanded(-1) >= edges).count(-1) + FIRST_CODE


def _with_other_spellings(codes: dict[str, int]) -> dict[str, int]:
    return {text: code for value, code in codes.items() for text in other_spellings(value)} | codes
