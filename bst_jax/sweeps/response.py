"""A setting's response time: from one user's events to the scores of 1,000 candidates."""

import statistics
import timeit

import jax
import numpy as np
from ml_collections import ConfigDict

from bst_jax import files
from bst_jax.data.prepare import prepare_store
from bst_jax.serving.scoring import logits_of
from bst_jax.sweeps.trials import Setting
from bst_jax.training.trainer import Trainer

CANDIDATES = 1000
CALLS = 21


def time_missing(settings: list[Setting]) -> None:
    for setting in settings:
        if not setting.timing_file.exists():
            setting.timing_file.parent.mkdir(exist_ok=True)
            milliseconds = _response_ms(setting.trials[0].config)
            files.write_json(setting.timing_file, {"response_ms": round(milliseconds, 2)})


def _response_ms(config: ConfigDict) -> float:
    trainer = Trainer(config, prepare_store(config.data))
    # The time depends on the weights' shapes, not on their values.
    shapes = trainer.state_shapes().params()
    params = jax.device_put(jax.tree.map(lambda s: np.full(s.shape, 0.01, s.dtype), shapes))
    rows = np.random.default_rng(0).choice(trainer.batcher.store["train_rows"], CANDIDATES)

    def respond() -> None:
        logits_of(trainer.steps.spec, params, trainer.batcher.candidates(rows[0], rows))

    respond()
    return 1000 * statistics.median(timeit.repeat(respond, number=1, repeat=CALLS))
