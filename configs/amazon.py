"""Amazon Beauty reviews (McAuley et al., SIGIR 2015): a user's next item, against a random one.

python -m bst_jax.main --config=configs/amazon.py --config.data.path=amazon-beauty
"""

from ml_collections import ConfigDict

from bst_jax import default_config, with_recipe


def get_config(recipe: str = "") -> ConfigDict:
    config = default_config()
    config.train.refit = False
    config.data.layout = "amazon"
    config.data.columns.label = ""
    # The literature's protocol: the last review tests, against an item that the user never had.
    config.data.split.by, config.data.split.ties = "user", "file_order"
    config.data.repeat_negatives = False
    config.model.item_dim = config.model.category_dim = 32
    config.train.batch_size = 512
    config.train.num_epochs = 10
    config = with_recipe(config, recipe)
    if recipe in ("best", "timeline"):
        _fit_best(config)
    if recipe == "timeline":
        _fit_timeline(config)
    return config


def _fit_best(config: ConfigDict) -> None:
    """Chosen on validation. Histories are short, and the items' product matters most."""
    model, train = config.model, config.train
    config.data.max_history = 20
    model.item_dim, model.category_dim = 64, 16
    model.mlp_dims = (128, 64)
    model.summary_dim = 16
    model.product_scale = 30.0
    train.batch_size = 1024
    train.num_epochs = 12
    train.evals_per_epoch = 1
    train.learning_rate = 4e-3
    train.table_l2 = 5e-4


def _fit_timeline(config: ConfigDict) -> None:
    """Chosen on validation, starting from `best`. A user has few examples, so windows are small."""
    train = config.train
    config.model.summary_dim = 0
    train.batch_windows = 64
    train.num_epochs = 14
    train.learning_rate = 6e-3
    train.schedule = "cosine"
