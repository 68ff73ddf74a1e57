"""The values that an experiment's grid, random search and tuning stage try."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bst_jax.config.experiments import Experiment
from bst_jax.core.errors import UserError
from bst_jax.data.draws import random_bits

MAX_TRIALS = 10_000


def _refuse_too_many_trials(experiment: Experiment) -> None:
    settings = math.prod(map(len, experiment.grid.values())) * max(len(experiment.variants), 1)
    settings *= experiment.draws if experiment.random else 1
    tuning = math.prod(map(len, experiment.tune.values())) * len(experiment.tuning_seeds)
    final = len(experiment.seeds) * experiment.periods
    count = settings * (final + tuning if experiment.tune else final)
    if count > MAX_TRIALS:
        raise UserError(
            f"The experiment has {count:,} trials, and the limit is {MAX_TRIALS:,}. Give fewer "
            "values in grid or tune, or fewer seeds, periods or draws."
        )


def grid_points(grid: Mapping[str, Sequence]) -> list[dict[str, Any]]:
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]


def tuning_points(tune: Mapping[str, Sequence], own: dict[str, Any]) -> list[dict[str, Any]]:
    """The grid of candidates, in which "x2" means twice the setting's own value."""

    def absolute(key: str, value: Any) -> Any:
        base: Any = own.get(key)
        if isinstance(base, str) or not str(value).startswith("x"):
            return value
        try:
            return type(base)(f"{base * float(value[1:]):.12g}")
        except (TypeError, ValueError):
            raise UserError(
                f"tune.{key} cannot be {value!r}. Give a value, or a multiple such as x2 of "
                "a number that the base config sets."
            ) from None

    return grid_points({key: [absolute(key, v) for v in values] for key, values in tune.items()})


def choices(experiment: Experiment) -> list[tuple[str, dict[str, Any]]]:
    """variants × grid × random draws, each with its variant's name."""
    _refuse_too_many_trials(experiment)
    grid = grid_points(experiment.grid)
    draws = [
        {key: _draw(key, space, number) for key, space in experiment.random.items()}
        for number in range(experiment.draws if experiment.random else 1)
    ]
    if not grid or not draws:
        raise UserError("The experiment has no trials. Give draws above 0, and values to each key.")
    return [
        (name, variant | point | drawn)
        for name, variant in (experiment.variants or {"": {}}).items()
        for point, drawn in itertools.product(grid, draws)
    ]


def _draw(key: str, space: tuple, number: int) -> Any:
    """A random value that depends on the key and its number, so more draws keep earlier ones."""
    share = float(random_bits(np.array([number]), "search", key)[0] >> np.uint64(11)) / 2**53
    kind, *values = space
    if kind == "choice" and values:
        return values[int(share * len(values))]
    try:
        scale, unscale = {"log": (math.log, math.exp), "uniform": (float, float)}[kind]
        low, high = (scale(float(value)) for value in values)  # type: ignore[operator]
    except (KeyError, ValueError):
        raise UserError(
            f"random.{key} cannot be {space}. Give log,LOW,HIGH (above 0), uniform,LOW,HIGH or "
            "choice,A,B,..."
        ) from None
    return float(f"{unscale(low + share * (high - low)):.3g}")  # type: ignore[operator]
