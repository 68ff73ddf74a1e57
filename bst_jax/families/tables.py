"""This module decides which embedding tables a model has, and how large each one is.

The config gives the tables' widths, and the data gives their rows. A width of 0 leaves a table out.

A *field* is one input of the batch, such as "item", and its *codes* are the rows of its table. A
*cross* is a field that combines the values of several others.
"""

from dataclasses import replace

from ml_collections import ConfigDict

from bst_jax.core.batch import CLOCK, DISPLAY_POSITION, WINDOW_STOP, WINDOW_USER
from bst_jax.data.batches.batcher import Batcher
from bst_jax.model.embedding import EmbeddingTable, InputTables
from bst_jax.model.interfaces import Traits

SMALL_TABLE_ROWS = 128  # `model.small_table_scale` applies to tables of up to this many rows.
_INIT_DEVIATION = 0.01

Widths = dict[str, int]  # the width of each field's embedding


def input_tables(model: ConfigDict, traits: Traits, batcher: Batcher) -> InputTables:
    """Returns the tables of a model.

    Args:
        model: The config's `model` section.
        traits: What the encoder declares about itself.
        batcher: It knows the fields of a batch, and how many codes each one has.
    """
    store = batcher.store
    sizer = _TableSizer(model, batcher)
    has_position = traits.reads_history and (model.baseline_position or not traits.is_baseline)
    has_action = traits.reads_history and "action" in batcher.histories.fields

    ids = {"item": sizer.item_dim(), "category": model.category_dim if store.has("category") else 0}
    positions = sizer.widths("position") if has_position else {}
    actions = {"action": model.action_dim if has_action else 0}
    token_features = sizer.widths("token")
    token_tables = sizer.tables(ids | positions | actions | token_features)

    other_features = {"user": model.user_dim} | sizer.widths("other")
    crosses = sizer.widths("cross")
    other_tables = sizer.tables(other_features)
    if model.embed_crosses:
        # Crosses start at zero, so that combinations which training never saw score alike.
        other_tables += sizer.tables(crosses, init_deviation=0.0)

    wide_tables: tuple[EmbeddingTable, ...] = ()
    if traits.has_wide_part:
        # The linear part is a table of width 1 for each field that is not left out.
        embedded = ids | token_features | other_features | crosses
        linear = {field: 1 for field, width in embedded.items() if width}
        wide_tables = sizer.tables(linear, prefix="wide_", init_deviation=0.0)

    raw_fields = [feature.field for feature in batcher.pair_features]
    if store.schema.position_bias:
        raw_fields.append(DISPLAY_POSITION)
    has_sinusoid = has_position and model.position == "sinusoid"
    return InputTables(
        token=token_tables,
        other=other_tables,
        wide=wide_tables,
        sinusoid_dim=model.position_dim if has_sinusoid else 0,
        raw=tuple(raw_fields),
    )


def window_tables(model: ConfigDict, traits: Traits, batcher: Batcher) -> InputTables:
    """Returns the tables of a model that reads windows, as the timeline and next-item models do.

    A window is a run of events that many targets share. Its tokens have no position, since an event
    lies at a different distance from each target. The model works the distances out itself.
    """
    tables = input_tables(model, traits, batcher)
    return replace(tables, sinusoid_dim=0, raw=(*tables.raw, CLOCK, WINDOW_USER, WINDOW_STOP))


class _TableSizer:
    """A `_TableSizer` works out the widths, rows and scales of tables for one config and log."""

    def __init__(self, model: ConfigDict, batcher: Batcher) -> None:
        self._model = model
        self._batcher = batcher
        # The category and the action are not among these, since config keys give their widths.
        self._features = {
            feature.field: feature
            for feature in batcher.store.features
            if feature.field not in ("category", "action")
        }

    def item_dim(self) -> int:
        """Returns `model.item_dim`, halved until the items' table fits `model.max_table_size`."""
        width = self._model.item_dim
        max_size = self._model.max_table_size
        if max_size > 0:
            rows = self._batcher.fields.original_table_rows("item")
            while width > 1 and width * rows > max_size:
                width //= 2
        return width

    def widths(self, role: str) -> Widths:
        """Returns the widths of the features with a role: "token", "position", "other" or "cross".

        A derived feature, which is computed for each batch, states its role. A feature of the log
        is part of the token if the history's events have it too, and is otherwise "other".
        """
        widths = {}
        for field, feature in self._features.items():
            stored_role = "token" if field in self._batcher.histories.fields else "other"
            if stored_role == role:
                widths[field] = feature.width or self._model.feature_dim
        for derived in self._batcher.fields.derived.values():
            if derived.role == role:
                widths[derived.name] = derived.width or self._model.feature_dim
        return widths

    def tables(
        self, widths: Widths, prefix: str = "", init_deviation: float = _INIT_DEVIATION
    ) -> tuple[EmbeddingTable, ...]:
        """Returns a table named `prefix + field` for each field whose width is not 0."""
        return tuple(
            self._table(prefix + field, field, width, init_deviation)
            for field, width in widths.items()
            if width
        )

    def _table(self, name: str, field: str, width: int, init_deviation: float) -> EmbeddingTable:
        if field in self._features and self._features[field].is_vector:
            vector_length = self._batcher.store.field_lists(field).shape[1]
            return EmbeddingTable(
                name, field, vector_length, width, init_deviation, of_vectors=True
            )
        fields = self._batcher.fields
        # Items are not scaled even where they are few, since `ItemProduct` has its own scale.
        is_small = fields.original_table_rows(field) <= SMALL_TABLE_ROWS and field != "item"
        scale = self._model.small_table_scale if is_small else 1.0
        return EmbeddingTable(name, field, fields.table_rows(field), width, init_deviation, scale)
