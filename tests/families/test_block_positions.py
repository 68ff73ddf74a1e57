"""In the timeline and next-item models, a block may take no position from an index."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pyarrow.parquet as pq
import pytest

from bst_jax import UserError, build_model, load_config, load_dataset, load_run, train_and_evaluate
from bst_jax.families.parts import Parts
from bst_jax.model.block_positions import refuse_block_that_reads_indexes
from experiments.outside.my_lab.sasrec import SASRecBlock
from tests.helpers import NEXT_ITEM, TIMELINE, TINY, random_events, untrained_run

REFUSAL = r"depends on its index.*relations\.distances"


def rotated(x, positions):
    half = x.shape[-1] // 2
    angles = positions[..., None] * 100.0 ** (-jnp.arange(half) / half)
    left, right = jnp.split(x, 2, -1)
    cos = jnp.cos(angles)
    sin = jnp.sin(angles)
    return jnp.concatenate([left * cos - right * sin, left * sin + right * cos], -1)


class Attention(nn.Module):
    """Masked attention, whose scores each subclass gives positions in its way."""

    @nn.compact
    def __call__(self, queries, events, relations, train):
        width = queries.shape[2]
        scores = self.scores(nn.Dense(width)(queries), nn.Dense(width)(events), relations)
        weights = nn.softmax(jnp.where(relations.visible, scores / width**0.5, -1e9))
        return queries + nn.Dense(width)(weights @ events)


class RotaryByIndex(Attention):
    def scores(self, queries, keys, relations):
        indexes = jnp.arange(keys.shape[1])
        query_indexes = keys.shape[1] - queries.shape[1] + jnp.arange(queries.shape[1])
        return rotated(queries, query_indexes) @ rotated(keys, indexes).mT


class RotaryByDistance(Attention):
    """It follows the refusal's advice."""

    def scores(self, queries, keys, relations):
        events_back = jnp.exp(2 * relations.distances[0])
        return jnp.einsum("bqd,bqpd->bqp", queries, rotated(keys[:, None], -events_back))


class BiasByEventIndex(Attention):
    def scores(self, queries, keys, relations):
        return queries @ keys.mT + 0.01 * jnp.arange(keys.shape[1])


class BiasFromTheEnd(Attention):
    def scores(self, queries, keys, relations):
        return queries @ keys.mT - 0.1 * jnp.arange(keys.shape[1])[::-1]


class ScaledByQueryIndex(Attention):
    def scores(self, queries, keys, relations):
        return queries @ keys.mT * (1 + jnp.arange(queries.shape[1])[:, None] // 32)


class ScaledByLength(Attention):
    def scores(self, queries, keys, relations):
        return queries @ keys.mT * jnp.log(keys.shape[1])


class PositionTable(Attention):
    def scores(self, queries, keys, relations):
        table = self.param("positions", nn.initializers.zeros, (64, keys.shape[2]))
        return queries @ (keys + table[: keys.shape[1]]).mT


class ParameterForEachIndex(Attention):
    def scores(self, queries, keys, relations):
        return queries @ keys.mT + self.param("bias", nn.initializers.zeros, keys.shape[1:2])


class IndexWithoutDistances(RotaryByIndex):
    def scores(self, queries, keys, relations):
        if relations.distances:
            return queries @ keys.mT - relations.distances[0]
        return super().scores(queries, keys, relations)


class CountingVisibleEvents(Attention):
    """The order of the visible events is the same in every layout."""

    def scores(self, queries, keys, relations):
        return queries @ keys.mT + jnp.cumsum(relations.visible, 2)


class KnowingTheSlotOfZeros(Attention):
    def scores(self, queries, keys, relations):
        return queries @ keys.mT + (jnp.arange(keys.shape[1]) == 0)


class InHalfPrecision(nn.Module):
    @nn.compact
    def __call__(self, queries, events, relations, train):
        attention = nn.MultiHeadDotProductAttention(4, dtype=jnp.float16)
        norm = nn.LayerNorm()
        return queries + attention(norm(queries), norm(events), mask=relations.visible[:, None])


def config_of(recipe, block, overrides=None):
    options = {"": TINY, "timeline": TIMELINE, "next_item": NEXT_ITEM}[recipe]
    options = options | {"model.block": f"{__name__}:{block.__name__}"}
    return load_config(f"log.py:{recipe}", options | (overrides or {}))


@pytest.mark.parametrize(
    "block",
    [
        RotaryByIndex,
        BiasByEventIndex,
        BiasFromTheEnd,
        ScaledByQueryIndex,
        ScaledByLength,
        PositionTable,
        ParameterForEachIndex,
    ],
)
def test_any_use_of_an_index_is_found(block):
    with pytest.raises(UserError, match=f"{block.__name__} {REFUSAL}"):
        refuse_block_that_reads_indexes(block(), width=8, distances=2)


@pytest.mark.parametrize("width", [8, 512])
@pytest.mark.parametrize(
    "block",
    [SASRecBlock, RotaryByDistance, CountingVisibleEvents, KnowingTheSlotOfZeros, InHalfPrecision],
)
def test_a_sound_block_passes(block, width):
    refuse_block_that_reads_indexes(block(), width, distances=2)


@pytest.mark.parametrize("recipe", ["timeline", "next_item"])
def test_such_a_block_is_refused_before_training(tmp_path, recipe):
    config = config_of(recipe, RotaryByIndex)
    with pytest.raises(UserError, match=REFUSAL):
        train_and_evaluate(config, tmp_path / "run", events=random_events())
    assert not (tmp_path / "run").exists()


def test_in_bst_an_index_is_a_position():
    config = config_of("", RotaryByIndex)
    build_model(config, load_dataset(config, events=random_events()))


def test_a_block_is_probed_with_the_distances_that_the_model_gives():
    config = config_of("timeline", IndexWithoutDistances, {"model.position": "none"})
    with pytest.raises(UserError, match=r"Set model\.position=index"):
        build_model(config, load_dataset(config, events=random_events()))
    config.model.position = "index"
    build_model(config, load_dataset(config, events=random_events()))


def test_a_block_that_follows_the_advice_ranks_as_it_was_tested(tmp_path):
    config = config_of("timeline", RotaryByDistance, {"model.num_blocks": 2})
    train_and_evaluate(config, tmp_path, events=random_events())
    model = load_run(tmp_path)
    for row in pq.read_table(tmp_path / "predictions.parquet").to_pylist()[::9]:
        items = sorted({"i1", "i2", "i3", row["item_id"]})
        for candidates in (items, items[::-1]):
            ranked = model.rank(candidates, user=row["user_id"], time=row["timestamp"]).to_pydict()
            score = ranked["score"][ranked["item_id"].index(row["item_id"])]
            assert score == pytest.approx(row["score"], abs=1e-5)


def run_with_indexes(folder, recipe):
    """A run of a block that reads indexes, as releases without this check could store one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Parts, "check_block_positions", lambda *_: None)
        untrained_run(config_of(recipe, RotaryByIndex), folder, events=random_events())


def test_a_stored_run_with_such_a_block_still_opens(tmp_path):
    run_with_indexes(tmp_path / "run", "timeline")
    assert np.isfinite(load_run(tmp_path / "run").score(random_events()[:5])).all()
