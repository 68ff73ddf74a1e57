"""An experiment's keys, and their overrides. docs/sweeps.md explains them."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from ml_collections import ConfigDict

from bst_jax.config.files import load_config, load_file, split_name
from bst_jax.config.overrides import override, parse_list
from bst_jax.core.errors import UserError
from bst_jax.evaluation.metrics import check_metric

_OWN_KEYS = """
    base seeds tuning_seeds periods draws skip compare reference equivalence_margin metric
""".split()  # noqa: SIM905
_SPACES = ("grid", "random", "tune")
_QUICK = {"data.shop.users": 500, "data.max_history": 8, "train.num_epochs": 3}
_TUNE: dict[str, tuple] = {
    "train.learning_rate": ("x0.5", "x1", "x2"),
    "train.table_l2": (0.0, 1e-4, 1e-3, 1e-2),
}


@dataclass(frozen=True)
class Experiment:
    """An experiment after its overrides and checks. Its dictionaries go by dotted run keys."""

    title: str = "Sweep"
    base: str = "configs/base.py"
    seeds: tuple[int, ...] = (0, 1, 2)
    periods: int = 1
    tune: dict[str, tuple] = field(default_factory=dict)
    tuning_seeds: tuple[int, ...] = (1000,)
    fixed: dict[str, Any] = field(default_factory=dict)
    variants: dict[str, dict[str, Any]] = field(default_factory=dict)
    skip: tuple[str, ...] = ()
    grid: dict[str, tuple] = field(default_factory=dict)
    random: dict[str, tuple] = field(default_factory=dict)
    draws: int = 16
    compare: str = ""
    reference: str = ""
    metric: str = ""
    equivalence_margin: float = 0.002
    claim: str = ""
    paper_auc: dict[str, float] = field(default_factory=dict)
    paper_ms: dict[str, float] = field(default_factory=dict)


_FORMS = {
    "": Experiment(),
    "quick": Experiment(fixed=_QUICK),
    "tuned": Experiment(seeds=(0, 1, 2, 3, 4), tune=_TUNE),
}


def default_experiment(form: str = "") -> ConfigDict:
    """The `quick` form trains briefly on a small simulated shop.

    The `tuned` form tunes each setting's learning rate and L2, and runs the winner on five seeds.
    """
    if form not in _FORMS:
        raise UserError(
            f"Unknown form {form!r} after the experiment's name. Use :quick, :tuned, or none. "
            "A recipe goes after the base config, as in --config.base=configs/base.py:paper."
        )
    return ConfigDict(asdict(_FORMS[form]), convert_dict=False).lock()  # Its keys are dotted.


def load_experiment(name: str, overrides: Mapping[str, Any]) -> Experiment:
    """Loads `FILE.py[:FORM]`. Overriding a run's key fixes it in every trial."""
    experiment = default_experiment()
    for key, value in load_file(name, "experiments").items():
        if key not in experiment:
            raise UserError(f"{name} is no experiment: it has the key {key}. See docs/sweeps.md.")
        experiment[key] = value
    for key in (*experiment.fixed, *experiment.grid, *experiment.random):
        experiment.tune.pop(key, None)
    for key, values in (experiment.grid | experiment.random | experiment.tune).items():
        if not isinstance(values, tuple | list | range):
            raise UserError(f"{name} gives {key} the values {values!r}. Give a list, as in (4,).")
    claimed = experiment.compare, experiment.reference
    for key, value in overrides.items():
        kind, _, varied = key.partition(".")
        if key in _OWN_KEYS or key == "seed":
            override(experiment, "seeds" if key == "seed" else key, value)
        elif kind in _SPACES:
            _vary(experiment, kind, varied, value)
        elif key in experiment.grid:
            experiment.grid[key] = (value,)
        else:
            experiment.random.pop(key, None)
            experiment.tune.pop(key, None)
            experiment.fixed[key] = value
    if (experiment.compare, experiment.reference) != claimed:
        experiment.claim = ""  # It was about another reference.
    if "reference" not in overrides and experiment.compare:
        _keep_reference_if_present(experiment)
    _check(experiment, name, overrides)
    experiment.variants = {k: v for k, v in experiment.variants.items() if k not in experiment.skip}
    own = experiment.metric  # A trial measures a user's own metric only if it selects by it.
    if ":" in own and experiment.fixed.setdefault("train.select_by", own) != own:
        raise UserError(f"metric is your own {own}, so train.select_by must be that too.")
    train = trial_config(experiment.base, experiment.fixed).train
    experiment.metric = experiment.metric or train.select_by
    check_metric("metric", experiment.metric, train.ranking_k)
    return Experiment(**experiment)


def trial_config(base: str, values: Mapping[str, Any]) -> ConfigDict:
    """The base config with these run keys. The key `recipe` replaces the base's recipe."""
    keys = dict(values)
    if "recipe" in keys:
        recipe = keys.pop("recipe")
        base = f"{split_name(base)[0]}:{'' if recipe == 'default' else recipe}"
    return load_config(base, keys)


def _keep_reference_if_present(experiment: ConfigDict) -> None:
    """Drops the reference if a grid from the command line lacks it, so the first group is used."""
    key = experiment.compare.rpartition(".")[2]
    groups = [f"{key}={value}" for value in experiment.grid.get(experiment.compare, ())]
    if experiment.reference and experiment.reference not in groups:
        experiment.reference = experiment.claim = ""


def _check(experiment: ConfigDict, name: str, overrides: Mapping[str, Any]) -> None:
    if experiment.compare and (experiment.compare not in experiment.grid or experiment.variants):
        raise UserError(
            f"compare is {experiment.compare}. Name a key of the grid, or use variants."
        )
    if experiment.skip and not set(experiment.skip) < set(experiment.variants):
        raise UserError(
            f"skip is {experiment.skip}. Name some, but not all, of the variants: "
            f"{'; '.join(experiment.variants) or 'this experiment has none'}."
        )
    if not experiment.seeds:
        raise UserError("seeds is empty. Give a list such as 0,1,2.")
    if experiment.periods < 1:
        raise UserError(f"periods is {experiment.periods}. Give 1 or more.")
    if not experiment.equivalence_margin >= 0:
        raise UserError("equivalence_margin must be a difference of at least 0, such as 0.002.")
    tuning_seeds = set(experiment.tuning_seeds)
    if experiment.tune and (not tuning_seeds or tuning_seeds & set(experiment.seeds)):
        raise UserError("tuning_seeds needs one or more seeds that are not among `seeds`.")
    for key in (*experiment.grid, *experiment.random, *experiment.tune, *overrides):
        if any(key in variant for variant in experiment.variants.values()):
            raise UserError(f"{key} tells this experiment's variants apart. Edit a copy of {name}.")


def _vary(experiment: ConfigDict, kind: str, key: str, values: Any) -> None:
    try:
        values = parse_list(values) if isinstance(values, str) else tuple(values)
    except (ValueError, SyntaxError):
        raise UserError(f"{kind}.{key} cannot be {values!r}. Give a list such as 1,2,3.") from None
    if not values:
        raise UserError(f"{kind}.{key} has no values. Give a list such as 1,2,3.")
    for other in (other for other in _SPACES if other != kind):
        experiment[other].pop(key, None)
    experiment[kind][key] = values
