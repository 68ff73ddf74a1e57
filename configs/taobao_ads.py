"""This config trains on Taobao's display ads (Tianchi data set 56).

    python -m bst_jax.main --config=configs/taobao_ads.py --config.data.path=FOLDER

The task is to predict whether an ad was clicked. Of the public logs, this one is the most like the
paper's data.
"""

from ml_collections import ConfigDict

from bst_jax import default_config, with_recipe


def get_config(recipe: str = "") -> ConfigDict:
    """Returns the config. `recipe` is what follows the colon in `--config=FILE:RECIPE`."""
    config = default_config()
    config.train.refit = False  # Deliver the model as tested, trained on the training rows alone.
    data = config.data
    data.layout = "taobao_ads"
    data.columns.user = "userid"
    data.columns.item = "adgroup_id"
    data.columns.category = "cate_id"
    data.columns.timestamp = "time_stamp"
    data.columns.label = "clk"
    data.split.valid_start = "2017-05-12T00:00+08:00"
    data.split.test_start = "2017-05-13T00:00+08:00"

    # Some copies of the data set join its tables, and add columns for the split and the history.
    # The publisher's tables have neither column.
    data.columns.split = "split"
    data.columns.item_history = "item_history"
    data.features.list_separator = "^"

    data.features.user = (
        "cms_segid",
        "cms_group_id",
        "final_gender_code",
        "age_level",
        "pvalue_level",
        "shopping_level",
        "occupation",
        "new_user_class_level",
    )
    data.features.item = ("campaign_id", "customer", "brand", "price:numeric")
    data.features.context = ("pid",)
    data.features.crosses = ("age_level*item", "final_gender_code*category")
    config.train.num_epochs = 1
    return with_recipe(config, recipe)
