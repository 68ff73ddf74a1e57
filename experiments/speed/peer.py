"""This module is the peer's side of the benchmark: torch-rechub's BST, at our recipe's sizes.

The peer is given every advantage. Its batches are ready on the device, and its model is stripped of
what the paper's lacks.
"""

import itertools
from pathlib import Path

import torch
from torch import nn
from torch_rechub.basic.features import SequenceFeature, SparseFeature
from torch_rechub.models.ranking import BST

from experiments.speed.workload import CANDIDATES, CATEGORIES, MATMUL_SIZE, Work, matmul_gflops

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Peer:
    """`Peer` is the `Runner` of torch-rechub's bare step, on random batches."""

    def __init__(self, work: Work, folder: Path, sparse: bool) -> None:
        """Builds the model. `sparse` gives its embedding tables sparse gradients."""
        self._work = work
        # Like ours, its float32 products on a GPU use TF32 in training, and not in scoring.
        torch.backends.cuda.matmul.allow_tf32 = not work.scoring
        rows_by_field = {"item": work.items, "category": CATEGORIES, "gap": 64}
        table_rows = {name: rows_by_field[name] for name in work.sizes.token}
        self._model = _model(table_rows, work, sparse).to(DEVICE).train(not work.scoring)

        sparse_tables = list(self._model.embedding.parameters()) if sparse else []
        sparse_ids = {id(table) for table in sparse_tables}
        dense = [weights for weights in self._model.parameters() if id(weights) not in sparse_ids]
        # PyTorch's fused Adagrad is its fastest, but takes neither sparse gradients nor CUDA.
        self._optimizers = [torch.optim.Adagrad(dense, 0.01, fused=DEVICE == "cpu")]
        if sparse:
            self._optimizers.append(torch.optim.Adagrad(sparse_tables, 0.01))
        self._batches = itertools.cycle([self._random_batch(table_rows) for _ in range(16)])

    def advance(self) -> int:
        """Trains on one batch, or scores it, and returns the number of its examples."""
        inputs, labels = next(self._batches)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=self._work.dtype == "bfloat16"):
            if self._work.scoring:
                with torch.inference_mode():
                    return len(self._model(inputs).cpu())
            scores = self._model(inputs)
        self._model.zero_grad()
        nn.functional.binary_cross_entropy(scores.float(), labels).backward()
        for optimizer in self._optimizers:
            optimizer.step()
        return len(labels)

    def wait(self) -> None:
        """Waits until the GPU, if there is one, has finished."""
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    def devices(self) -> list[str]:
        """Returns the platform of its one device, by JAX's name for it."""
        return ["gpu" if DEVICE == "cuda" else "cpu"]

    def facts(self) -> dict[str, float]:
        """Returns the machine's rate of matrix products under PyTorch."""
        left, right = torch.ones(2, MATMUL_SIZE, MATMUL_SIZE, device=DEVICE)
        return {"matmul_gflops": matmul_gflops(lambda: float((left @ right)[0, 0]))}

    def _random_batch(
        self, table_rows: dict[str, int]
    ) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
        """Returns random inputs and labels. In scoring, all rows share one user and one history."""
        work = self._work
        rows = CANDIDATES if work.scoring else work.batch_size
        user_count = 1 if work.scoring else rows
        inputs = {"user": torch.randint(work.sizes.users, (user_count,)).expand(rows)}
        for name, size in table_rows.items():
            inputs[name] = torch.randint(1, size, (rows,))
            histories = torch.randint(1, size, (user_count, work.history))
            inputs[f"history_{name}"] = histories.expand(rows, work.history)
        labels = torch.randint(2, (rows,)).float()
        return {name: ids.to(DEVICE) for name, ids in inputs.items()}, labels.to(DEVICE)


class _LinearWithoutTarget(nn.Linear):
    """This first layer of the MLP skips an input that the paper's model does not have.

    The peer passes the Transformer's output, then the target's embeddings a second time, and then
    the other features. This layer reads the first and the last of the three.
    """

    def __init__(self, token_width: int, other_width: int, outputs: int) -> None:
        super().__init__(token_width + other_width, outputs)
        self._token_width = token_width

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        encoded = x[:, : self._token_width]
        other_features = x[:, 2 * self._token_width :]
        return super().forward(torch.cat([encoded, other_features], 1))


def _model(table_rows: dict[str, int], work: Work, sparse: bool) -> nn.Module:
    """Returns torch-rechub's BST, with the work's sizes and the paper's layers."""
    sizes = work.sizes
    token_width = sum(sizes.token.values())
    model = BST(
        features=[SparseFeature("user", sizes.users, sizes.user)],
        history_features=[
            SequenceFeature(f"history_{name}", table_rows[name], width, "concat", shared_with=name)
            for name, width in sizes.token.items()
        ],
        target_features=[
            SparseFeature(name, table_rows[name], width) for name, width in sizes.token.items()
        ],
        mlp_params={"dims": list(sizes.mlp), "activation": "leakyrelu"},
        nhead=sizes.heads,
        dropout=sizes.dropout_rate,
        num_layers=work.blocks,
        max_seq_len=work.history + 1,
    )

    # Take out what the paper's model lacks. Each of these changes makes the peer faster.
    for block in model.transformer_layers.layers:
        block.linear1 = nn.Linear(token_width, token_width)
        block.linear2 = nn.Linear(token_width, token_width)
        block.self_attn.dropout = 0.0
        block.dropout = nn.Identity()
    extras = nn.BatchNorm1d | nn.Dropout
    mlp_layers = [layer for layer in model.mlp.mlp if not isinstance(layer, extras)]
    mlp_layers[0] = _LinearWithoutTarget(token_width, sizes.user, sizes.mlp[0])
    model.mlp.mlp = nn.Sequential(*mlp_layers)

    for table in model.embedding.embed_dict.values():
        table.sparse = sparse
    return model
