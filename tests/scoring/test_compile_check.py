"""The check that compiles for H100s, tried on the CPU: it notices a table that is written whole."""

import jax
import pytest

from bst_jax import load_config, load_dataset
from bst_jax.families import family_of
from bst_jax.runs.building import build_trainer
from bst_jax.training import compilation, devices, tables
from experiments.h100 import checks, compiling
from tests.helpers import NEXT_ITEM, purchases


@pytest.mark.skipif(jax.device_count() > 1, reason="The shards' sizes are those of one device.")
@pytest.mark.parametrize("copies_tables", [False, True])
def test_it_fails_if_ranking_or_learning_copies_a_table(monkeypatch, copies_tables):
    def read_from_a_copy(table, ids, is_split):
        return table.sort(axis=1).at[ids].get(mode="clip")  # XLA cannot fuse a sort away.

    monkeypatch.setattr(compilation, "_open_caches", [])
    if copies_tables:
        monkeypatch.setattr(tables, "read_rows", read_from_a_copy)
    config = load_config("log.py:next_item", NEXT_ITEM | {"train.large_table_rows": 100})
    trainer = build_trainer(config, load_dataset(config, events=purchases(items=300)))
    arguments = (family_of(config), trainer, devices._mesh())
    learning = compiling.compile_learning(*arguments)
    ranking = compiling.compile_ranking(*arguments, item_count=5000)
    assert {*ranking} == {"item_vectors", "concatenate", "queries", "search", "seen_logits"}

    search = ranking["search"]  # It reads no table, and stands in for the other programs.
    programs = compiling.Programs(search, search, search, learning, ranking)
    faults = checks.find_faults(programs, [trainer.state_shapes.tables["item"].value.size])
    writers = {fault.partition(" writes")[0] for fault in faults if "writes a whole" in fault}
    expected = {"its learning step", "its ranking's item_vectors", "its ranking's queries"}
    assert writers == (expected if copies_tables else set())
