"""An experiment's keys, and their overrides. docs/sweeps.md explains them."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from bst_jax.config.files import load_file
from bst_jax.config.overrides import override, parse_list
from bst_jax.errors import UserError

_OWN_KEYS = ("base", "seeds", "draws", "compare", "reference")
_QUICK = {"data.shop.users": 500, "data.max_history": 8, "train.num_epochs": 3}


def default_experiment(form: str = "") -> ConfigDict:
    """The `quick` form trains briefly on a small simulated shop."""
    if form not in ("", "quick"):
        raise UserError(
            f"Unknown form {form!r} after the experiment's name. Use :quick, or none. "
            "A recipe goes after the base config, as in --config.base=configs/base.py:paper."
        )
    experiment = ConfigDict(convert_dict=False)  # Its dictionaries have dotted keys.
    experiment.title = "Sweep"
    experiment.base = "configs/base.py"
    experiment.seeds = (0, 1, 2)
    experiment.fixed = dict(_QUICK) if form else {}
    experiment.variants = {}
    experiment.grid = {}
    experiment.random = {}
    experiment.draws = 16
    experiment.compare = ""
    experiment.reference = ""
    experiment.claim = ""
    experiment.paper_auc = {}
    experiment.paper_ms = {}
    return experiment.lock()


def load_experiment(name: str, overrides: Mapping[str, Any]) -> ConfigDict:
    """A key that is not the experiment's own is set in every run, and no longer varies."""
    experiment = default_experiment()
    for key, value in load_file(name, "experiments").items():
        if key not in experiment:
            raise UserError(f"{name} is no experiment: it has the key {key}. See docs/sweeps.md.")
        experiment[key] = value
    for key, values in (experiment.grid | experiment.random).items():
        if not isinstance(values, tuple | list | range):
            raise UserError(f"{name} gives {key} the values {values!r}. Give a list, as in (4,).")
    claimed = experiment.compare, experiment.reference
    for key, value in overrides.items():
        kind, _, varied = key.partition(".")
        if key in _OWN_KEYS or key == "seed":
            override(experiment, "seeds" if key == "seed" else key, value)
        elif kind in ("grid", "random"):
            _vary(experiment, kind, varied, value)
        elif key in experiment.grid:
            experiment.grid[key] = (value,)
        else:
            experiment.random.pop(key, None)
            experiment.fixed[key] = value
    if (experiment.compare, experiment.reference) != claimed:
        experiment.claim = ""  # It was about another reference.
    if "reference" not in overrides and experiment.compare:
        _keep_reference_if_present(experiment)
    _check(experiment, name, overrides)
    return experiment


def _keep_reference_if_present(experiment: ConfigDict) -> None:
    """A grid from the command line may lack the file's reference. Its first group then serves."""
    key = experiment.compare.rpartition(".")[2]
    groups = [f"{key}={value}" for value in experiment.grid.get(experiment.compare, ())]
    if experiment.reference and experiment.reference not in groups:
        experiment.reference = experiment.claim = ""


def _check(experiment: ConfigDict, name: str, overrides: Mapping[str, Any]) -> None:
    if experiment.compare and (experiment.compare not in experiment.grid or experiment.variants):
        raise UserError(
            f"compare is {experiment.compare}. Name a key of the grid, or use variants."
        )
    for key in (*experiment.grid, *experiment.random, *overrides):
        if any(key in variant for variant in experiment.variants.values()):
            raise UserError(f"{key} tells this experiment's variants apart. Edit a copy of {name}.")


def _vary(experiment: ConfigDict, kind: str, key: str, values: Any) -> None:
    try:
        values = parse_list(values) if isinstance(values, str) else tuple(values)
    except (ValueError, SyntaxError):
        raise UserError(f"{kind}.{key} cannot be {values!r}. Give a list such as 1,2,3.") from None
    if not values:
        raise UserError(f"{kind}.{key} has no values. Give a list such as 1,2,3.")
    experiment["random" if kind == "grid" else "grid"].pop(key, None)
    experiment[kind][key] = values
