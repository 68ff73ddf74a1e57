"""This module is our side of the benchmark: it does a `Work` with bst_jax.

Each class is a `Runner` (see workload.py). Training is timed in the loop that `bst_jax.main` runs,
so it includes everything from reading the event store to updating the weights.
"""

import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from bst_jax import Dataset, load_config, load_dataset, load_run, train_and_evaluate
from bst_jax.runs.building import build_trainer
from bst_jax.settings import TrainSettings
from bst_jax.training.loop import Loop
from bst_jax.training.monitor import Monitor
from experiments.speed.calls import CALLS
from experiments.speed.workload import (
    CANDIDATES,
    MATMUL_SIZE,
    Runner,
    Work,
    generated_log,
    matmul_gflops,
)


def prepare(work: Work, folder: Path) -> tuple[ConfigDict, Dataset]:
    """Returns the work's config and data set. The log and its store are cached in `folder`."""
    overrides = {
        "data.path": str(generated_log(folder, work.items, work.sizes.users)),
        "data.cache_dir": str(folder),
        "data.max_history": work.history,
        "model.num_blocks": work.blocks,
        "model.user_dim": work.sizes.user,
        "model.dtype": work.dtype,
        "train.num_epochs": 1000,
        "train.refit": False,
    }
    if work.recipe == "timeline":
        overrides["data.live_counts"] = work.live_counts
    if work.recipe == "paper":
        overrides["train.batch_size"] = work.batch_size
    config = load_config(f"configs/log.py:{work.recipe}", overrides)
    return config, load_dataset(config)


def our_side(work: Work, folder: Path) -> Runner:
    """Returns the runner that does this work."""
    if work.call:
        return Calling(work, folder)
    if not work.scoring:
        return Training(work, folder)
    if work.recipe == "paper":
        return Scoring(work, folder)
    return Ranking(work, folder)


class Ranking:
    """`Ranking` times `TrainedModel.rank`, from the candidates' ids to the sorted table."""

    def __init__(self, work: Work, folder: Path) -> None:
        """Trains a model for one step and loads it. Its speed does not depend on its weights."""
        config, _ = prepare(work, folder)
        config.train.max_steps = 1
        config.train.evaluate_test = False
        config.train.select_by = "auc"
        config.train.ranking_k = ()
        workdir = tempfile.mkdtemp(dir=folder)
        train_and_evaluate(config, workdir)

        self._work = work
        self._model = load_run(workdir)
        self._rng = np.random.default_rng(0)

    def advance(self) -> int:
        """Ranks random candidates for a random user, and returns their number."""
        items = self._rng.integers(self._work.items, size=CANDIDATES).tolist()
        user = int(self._rng.integers(self._work.sizes.users))
        return self._model.rank(items, user=user).num_rows

    def wait(self) -> None:
        """Does nothing, since a call has finished when it returns."""

    def devices(self) -> list[str]:
        """Returns the platform of each device."""
        return _platforms()

    def facts(self) -> dict[str, float]:
        """Returns the machine's rate of matrix products."""
        return {"matmul_gflops": _matmul_gflops()}


class Scoring(Ranking):
    """`Scoring` times only the way from integer-coded candidates to scores, as the peer does."""

    def advance(self) -> int:
        """Scores the items of random rows against one history, and returns their number."""
        run = self._model._saved
        rows = self._rng.choice(run.coder.store.train_rows, CANDIDATES)
        batch = run.coder.batcher.candidates(rows[0], rows)
        return len(run.scorer.logits(batch))


class Calling(Ranking):
    """`Calling` times the function of calls.py that `Work.call` names."""

    def advance(self) -> int:
        """Makes the call once, and returns the number of users that it served."""
        return CALLS[self._work.call](self._model, self._work, self._rng)


class _LoopWithoutValidation(Loop):
    """This loop never validates, because the peer does not.

    The timeline model ends an epoch within the benchmark, and would otherwise validate then.
    """

    def _validate(self, monitor: Monitor) -> None:
        pass


class Training:
    """`Training` times the training loop, with the gathering of its batches."""

    def __init__(self, work: Work, folder: Path) -> None:
        config, dataset = prepare(work, folder)
        workdir = Path(tempfile.mkdtemp(dir=folder))
        self._rows_per_step = dataset.stream.rows_per_step

        start_time = time.perf_counter()
        trainer = build_trainer(config, dataset)
        self._loop = _LoopWithoutValidation(trainer, TrainSettings.of(config.train), workdir)
        self._starting_seconds = time.perf_counter() - start_time
        self._monitor = Monitor(workdir, 0, 10**9, self._rows_per_step)

    def advance(self) -> float:
        """Sends a few steps to the devices, and returns the number of their examples."""
        first_step = self._loop.progress.step
        self._loop.advance(self._monitor)
        return (self._loop.progress.step - first_step) * self._rows_per_step

    def wait(self) -> None:
        """Waits until the devices have finished every step."""
        self._loop.collect_results(self._monitor)
        # This drops the batches that were gathered ahead, so each round pays for all that it uses.
        self._loop.feed.close()

    def devices(self) -> list[str]:
        """Returns the platform of each device."""
        return _platforms()

    def facts(self) -> dict[str, float]:
        """Ends the training, and returns the times of its start and of one checkpoint."""
        self._monitor.__exit__(None, None, None)
        start_time = time.perf_counter()
        self._loop.save()
        return {
            "starting_seconds": self._starting_seconds,
            "checkpoint_seconds": time.perf_counter() - start_time,
            "matmul_gflops": _matmul_gflops(),
        }


def _platforms() -> list[str]:
    return [device.platform for device in jax.local_devices()]


def _matmul_gflops() -> float:
    square = jnp.ones((MATMUL_SIZE, MATMUL_SIZE))
    multiply = jax.jit(jnp.matmul)
    return matmul_gflops(lambda: multiply(square, square).block_until_ready())
