import re

import pytest

from bst_jax.config.defaults import default_config
from bst_jax.config.files import load_config
from bst_jax.config.overrides import flatten
from bst_jax.core.errors import UserError
from tests.helpers import (
    ADDITIONS,
    ROOT,
    shop_config,
    trainer_of,
)


@pytest.mark.parametrize("name", [path.name for path in (ROOT / "configs").glob("*.py")])
def test_every_shipped_config_has_each_recipe(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_config(f"configs/{name}").train.optimizer == "adam"
    paper = load_config(f"configs/{name}:paper")
    assert (paper.model.num_heads, paper.model.mlp_dims) == (8, (1024, 512, 256))
    assert (paper.train.optimizer, paper.train.table_update) == ("adagrad", "touched")
    default, best = (flatten(load_config(f"configs/{name}{recipe}")) for recipe in ("", ":best"))
    assert all(best[key] > default[key] for key in ADDITIONS)


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("model.mlp_dims", "(64, 32)", (64, 32)),
        ("model.mlp_dims", "64,32", (64, 32)),
        ("model.mlp_dims", "[64]", (64,)),
        ("data.features.item", "price:numeric, shop", ("price:numeric", "shop")),
        ("data.label.positive_values", "007", ("007",)),
        ("train.evaluate_test", "False", False),
        ("train.learning_rate", "1", 1.0),
        ("data.label.threshold", "3.5", 3.5),
        ("data.columns.user", "007", "007"),
        ("model.options.width", "64", 64),
        ("model.options.rate", "1e-3", 0.001),
        ("model.options.gated", "false", False),
        ("model.options.cell.kind", "lstm", "lstm"),
        ("model.options.code", "'64'", "64"),
        ("model.options.dims", "[8, 4]", (8, 4)),
    ],
)
def test_overrides_take_the_keys_type(key, text, value):
    assert flatten(load_config("base.py", {key: text}))[key] == value


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            {"model.num_block": 2},
            "Unknown config key model.num_block. Did you mean model.num_blocks",
        ),
        ({"model.num_blocks": "two"}, "model.num_blocks cannot be 'two'"),
        ({"model.num_blocks": 0}, "model.num_blocks is 0"),
        ({"model.num_heads": 5}, "model.num_heads is 5, which does not divide .* 12"),
        ({"model.name": "lstm"}, "model.name cannot be 'lstm'. Use one of: bst"),
        ({"model.readout": "max"}, "model.readout cannot be 'max'"),
        ({"model.dropout_rate": 1}, "model.dropout_rate is 1"),
        ({"data.split.test_fraction": 0.95}, "no rows for training"),
        ({"data.features.user": "age:number"}, "data.features.user has 'age:number'"),
        ({"data.features.crosses": "age*height"}, "data.features.crosses has"),
    ],
)
def test_bad_settings_name_their_key(overrides, message):
    with pytest.raises(UserError, match=message):
        config = shop_config(overrides)
        trainer_of(config)


def test_an_override_moves_the_keys_that_refer_to_it(tmp_path):
    (tmp_path / "tied.py").write_text(
        "from bst_jax import default_config\n"
        "def get_config():\n"
        "    config = default_config()\n"
        "    config.model.category_dim = config.model.get_ref('item_dim') // 2\n"
        "    return config\n"
    )
    for overrides, width in (
        ({}, 8),
        ({"model.item_dim": "64"}, 32),
        ({"model.category_dim": 3}, 3),
    ):
        assert load_config(str(tmp_path / "tied.py"), overrides).model.category_dim == width


def test_a_frozen_config_takes_overrides(tmp_path):
    (tmp_path / "frozen.py").write_text(
        "from ml_collections import FrozenConfigDict\n"
        "def get_config():\n"
        "    return FrozenConfigDict({'model': {'num_blocks': 2}})\n"
    )
    assert load_config(str(tmp_path / "frozen.py"), {"model.num_blocks": "3"}).model.num_blocks == 3


def test_unknown_files_and_recipes_are_named():
    with pytest.raises(UserError, match="Unknown recipe 'fast'"):
        load_config("configs/base.py:fast")
    with pytest.raises(UserError, match=r"No config file nope.py.*configs/base.py"):
        load_config("nope.py")


def test_the_docs_explain_every_key():
    documented = set(re.findall(r"`([\w.]+)`", (ROOT / "docs" / "config.md").read_text()))
    assert set(flatten(default_config())) <= documented
