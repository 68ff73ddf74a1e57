"""A dispatch is one call from Python that runs several training steps on the devices.

A small model's step is so short that starting it from Python would take much of the time. So the
batches of several steps are stacked, and a compiled loop goes through them. The loop's length is an
argument, so one program runs every step. A second program for shorter dispatches would round
differently on a GPU, and a run's result would then depend on where it had stopped.

A *host* is one process of the run, with its devices. A batch's *supervision* is what the loss
compares the model's outputs with, such as labels and weights.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bst_jax.core.batch import Batch, Supervision
from bst_jax.training.devices import AXIS
from bst_jax.training.feed import expand
from bst_jax.training.state import Metrics, State

# It takes the state, a batch, the batch's supervision and the run's seed.
TrainStep = Callable[[State, Batch, Supervision, jax.Array], tuple[State, Metrics]]


class Dispatch(NamedTuple):
    """A `Dispatch` holds the scalar arguments of one call."""

    step_count: Any  # the number of steps to run
    seed: Any
    stop_signal: Any  # this host's `StopSignal`: whether it wants to continue, save or stop


class DispatchResult(NamedTuple):
    """A `DispatchResult` is what one call reports, beside the new state."""

    metrics: Metrics  # the means over the call's steps
    # The highest `StopSignal` of all hosts. It comes back with the metrics, so the hosts agree
    # without a further round of communication.
    stop_signal: Any


def run_steps(
    train_step: TrainStep,
    state: State,
    batches: Batch,
    supervision: Supervision,
    dispatch: Dispatch,
) -> tuple[State, DispatchResult]:
    """Trains on stacked batches, one after another. It runs on each device, under `jax.pmap`.

    Args:
        train_step: The function that trains on one batch.
        state: The state before the first of the steps.
        batches: Batches in the form of `feed.compact`. Each array starts with an axis of steps.
            The batches after the first `dispatch.step_count` are padding, and are not read.
        supervision: The batches' labels, stacked in the same way.
        dispatch: The number of steps, the seed and this host's stop signal.
    """

    # JAX caches a jitted function's trace, so asking for the metrics' shapes adds no second one.
    @partial(jax.jit, inline=True)
    def step(index: jax.Array, state: State) -> tuple[State, Metrics]:
        batch, batch_supervision = jax.tree.map(lambda x: x[index], (batches, supervision))
        return train_step(state, expand(batch), batch_supervision, dispatch.seed)

    def loop_body(
        index: jax.Array, carry: tuple[State, Metrics, Any]
    ) -> tuple[State, Metrics, Any]:
        state, metric_sums, stop_signal = carry
        state, metrics = step(index, state)
        metric_sums = jax.tree.map(jnp.add, metric_sums, metrics)
        # One `pmax` after the loop would suffice. But there it could run beside the loop's
        # collectives, and CPU devices would deadlock for lack of threads.
        return state, metric_sums, lax.pmax(stop_signal, AXIS)

    _, metric_shapes = step.eval_shape(np.int32(0), state)
    zero_sums = jax.tree.map(jnp.zeros_like, metric_shapes)
    step_count = dispatch.step_count
    state, metric_sums, stop_signal = lax.fori_loop(
        np.int32(0), step_count, loop_body, (state, zero_sums, dispatch.stop_signal)
    )
    means = {name: total / step_count for name, total in metric_sums.items()}
    return state, DispatchResult(means, stop_signal)
