"""How a log fits the run that `train.init_from` names."""

from collections.abc import Iterator

from bst_jax.data.batches.dataset import Dataset
from bst_jax.data.reading.times import describe
from bst_jax.settings import DataSettings


def against_the_parent(dataset: Dataset, data: DataSettings) -> Iterator[str]:
    store = dataset.store
    if (until := store.facts.get("trained_until")) is None:
        return
    train, valid = (store.facts["splits"][name] for name in ("train", "valid"))
    in_time_order = train["end"] < valid["start"]
    if train["start"] > until:
        yield (
            "The log starts after the training of train.init_from ended, so its histories lack the "
            "earlier events. Keep those in data.path: they are not trained on again."
        )
    if in_time_order and valid["start"] <= until:
        yield (
            f"Validation starts before {describe(until)} UTC, up to which train.init_from has "
            "trained. If that was on this log, the metrics are too high: move data.split later."
        )
    if not in_time_order and len(dataset.splits["train"].events) < len(store["train_rows"]):
        yield (
            f"The splits overlap in time, so rows before {describe(until)} UTC may be new to "
            "training, and yet are left out. Set train.init_rows=all."
        )
