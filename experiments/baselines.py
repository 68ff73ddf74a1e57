"""This experiment repeats the paper's comparison of BST with its baselines.

    python -m bst_jax.sweep --config=experiments/baselines.py:tuned --workdir=runs/baselines

The paper's table has Wide & Deep (WDL), WDL with the mean of the history (WDL(+Seq)), the Deep
Interest Network (DIN), and BST with one to three blocks. This adds a GRU, DIEN, and a control: BST
with attention that gives every token the same weight.

`:tuned` gives every model the same search over the learning rate and the L2 penalty. Without it,
all are trained with the base config's settings. `:quick` is a brief trial on a small log.
"""

from ml_collections import ConfigDict

from bst_jax import default_experiment


def get_config(form: str = "") -> ConfigDict:
    """Returns the experiment. `form` is "quick", "tuned" or "", as in `--config=FILE:quick`."""
    experiment = default_experiment(form)
    experiment.title = "BST and its baselines"
    # A variant is a name, and the keys that it changes in the base config.
    experiment.variants = {
        "WDL": {"model.name": "wdl"},
        "WDL(+Seq)": {"model.name": "wdl_seq"},
        "DIN": {"model.name": "din"},
        "BST, 1 block": {"model.name": "bst", "model.num_blocks": 1},
        "BST, 2 blocks": {"model.name": "bst", "model.num_blocks": 2},
        "BST, 3 blocks": {"model.name": "bst", "model.num_blocks": 3},
        # The paper does not have the following three.
        "BST, even attention": {
            "model.name": "bst",
            "model.num_blocks": 1,
            "model.even_attention": True,
        },
        "GRU": {"model.name": "gru"},
        "DIEN": {"model.name": "dien"},
    }
    experiment.reference = "BST, 1 block"  # Every other variant is compared with this one.

    # The report shows the paper's AUCs and response times, in milliseconds, beside ours.
    experiment.paper_auc = {
        "WDL": 0.7734,
        "WDL(+Seq)": 0.7846,
        "DIN": 0.7866,
        "BST, 1 block": 0.7894,
        "BST, 2 blocks": 0.7885,
        "BST, 3 blocks": 0.7823,
    }
    experiment.paper_ms = {"WDL": 13, "WDL(+Seq)": 14, "DIN": 16, "BST, 1 block": 20}
    return experiment
