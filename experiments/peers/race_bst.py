"""The timeline model's time to the best validation AUC of torch-rechub's BST, on MovieLens.

python -m experiments.peers.race_bst --path=ml-100k [--history=50] [--blocks=1]

Both read the same columns, with the same history, token width, depth and MLP.
"""

import time
from typing import Any

import numpy as np
import torch
from absl import app, flags
from torch_rechub.basic.features import SequenceFeature, SparseFeature
from torch_rechub.models.ranking import BST

from bst_jax import Dataset, build_model, load_config, load_dataset
from bst_jax.core.batch import LABEL, Batch
from bst_jax.evaluation.row_metrics import auc
from experiments.peers.race import Curve, report, use_the_cpu

_PATH = flags.DEFINE_string("path", None, "MovieLens 100K.", required=True)
_HISTORY = flags.DEFINE_integer("history", 50, "Events in a history.")
_BLOCKS = flags.DEFINE_integer("blocks", 1, "Of both models.")
_RATES = flags.DEFINE_list("rates", "1e-3,4e-3", "The peer races with its best learning rate.")
_CHECKS_AN_EPOCH, _PATIENCE = 4, 4


def peer_model(config: Any, dataset: Dataset) -> torch.nn.Module:
    """It has the tables of our BST, and so sees actions and time gaps."""
    tables, model = build_model(config, dataset).tables, config.model
    peer = BST(
        [SparseFeature(t.field, t.rows, t.width) for t in tables.other],
        [
            SequenceFeature(f"past_{t.field}", t.rows, t.width, "concat", shared_with=t.field)
            for t in tables.token
        ],
        [SparseFeature(t.field, t.rows, t.width) for t in tables.token],
        {"dims": list(model.mlp_dims), "activation": "leakyrelu", "dropout": model.dropout_rate},
        model.num_heads,
        model.dropout_rate,
        model.num_blocks,
        config.data.max_history + 1,
    )
    # Its index positions would start 10,000 times as large as its embeddings, and drown them.
    for table in (peer.pos_embedding, *peer.embedding.embed_dict.values()):
        torch.nn.init.normal_(table.weight, std=0.01)
    for block in peer.transformer_layers.layers:
        block.linear1, block.linear2 = (torch.nn.Linear(*[tables.token_dim] * 2) for _ in range(2))
        block.self_attn.dropout = 0.0
    return peer


def peer_curve(config: Any) -> Curve:
    def inputs(batch: Batch) -> dict[str, torch.Tensor]:
        codes = {f"past_{field}": x for field, x in batch.history.items()}
        codes |= {field: x[:, 0] for field, x in batch.target.items()}
        return {name: torch.tensor(x) for name, x in codes.items()}

    torch.manual_seed(0)
    dataset, curve, seconds = load_dataset(config), Curve(), 0.0
    model, valid = peer_model(config, dataset), list(dataset.batches("valid"))
    optimizer = torch.optim.Adam(model.parameters(), config.train.learning_rate, fused=True)
    labels = np.concatenate([own.labels[LABEL] for _, own in valid])
    batches = (batch for epoch in range(100) for batch in dataset.batches("train", epoch))
    for step, (batch, own) in enumerate(batches, 1):
        given, truth, started = inputs(batch), torch.tensor(own.labels[LABEL]), time.perf_counter()
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy(model.train()(given), truth).backward()
        optimizer.step()
        seconds += time.perf_counter() - started
        if step % (dataset.stream.steps_per_epoch // _CHECKS_AN_EPOCH) == 0:
            with torch.no_grad():
                scores = np.concatenate([model.eval()(inputs(batch)) for batch, _ in valid])
            curve.append((seconds, auc(labels, scores)))
            print(f"Peer: {curve[-1][1]:.4f} at {seconds:.1f} s", flush=True)
            if max(curve, key=lambda point: point[1]) not in curve[-_PATIENCE:]:
                break
    return curve


def main(_: list[str]) -> None:
    use_the_cpu()
    shared = {"data.path": _PATH.value, "data.max_history": _HISTORY.value}
    shared |= {"model.num_blocks": _BLOCKS.value, "model.mlp_dims": (128, 64)}
    own: dict[str, Any] = {
        "data.columns.category": "first_genre",
        "data.features.item": (),
        "data.features.token": (),
    }
    own |= {"data.item_trends": False, "train.select_by": "auc", "model.hidden_dim": 48}
    own |= {"train.evals_per_epoch": _CHECKS_AN_EPOCH}
    # The peer needs embeddings of one width, and four of them make a token.
    equal = {f"model.{part}_dim": 12 for part in ("item", "category", "position", "action")}
    configs = (
        load_config("movielens.py", shared | equal | {"train.learning_rate": r})
        for r in _RATES.value
    )
    peer = max(map(peer_curve, configs), key=lambda curve: max(value for _, value in curve))
    report(load_config("configs/movielens.py:timeline", shared | own), peer)


if __name__ == "__main__":
    app.run(main)
