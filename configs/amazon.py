"""This config trains on the Amazon Beauty reviews (McAuley et al., SIGIR 2015).

    python -m bst_jax.main --config=configs/amazon.py --config.data.path=amazon-beauty

The reviews have no label. The task is to tell a user's next item from a randomly drawn one.
"""

from ml_collections import ConfigDict

from bst_jax import default_config, with_recipe


def get_config(recipe: str = "") -> ConfigDict:
    """Returns the config. `recipe` is what follows the colon in `--config=FILE:RECIPE`."""
    config = default_config()
    config.train.refit = False  # Deliver the model as tested, trained on the training rows alone.
    config.data.layout = "amazon"
    config.data.columns.label = ""  # Every review is a positive, and negatives are sampled.

    # This is the literature's protocol. Each user's last review is the test example, and its
    # negative is an item that the user never had.
    config.data.split.by = "user"
    config.data.split.ties = "file_order"
    config.data.repeat_negatives = False

    config.model.item_dim = 32
    config.model.category_dim = 32
    config.train.batch_size = 512
    config.train.num_epochs = 10

    config = with_recipe(config, recipe)
    if recipe in ("best", "timeline"):
        _tune_best(config)
    if recipe == "timeline":
        _tune_timeline(config)
    return config


def _tune_best(config: ConfigDict) -> None:
    """Adapts the recipe `best` to this log, with values that were chosen on validation.

    Histories are short here, and the product of the items' embeddings matters most.
    """
    config.data.max_history = 20

    model = config.model
    model.item_dim = 64
    model.category_dim = 16
    model.mlp_dims = (128, 64)
    model.summary_dim = 16
    model.product_scale = 30.0

    train = config.train
    train.batch_size = 1024
    train.num_epochs = 12
    train.evals_per_epoch = 1
    train.learning_rate = 4e-3
    train.table_l2 = 5e-4


def _tune_timeline(config: ConfigDict) -> None:
    """Adapts the values of `_tune_best` to the timeline model. They were chosen on validation."""
    config.model.summary_dim = 0

    train = config.train
    train.batch_windows = 64  # A user has few examples, so each window is small.
    train.num_epochs = 14
    train.learning_rate = 6e-3
    train.schedule = "cosine"
