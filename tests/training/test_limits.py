"""Sizes that cannot work are refused at once, with the key to lower."""

import resource

import jax
import pytest

from bst_jax import UserError, load_config, train_and_evaluate
from bst_jax.config.checks import LIMITS
from bst_jax.config.experiments import load_experiment
from bst_jax.sweeps.planning import plan
from bst_jax.training.memory import explain_out_of_memory
from tests.helpers import PLAIN, shop_config


@pytest.mark.parametrize(("key", "limit"), [*LIMITS.items(), ("model.item_dim", 65_536)])
def test_a_limit_is_allowed_and_no_more(key, limit):
    assert load_config("configs/base.py", {key: limit})[key] == limit
    with pytest.raises(UserError, match=f"{key} is .* the limit is {limit:,}"):
        load_config("configs/base.py", {key: limit + 1})


@pytest.mark.parametrize(
    ("sizes", "what"),
    [
        # The other readouts would skip the padding, which is nearly all of these histories.
        ({"data.max_history": 4000, "model.readout": "flatten"}, "A training step"),
        ({"model.item_dim": 65_536}, "The model"),
    ],
)
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="An accelerator reports its own limit.")
def test_what_does_not_fit_in_memory_is_refused_before_training(monkeypatch, tmp_path, sizes, what):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (4 * 10**9, -1))
    with pytest.raises(UserError, match=f"{what}.* there are 4.0.*data.max_history"):
        train_and_evaluate(shop_config(PLAIN | sizes), tmp_path)


@pytest.mark.parametrize(
    "error", [MemoryError(), jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: 51 GB")], ids=repr
)
def test_running_out_of_memory_names_the_keys(error):
    with pytest.raises(UserError, match=r"lower train.batch_size"), explain_out_of_memory():
        raise error


def test_a_sweeps_trials_are_counted_before_they_are_listed(tmp_path):
    values = ",".join(map(str, range(1, 1001)))
    grid = {f"grid.model.{key}": values for key in ("num_blocks", "num_heads", "ffn_dim")}
    with pytest.raises(UserError, match="1,000,000,000 trials"):
        plan(load_experiment("depth", grid | {"seeds": "0"}), tmp_path)
