"""From the text of raw rows to a run's codes."""

from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.derived.interface import Past, Targets
from bst_jax.data.features import Feature
from bst_jax.data.store import coding
from bst_jax.settings import DataSettings

# Texts by `user_id`, `item_id`, a feature's field, or `<field>_history`.
Columns = dict[str, coding.Texts]


class Coder:
    """Turns the text of ids and features into the integer codes that a run was trained on."""

    def __init__(self, batcher: Batcher, data: DataSettings) -> None:
        store = batcher.store
        self.store, self.data, self.batcher = store, data, batcher
        coded = [path.stem for path in store.folder.glob("*.parquet") if store.has(path.stem)]
        self.vocabularies = {field: coding.Vocabulary(store.folder, field) for field in coded}

    def targets(self, columns: Columns, times: np.ndarray) -> Targets:
        items = self.vocabularies["item"].places(columns["item_id"])
        target = {
            "user": self.vocabularies["user"].codes(columns["user_id"])[:, None],
            "item": self.vocabularies["item"].codes_at(items)[:, None],
        }
        for feature in self.store.features:
            if feature.field != "action":
                # As in training: without labels, a known item always has the same description.
                fixed = feature.scope == "item" and not self.store.labelled
                target[feature.field] = self.feature(feature, columns, prefer_stored=fixed)
        return Targets(target, items, times)

    def ready_made_past(self, columns: Columns) -> Past:
        texts = {field: columns[f"{field}_history"] for field in self.batcher.ready_made}
        lists = coding.ready_made_histories(
            texts, self.vocabularies, self.data.features.list_separator, self.batcher.length
        )
        return self.batcher.ready_made_past(lists)

    def feature(
        self, feature: Feature, columns: Columns, prefer_stored: bool = False
    ) -> np.ndarray:
        """A feature's codes, from the first source that has a value.

        The order is: the run's user or item table, the rows' own column, the run's events.
        """
        given, home = columns.get(feature.field), self.store.facts["homes"][feature.field]
        texts = given or [None] * len(columns["item_id"])
        if home != "events":
            table, places = self._side_tables[home]
            ids = columns[f"{feature.scope}_id"]
            found = [places.get(text) for text in ids]
            kept = table[feature.field].take(pa.array(found, pa.int64())).to_pylist()
            # An id of the log that the table lacks had no value in training either.
            new = self.vocabularies[feature.scope].places(ids) < 0
            new &= np.array([at is None for at in found])
            texts = [own if n else k for n, k, own in zip(new, kept, texts, strict=True)]
        codes = self._code(feature, texts)
        if home == "events" and feature.scope != "context" and (prefer_stored or given is None):
            rows = self._describing_rows(feature.scope, columns[f"{feature.scope}_id"])
            stored = self.batcher.target_codes(feature.field, rows[rows >= 0])
            codes[rows >= 0] = np.pad(stored, ((0, 0), (0, codes.shape[1] - stored.shape[1])))
        return codes

    def _code(self, feature: Feature, texts: coding.Texts) -> np.ndarray:
        field = feature.field
        if feature.kind == "numeric":
            edges = self.store.facts["fields"][field]["edges"]
            return coding.bucket_codes(texts, edges, feature, "The input")[:, None]
        if feature.kind == "categorical":
            return self.vocabularies[field].codes(texts)[:, None]
        lists = coding.split_lists(texts, self.data.features.list_separator)
        longest, width = max(map(len, lists)), self.store[f"{field}_lists"].shape[1]
        coding.refuse_long_list(feature, longest)
        while width < longest:  # Few widths, so few compilations.
            width *= 2
        return self.vocabularies[field].padded(lists, width)

    def _describing_rows(self, scope: str, ids: coding.Texts) -> np.ndarray:
        """An event of each user or item, or −1."""
        places, store = self.vocabularies[scope].places(ids), self.store
        rows = (
            store["item_rows"][places] if scope == "item" else store["all_offsets"][places + 1] - 1
        )
        return np.where(places < 0, -1, rows)

    @cached_property
    def _side_tables(self) -> dict[str, tuple[pa.Table, dict[str | None, int]]]:
        tables = {}
        for home in set(self.store.facts["homes"].values()) - {"events"}:
            with (self.store.folder / f"{home}.parquet").open("rb") as file:
                table = pq.read_table(file).combine_chunks()
            tables[home] = table, {text: at for at, text in enumerate(table[0].to_pylist())}
        return tables
