"""Our side: the loop that `bst_jax.main` runs, from the event store to the updated weights."""

import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from bst_jax import load_config, load_dataset, load_run, train_and_evaluate
from bst_jax.runs.building import build_trainer
from bst_jax.settings import TrainSettings
from bst_jax.training.loop import Loop
from bst_jax.training.monitor import Monitor
from experiments.speed.calls import CALLS
from experiments.speed.workload import CANDIDATES, Work, generated_log, matmul_gflops


def prepare(work: Work, folder: Path) -> tuple:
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


def our_side(work: Work, folder: Path) -> "Training | Ranking":
    if work.call:
        return Calling(work, folder)
    if not work.scoring:
        return Training(work, folder)
    return (Scoring if work.recipe == "paper" else Ranking)(work, folder)


class Ranking:
    """`TrainedModel.rank`, from the ids as text to the sorted table."""

    def __init__(self, work: Work, folder: Path) -> None:
        config, workdir = prepare(work, folder)[0], tempfile.mkdtemp(dir=folder)
        config.train.max_steps, config.train.evaluate_test = 1, False
        config.train.select_by, config.train.ranking_k = "auc", ()
        train_and_evaluate(config, workdir)
        self._work, self._model, self._rng = work, load_run(workdir), np.random.default_rng(0)

    def advance(self) -> float:
        items = self._rng.integers(self._work.items, size=CANDIDATES).tolist()
        user = int(self._rng.integers(self._work.sizes.users))
        return self._model.rank(items, user=user).num_rows

    def wait(self) -> None:
        pass

    def devices(self) -> list[str]:
        return _platforms()

    def facts(self) -> dict[str, float]:
        return {"matmul_gflops": _matmul_gflops()}


class Scoring(Ranking):
    """From the candidates' codes to their scores."""

    def advance(self) -> float:
        run = self._model._saved
        rows = self._rng.choice(run.coder.store.train_rows, CANDIDATES)
        return len(run.scorer.logits(run.coder.batcher.candidates(rows[0], rows)))


class Calling(Ranking):
    def advance(self) -> float:
        return CALLS[self._work.call](self._model, self._work, self._rng)


class _WithoutValidation(Loop):
    """The timeline model ends an epoch within the benchmark, and the peer never validates."""

    def _evaluate(self, monitor: Monitor) -> None:
        pass


class Training:
    def __init__(self, work: Work, folder: Path) -> None:
        config, dataset = prepare(work, folder)
        workdir, self._rows = Path(tempfile.mkdtemp(dir=folder)), dataset.stream.rows_per_step
        started = time.perf_counter()
        self._loop = _WithoutValidation(
            build_trainer(config, dataset), TrainSettings.of(config.train), workdir
        )
        self._starting_seconds = time.perf_counter() - started
        self._monitor = Monitor(workdir, 0, 10**9, self._rows)

    def advance(self) -> float:
        """Does a little work, and returns the number of examples."""
        before = self._loop.progress.step
        self._loop.advance(self._monitor)
        return (self._loop.progress.step - before) * self._rows

    def wait(self) -> None:
        self._loop.read_outcomes(self._monitor)
        self._loop.feed.close()  # So that no round starts with batches that it did not gather.

    def devices(self) -> list[str]:
        return _platforms()

    def facts(self) -> dict[str, float]:
        self._monitor.__exit__(None, None, None)
        started = time.perf_counter()
        self._loop.save()
        return {
            "starting_seconds": self._starting_seconds,
            "checkpoint_seconds": time.perf_counter() - started,
            "matmul_gflops": _matmul_gflops(),
        }


def _platforms() -> list[str]:
    return [device.platform for device in jax.local_devices()]


def _matmul_gflops() -> float:
    square, multiply = jnp.ones((2048, 2048)), jax.jit(jnp.matmul)
    return matmul_gflops(lambda: multiply(square, square).block_until_ready())
