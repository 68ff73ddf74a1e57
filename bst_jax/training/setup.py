"""From a config and its data to the model's spec and the steps."""

from ml_collections import ConfigDict

from bst_jax.config.defaults import DEFAULT_BATCH_SIZE
from bst_jax.data.batches import Batcher
from bst_jax.errors import UserError
from bst_jax.model.spec import ModelSpec, Table
from bst_jax.training.optimizer import Optimizer
from bst_jax.training.step import Steps

WIDE_MODELS = ("wdl", "wdl_seq")
SMALL_TABLE_ROWS = 128
BASELINES = (*WIDE_MODELS, "din")
MIN_BATCH_SIZE = 16


def batch_size_for(train: ConfigDict, rows: int) -> int:
    """Halves the default batch size on a small log, which would otherwise get a few steps only."""
    size = train.batch_size
    if size == DEFAULT_BATCH_SIZE:
        while size > MIN_BATCH_SIZE and rows < size * train.min_epoch_steps:
            size //= 2
    return size


def make_steps(config: ConfigDict, batcher: Batcher, batch_size: int) -> Steps:
    train, spec = config.train, model_spec(config.model, batcher)
    accumulator = train.adagrad_accumulator
    if accumulator is None:
        accumulator = 0.1 / batch_size**2  # 0.1 on a summed loss; ours is a mean.
    optimizer = Optimizer(
        train.optimizer, train.learning_rate, accumulator, train.table_l2, train.average_decay
    )
    large = frozenset(table.name for table in spec.tables if table.rows > train.large_table_rows)
    return Steps(spec, optimizer, train.table_update == "touched", large)


def model_spec(model: ConfigDict, batcher: Batcher) -> ModelSpec:
    store, reads_history = batcher.store, model.name != "wdl"
    declared = [f for f in store.features if f.field not in ("category", "action")]
    widths = {f.field: f.width or model.feature_dim for f in declared}

    token = {"item": model.item_dim, "category": model.category_dim * store.has("category")}
    has_position = reads_history and (model.baseline_position or model.name not in BASELINES)
    if has_position and model.position in ("gap", "index"):
        token["index" if batcher.ready_made else model.position] = model.position_dim
    if reads_history and "action" in batcher.token_fields:
        token["action"] = model.action_dim
    token |= {f.field: widths[f.field] for f in declared if f.in_token}
    other = {"user": model.user_dim} | {
        f.field: widths[f.field] for f in declared if not f.in_token
    }
    other |= dict.fromkeys(batcher.trend_fields, model.trend_dim)
    crosses = {cross.field: cross.width or model.feature_dim for cross in batcher.crosses}
    wide = [
        field
        for field, width in (token | other | crosses).items()
        if width and field not in ("gap", "index", "action") and model.name in WIDE_MODELS
    ]

    def tables(
        widths: dict[str, int], prefix: str = "", deviation: float = 0.01
    ) -> tuple[Table, ...]:
        sizes = {field: batcher.table_rows(field) for field, width in widths.items() if width}
        return tuple(
            Table(prefix + field, field, rows, widths[field], deviation, scale(field, rows))
            for field, rows in sizes.items()
        )

    def scale(field: str, rows: int) -> float:
        # Items are left out even where they are few, since ItemProduct has a scale of its own.
        return model.small_table_scale if rows <= SMALL_TABLE_ROWS and field != "item" else 1.0

    spec = ModelSpec(
        name=model.name,
        token_tables=tables(token),
        # Crosses start at zero, so that combinations which training never saw score alike.
        other_tables=tables(other) + tables(crosses if model.embed_crosses else {}, deviation=0.0),
        wide_tables=tables(dict.fromkeys(wide, 1), "wide_", deviation=0.0),
        sinusoid_dim=model.position_dim if has_position and model.position == "sinusoid" else 0,
        num_blocks=model.num_blocks,
        num_heads=model.num_heads,
        ffn_dim=model.ffn_dim,
        readout=model.readout,
        encoder_scale=model.encoder_scale,
        qk_norm=model.qk_norm,
        even_attention=model.even_attention,
        mlp_dims=model.mlp_dims,
        dropout_rate=model.dropout_rate,
        mlp_dropout=model.mlp_dropout,
        summary_dim=model.summary_dim * reads_history,
        match_scale=model.match_scale * reads_history,
        product_scale=model.product_scale * reads_history,
        dtype=model.dtype,
    )
    if spec.name == "bst" and spec.token_dim % spec.num_heads:
        parts = ", ".join(f"{table.name} {table.width}" for table in spec.token_tables)
        heads = [str(h) for h in range(1, 17) if spec.token_dim % h == 0]
        raise UserError(
            f"model.num_heads is {spec.num_heads}, which does not divide the token's width of "
            f"{spec.token_dim} ({parts}). Use {', '.join(heads)} heads, or change model.item_dim."
        )
    return spec
