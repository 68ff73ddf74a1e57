"""From the text of raw rows to a run's codes."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np
import pyarrow as pa

from bst_jax.core.batch import DISPLAY_POSITION, IDENTITY, ITEM_COUNTS, UNKNOWN
from bst_jax.data.batches.batcher import Batcher, widened
from bst_jax.data.derived.interface import Targets
from bst_jax.data.features import Feature
from bst_jax.data.reading.spelling import Spelling
from bst_jax.data.reading.tables import MISSING_NUMBERS
from bst_jax.data.store import vectors
from bst_jax.data.store.coding import Buckets, Lists, TextIndex, Texts, Vocabulary
from bst_jax.serving.given_positions import SHOWN, as_positions
from bst_jax.serving.input_warnings import InputWarnings
from bst_jax.serving.known_log import KnownLog
from bst_jax.settings import DataSettings

# Texts by `user_id`, `item_id`, a feature's field, `<field>_history`, or SHOWN.
Columns = dict[str, Texts]


class Coder:
    """Turns the text of ids and features into the integer codes that a run was trained on."""

    def __init__(
        self, batcher: Batcher, data: DataSettings, per_candidate: Sequence[Feature] = ()
    ) -> None:
        """`per_candidate` are the features that a request should give for each candidate."""
        store = batcher.store
        self.per_candidate = per_candidate
        self.store, self.batcher = store, batcher
        self.data = data  # how inputs are read; `batcher.data` is how the log was
        self.warnings = InputWarnings(store)
        self._side_ids = {
            home: TextIndex(store.tables[home][0]) for home in store.schema.side_tables
        }
        self.vocabularies = {
            field: Vocabulary(table, store.tables.get(f"{field}_absent"))
            for field, table in store.tables.items()
            if store.has(field)
        }
        item_delay = round(batcher.data.item_delay * 10**6)
        self.known = KnownLog(
            store, self.vocabularies["user"], self.vocabularies["item"], item_delay
        )

    def for_request(self, data: DataSettings, warnings: InputWarnings | None = None) -> Self:
        """A copy that shares the vocabularies, and has the warnings of one request."""
        own = copy.copy(self)
        own.data, own.warnings = data, warnings or InputWarnings(self.store)
        return own

    def knowing(self, log: KnownLog) -> Self:
        own = copy.copy(self)
        own.known = log
        return own

    @property
    def has_live_counts(self) -> bool:
        return any(feature.field == ITEM_COUNTS for feature in self.batcher.pair_features)

    @property
    def spelling(self) -> Spelling:
        return Spelling.of(self.data)

    @property
    def features(self) -> list[Feature]:
        """With the names that the inputs give to the category and the action."""
        columns = vars(self.data.columns)
        return [replace(f, column=columns.get(f.field) or f.column) for f in self.store.features]

    @property
    def target_features(self) -> list[Feature]:
        """The target's own action is hidden."""
        return [feature for feature in self.features if feature.field != "action"]

    @property
    def token_features(self) -> list[Feature]:
        return [f for f in self.features if f.field in self.batcher.histories.fields]

    @property
    def label_is_action(self) -> bool:
        own_action = any(feature.field == "action" for feature in self.store.features)
        return "action" in self.batcher.histories.fields and not own_action

    @property
    def label_is_needed(self) -> bool:
        """For the events of a history."""
        counted = any(feature.field != IDENTITY for feature in self.batcher.pair_features)
        read = counted or self.label_is_action or self.batcher.histories.positive_only
        return self.store.labelled and (read or bool(self.store.schema.behaviour_events))

    def targets(self, columns: Columns, times: np.ndarray) -> Targets:
        items = self.vocabularies["item"].places(columns["item_id"])
        target = {
            "user": self.vocabularies["user"].codes(columns["user_id"])[:, None],
            "item": self.vocabularies["item"].codes_at(items, columns["item_id"])[:, None],
        }
        unknown = target["item"][:, 0] <= UNKNOWN
        if self.has_live_counts:  # These describe any item that has events.
            observed = self.known.items is not self.vocabularies["item"]
            unknown &= (self.known.items.places(columns["item_id"]) if observed else items) < 0
        self.warnings.count("item", columns["item_id"], unknown, self.vocabularies["item"])
        for feature in self.target_features:
            target[feature.field] = self.feature(feature, columns)
        if SHOWN in columns and (bias := self.store.schema.position_bias):
            target[DISPLAY_POSITION] = bias.codes(as_positions(columns[SHOWN]))[:, None]
        return Targets(target, items, times)

    def requires(self, feature: Feature) -> bool:
        """Whether a row to score must have this column. One without a position is at the top."""
        return feature.scope == "context" and feature.field not in self.store.schema.top_codes

    def feature(self, feature: Feature, columns: Columns) -> np.ndarray:
        """A feature's codes, for each row from the first source that has a value.

        The order is: the row's own cell, the run's user or item table, the run's events.
        """
        field, home = feature.field, self.store.schema.homes[feature.field]
        own = columns.get(field) or [None] * len(columns["item_id"])
        if feature.kind == "numeric":
            own = [None if text and text.lower() in MISSING_NUMBERS else text for text in own]
        texts, rows = list(own), np.full(len(own), -1)
        blank = [at for at, text in enumerate(own) if not text]
        if blank and feature.scope != "context":
            ids = [columns[f"{feature.scope}_id"][at] for at in blank]
            rows[blank] = self._describing_rows(feature.scope, ids)
            if home != "events":  # The store has its codes for the ids of the log alone.
                found = self._side_ids[home].places(ids)
                kept = pa.array(found, mask=(found < 0) | (rows[blank] >= 0))
                stored = self.store.tables[home][field].take(kept).to_pylist()
                for at, text in zip(blank, stored, strict=True):
                    texts[at] = text
        codes, (known,) = self._code(feature, texts), np.nonzero(rows >= 0)
        if field in columns and not feature.is_vector:
            self._count(field, own, codes)
        if len(known):
            codes[known] = widened(self.store.target_codes(field, rows[known]), codes.shape[1])
        return codes

    def past_feature(self, feature: Feature, columns: Columns, behaviour: np.ndarray) -> np.ndarray:
        """Of a history's events. As in training, an item's examples do not describe behaviour."""
        if feature.field in self.of_item_examples and behaviour.any():
            items = zip(columns["item_id"], behaviour, strict=True)
            columns = columns | {"item_id": [None if other else text for text, other in items]}
        return self.feature(feature, columns)

    @property
    def of_item_examples(self) -> set[str]:
        """The items' features that no side table holds."""
        schema = self.store.schema
        return {f for f in schema.fields_of("item") if schema.homes.get(f) == "events"}

    def _count(self, field: str, texts: Texts, codes: np.ndarray) -> None:
        self.warnings.count(field, texts, codes.max(1) <= UNKNOWN, self.vocabularies.get(field))

    def _code(self, feature: Feature, texts: Texts) -> np.ndarray:
        field = feature.field
        if feature.is_vector:
            return vectors.coded(
                self.store, texts, self.vocabularies.get(field), feature, self.data
            )
        if feature.kind == "numeric":
            return Buckets(feature, self.store.schema.fields[field].edges).codes(texts)[:, None]
        if feature.kind == "categorical":
            return self.vocabularies[field].codes(texts)[:, None]
        separator, width = self.spelling.remaining_separator, self.store.field_lists(field).shape[1]
        return Lists(feature, self.vocabularies[field], separator, width).codes(texts)

    def _describing_rows(self, scope: str, ids: Texts) -> np.ndarray:
        """An event of each user or item, or −1."""
        places, store = self.vocabularies[scope].places(ids), self.store
        if scope == "user":
            return store.user_offsets[places + 1] - 1
        return np.where(places < 0, -1, store.item_rows[places])
