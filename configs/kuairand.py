"""This config trains on KuaiRand-Pure (Gao et al., CIKM 2022), a log of short videos.

    python -m bst_jax.main --config=configs/kuairand.py --config.data.path=KuaiRand-Pure

The task is to predict whether a video was clicked.
"""

from ml_collections import ConfigDict

from bst_jax import default_config, with_recipe


def get_config(recipe: str = "") -> ConfigDict:
    """Returns the config. `recipe` is what follows the colon in `--config=FILE:RECIPE`."""
    config = default_config()
    config.train.refit = False  # Deliver the model as tested, trained on the training rows alone.
    data = config.data
    data.layout = "kuairand"
    data.columns.item = "video_id"
    data.columns.category = "first_tag"
    data.columns.timestamp = "time_ms"
    data.columns.label = "is_click"
    data.split.valid_start = "2022-05-05T00:00+08:00"
    data.split.test_start = "2022-05-07T00:00+08:00"

    # Play time and the other reactions are no features. They are outcomes of an impression, and
    # would leak its label.
    data.features.user = ("user_active_degree", "register_days_range")
    data.features.item = ("author_id", "duration_ms:numeric")
    data.features.context = ("tab",)
    data.features.crosses = ("user_active_degree*category",)
    config.model.embed_crosses = False

    config = with_recipe(config, recipe)
    if recipe in ("best", "timeline"):
        _tune_best(config)
        config.data.max_history = 50
    return config


def _tune_best(config: ConfigDict) -> None:
    """Adapts a recipe to this log. The values were chosen on validation, for the recipe `best`."""
    # A video's click rate depends on the tab of the app in which it is shown.
    features = config.data.features
    features.token = ("tab", "author_id")
    features.crosses = ("tab*category", "tab*item", "tab*duration_ms", "tab*user")

    model = config.model
    model.embed_crosses = True
    model.item_dim = 8
    model.category_dim = 8
    model.mlp_dims = (128, 64)
    model.product_scale = 0.5

    train = config.train
    train.batch_size = 512
    train.learning_rate = 3e-3
    train.table_l2 = 3e-4
    train.id_dropout_rate = 0.1
    train.patience = 3
