"""What each group of a model's inputs is worth: how far the request AUC falls without it."""

from collections.abc import Callable
from functools import partial

import numpy as np

from bst_jax.core.batch import ITEM_COUNTS, USER_COUNTS, Batch
from bst_jax.data.batches.dataset import Dataset
from bst_jax.evaluation.requests import Requests

SAMPLE_ROWS = 50_000


def input_worth(dataset: Dataset, read: set[str], logits_of: Callable) -> dict[str, float]:
    """On the first validation requests. The history is emptied, and the others are shuffled.

    `read` names the targets' fields that the model reads. `logits_of` takes the examples' numbers
    and a change of each batch.
    """
    split, store = dataset.splits["valid"], dataset.store
    if not store.schema.has_requests:
        return {}
    edges = split.request_edges
    rows = int(edges.take(edges.searchsorted(SAMPLE_ROWS), mode="clip"))
    requests, numbers = Requests(split, rows), np.arange(rows)

    def auc(change: Callable[[Batch], Batch]) -> float | None:
        return requests.summary(logits_of(numbers, change)).get("requests", {}).get("auc")

    if (whole := auc(lambda batch: batch)) is None:
        return {}
    groups = {
        "the item's counts": {ITEM_COUNTS},
        "the user's counts": {USER_COUNTS},
        "the item's id": {"item"},
        **{
            f"{scope} features": store.schema.fields_of(scope) - {"item", "action"}
            for scope in ("item", "user", "context")
        },
        "derived features": {
            n for n, f in dataset.batcher.fields.derived.items() if f.role in ("other", "cross")
        },
    }
    changes = {"the history": _without_history}
    changes |= {name: partial(_shuffled, own & read) for name, own in groups.items() if own & read}
    return {name: whole - (auc(change) or 0.0) for name, change in changes.items()}


def _without_history(batch: Batch) -> Batch:
    history = {field: np.zeros_like(codes) for field, codes in batch.history.items()}
    return Batch(history, batch.target, np.zeros_like(batch.mask))


def _shuffled(fields: set[str], batch: Batch) -> Batch:
    order = np.random.default_rng(0).permutation(len(batch.target["item"]))
    return batch._replace(target=batch.target | {f: batch.target[f][order] for f in fields})
