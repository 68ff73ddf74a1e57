"""This experiment compares the paper's models on a log of requests, with and without counts.

    python -m bst_jax.sweep --config=experiments/requests.py --config.base=configs/trivago.py \\
      --config.data.path=impressions.parquet --config.data.behaviour_path=actions.parquet

A request is one list of items that was shown to a user, and a model is judged by how it orders
each list. The live counts tell a model how often an item was shown and clicked before the request.
Each model runs with and without them, which shows what the history adds beside the counts.
"""

from ml_collections import ConfigDict

from bst_jax import default_experiment

_MODELS: dict[str, dict] = {
    "WDL": {"model.name": "wdl"},
    "WDL(+Seq)": {"model.name": "wdl_seq"},
    "DIN": {"model.name": "din"},
    "BST, 1 block": {"model.name": "bst", "model.num_blocks": 1},
    "BST, 2 blocks": {"model.name": "bst", "model.num_blocks": 2},
    "BST, 3 blocks": {"model.name": "bst", "model.num_blocks": 3},
}
# These are the training settings of the recipe `timeline`. All variants share them, so that they
# differ only in their inputs and their encoder.
_TRAINING = {
    "data.history": "auto",
    "model.mlp_dims": (128, 64),
    "model.small_table_scale": 10.0,
    "train.request_weight": 0.3,
    "train.batch_size": 1024,
    "train.learning_rate": 4e-3,
    "train.table_l2": 3e-4,
    "train.average_decay": 0.99,
}


def get_config(form: str = "") -> ConfigDict:
    """Returns the experiment. `form` is "quick", "tuned" or "", as in `--config=FILE:quick`."""
    experiment = default_experiment(form)
    experiment.title = "The paper's models within a request"
    experiment.fixed = _TRAINING | experiment.fixed  # The keys that the form fixes win.

    variants = {}
    for name, keys in _MODELS.items():
        variants[f"{name} with counts"] = keys | {"data.item_trends": True}
    for name, keys in _MODELS.items():
        variants[name] = keys | {"data.item_trends": False}
    experiment.variants = variants
    experiment.reference = "WDL with counts"
    return experiment
