"""Every config key with its default. docs/config.md explains the keys."""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

DEFAULT_BATCH_SIZE = 256


def default_config() -> ConfigDict:
    config = ConfigDict()
    config.seed = 0

    data = config.data = ConfigDict()
    data.path = ""
    data.users_path = ""
    data.items_path = ""
    data.layout = "log"
    data.edition = ""
    data.encoding = "utf-8"
    data.quotes = ""
    data.time_format = ""
    data.start = ""
    data.end = ""
    data.max_bad_fraction = 0.01
    data.cache_dir = ""
    data.max_history = 20
    data.history = "all"
    data.item_trends = False
    data.min_count = 1
    data.num_negatives = 1

    columns = data.columns = ConfigDict()
    columns.user = "user_id"
    columns.item = "item_id"
    columns.category = "category"
    columns.timestamp = "timestamp"
    columns.label = "label"
    columns.action = ""
    columns.split = ""
    columns.item_history = ""
    columns.category_history = ""
    columns.true_probability = ""

    label = data.label = ConfigDict()
    label.threshold = placeholder(float)
    label.positive_values = ()

    split = data.split = ConfigDict()
    split.by = "time"
    split.valid_fraction = 0.1
    split.test_fraction = 0.1
    split.valid_start = ""
    split.test_start = ""
    split.last_events = 1
    split.period = 0

    features = data.features = ConfigDict()
    features.user = ()
    features.item = ()
    features.context = ()
    features.token = ()
    features.crosses = ()
    features.numeric_buckets = 16
    features.list_separator = "|"
    features.max_cross_rows = 2**18

    tfds = data.tfds = ConfigDict()
    tfds.name = ""
    tfds.data_dir = ""
    tfds.split = ""

    shop = data.shop = ConfigDict()
    shop.users = 3000
    shop.events_per_user = 40
    shop.seed = 0

    model = config.model = ConfigDict()
    model.name = "bst"
    model.num_blocks = 1
    model.num_heads = 4
    model.ffn_dim = 0
    model.mlp_dims = (256, 128, 64)
    model.dropout_rate = 0.1
    model.mlp_dropout = True
    model.position = "gap"
    model.baseline_position = True
    model.readout = "target"
    model.encoder_scale = 0.1
    model.qk_norm = True
    model.even_attention = False
    model.item_dim = 16
    model.category_dim = 16
    model.position_dim = 8
    model.action_dim = 8
    model.user_dim = 0
    model.feature_dim = 8
    model.embed_crosses = True
    model.trend_dim = 4
    model.small_table_scale = 1.0
    model.summary_dim = 0
    model.match_scale = 0.0
    model.product_scale = 0.0
    model.dtype = "float32"

    train = config.train = ConfigDict()
    train.batch_size = DEFAULT_BATCH_SIZE
    train.min_epoch_steps = 32
    train.num_epochs = 8
    train.max_steps = 0
    train.optimizer = "adam"
    train.learning_rate = 2e-3
    train.adagrad_accumulator = placeholder(float)
    train.table_l2 = 1e-3
    train.average_decay = 0.995
    train.table_update = "dense"
    train.id_dropout_rate = 0.01
    train.evals_per_epoch = 2
    train.patience = 4
    train.evaluate_test = True
    train.checkpoint_every_steps = 0
    train.steps_per_dispatch = 16
    train.large_table_rows = 8192
    return config
