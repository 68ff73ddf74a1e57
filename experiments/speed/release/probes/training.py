"""This probe times the training loop of `bst_jax.main`, with the gathering of its batches.

Both sides run the same steps. A rate counts the log's rows, and no padding. The rounds leave out
validation, and compiling has a figure of its own.
"""

import math
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import jax

from bst_jax import load_config, load_dataset
from bst_jax.runs.building import build_trainer
from bst_jax.settings import TrainSettings
from bst_jax.training.loop import Loop
from bst_jax.training.monitor import Monitor

_RARE_VALIDATION = {"train.evals_per_epoch": 1, "train.patience": 0, "train.select_by": "auc"}


def figures(config_name: str, keys: dict, rows: int, rounds: int) -> Iterator[tuple]:
    """Trains in rounds of about `rows` rows, of which the first only warms up."""
    config = load_config(config_name, keys | _RARE_VALIDATION)
    dataset = load_dataset(config)
    stream = dataset.stream
    last_step = config.train.num_epochs * stream.steps_per_epoch
    round_steps = min(math.ceil(rows / stream.rows_per_step), last_step // (2 * rounds + 2))

    with tempfile.TemporaryDirectory() as folder, Monitor(None, 0, last_step, 1) as monitor:
        start_time = time.perf_counter()
        loop = Loop(build_trainer(config, dataset), TrainSettings.of(config.train), Path(folder))
        _train(loop, monitor, 1)
        starting_seconds = time.perf_counter() - start_time
        _train(loop, monitor, round_steps)
        yield "Compiling and the first steps", starting_seconds, "s"

        for _ in range(rounds):
            yield "Training", _train(loop, monitor, round_steps) * stream.rows_per_step, "rows/s"
        for _ in range(rounds):
            rate = _gather(loop, 2 * round_steps) * stream.rows_per_step
            yield "Gathering the batches alone", rate, "rows/s"


def _train(loop: Loop, monitor: Monitor, steps: int) -> float:
    """Runs at least this many steps to their end, and returns the steps per second."""
    progress = loop.progress
    first_step = progress.step
    seconds_before = progress.train_seconds
    while progress.step < first_step + steps:
        loop.advance(monitor)

    start_time = time.perf_counter()
    jax.block_until_ready(jax.live_arrays())
    last_wait = time.perf_counter() - start_time
    # This drops the batches that were gathered ahead, so each round pays for all that it uses.
    loop.feed.close()
    return (progress.step - first_step) / (progress.train_seconds - seconds_before + last_wait)


def _gather(loop: Loop, steps: int) -> float:
    """Returns the steps per second that the host could feed to devices that never made it wait."""
    start_time = time.perf_counter()
    step = 0
    while step < steps:
        inputs, _ = loop.feed.next(step, lambda: True)
        step += inputs.steps
    seconds = time.perf_counter() - start_time
    loop.feed.close()
    return step / seconds
