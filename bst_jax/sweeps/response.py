"""A setting's response time: from one user's events to the scores of 1,000 candidates."""

import statistics
import timeit

import jax
import numpy as np
from ml_collections import ConfigDict

from bst_jax import files
from bst_jax.build.data import load_dataset
from bst_jax.build.trainer import build_trainer
from bst_jax.scoring import Scorer
from bst_jax.sweeps.trials import Setting

CANDIDATES = 1000
CALLS = 21


def time_missing(settings: list[Setting]) -> None:
    for setting in settings:
        if not setting.timing_file.exists():
            setting.timing_file.parent.mkdir(exist_ok=True)
            milliseconds = response_ms(setting.trials[0].config)
            files.write_json(setting.timing_file, {"response_ms": round(milliseconds, 2)})


def response_ms(config: ConfigDict) -> float:
    dataset = load_dataset(config)
    trainer, batcher = build_trainer(config, dataset), dataset.batcher
    # The time depends on the weights' shapes, not on their values.
    shapes = trainer.state_shapes.params()
    params = jax.device_put(jax.tree.map(lambda s: np.full(s.shape, 0.01, s.dtype), shapes))
    rows = np.random.default_rng(0).choice(dataset.store["train_rows"], CANDIDATES)
    scorer = Scorer(trainer.model, params)

    def respond() -> None:
        scorer.logits(batcher.candidates(rows[0], rows))

    respond()
    return 1000 * statistics.median(timeit.repeat(respond, number=1, repeat=CALLS))
