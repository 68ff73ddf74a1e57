"""The paper's table, with an even-attention control, a GRU and DIEN. `:tuned` tunes all alike.

python -m bst_jax.sweep --config=experiments/baselines.py:tuned --workdir=runs/baselines
"""

from ml_collections import ConfigDict

from bst_jax import default_experiment


def get_config(form: str = "") -> ConfigDict:
    experiment = default_experiment(form)
    experiment.title = "BST and its baselines"
    experiment.variants = {
        "WDL": {"model.name": "wdl"},
        "WDL(+Seq)": {"model.name": "wdl_seq"},
        "DIN": {"model.name": "din"},
        "BST, 1 block": {"model.name": "bst", "model.num_blocks": 1},
        "BST, 2 blocks": {"model.name": "bst", "model.num_blocks": 2},
        "BST, 3 blocks": {"model.name": "bst", "model.num_blocks": 3},
    }
    experiment.reference = "BST, 1 block"
    aucs = (0.7734, 0.7846, 0.7866, 0.7894, 0.7885, 0.7823)
    experiment.paper_auc = dict(zip(experiment.variants, aucs, strict=True))
    experiment.paper_ms = {"WDL": 13, "WDL(+Seq)": 14, "DIN": 16, "BST, 1 block": 20}
    experiment.variants |= {
        "BST, even attention": {
            "model.name": "bst",
            "model.num_blocks": 1,
            "model.even_attention": True,
        },
        "GRU": {"model.name": "gru"},
        "DIEN": {"model.name": "dien"},
    }
    return experiment
