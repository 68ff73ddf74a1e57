"""torch-rechub's BST, set to the sizes of one of our recipes."""

import itertools
from pathlib import Path

import torch
from torch import nn
from torch_rechub.basic.features import SequenceFeature, SparseFeature
from torch_rechub.models.ranking import BST

from experiments.speed.workload import CANDIDATES, CATEGORIES, Work, matmul_gflops

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Peer:
    """Its bare step, on batches that lie ready on the device."""

    def __init__(self, work: Work, folder: Path, sparse: bool) -> None:
        self._work = work
        # Like ours, its float32 products on a GPU use TF32 in training, and not in scoring.
        torch.backends.cuda.matmul.allow_tf32 = not work.scoring
        rows = {"item": work.items, "category": CATEGORIES, "gap": 64}
        sizes = {name: rows[name] for name in work.sizes.token}
        self._model = _model(sizes, work, sparse).to(DEVICE).train(not work.scoring)
        tables = list(self._model.embedding.parameters()) if sparse else []
        dense = [p for p in self._model.parameters() if not any(p is table for table in tables)]
        # PyTorch's fused Adagrad is its fastest, but takes neither sparse gradients nor CUDA.
        self._optimizers = [torch.optim.Adagrad(dense, 0.01, fused=DEVICE == "cpu")]
        self._optimizers += [torch.optim.Adagrad(tables, 0.01)] if sparse else []
        self._batches = itertools.cycle([self._batch(sizes) for _ in range(16)])

    def advance(self) -> int:
        """Does a little work, and returns the number of examples."""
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
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    def devices(self) -> list[str]:
        return ["gpu" if DEVICE == "cuda" else "cpu"]

    def facts(self) -> dict[str, float]:
        left, right = torch.ones(2, 2048, 2048, device=DEVICE)
        return {"matmul_gflops": matmul_gflops(lambda: float((left @ right)[0, 0]))}

    def _batch(self, sizes: dict[str, int]) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
        rows = CANDIDATES if self._work.scoring else self._work.batch_size
        owners, length = 1 if self._work.scoring else rows, self._work.history
        inputs = {"user": torch.randint(self._work.sizes.users, (owners,)).expand(rows)}
        for name, size in sizes.items():
            inputs[name] = torch.randint(1, size, (rows,))
            inputs[f"past_{name}"] = torch.randint(1, size, (owners, length)).expand(rows, length)
        labels = torch.randint(2, (rows,)).float()
        return {name: ids.to(DEVICE) for name, ids in inputs.items()}, labels.to(DEVICE)


class _WithoutTarget(nn.Linear):
    """The peer feeds the target's embeddings to the MLP a second time, after its output."""

    def __init__(self, token: int, other: int, outputs: int) -> None:
        super().__init__(token + other, outputs)
        self._token = token

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(torch.cat([x[:, : self._token], x[:, 2 * self._token :]], 1))


def _model(rows: dict[str, int], work: Work, sparse: bool) -> nn.Module:
    sizes, width = work.sizes, sum(work.sizes.token.values())
    model = BST(
        features=[SparseFeature("user", sizes.users, sizes.user)],
        history_features=[
            SequenceFeature(f"past_{name}", rows[name], own, "concat", shared_with=name)
            for name, own in sizes.token.items()
        ],
        target_features=[SparseFeature(name, rows[name], own) for name, own in sizes.token.items()],
        mlp_params={"dims": list(sizes.mlp), "activation": "leakyrelu"},
        nhead=sizes.heads,
        dropout=sizes.dropout_rate,
        num_layers=work.blocks,
        max_seq_len=work.history + 1,
    )
    # Take out what the paper's model lacks; each change makes the peer faster.
    for block in model.transformer_layers.layers:
        block.linear1, block.linear2 = nn.Linear(width, width), nn.Linear(width, width)
        block.self_attn.dropout, block.dropout = 0.0, nn.Identity()
    extras = nn.BatchNorm1d | nn.Dropout
    model.mlp.mlp = nn.Sequential(*(m for m in model.mlp.mlp if not isinstance(m, extras)))
    model.mlp.mlp[0] = _WithoutTarget(width, sizes.user, sizes.mlp[0])
    for table in model.embedding.embed_dict.values():
        table.sparse = sparse
    return model
