"""From the text of raw rows to a run's codes."""

from functools import cached_property

import numpy as np
import pyarrow as pa

from bst_jax.batch import PADDING, UNKNOWN
from bst_jax.data.batches.batcher import Batcher, widened
from bst_jax.data.derived.interface import Past, Targets
from bst_jax.data.features import Feature
from bst_jax.data.reading.spelling import Spelling, nearest
from bst_jax.data.store import coding, vectors
from bst_jax.serving.doubts import Doubts
from bst_jax.settings import DataSettings

# Texts by `user_id`, `item_id`, a feature's field, or `<field>_history`.
Columns = dict[str, coding.Texts]


class Coder:
    """Turns the text of ids and features into the integer codes that a run was trained on."""

    def __init__(self, batcher: Batcher, data: DataSettings) -> None:
        store = batcher.store
        self.store, self.data, self.batcher = store, data, batcher
        self.vocabularies = {
            field: coding.Vocabulary(table, store.tables.get(f"{field}_absent"))
            for field, table in store.tables.items()
            if store.has(field)
        }

    @property
    def spelling(self) -> Spelling:
        return Spelling.of(self.data)

    @property
    def target_features(self) -> list[Feature]:
        """The target's own action is hidden."""
        return [feature for feature in self.store.features if feature.field != "action"]

    @property
    def log_end(self) -> int:
        return max(split["end"] for split in self.store.facts["splits"].values())

    def targets(self, columns: Columns, times: np.ndarray, doubts: Doubts) -> Targets:
        items = self.vocabularies["item"].places(columns["item_id"])
        target = {
            "user": self.vocabularies["user"].codes(columns["user_id"])[:, None],
            "item": self.vocabularies["item"].codes_at(items, columns["item_id"])[:, None],
        }
        self._count("item", columns["item_id"], target["item"], doubts)
        doubts.count_times(times)
        for feature in self.target_features:
            # As in training: without labels, a known item always has the same description.
            fixed = feature.scope == "item" and not self.store.labelled
            target[feature.field] = self.feature(feature, columns, doubts, prefer_stored=fixed)
        return Targets(target, items, times)

    def ready_made_past(self, columns: Columns) -> Past:
        texts = {field: columns[f"{field}_history"] for field in self.batcher.ready_made}
        lists = coding.ready_made_histories(
            texts, self.vocabularies, self.spelling.remaining_separator, self.batcher.length
        )
        return self.batcher.ready_made_past(lists)

    def feature(
        self, feature: Feature, columns: Columns, doubts: Doubts, prefer_stored: bool = False
    ) -> np.ndarray:
        """A feature's codes, from the first source that has a value.

        The order is: the run's user or item table, the rows' own column, the run's events.
        """
        if feature.is_vector:
            return self._vectors(feature, columns, prefer_stored)
        given, home = columns.get(feature.field), self.store.facts["homes"][feature.field]
        own = texts = given or [None] * len(columns["item_id"])
        if home != "events":
            texts = self._from_side_table(feature, columns[f"{feature.scope}_id"], own)
            pairs = set(zip(own, texts, strict=True)) if given else ()
            if any(mine and nearest(mine) != nearest(kept or "") for mine, kept in pairs):
                reason = f"the run's table of {home} describes each {feature.scope} that it knows"
                doubts.ignored(repr(feature.column), reason)
        codes = self._code(feature, texts)
        if given:
            used = [mine and text for mine, text in zip(own, texts, strict=True)]
            self._count(feature.field, used, codes, doubts)
        if home == "events" and feature.scope != "context" and (prefer_stored or given is None):
            rows = self._describing_rows(feature.scope, columns[f"{feature.scope}_id"])
            (known,) = np.nonzero(rows >= 0)
            stored = widened(self.batcher.target_codes(feature.field, rows[known]), codes.shape[1])
            if given and any(given[at] for at in known[(codes[known] != stored).any(1)]):
                reason = "in a log without labels, a known item keeps the values of its first event"
                doubts.ignored(repr(feature.column), reason)
            codes[known] = stored
        return codes

    def _vectors(self, feature: Feature, columns: Columns, prefer_stored: bool) -> np.ndarray:
        """From the same sources. Only what the store lacks is parsed or encoded."""
        field, store, ids = feature.field, self.store, columns.get(f"{feature.scope}_id", [])
        given, in_events = columns.get(field), store.facts["homes"][field] == "events"
        texts = given or [None] * len(columns["item_id"])
        places = np.full(len(texts), -1)
        if feature.scope != "context" and (prefer_stored or given is None or not in_events):
            rows = self._describing_rows(feature.scope, ids)
            places = np.where(rows < 0, -1, store[field].take(rows))
        if not in_events and (places < 0).any():
            texts = self._from_side_table(feature, ids, texts)
        if feature.kind == "text":
            places = np.where(places < 0, self.vocabularies[field].places(texts), places)
        codes, (new,) = store[f"{field}_lists"][places], np.nonzero(places < 0)
        basis = store[f"{field}_basis"]
        codes[new] = vectors.coded([texts[at] for at in new.tolist()], basis, feature, self.data)
        return codes

    def _count(self, field: str, texts: coding.Texts, codes: np.ndarray, doubts: Doubts) -> None:
        doubts.count(field, texts, codes.max(1) <= UNKNOWN, self.vocabularies.get(field))

    def _from_side_table(
        self, feature: Feature, ids: coding.Texts, own: coding.Texts
    ) -> coding.Texts:
        home = f"{feature.scope}s"
        found = self._side_ids[home].places(ids)
        kept = self.store.tables[home][feature.field].take(pa.array(found, mask=found < 0))
        # An id of the log that the table lacks had no value in training either.
        new = (self.vocabularies[feature.scope].places(ids) < 0) & (found < 0)
        return [mine if n else k for n, k, mine in zip(new, kept.to_pylist(), own, strict=True)]

    def _code(self, feature: Feature, texts: coding.Texts) -> np.ndarray:
        field = feature.field
        if feature.kind == "numeric":
            edges = self.store.facts["fields"][field]["edges"]
            return coding.bucket_codes(texts, edges, feature, "The input")[:, None]
        if feature.kind == "categorical":
            return self.vocabularies[field].codes(texts)[:, None]
        lists = coding.split_lists(texts, self.spelling.remaining_separator)
        longest, width = max(map(len, lists)), self.store[f"{field}_lists"].shape[1]
        coding.refuse_long_list(feature, longest)
        while width < longest:  # Few widths, so few compilations.
            width *= 2
        codes = self.vocabularies[field].padded(lists, width)
        codes[codes[:, 0] == PADDING, 0] = feature.code_of_empty_list
        return codes

    def _describing_rows(self, scope: str, ids: coding.Texts) -> np.ndarray:
        """An event of each user or item, or −1."""
        places, store = self.vocabularies[scope].places(ids), self.store
        rows = (
            store["item_rows"][places] if scope == "item" else store["all_offsets"][places + 1] - 1
        )
        return np.where(places < 0, -1, rows)

    @cached_property
    def _side_ids(self) -> dict[str, coding.TextIndex]:
        homes = set(self.store.facts["homes"].values()) - {"events"}
        return {home: coding.TextIndex(self.store.tables[home][0]) for home in homes}
