"""Our side of a race to a validation metric. Compiling counts; validating does not."""

import os
import tempfile
import time
from pathlib import Path

import jax
from ml_collections import ConfigDict

from bst_jax import load_dataset
from bst_jax.runs.building import build_ranking, build_trainer
from bst_jax.settings import TrainSettings
from bst_jax.training.loop import Loop
from bst_jax.training.monitor import Monitor

Curve = list[tuple[float, float]]  # seconds of training, and the validation metric


def use_the_cpu() -> None:
    """Keeps both sides off any accelerator, which they would not use alike. Call it first."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    jax.config.update("jax_platforms", "cpu")


def our_curve(config: ConfigDict, goal: float) -> Curve:
    """Trains as `bst_jax.main` does, until the goal is reached or the run ends."""
    dataset, started = load_dataset(config), time.perf_counter()
    trainer, train = build_trainer(config, dataset), TrainSettings.of(config.train)
    steps, curve = train.num_epochs * trainer.dataset.stream.steps_per_epoch, Curve()
    with tempfile.TemporaryDirectory() as folder, Monitor(None, 0, steps, 1) as monitor:
        loop = Loop(trainer, train, Path(folder), build_ranking(config, trainer).selected)
        progress = loop.progress
        progress.train_seconds = time.perf_counter() - started
        while progress.step < steps and not (curve and curve[-1][1] >= goal):
            loop.advance(monitor)
            if len(progress.evaluations) > len(curve):
                curve.append((progress.train_seconds, progress.evaluations[-1][train.select_by]))
    return curve


def report(config: ConfigDict, peer: Curve) -> None:
    seconds, goal = max(peer, key=lambda point: point[1])
    print(f"The peer's best {config.train.select_by} is {goal:.4f}, after {seconds:.1f} s.")
    own_seconds, reached = (curve := our_curve(config, goal))[-1]
    print("Ours:", ", ".join(f"{value:.4f} at {at:.1f} s" for at, value in curve))
    if reached >= goal:
        print(f"We reach it {seconds / own_seconds:.1f} times sooner.")
