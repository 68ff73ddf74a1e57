"""The `Coder` turns the text of given rows into the integer codes that a run was trained on.

A *code* is a value's row in an embedding table, and rare values may share one. A user or an item
also has a *number*, which is its index among all the ids of the log, or −1 if the log lacks it. A
*field* is one input of the model, such as `item` or a feature. The *store* is the run's coded log.

The coder uses the classes of `data/store/coding.py`, which also wrote the store, so a value has the
same code in training and in serving. What a row leaves out, such as an item's category, is looked
up in the run.

An *example* is an event that training scores. *Behaviour*, such as a page view, only enters
histories. A *ready-made history* is a list of earlier items in a row's own column. A *side table*
is a separate file of users or items with their features.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np
import pyarrow as pa

from bst_jax.core.batch import DISPLAY_POSITION, IDENTITY, ITEM_COUNTS, UNKNOWN
from bst_jax.data.batches.batcher import Batcher, pad_lists
from bst_jax.data.derived.interface import Targets
from bst_jax.data.draws import ranges
from bst_jax.data.features import Feature
from bst_jax.data.reading.spelling import Spelling
from bst_jax.data.reading.tables import MISSING_NUMBERS
from bst_jax.data.reading.times import in_microseconds
from bst_jax.data.store import vectors
from bst_jax.data.store.coding import Buckets, Lists, TextIndex, Texts, Vocabulary
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.splits import OBSERVED
from bst_jax.serving.encoded_texts import distinct_rows, map_texts
from bst_jax.serving.given_positions import POSITIONS_KEY, as_positions
from bst_jax.serving.input_warnings import InputWarnings
from bst_jax.serving.known_log import KnownLog
from bst_jax.settings import DataSettings

# `Columns` holds some rows as text, with None for a blank cell. Its keys are `user_id`, `item_id`,
# a feature's field, `<field>_history` for a ready-made history, `request_text`, and POSITIONS_KEY.
Columns = dict[str, Texts]


class Coder:
    """A `Coder` knows a run's vocabularies and features, and the events that the model knows.

    Each call works with a shallow copy from `for_request`, so that calls do not share warnings.

    Attributes:
        batcher: The run's batcher. Its `batcher.data` says how the run's own log was read.
        store: The run's event store, as it was loaded or as the model last learned from it.
        known: The run's events together with the observed ones.
        data: How the caller's tables are read. It is `batcher.data` with the caller's overrides,
            such as other column names.
        spelling: The rules that give all spellings of a value one text, such as 2.0 and 2.
        features: The run's features, each with the name that its column has in given tables.
        target_features: The features of a row to score. Its action is hidden, like its label.
        per_candidate: The context features that a request should give for each candidate.
        vocabularies: The vocabulary of each field that has one.
        warnings: What the caller should be told at the end of this call.
        is_observing: Whether this call keeps the events that it is given, to learn from them.
        is_strict: Whether it refuses a faulty event, which would otherwise be left out.
    """

    def __init__(
        self, batcher: Batcher, data: DataSettings, per_candidate: Sequence[Feature] = ()
    ) -> None:
        store = batcher.store
        self.batcher = batcher
        self.store = store
        self._use_settings(data)
        self.per_candidate = per_candidate
        self.warnings = InputWarnings(store)
        self.is_observing = False
        self.is_strict = False
        # The absent ids are those that this run's parent knew and its own log lacks.
        self.vocabularies = {
            field: Vocabulary(store.tables[field], store.absent_ids(field))
            for field in store.schema.fields
            if field in store.tables
        }
        self._side_table_ids = {
            name: TextIndex(store.side_table(name).column(0)) for name in store.schema.side_tables
        }
        item_delay = in_microseconds(batcher.data.item_delay)
        self.known = KnownLog.of(store, self.vocabularies, item_delay)

    def for_request(self, data: DataSettings, warnings: InputWarnings | None = None) -> Self:
        """Returns a copy for one call, with these settings, and by default with no warnings yet."""
        coder = copy.copy(self)
        if data is not self.data:
            coder._use_settings(data)
        coder.warnings = warnings or InputWarnings(self.store)
        return coder

    def with_known_log(self, known: KnownLog) -> Self:
        """Returns a copy that knows other events."""
        coder = copy.copy(self)
        coder.known = known
        return coder

    def for_observing(self, is_strict: bool = False) -> Self:
        """Returns a copy that reads all that training would read of the events that it is given."""
        coder = copy.copy(self)
        coder.is_observing = True
        coder.is_strict = is_strict
        return coder

    def with_learned(self, batcher: Batcher) -> Self:
        """Returns the coder of a batcher whose store is the known log, with further codes."""
        coder = copy.copy(self)
        coder.batcher = batcher
        coder.store = batcher.store
        coder._use_settings(self.data)
        coder.known = self.known.with_learned(batcher.store)
        coder.vocabularies = coder.known.vocabularies
        return coder

    def _use_settings(self, data: DataSettings) -> None:
        """Sets `data`, and all that follows from it."""
        self.data = data
        self.spelling = Spelling.from_settings(data)
        # Only the category and the action can be renamed: `data.columns` has no other feature.
        stated_names = vars(data.columns)
        self.features = [
            replace(feature, column=stated_names.get(feature.field) or feature.column)
            for feature in self.store.features
        ]
        self.target_features = [feature for feature in self.features if feature.field != "action"]

    def __copy__(self) -> Self:
        """Returns a shallow copy, five times as fast as the default way. Each call makes one."""
        coder = object.__new__(type(self))
        vars(coder).update(vars(self))
        return coder

    # What the run reads.

    @property
    def catalogue_size(self) -> int:
        """This counts the items of the run's log and those learned since, which are numbered first.

        An item that was only observed is not recommended until it is learned.
        """
        return self.store.schema.fields["item"].distinct

    @property
    def catalogue_ids(self) -> pa.ChunkedArray:
        """These are the ids of the items that `catalogue_size` counts."""
        return self.store.item_ids[: self.catalogue_size]

    @property
    def token_features(self) -> list[Feature]:
        """These are the features of a history's events."""
        token_fields = self.batcher.histories.fields
        return [feature for feature in self.features if feature.field in token_fields]

    @property
    def event_features(self) -> list[Feature]:
        """These are the features that this call reads of the events that it is given."""
        return self.features if self.is_observing else self.token_features

    @property
    def item_fields_from_examples(self) -> set[str]:
        """These are the item features' fields that the main log gave, and not a side table."""
        schema = self.store.schema
        return {field for field in schema.fields_of("item") if schema.homes.get(field) == "events"}

    @property
    def has_live_counts(self) -> bool:
        """This says whether the model reads counts of each item's latest examples."""
        return any(feature.field == ITEM_COUNTS for feature in self.batcher.pair_features)

    @property
    def label_is_action(self) -> bool:
        """This says whether a history's events show their label, for lack of an action column."""
        has_action_column = any(feature.field == "action" for feature in self.store.features)
        return "action" in self.batcher.histories.fields and not has_action_column

    @property
    def label_is_needed(self) -> bool:
        """This says whether the events of a given history must have their labels."""
        if not self.store.labelled:
            return False
        # A pair feature is computed for each target from earlier events. All of them read labels,
        # except IDENTITY, which only marks the history's events that have the target's item.
        counts_labels = any(feature.field != IDENTITY for feature in self.batcher.pair_features)
        return (
            counts_labels
            or self.label_is_action
            or self.batcher.histories.positive_only
            or bool(self.store.schema.behaviour_events)
        )

    @property
    def reads_labels(self) -> bool:
        """This says whether this call reads the labels of the events that it is given."""
        return self.label_is_needed or (self.is_observing and self.store.labelled)

    @property
    def reads_request_ids(self) -> bool:
        """This says whether this call needs given events' request ids.

        They serve to hide behaviour, to match clicks, and to learn from whole requests.
        """
        schema = self.store.schema
        has_clicks = self.store.click_lags is not None
        return schema.has_requests and (
            self.is_observing or has_clicks or bool(schema.behaviour_events)
        )

    def requires(self, feature: Feature) -> bool:
        """Returns whether a row to score must have a feature's column.

        A user's or an item's feature can be looked up, but a context feature cannot. The exception
        is one that holds the display position (a key of `top_codes`): it defaults to the top.
        """
        return feature.scope == "context" and feature.field not in self.store.schema.top_codes

    # The coding.

    def targets(self, columns: Columns, times: np.ndarray) -> Targets:
        """Returns the codes of some rows to score, which have these times."""
        item_ids = columns["item_id"]
        items = self.vocabularies["item"]
        item_numbers = map_texts(items.lookup, item_ids)
        item_codes = items.codes_at(item_numbers, item_ids)
        user_codes = map_texts(self.vocabularies["user"].codes, columns["user_id"])
        codes = {"user": user_codes[:, None], "item": item_codes[:, None]}

        is_unknown = codes["item"][:, 0] <= UNKNOWN
        if self.has_live_counts:  # Counts describe any item with events, even one without a code.
            has_new_items = self.known.items is not items
            known_numbers = (
                map_texts(self.known.items.lookup, item_ids) if has_new_items else item_numbers
            )
            is_unknown &= known_numbers < 0
        self.warnings.count_unknown("item", item_ids, is_unknown, items)

        for feature in self.target_features:
            codes[feature.field] = self.feature_codes(feature, columns)
        position_bias = self.store.schema.position_bias
        if POSITIONS_KEY in columns and position_bias:
            positions = map_texts(as_positions, columns[POSITIONS_KEY])
            codes[DISPLAY_POSITION] = position_bias.codes(positions)[:, None]
        return Targets(codes, item_numbers, times)

    def feature_codes(self, feature: Feature, columns: Columns) -> np.ndarray:
        """Returns a feature's codes for some rows, as [rows, values].

        A row's own cell is used if it has a value. A blank feature of a user or an item is taken
        from an event of theirs in the run's store, which also has the side table's values. For an
        id without events, it is taken from the side table itself.
        """
        names = [feature.field] if feature.field in columns else []
        if feature.scope != "context":
            names.append(f"{feature.scope}_id")
        if not names:
            return self._code_texts(feature, [None] * len(columns["item_id"]))
        distinct, indices = distinct_rows({name: columns[name] for name in names})
        if indices is None:
            return self._code_cells(feature, distinct)
        return self._code_cells(feature, distinct, np.bincount(indices))[indices]

    def _code_cells(
        self, feature: Feature, columns: Columns, repeats: np.ndarray | None = None
    ) -> np.ndarray:
        """Codes a feature's cells. `repeats` says how many of the given rows each stands for."""
        field = feature.field
        ids = columns.get(f"{feature.scope}_id", ())
        cells = without_missing_numbers(feature, columns.get(field, ()))
        store_rows, texts = self._fill_blanks(feature, cells, ids)

        codes = self._code_texts(feature, texts)
        if field in columns and not feature.is_vector:
            is_unknown = codes.max(1) <= UNKNOWN
            vocabulary = self.vocabularies.get(field)
            self.warnings.count_unknown(field, cells, is_unknown, vocabulary, repeats)
        if store_rows is not None:
            (from_store,) = (store_rows >= 0).nonzero()
            stored_codes = self.store.target_codes(field, store_rows[from_store])
            codes[from_store] = pad_lists(stored_codes, codes.shape[1])
        return codes

    def _fill_blanks(
        self, feature: Feature, cells: Texts, ids: Texts
    ) -> tuple[np.ndarray | None, Texts]:
        """Looks up the blank cells by their rows' ids, if the feature is of a user or an item.

        Returns:
            What `look_up` does, with the filled cells kept. The rows are None if none was sought.
        """
        if not ids or (cells and all(cells)):
            return None, cells
        if not any(cells):
            return self.look_up(feature, ids)
        blanks = [index for index, text in enumerate(cells) if not text]
        store_rows = np.full(len(cells), -1)
        store_rows[blanks], side_texts = self.look_up(feature, [ids[index] for index in blanks])
        texts = list(cells)
        for index, text in zip(blanks, side_texts, strict=True):
            texts[index] = text
        return store_rows, texts

    def history_feature_codes(
        self, feature: Feature, columns: Columns, is_behaviour: np.ndarray
    ) -> np.ndarray:
        """Returns a feature's codes for the events of a history.

        Say the main log has a column `brand`. A blank brand in an example is looked up by its item,
        but in behaviour it stays unknown. That matches training, where behaviour had only the
        values that its own log gave.
        """
        if feature.field in self.item_fields_from_examples and is_behaviour.any():
            events = zip(columns["item_id"], is_behaviour, strict=True)
            item_ids = [None if behaviour else item for item, behaviour in events]
            columns = columns | {"item_id": item_ids}
        return self.feature_codes(feature, columns)

    def look_up(self, feature: Feature, ids: Texts) -> tuple[np.ndarray, Texts]:
        """Finds a feature of some users or items in the run.

        Returns:
            Each id's row of the store that holds the feature, or −1. For the ids without such a
            row, also their cell in the feature's side table, and otherwise None.
        """
        store_rows = self._describing_rows(feature, ids)
        if self.store.schema.homes[feature.field] == "events":
            return store_rows, [None] * len(ids)
        return store_rows, self._side_table_texts(feature.field, ids, skip=store_rows >= 0)

    def _code_texts(self, feature: Feature, texts: Texts) -> np.ndarray:
        field = feature.field
        if not feature.holds_lists and not any(texts):
            return np.full((len(texts), 1), UNKNOWN, np.int32)
        if feature.is_vector:
            vocabulary = self.vocabularies.get(field)
            return vectors.encode_cells(self.store, texts, vocabulary, feature, self.data)
        if feature.kind == "numeric":
            return Buckets(feature, self.store.schema.fields[field].edges).codes(texts)[:, None]
        if feature.kind == "categorical":
            return self.vocabularies[field].codes(texts)[:, None]
        separator = self.spelling.parsed_separator
        width = self.store.field_lists(field).shape[1]
        return Lists(feature, self.vocabularies[field], separator, width).codes(texts)

    def _describing_rows(self, feature: Feature, ids: Texts) -> np.ndarray:
        """Returns the store's row that holds a feature of each user or item, or −1.

        Observed events describe no one until they are learned. So the answer does not depend on
        how they were cut into calls, or on whether the model was saved and loaded since.
        """
        numbers = self.vocabularies[feature.scope].lookup(ids)
        if feature.scope == "user":
            schema = self.store.schema
            is_in_main_log = schema.homes[feature.field] == "events"
            only_examples = is_in_main_log and feature.field not in schema.behaviour_columns
            return _last_rows(self.store, numbers, only_examples)
        in_catalogue = (numbers >= 0) & (numbers < self.catalogue_size)
        return np.where(in_catalogue, self.store.item_rows[numbers], -1)

    def _side_table_texts(self, field: str, ids: Texts, skip: np.ndarray) -> Texts:
        """Returns each id's cell in a field's side table, or None if it has none or is skipped."""
        name = self.store.schema.homes[field]
        rows = self._side_table_ids[name].lookup(ids)
        wanted_rows = pa.array(rows, mask=(rows < 0) | skip)
        return self.store.side_table(name)[field].take(wanted_rows).to_pylist()


def without_missing_numbers(feature: Feature, cells: Texts) -> Texts:
    """Returns a feature's cells, with None for a word such as "nan" if the feature is numeric."""
    if feature.kind != "numeric":
        return cells
    return [None if text and text.lower() in MISSING_NUMBERS else text for text in cells]


def _last_rows(store: EventStore, users: np.ndarray, only_examples: bool) -> np.ndarray:
    """Returns each user's last row that is of the run's log or was learned, or −1."""

    def is_usable(rows: np.ndarray) -> np.ndarray:
        is_skipped = store.is_behaviour(rows) & only_examples
        return (store.split_numbers[rows] != OBSERVED) & ~is_skipped

    # An unknown user's number is −1, and the first offset is 0, so that user gets the row −1.
    stops = store.user_offsets[users + 1]
    last_rows = stops - 1
    to_search = np.flatnonzero((users >= 0) & ~is_usable(last_rows))
    if len(to_search):
        indexes, rows = ranges(store.user_offsets[users[to_search]], stops[to_search])
        last_rows[to_search] = -1
        np.maximum.at(last_rows, to_search[indexes], np.where(is_usable(rows), rows, -1))
    return last_rows
