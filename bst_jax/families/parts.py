"""From a config and its data to the model. Only this file reads `model.name`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
from ml_collections import ConfigDict

from bst_jax.config.checks import resolve
from bst_jax.config.overrides import flatten
from bst_jax.config.recipes import nearest_recipe
from bst_jax.core.batch import CLOCK, LABEL, REPEATS, WINDOW_STOP, WINDOW_USER
from bst_jax.core.errors import UserError
from bst_jax.core.imports import imported
from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.batches.dataset import Dataset
from bst_jax.data.derived.positions import NOW
from bst_jax.model.additions import HistorySummary, ItemProduct, Matches
from bst_jax.model.click_model import ClickModel
from bst_jax.model.embedding import EmbeddingTable, InputTables
from bst_jax.model.encoders import ENCODERS
from bst_jax.model.interfaces import Traits
from bst_jax.model.layers import ClickHead
from bst_jax.model.next_item.model import NextItemModel
from bst_jax.model.timeline.additions import TimelineMatches, TimelineProduct
from bst_jax.model.timeline.model import TimelineModel

SMALL_TABLE_ROWS = 128
# Each addition by its name, with the key that gives its one argument. 0 leaves it out.
_ADDITIONS = {
    "summary": (HistorySummary, "summary_dim"),
    "matches": (Matches, "match_scale"),
    "product": (ItemProduct, "product_scale"),
}
_TIMELINE_ADDITIONS = {
    "matches": (TimelineMatches, "match_scale"),
    "product": (TimelineProduct, "product_scale"),
}
_HISTORY_KEYS = ("position", "position_dim", "action_dim", *(key for _, key in _ADDITIONS.values()))


def build_model(config: ConfigDict, dataset: Dataset) -> ClickModel:
    """The model that `bst_jax.main` trains, with tables sized for this data set."""
    return model_for(resolve(config).model, dataset.batcher)


def model_for(model: ConfigDict, batcher: Batcher) -> ClickModel:
    encoder = build_encoder(model)
    traits = Traits.of(encoder)
    tables = _input_tables(model, traits, batcher)
    head = ClickHead(
        model.mlp_dims,
        model.dropout_rate if model.mlp_dropout else 0.0,
        batcher.store.outcomes or (LABEL,),
    )

    def parts(offered: Mapping[str, tuple[Any, str]]) -> dict[str, Any]:
        additions = tuple(
            (name, addition(model[key]))
            for name, (addition, key) in offered.items()
            if model[key] and traits.reads_history
        )
        precision = {key: model[key] for key in ("dtype", "matmul_precision")}
        return dict(tables=tables, encoder=encoder, head=head, additions=additions, **precision)

    if traits.reads_timeline:
        _check_heads(encoder.num_heads, encoder.hidden_dim, "", "model.hidden_dim")
        order: dict[str, Any] = {
            "max_history": batcher.max_history,
            "ordered": model.position != "none",
        }
        if traits.picks_from_catalogue:
            return NextItemModel(**_for_catalogue(parts({}), batcher), **order)
        return TimelineModel(**parts(_TIMELINE_ADDITIONS), **order)
    if "num_heads" in traits.config_keys:
        widths = ", ".join(f"{table.name} {table.width}" for table in tables.token)
        _check_heads(encoder.num_heads, tables.token_dim, f" ({widths})", "model.item_dim")
    return ClickModel(**parts(_ADDITIONS))


def _for_catalogue(parts: dict[str, Any], batcher: Batcher) -> dict[str, Any]:
    """The target's context is unknown when items are recommended, so only users' features stay."""
    tables = parts["tables"]
    other = tuple(table for table in tables.other if table.field in (*batcher.user_fields, NOW))
    return parts | {
        "tables": dataclasses.replace(tables, other=other, raw=(*tables.raw, REPEATS)),
        "item_fields": tuple(t.field for t in tables.token if t.field in batcher.item_fields),
        "items": batcher.store.facts["fields"]["item"]["in_training"],
    }


def encoder_class(model: ConfigDict) -> Any:
    return ENCODERS.get(model.name) or imported(model.name, "model.name", nn.Module)


def build_encoder(model: ConfigDict) -> nn.Module:
    encoder = encoder_class(model)
    options = {key: model[key] for key in Traits.of(encoder).config_keys} | model.options.to_dict()
    try:
        return encoder(**options)
    except TypeError as error:
        known = [f.name for f in dataclasses.fields(encoder) if f.name not in ("parent", "name")]
        raise UserError(
            f"model.options do not fit {model.name}: {error}. "
            f"Its options are: {', '.join(known) or 'none'}."
        ) from None


def ignored_key_warnings(config: ConfigDict) -> list[str]:
    """For keys that the encoder does not read, and that neither a default nor a recipe has set."""
    model, traits = config.model, Traits.of(encoder_class(config.model))
    ignored = {key for encoder in ENCODERS.values() for key in Traits.of(encoder).config_keys}
    ignored -= {"mlp_dims"}
    ignored -= set(traits.config_keys) - set(model.options)
    ignored -= {"dropout_rate"} if model.mlp_dropout else set()
    ignored |= set() if traits.reads_history else set(_HISTORY_KEYS)
    ignored |= {"position"} if traits.is_baseline and not model.baseline_position else set()
    ignored |= {"position_dim", "summary_dim"} if traits.reads_timeline else set()
    ignored |= {key for _, key in _ADDITIONS.values() if traits.picks_from_catalogue}
    ignored |= set() if traits.picks_from_catalogue else {"era_dim"}
    usual = flatten(nearest_recipe(config).model)
    return [
        f"model.{key} is {model[key]!r}, but the model {model.name} ignores that key."
        for key in sorted(ignored)
        if model[key] != usual[key]
    ]


def _input_tables(model: ConfigDict, traits: Traits, batcher: Batcher) -> InputTables:
    store = batcher.store
    declared = [f for f in store.features if f.field not in ("category", "action")]

    def widths(role: str) -> dict[str, int]:
        stored = {
            f.field: f.width
            for f in declared
            if role == ("token" if f.field in batcher.token_fields else "other")
        }
        derived = {f.name: f.width for f in batcher.derived_fields.values() if f.role == role}
        return {field: width or model.feature_dim for field, width in (stored | derived).items()}

    def tables(
        widths: dict[str, int], prefix: str = "", deviation: float = 0.01
    ) -> tuple[EmbeddingTable, ...]:
        return tuple(table(prefix, *sized, deviation) for sized in widths.items() if sized[1])

    def table(prefix: str, field: str, width: int, deviation: float) -> EmbeddingTable:
        if any(feature.field == field and feature.is_vector for feature in declared):
            rows = store[f"{field}_lists"].shape[1]
            return EmbeddingTable(prefix + field, field, rows, width, deviation, of_vectors=True)
        # Items are left out even where they are few, since ItemProduct has a scale of its own.
        small = batcher.first_table_rows(field) <= SMALL_TABLE_ROWS and field != "item"
        scale = model.small_table_scale if small else 1.0
        return EmbeddingTable(
            prefix + field, field, batcher.table_rows(field), width, deviation, scale
        )

    has_position = traits.reads_history and (model.baseline_position or not traits.is_baseline)
    has_action = traits.reads_history and "action" in batcher.token_fields
    item_dim = model.item_dim
    while 0 < model.max_table_size < item_dim * batcher.first_table_rows("item") and item_dim > 1:
        item_dim //= 2
    ids = {"item": item_dim, "category": model.category_dim * store.has("category")}
    when_and_how = widths("position") if has_position else {}
    when_and_how["action"] = model.action_dim * has_action
    other, crosses = {"user": model.user_dim} | widths("other"), widths("cross")
    linear = ids | widths("token") | other | crosses if traits.has_wide_part else {}
    has_sinusoid = has_position and model.position == "sinusoid" and not traits.reads_timeline
    return InputTables(
        token=tables(ids | when_and_how | widths("token")),
        # Crosses start at zero, so that combinations which training never saw score alike.
        other=tables(other) + tables(crosses if model.embed_crosses else {}, deviation=0.0),
        wide=tables({field: min(width, 1) for field, width in linear.items()}, "wide_", 0.0),
        sinusoid_dim=model.position_dim * has_sinusoid,
        raw=(CLOCK, WINDOW_USER, WINDOW_STOP) if traits.reads_timeline else (),
    )


def _check_heads(num_heads: int, width: int, parts: str, key: str) -> None:
    if width % num_heads:
        heads = [str(h) for h in range(1, 17) if width % h == 0]
        raise UserError(
            f"model.num_heads is {num_heads}, which does not divide the token's width of "
            f"{width}{parts}. Use {', '.join(heads)} heads, or change {key}."
        )
