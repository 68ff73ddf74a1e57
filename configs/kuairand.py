"""KuaiRand-Pure (Gao et al., CIKM 2022): was a video clicked?

python -m bst_jax.main --config=configs/kuairand.py --config.data.path=KuaiRand-Pure
"""

from ml_collections import ConfigDict

from bst_jax import default_config, with_recipe


def get_config(recipe: str = "") -> ConfigDict:
    config = default_config()
    config.train.refit = False
    data = config.data
    data.layout = "kuairand"
    data.columns.item = "video_id"
    data.columns.category = "first_tag"
    data.columns.timestamp = "time_ms"
    data.columns.label = "is_click"
    data.split.valid_start = "2022-05-05T00:00+08:00"
    data.split.test_start = "2022-05-07T00:00+08:00"
    # Play time and the other reactions are outcomes of an impression: they would leak its label.
    data.features.user = ("user_active_degree", "register_days_range")
    data.features.item = ("author_id", "duration_ms:numeric")
    data.features.context = ("tab",)
    data.features.crosses = ("user_active_degree*category",)
    config.model.embed_crosses = False
    config = with_recipe(config, recipe)
    if recipe in ("best", "timeline"):
        _fit_best(config)
        config.data.max_history = 50
    return config


def _fit_best(config: ConfigDict) -> None:
    """Chosen on validation, and kept for `timeline`. A video's click rate depends on the tab."""
    features, model, train = config.data.features, config.model, config.train
    features.token = ("tab", "author_id")
    features.crosses = ("tab*category", "tab*item", "tab*duration_ms", "tab*user")
    model.embed_crosses = True
    model.item_dim = model.category_dim = 8
    model.mlp_dims = (128, 64)
    model.product_scale = 0.5
    train.batch_size = 512
    train.learning_rate = 3e-3
    train.table_l2 = 3e-4
    train.id_dropout_rate = 0.1
    train.patience = 3
