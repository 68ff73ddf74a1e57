"""This module is our side of a race against a peer, which is another library's model.

The peer trains first, and its best validation metric becomes the goal. Our model then trains until
it reaches that goal. Our time includes compiling, and neither side's includes validating.
race_bst.py and race_sasrec.py each run one peer. race_trees.py times whole commands instead.
"""

import os
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import jax
from ml_collections import ConfigDict

from bst_jax import load_dataset
from bst_jax.evaluation.metrics import resolve_auto
from bst_jax.runs.building import build_trainer
from bst_jax.runs.ranking import build_ranking
from bst_jax.settings import TrainSettings
from bst_jax.training.loop import Loop
from bst_jax.training.monitor import Monitor


class Point(NamedTuple):
    """A `Point` is one validation of a side."""

    seconds: float  # of training so far
    value: float  # of the validation metric


Curve = list[Point]


def best_point(curve: Curve) -> Point:
    """Returns the earliest point with the highest value."""
    return max(curve, key=lambda point: point.value)


def use_the_cpu() -> None:
    """Keeps both sides off any accelerator, which they would not use alike. Call it first."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    jax.config.update("jax_platforms", "cpu")


def metric_name(config: ConfigDict) -> str:
    """Returns the metric that the run selects by. No race is on a log of requests."""
    return resolve_auto(config.train.select_by, {})


def our_curve(config: ConfigDict, goal: float) -> Curve:
    """Trains as `bst_jax.main` does, until the goal is reached or the run ends."""
    dataset = load_dataset(config)
    metric = metric_name(config)
    start_time = time.perf_counter()
    trainer = build_trainer(config, dataset)
    settings = TrainSettings.of(config.train)
    max_steps = settings.num_epochs * trainer.dataset.stream.steps_per_epoch

    curve: Curve = []
    with tempfile.TemporaryDirectory() as folder, Monitor(None, 0, max_steps, 1) as monitor:
        loop = Loop(
            trainer, settings, Path(folder), build_ranking(config, trainer).selection_metrics
        )
        progress = loop.progress
        progress.train_seconds = time.perf_counter() - start_time  # The start counts as training.
        while progress.step < max_steps:
            loop.advance(monitor)
            has_validated = len(progress.evaluations) > len(curve)
            if has_validated:
                curve.append(Point(progress.train_seconds, progress.evaluations[-1][metric]))
                if curve[-1].value >= goal:
                    break
    return curve


def race_against(config: ConfigDict, peer_curve: Curve) -> None:
    """Trains our model toward the peer's best value, and prints how much sooner it gets there."""
    goal = best_point(peer_curve)
    print(f"The peer's best {metric_name(config)} is {goal.value:.4f}, after {goal.seconds:.1f} s.")
    curve = our_curve(config, goal.value)
    print("Ours:", ", ".join(f"{point.value:.4f} at {point.seconds:.1f} s" for point in curve))
    last = curve[-1]
    if last.value >= goal.value:
        print(f"We reach it {goal.seconds / last.seconds:.1f} times sooner.")
