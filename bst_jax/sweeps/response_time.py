"""This module measures what a setting costs to serve: its model's time to answer one request.

A setting is one combination of the swept config values. A sweep's report plots each setting's
metric against this response time.
"""

import operator
import statistics
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from ml_collections import ConfigDict

from bst_jax.core import files
from bst_jax.core.threads import THREADS
from bst_jax.families import family_of
from bst_jax.runs.building import build_trainer, load_dataset
from bst_jax.sweeps.trials import Setting

CANDIDATES = 1000  # in the timed request
CALLS = 21  # The response time is the median of this many calls.


def time_responses(settings: list[Setting]) -> None:
    """Measures the response time of each setting that has none yet, and writes its timing file."""
    untimed = [setting for setting in settings if not setting.timing_file.exists()]
    # A few settings compile side by side. They are timed only once all of them have compiled.
    for start in range(0, len(untimed), THREADS):
        group = untimed[start : start + THREADS]
        responders = [_responder(setting.trials[0].config) for setting in group]
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(operator.call, responders))
        for setting, respond in zip(group, responders, strict=True):
            setting.timing_file.parent.mkdir(exist_ok=True)
            files.write_json(setting.timing_file, {"response_ms": round(_median_ms(respond), 2)})


def response_ms(config: ConfigDict) -> float:
    """Returns the milliseconds that the config's network takes to score one user's candidates."""
    respond = _responder(config)
    respond()  # The first call compiles.
    return _median_ms(respond)


def _median_ms(respond: Callable[[], None]) -> float:
    return 1000 * statistics.median(timeit.repeat(respond, number=1, repeat=CALLS))


def _responder(config: ConfigDict) -> Callable[[], None]:
    """Returns a function that lets the config's network score one user's candidates.

    That includes gathering the batch, and leaves out any second stage.
    """
    dataset = load_dataset(config)
    trainer = build_trainer(config, dataset)
    # The time depends on the weights' shapes, not on their values, so none are loaded.
    shapes = trainer.state_shapes.params()
    params = jax.tree.map(lambda shape: np.full(shape.shape, 0.01, shape.dtype), shapes)
    scorer = family_of(config).scorer(trainer.model, jax.device_put(params))
    # The first row gives the user and the history, and every row gives one candidate.
    rows = np.random.default_rng(0).choice(dataset.store.train_rows, CANDIDATES)

    def respond() -> None:
        scorer.logits(dataset.batcher.candidates(rows[0], rows))

    return respond
