"""The rows that a family adds to its random first tables, on several devices."""

import jax
import numpy as np

from bst_jax import load_config, load_dataset
from bst_jax.families import family_of
from bst_jax.runs.building import build_trainer
from bst_jax.training import devices
from tests.commands import finish, start
from tests.helpers import NEXT_ITEM, purchases


def first_item_weights(options):
    config = load_config("log.py:next_item", NEXT_ITEM | options)
    dataset = load_dataset(config, events=purchases())
    trainer = build_trainer(config, dataset)
    shapes = trainer.state_shapes
    state = devices.to_host(trainer.initial_state(), trainer.split_arrays(shapes), shapes)
    added = family_of(config).first_rows(dataset.batcher, trainer.model.tables)
    return state.tables["item"], added


def on_four_devices():
    assert jax.device_count() == 4
    random, nothing = first_item_weights({"train.spectral_init": False})
    assert not nothing
    for large_table_rows in (20, 1000):  # The table is split, and then it is copied.
        weights, added = first_item_weights({"train.large_table_rows": large_table_rows})
        assert len(added["item"].ids) == 30
        expected = random.value.copy()
        expected[added["item"].ids] += added["item"].values
        np.testing.assert_allclose(weights.value, expected, atol=1e-6)
        np.testing.assert_array_equal(weights.average, weights.value)


def test_each_device_adds_its_own_first_rows():
    finish(start("tests.training.test_first_rows", JAX_NUM_CPU_DEVICES="4"))


if __name__ == "__main__":
    on_four_devices()
