"""Histories that are grouped by length give the batches, logits and gradients of whole ones."""

from dataclasses import replace

import flax.linen as nn
import jax
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bst_jax import build_model, load_config, load_dataset
from bst_jax.core import chunks
from bst_jax.data.batches import strata
from bst_jax.data.batches.orders import ShuffledRows, choose_pack_size
from bst_jax.data.batches.strata import stratify
from bst_jax.model import BST, DIEN, DIN, Batch, ClickHead, ClickModel, InputTables
from bst_jax.runs.building import build_trainer
from bst_jax.settings import TrainSettings
from bst_jax.training.trainer import CompiledSteps, Trainer, copy_params
from tests.helpers import ADDITIONS, TIMELINE, TINY, assert_trees_close, impressions

LARGE = strata.MIN_EXAMPLES[-1]
FOR_WINDOWS = TIMELINE | {"model.match_scale": 1.0, "model.product_scale": 3.0}
MODELS = {
    "bst": TINY | ADDITIONS | {"model.num_blocks": 2, "model.position": "sinusoid"},
    "bst on requests": TINY | {"train.request_weight": 0.3, "train.batch_windows": 4},
    "mean": TINY | {"model.readout": "mean"},
    "din": TINY | {"model.name": "din"},
    "gru": TINY | {"model.name": "gru"},
    "wdl_seq": TINY | {"model.name": "wdl_seq"},
    "timeline": FOR_WINDOWS | {"model.num_blocks": 2, "train.request_weight": 0.3},
}


def skewed_log():
    """Most users come once or twice, and one makes a tenth of the requests. Items have tags."""
    shown, _ = impressions(requests=300, users=400)
    for row in shown:
        row["tags"] = "|".join(row["item_id"][1:])
        if row["request_id"].endswith("0"):
            row["user_id"] = "regular"
    return pa.Table.from_pylist(shown)


def config_and_dataset(keys):
    fixed = {
        "data.max_history": 24,
        "data.features.item": ("tags:multi",),
        "data.features.token": ("tags",),
        "model.dropout_rate": 0.0,
        "train.optimizer": "sgd",
        "train.learning_rate": 0.3,
    }
    config = load_config("configs/log.py", keys | fixed)
    return config, load_dataset(config, events=skewed_log())


@given(
    lengths=st.lists(st.sampled_from([0, 1, 1, 1, 2, 3, 9, 40]), min_size=1, max_size=200),
    batch_size=st.integers(1, 12),
    epoch=st.integers(0, 2),
)
def test_an_epoch_visits_every_example_in_a_place_that_holds_it(lengths, batch_size, epoch):
    lengths = np.array(lengths)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunks, "CHUNK_ROWS", 16)
        found = stratify(lengths, batch_size, LARGE)
    if found.by_length is not None:
        assert found.by_length.tolist() == np.argsort(lengths, kind="stable").tolist()

    order = ShuffledRows(len(lengths), found, seed=3)
    steps = order.steps_per_epoch
    numbers = order.select(epoch * steps, steps, slice(None)).numbers.reshape(steps, batch_size)
    assert set(numbers.ravel()) == set(range(len(lengths)))
    rows, bounds = zip(*found.groups, strict=True)
    assert (lengths[numbers] <= np.repeat(bounds, rows)).all()

    share = slice(batch_size // 2, None)  # Another host gets the same parts, at any step.
    last = order.select((epoch + 1) * steps - 1, 1, share).numbers
    assert last.tolist() == numbers[-1, share].tolist()


def test_strata_are_made_only_where_they_pay():
    skewed = np.repeat([2, 30, 200], [1200, 300, 100])
    assert stratify(skewed, 16, LARGE).groups == ((12, 2), (3, 30), (1, 200))
    assert stratify(skewed, 16, LARGE - 1, multiple=8).groups == ((15, 32), (1, 200))
    assert stratify(skewed, 16, 1600).groups == ((16, 200),)
    assert stratify(np.repeat([170, 200], 800), 16, LARGE).groups == ((16, 200),)


@pytest.mark.parametrize(("request_rows", "pack_rows"), [(25, 50), (5, 60), (4, 64), (70, 70)])
def test_a_large_logs_packs_are_as_long_as_whole_requests_fill(request_rows, pack_rows):
    request_edges = request_rows * np.arange(50_000)
    assert choose_pack_size(1024, TrainSettings(), request_edges) == pack_rows


@pytest.mark.parametrize("name", MODELS)
def test_grouped_steps_give_the_weights_of_whole_batches(name, monkeypatch):
    monkeypatch.setattr(strata, "MIN_EXAMPLES", (0, 0))
    config, dataset = config_and_dataset(MODELS[name])
    grouped = build_trainer(config, dataset)
    groups = grouped.steps.length_groups
    assert len(groups) > 1

    batch, _ = dataset.stream.batches(0, dataset.stream.steps_per_epoch)
    rows, bounds = zip(*groups, strict=True)
    assert (batch.mask.sum(1).reshape(-1, sum(rows)) <= np.repeat(bounds, rows)).all()

    whole = Trainer(dataset, CompiledSteps(replace(grouped.steps, length_groups=())), 0, 16)
    results = []
    for trainer in (grouped, whole):
        state, result = trainer.train(grouped.initial_state(), trainer.inputs(range(6)))
        results.append((copy_params(state), result.metrics))
    assert_trees_close(*results)


@pytest.mark.parametrize("name", ["bst", "din"])
def test_targets_that_share_histories_get_the_logits_of_separate_rows(name):
    config, dataset = config_and_dataset(MODELS[name] | {"model.num_blocks": 1})
    model = build_model(config, dataset)
    batch, _ = dataset.stream.batches(0, 1)
    shared = Batch(jax.tree.map(lambda x: x[::4], batch.history), batch.target, batch.mask[::4])
    history, mask = jax.tree.map(lambda x: x.repeat(4, 0), (shared.history, shared.mask))

    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(model.initial_params, jax.random.key(0), batch)
    params = jax.tree.map(lambda leaf: np.float32(rng.normal(0, 0.4, leaf.shape)), shapes)
    logits = jax.jit(lambda batch: model.apply({"params": params}, batch).logits)
    assert_trees_close(logits(shared), logits(Batch(history, batch.target, mask)), atol=1e-4)


def test_padding_is_kept_for_encoders_that_may_read_it():
    class WithPositions(DIN):
        pass

    def ignores_padding(encoder):
        return ClickModel(InputTables(()), encoder, ClickHead()).ignores_padding

    assert ignores_padding(BST())
    assert ignores_padding(DIN())
    for encoder in (BST(readout="flatten"), BST(block=nn.Dense(4)), DIEN(), WithPositions()):
        assert not ignores_padding(encoder)
