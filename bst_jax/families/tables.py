"""The embedding tables of a model, sized by the config and the data."""

from ml_collections import ConfigDict

from bst_jax.core.batch import DISPLAY_POSITION
from bst_jax.data.batches.batcher import Batcher
from bst_jax.model.embedding import EmbeddingTable, InputTables
from bst_jax.model.interfaces import Traits

SMALL_TABLE_ROWS = 128


def input_tables(model: ConfigDict, traits: Traits, batcher: Batcher) -> InputTables:
    store = batcher.store
    declared = [f for f in store.features if f.field not in ("category", "action")]

    def widths(role: str) -> dict[str, int]:
        stored = {
            f.field: f.width
            for f in declared
            if role == ("token" if f.field in batcher.histories.fields else "other")
        }
        derived = {f.name: f.width for f in batcher.fields.derived.values() if f.role == role}
        return {field: width or model.feature_dim for field, width in (stored | derived).items()}

    def tables(
        widths: dict[str, int], prefix: str = "", deviation: float = 0.01
    ) -> tuple[EmbeddingTable, ...]:
        return tuple(table(prefix, *sized, deviation) for sized in widths.items() if sized[1])

    def table(prefix: str, field: str, width: int, deviation: float) -> EmbeddingTable:
        if any(feature.field == field and feature.is_vector for feature in declared):
            rows = store.field_lists(field).shape[1]
            return EmbeddingTable(prefix + field, field, rows, width, deviation, of_vectors=True)
        # Items are left out even where they are few, since ItemProduct has a scale of its own.
        small = batcher.fields.first_table_rows(field) <= SMALL_TABLE_ROWS and field != "item"
        scale = model.small_table_scale if small else 1.0
        return EmbeddingTable(
            prefix + field, field, batcher.fields.table_rows(field), width, deviation, scale
        )

    has_position = traits.reads_history and (model.baseline_position or not traits.is_baseline)
    has_action = traits.reads_history and "action" in batcher.histories.fields
    item_dim = model.item_dim
    while (
        0 < model.max_table_size < item_dim * batcher.fields.first_table_rows("item")
        and item_dim > 1
    ):
        item_dim //= 2
    ids = {"item": item_dim, "category": model.category_dim if store.has("category") else 0}
    when_and_how = widths("position") if has_position else {}
    when_and_how["action"] = model.action_dim if has_action else 0
    other, crosses = {"user": model.user_dim} | widths("other"), widths("cross")
    linear = ids | widths("token") | other | crosses if traits.has_wide_part else {}
    has_sinusoid = has_position and model.position == "sinusoid"
    discounted = [DISPLAY_POSITION] if store.schema.position_bias else []
    return InputTables(
        token=tables(ids | when_and_how | widths("token")),
        # Crosses start at zero, so that combinations which training never saw score alike.
        other=tables(other) + tables(crosses if model.embed_crosses else {}, deviation=0.0),
        wide=tables({field: min(width, 1) for field, width in linear.items()}, "wide_", 0.0),
        sinusoid_dim=model.position_dim if has_sinusoid else 0,
        raw=(*(feature.field for feature in batcher.pair_features), *discounted),
    )
