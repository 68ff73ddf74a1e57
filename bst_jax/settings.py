"""The config's `data` and `train` groups as frozen dataclasses, with their defaults.

The code that reads data and trains takes these, never a ConfigDict. docs/config.md explains the
keys.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Self

DEFAULT_BATCH_SIZE = 256
DEFAULT_ITEM_DELAY = 60.0  # seconds
MAX_WIDTH = 65_536  # of an embedding or a layer
PATH_KEYS = ("path", "users_path", "items_path", "behaviour_path", "clicks_path")  # of `data`


@dataclass(frozen=True)
class Settings:
    @classmethod
    def of(cls, group: Any) -> Self:
        """From the group of a resolved config that has the same keys."""

        def value(kind: Any, given: Any) -> Any:
            if is_dataclass(kind):
                return kind.of(given)  # type: ignore[union-attr]
            return given.to_dict() if hasattr(given, "to_dict") else given

        keys = (key for key in fields(cls) if key.name in group)
        return cls(**{key.name: value(key.type, group[key.name]) for key in keys})

    def __getitem__(self, key: str) -> Any:
        return getattr(self, key)


@dataclass(frozen=True)
class ColumnNames(Settings):
    user: str = "user_id"
    item: str = "item_id"
    category: str = "category"
    timestamp: str = "timestamp"
    label: str = "label"
    labels: tuple = ()
    action: str = ""
    weight: str = ""
    split: str = ""
    request: str = "request_id"
    position: str = "position"
    shown_items: str = ""
    item_history: str = ""
    category_history: str = ""
    true_probability: str = ""

    @property
    def all_labels(self) -> tuple:
        return self.labels or (self.label,)

    @property
    def outcomes(self) -> tuple[str, ...]:
        """The label columns, if there are several."""
        return tuple(map(str, self.labels)) if len(self.labels) > 1 else ()


@dataclass(frozen=True)
class LabelRule(Settings):
    threshold: float | None = None
    positive_values: tuple = ()
    impression_values: tuple = ()


@dataclass(frozen=True)
class SecondLogSettings(Settings):
    """How a log of behaviour or of clicks differs from the first, where a key is not empty."""

    user: str = ""
    item: str = ""
    timestamp: str = ""
    request: str = ""
    action: str = ""
    time_format: str = ""
    column_names: tuple = ()
    sheets: tuple = ()


@dataclass(frozen=True)
class SplitSettings(Settings):
    by: str = "time"
    valid_fraction: float = 0.1
    test_fraction: float = 0.1
    valid_start: str = ""
    test_start: str = ""
    last_events: int = 1
    ties: str = "together"
    period: int = 0


@dataclass(frozen=True)
class FeatureSettings(Settings):
    user: tuple = ()
    item: tuple = ()
    context: tuple = ()
    token: tuple = ()
    crosses: tuple = ()
    derived: tuple = ()
    numeric_buckets: int = 16
    list_separator: str = "|"
    max_cross_rows: int = 2**18
    vector_dim: int = 128
    text_encoder: str = ""


@dataclass(frozen=True)
class TfdsSettings(Settings):
    name: str = ""
    data_dir: str = ""
    split: str = ""


@dataclass(frozen=True)
class ShopSettings(Settings):
    users: int = 3000
    events_per_user: int = 40
    seed: int = 0


@dataclass(frozen=True)
class DataSettings(Settings):
    path: str = ""
    users_path: str = ""
    items_path: str = ""
    behaviour_path: str = ""
    clicks_path: str = ""
    click_window: float = 1800.0
    layout: str = "log"
    edition: str = ""
    encoding: str = "utf-8"
    quotes: str = ""
    sheets: tuple = ()
    users_sheets: tuple = ()
    items_sheets: tuple = ()
    column_names: tuple = ()
    users_column_names: tuple = ()
    items_column_names: tuple = ()
    missing_values: tuple = ()
    literal_values: tuple = ()
    time_format: str = ""
    time_zones: tuple = ()
    start: str = ""
    end: str = ""
    max_bad_fraction: float = 0.01
    drop_repeats: bool = False
    cache_dir: str = ""
    max_history: int = 20
    history: str = "all"
    same_time: str = "hidden"
    seen: str = "auto"
    item_trends: bool = False
    live_counts: bool = True
    position_bias: bool = True
    outcome_delay: float | None = None
    min_count: int = 1
    num_negatives: int = 1
    negatives: str = "uniform"
    repeat_negatives: bool = True
    columns: ColumnNames = field(default_factory=ColumnNames)
    behaviour: SecondLogSettings = field(default_factory=SecondLogSettings)
    clicks: SecondLogSettings = field(default_factory=SecondLogSettings)
    label: LabelRule = field(default_factory=LabelRule)
    split: SplitSettings = field(default_factory=SplitSettings)
    features: FeatureSettings = field(default_factory=FeatureSettings)
    tfds: TfdsSettings = field(default_factory=TfdsSettings)
    shop: ShopSettings = field(default_factory=ShopSettings)
    # No key, but the spelling of the vocabularies that new text has to find: see `Spelling.of`.
    spelling: str = "composed"

    @property
    def counts_live(self) -> bool:
        return self.item_trends and self.live_counts

    @property
    def item_delay(self) -> float:
        """An example enters its item's counts after so many seconds."""
        return DEFAULT_ITEM_DELAY if self.outcome_delay is None else self.outcome_delay

    @property
    def history_delay(self) -> float:
        """An example enters its user's history and counts after so many seconds.

        Unless a delay is stated, users are taken to have answered one list before the next.
        """
        return self.outcome_delay or 0.0


@dataclass(frozen=True)
class TrainSettings(Settings):
    refit: bool = True
    init_from: str = ""
    init_rows: str = "new"
    batch_size: int = DEFAULT_BATCH_SIZE
    batch_windows: int = 16
    min_epoch_steps: int = 32
    num_epochs: int = 8
    max_steps: int = 0
    loss: str = "cross_entropy"
    request_weight: float = 0.0
    label_weights: tuple = ()
    softmax_items: int = 4096
    optimizer: str = "adam"
    optimizer_options: Mapping[str, Any] = field(default_factory=dict)
    learning_rate: float = 2e-3
    schedule: str = "constant"
    warmup_steps: int = 0
    clip_norm: float = 0.0
    table_optimizer: str = ""
    table_optimizer_options: Mapping[str, Any] = field(default_factory=dict)
    table_learning_rate: float = 0.0
    weight_decay: float = 0.0
    table_l2: float = 1e-3
    average_decay: float = 0.995
    table_update: str = "auto"
    id_dropout_rate: float = 0.01
    dropout_events: int = 0
    evals_per_epoch: int = 2
    patience: int = 4
    select_by: str = "auto"
    ranking_k: tuple = (10,)
    ranking_users: int = 0
    evaluate_test: bool = True
    checkpoint_every_steps: int = 0
    steps_per_dispatch: int = 16
    large_table_rows: int = 8192
