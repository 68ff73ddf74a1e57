"""The sizes and options of a model."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Table:
    """An embedding table over one field of the batch."""

    name: str
    field: str
    rows: int
    width: int
    init_deviation: float = 0.01
    scale: float = 1.0  # multiplies the rows as they are read


@dataclass(frozen=True)
class ModelSpec:
    name: str
    token_tables: tuple[Table, ...]  # concatenated into each token
    other_tables: tuple[Table, ...] = ()  # the paper's "other features"
    wide_tables: tuple[Table, ...] = ()  # WDL's linear part
    sinusoid_dim: int = 0
    num_blocks: int = 1
    num_heads: int = 8
    ffn_dim: int = 0  # 0: the token's width
    readout: str = "target"
    encoder_scale: float = 1.0  # the size of an embedding, where the encoder's values have size 1
    qk_norm: bool = False
    even_attention: bool = False
    mlp_dims: tuple[int, ...] = (1024, 512, 256)
    dropout_rate: float = 0.2
    mlp_dropout: bool = False
    summary_dim: int = 0  # 0: no HistorySummary
    match_scale: float = 0.0  # 0: no matches
    product_scale: float = 0.0  # 0: no ItemProduct
    dtype: str = "float32"  # of training's computation; parameters are always float32

    def for_scoring(self) -> "ModelSpec":
        """In bfloat16 a score would depend on the shape of its batch."""
        return replace(self, dtype="float32")

    @property
    def tables(self) -> tuple[Table, ...]:
        return self.token_tables + self.other_tables + self.wide_tables

    @property
    def token_dim(self) -> int:
        return sum(table.width for table in self.token_tables) + self.sinusoid_dim
