"""Every config key with its default. docs/config.md explains the keys."""

from dataclasses import asdict

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from bst_jax.settings import DataSettings, TrainSettings

# Groups that take any key, since their keys are the arguments of a user's class or function.
OPEN_GROUPS = ("model.options", "train.optimizer_options", "train.table_optimizer_options")


def default_config() -> ConfigDict:
    """A config with every key at its default, to be changed by a config file."""
    data, train = asdict(DataSettings()), asdict(TrainSettings())
    data["label"]["threshold"] = placeholder(float)
    data["outcome_delay"] = placeholder(float)
    del data["spelling"]
    config = ConfigDict({"seed": 0, "data": data, "train": train})

    model = config.model = ConfigDict()
    model.name = "bst"
    model.block = ""
    model.head = ""
    model.options = ConfigDict()
    model.num_blocks = 1
    model.num_heads = 4
    model.ffn_dim = 0
    model.hidden_dim = 32
    model.event_reach = 16
    model.logit_scale = 12.0
    model.candidates = 0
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
    model.max_table_size = 0
    model.category_dim = 16
    model.position_dim = 8
    model.action_dim = 8
    model.user_dim = 0
    model.feature_dim = 8
    model.embed_crosses = True
    model.trend_dim = 4
    model.era_dim = 0
    model.small_table_scale = 1.0
    model.summary_dim = 0
    model.match_scale = 0.0
    model.product_scale = 0.0
    model.quantile_scale = 0.0
    model.dtype = "float32"
    model.matmul_precision = ""
    return config
