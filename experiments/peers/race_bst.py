"""This command races the timeline model against torch-rechub's BST, on MovieLens.

    python -m experiments.peers.race_bst --path=ml-100k [--history=50] [--blocks=1]

It prints how much sooner the timeline model reaches the peer's best validation AUC. Both read the
same columns, and have the same history length, token width, depth and MLP.
"""

import itertools
import time

import numpy as np
import torch
from absl import app, flags
from ml_collections import ConfigDict
from torch_rechub.basic.features import SequenceFeature, SparseFeature
from torch_rechub.models.ranking import BST

from bst_jax import Dataset, build_model, load_config, load_dataset
from bst_jax.core.batch import LABEL, Batch
from bst_jax.evaluation.row_metrics import auc
from experiments.peers.race import Curve, Point, best_point, race_against, use_the_cpu

_PATH = flags.DEFINE_string("path", None, "The folder of MovieLens 100K.", required=True)
_HISTORY = flags.DEFINE_integer("history", 50, "Events in a history.")
_BLOCKS = flags.DEFINE_integer("blocks", 1, "The number of blocks of both models.")
_RATES = flags.DEFINE_list("rates", "1e-3,4e-3", "The peer races with its best learning rate.")
_VALIDATIONS_PER_EPOCH = 4
_PATIENCE = 4  # The peer stops after this many validations without a new best.
_MAX_EPOCHS = 100


def peer_model(config: ConfigDict, dataset: Dataset) -> torch.nn.Module:
    """Returns torch-rechub's BST with the tables of ours, so it sees actions and time gaps too."""
    tables = build_model(config, dataset).tables
    model = config.model
    other_features = [SparseFeature(table.field, table.rows, table.width) for table in tables.other]
    history_features = [
        SequenceFeature(
            f"history_{table.field}", table.rows, table.width, "concat", shared_with=table.field
        )
        for table in tables.token
    ]
    target_features = [
        SparseFeature(table.field, table.rows, table.width) for table in tables.token
    ]
    peer = BST(
        features=other_features,
        history_features=history_features,
        target_features=target_features,
        mlp_params={
            "dims": list(model.mlp_dims),
            "activation": "leakyrelu",
            "dropout": model.dropout_rate,
        },
        nhead=model.num_heads,
        dropout=model.dropout_rate,
        num_layers=model.num_blocks,
        max_seq_len=config.data.max_history + 1,
    )
    # Its index positions would start 10,000 times as large as its embeddings, and drown them.
    for embedding in (peer.pos_embedding, *peer.embedding.embed_dict.values()):
        torch.nn.init.normal_(embedding.weight, std=0.01)
    # Its feed-forward layers are made as wide as a token, and its attention gets no dropout.
    for block in peer.transformer_layers.layers:
        block.linear1 = torch.nn.Linear(tables.token_dim, tables.token_dim)
        block.linear2 = torch.nn.Linear(tables.token_dim, tables.token_dim)
        block.self_attn.dropout = 0.0
    return peer


def peer_inputs(batch: Batch) -> dict[str, torch.Tensor]:
    """Returns one of our batches in the peer's form."""
    inputs = {f"history_{field}": codes for field, codes in batch.history.items()}
    inputs |= {field: codes[:, 0] for field, codes in batch.target.items()}
    return {name: torch.tensor(codes) for name, codes in inputs.items()}


def peer_curve(config: ConfigDict) -> Curve:
    """Trains the peer on our batches until it stops improving. Only its steps are timed."""
    torch.manual_seed(0)
    dataset = load_dataset(config)
    model = peer_model(config, dataset)
    optimizer = torch.optim.Adam(model.parameters(), config.train.learning_rate, fused=True)
    valid = list(dataset.batches("valid"))
    valid_labels = np.concatenate([supervision.labels[LABEL] for _, supervision in valid])
    steps_per_validation = dataset.stream.steps_per_epoch // _VALIDATIONS_PER_EPOCH

    curve: Curve = []
    seconds = 0.0
    epochs = (dataset.batches("train", epoch) for epoch in range(_MAX_EPOCHS))
    for step, (batch, supervision) in enumerate(itertools.chain.from_iterable(epochs), 1):
        inputs = peer_inputs(batch)
        labels = torch.tensor(supervision.labels[LABEL])
        start_time = time.perf_counter()
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy(model.train()(inputs), labels).backward()
        optimizer.step()
        seconds += time.perf_counter() - start_time

        if step % steps_per_validation == 0:
            with torch.no_grad():
                scores = np.concatenate([model.eval()(peer_inputs(batch)) for batch, _ in valid])
            curve.append(Point(seconds, auc(valid_labels, scores)))
            print(f"Peer: {curve[-1].value:.4f} at {seconds:.1f} s", flush=True)
            if best_point(curve) not in curve[-_PATIENCE:]:
                break
    return curve


def main(_: list[str]) -> None:
    """Trains the peer at each learning rate, and races against the best of them."""
    use_the_cpu()
    shared_keys = {
        "data.path": _PATH.value,
        "data.max_history": _HISTORY.value,
        "model.num_blocks": _BLOCKS.value,
        "model.mlp_dims": (128, 64),
    }
    # The peer needs embeddings of one width. Four of them make a token of width 48.
    peer_keys = {f"model.{part}_dim": 12 for part in ("item", "category", "position", "action")}
    # Our recipe gives up the features that the peer does not have.
    our_keys = {
        "data.columns.category": "first_genre",
        "data.features.item": (),
        "data.features.token": (),
        "data.item_trends": False,
        "model.hidden_dim": 48,
        "train.evals_per_epoch": _VALIDATIONS_PER_EPOCH,
    }

    peer_curves = []
    for rate in _RATES.value:
        keys = shared_keys | peer_keys | {"train.learning_rate": rate}
        peer_curves.append(peer_curve(load_config("movielens.py", keys)))
    best_curve = max(peer_curves, key=lambda curve: best_point(curve).value)
    race_against(load_config("configs/movielens.py:timeline", shared_keys | our_keys), best_curve)


if __name__ == "__main__":
    app.run(main)
