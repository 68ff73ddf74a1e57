"""Our side: the loop that `bst_jax.main` runs, from the event store to the updated weights."""

import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from bst_jax import load_config, load_dataset
from bst_jax.build.trainer import build_trainer
from bst_jax.serving.scoring import Scorer
from bst_jax.settings import TrainSettings
from bst_jax.training import devices
from bst_jax.training.loop import Loop
from bst_jax.training.monitor import Monitor
from experiments.speed.workload import CANDIDATES, Work, generated_log, matmul_gflops


def prepare(work: Work, folder: Path) -> tuple:
    overrides = {
        "data.path": str(generated_log(folder, work.items)),
        "data.cache_dir": str(folder),
        "model.num_blocks": work.blocks,
        "model.dtype": work.dtype,
        "train.batch_size": work.batch_size,
        "train.num_epochs": 1000,
    }
    config = load_config("configs/log.py:paper", overrides)
    return config, load_dataset(config)


class Ours:
    def __init__(self, work: Work, folder: Path) -> None:
        config, dataset = prepare(work, folder)
        self._work, self._trainer = work, build_trainer(config, dataset)
        workdir = Path(tempfile.mkdtemp(dir=folder))
        self._loop = Loop(self._trainer, TrainSettings.of(config.train), workdir)
        self._monitor = Monitor(workdir, 0, 10**9, work.batch_size)
        if work.scoring:
            params = jax.device_put(jax.tree.map(devices.first_copy, self._loop.best_params))
            self._scorer = Scorer(self._trainer.model, params)
        self._rng = np.random.default_rng(0)

    def advance(self) -> int:
        """Does a little work, and returns the number of examples."""
        if self._work.scoring:
            rows = self._rng.integers(len(self._trainer.dataset.splits["train"]), size=CANDIDATES)
            batch = self._trainer.dataset.batcher.candidates(rows[0], rows)
            return len(self._scorer.logits(batch))
        before = self._loop.progress.step
        self._loop.advance(self._monitor)
        return (self._loop.progress.step - before) * self._work.batch_size

    def wait(self) -> None:
        self._loop.read_outcomes(self._monitor)

    def facts(self) -> dict[str, float]:
        self._monitor.__exit__(None, None, None)
        started = time.perf_counter()
        self._loop.save()
        saving = {} if self._work.scoring else {"checkpoint_seconds": time.perf_counter() - started}
        square, multiply = jnp.ones((2048, 2048)), jax.jit(jnp.matmul)
        rate = matmul_gflops(lambda: multiply(square, square).block_until_ready())
        return saving | {"matmul_gflops": rate}
