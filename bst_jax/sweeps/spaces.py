"""This module lists the values that an experiment's grid, random search and tuning stage try.

The grid, the random search and the variants (named sets of values) give the settings, which are the
combinations of config values that a sweep reports on. Each setting may then try several tuning
candidates. A trial is one training run.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bst_jax.config.experiments import Experiment
from bst_jax.core.errors import UserError
from bst_jax.data.draws import random_bits

MAX_TRIALS = 10_000


class SweepPoint(NamedTuple):
    """A `SweepPoint` is one combination of a variant, a point of the grid and a random draw."""

    variant: str  # its name, or "" if the experiment has no variants
    values: dict[str, Any]  # by dotted config key


def sweep_points(experiment: Experiment) -> list[SweepPoint]:
    """Returns every combination of the experiment's variants, grid points and random draws."""
    _refuse_too_many_trials(experiment)
    variants = experiment.variants or {"": {}}
    grid = _grid_points(experiment.grid)
    draws = [_random_point(experiment.random, number) for number in range(_num_draws(experiment))]
    if not grid or not draws:
        raise UserError("The experiment has no trials. Give draws above 0, and values to each key.")
    return [
        SweepPoint(name, variants[name] | grid_values | drawn_values)
        for name, grid_values, drawn_values in itertools.product(variants, grid, draws)
    ]


def tuning_points(
    tune: Mapping[str, Sequence], setting_keys: dict[str, Any]
) -> list[dict[str, Any]]:
    """Returns the values of each tuning candidate of one setting.

    Args:
        tune: The values to try for each tuned key. "x2" means twice the setting's own value.
        setting_keys: The setting's config, by dotted key.
    """
    grid = {}
    for key, values in tune.items():
        grid[key] = [_absolute_value(key, value, setting_keys.get(key)) for value in values]
    return _grid_points(grid)


def _absolute_value(key: str, value: Any, setting_value: Any) -> Any:
    """Turns a multiple such as "x2" into a number. Any other value is returned as it is."""
    if isinstance(setting_value, str) or not str(value).startswith("x"):
        return value
    try:
        product = setting_value * float(value[1:])
        # Twelve digits drop the product's rounding error, which would show in the trial's name.
        return type(setting_value)(f"{product:.12g}")
    except (TypeError, ValueError):
        raise UserError(
            f"tune.{key} cannot be {value!r}. Give a value, or a multiple such as x2 of "
            "a number that the base config sets."
        ) from None


def _grid_points(grid: Mapping[str, Sequence]) -> list[dict[str, Any]]:
    """Returns every combination of the keys' values. An empty grid has one, empty, point."""
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def _grid_size(grid: Mapping[str, Sequence]) -> int:
    return math.prod(len(values) for values in grid.values())


def _num_draws(experiment: Experiment) -> int:
    return experiment.draws if experiment.random else 1


def _refuse_too_many_trials(experiment: Experiment) -> None:
    num_variants = max(len(experiment.variants), 1)
    num_settings = num_variants * _grid_size(experiment.grid) * _num_draws(experiment)
    trials_per_setting = len(experiment.seeds) * experiment.periods
    if experiment.tune:
        trials_per_setting += _grid_size(experiment.tune) * len(experiment.tuning_seeds)
    num_trials = num_settings * trials_per_setting
    if num_trials > MAX_TRIALS:
        raise UserError(
            f"The experiment has {num_trials:,} trials, and the limit is {MAX_TRIALS:,}. Give "
            "fewer values in grid or tune, or fewer seeds, periods or draws."
        )


def _random_point(spaces: Mapping[str, tuple], draw_number: int) -> dict[str, Any]:
    return {key: _random_value(key, space, draw_number) for key, space in spaces.items()}


def _random_value(key: str, space: tuple, draw_number: int) -> Any:
    """Returns one draw from a space such as ("log", 1e-4, 1e-2), with three significant digits.

    The value depends only on the key and the draw's number, so more draws keep the earlier ones.
    """
    bits = random_bits(np.array([draw_number]), "search", key)[0]
    quantile = float(bits >> np.uint64(11)) / 2**53  # The top 53 bits make a float in [0, 1).

    kind, *arguments = space
    if kind == "choice" and arguments:
        return arguments[int(quantile * len(arguments))]

    unusable = UserError(
        f"random.{key} cannot be {space}. Give log,LOW,HIGH (above 0), uniform,LOW,HIGH or "
        "choice,A,B,..."
    )
    if kind not in ("log", "uniform"):
        raise unusable
    try:
        bounds = [float(argument) for argument in arguments]
        if kind == "log":
            bounds = [math.log(bound) for bound in bounds]
        low, high = bounds
    except ValueError:
        raise unusable from None

    value = low + quantile * (high - low)
    if kind == "log":
        value = math.exp(value)
    return float(f"{value:.3g}")
