"""The paper's models on a log of requests, with and without the live counts.

python -m bst_jax.sweep --config=experiments/requests.py --config.base=configs/trivago.py \\
  --config.data.path=impressions.parquet --config.data.behaviour_path=actions.parquet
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
# All are trained as the recipe `timeline` trains, so that they differ in their inputs and encoder.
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
    experiment = default_experiment(form)
    experiment.title = "The paper's models within a request"
    experiment.fixed = _TRAINING | experiment.fixed
    experiment.variants = {
        name + suffix: keys | {"data.item_trends": counts}
        for suffix, counts in ((" with counts", True), ("", False))
        for name, keys in _MODELS.items()
    }
    experiment.reference = "WDL with counts"
    return experiment
