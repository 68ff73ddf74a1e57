"""Amazon Beauty reviews (McAuley et al., SIGIR 2015): a user's next item, against a random one.

python -m bst_jax.main --config=configs/amazon.py --config.data.path=amazon-beauty
"""

from ml_collections import ConfigDict

from bst_jax import default_config, with_recipe


def get_config(recipe: str = "") -> ConfigDict:
    config = default_config()
    config.data.layout = "amazon"
    config.data.columns.label = ""
    config.data.split.by = "user"
    config.model.item_dim = config.model.category_dim = 32
    config.train.batch_size = 512
    config.train.num_epochs = 10
    return with_recipe(config, recipe)
