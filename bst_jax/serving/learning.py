"""This module lets a loaded model learn from the examples that it has observed.

It runs the same rounds as a run's replay (see the package `learning`), and goes on from the state
that the run has stored. That state is several times as large as the weights, so it is read only
when the model first learns.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bst_jax.core.imports import refuse_code_inside
from bst_jax.data.store.events import EventStore
from bst_jax.learning import stored
from bst_jax.learning.guard import NAN
from bst_jax.learning.learner import Learner, with_room
from bst_jax.learning.periods import timetable
from bst_jax.learning.plan import Plan
from bst_jax.learning.state import LearningState
from bst_jax.learning.steps import learning_steps
from bst_jax.runs.provenance import custom_code_references
from bst_jax.serving.saved import SavedRun
from bst_jax.training import devices


class Learned(NamedTuple):
    """`Learned` is the result of a call of `learn`."""

    run: SavedRun
    examples: int = 0
    warnings: tuple[str, ...] = ()  # of setbacks, and of an unusual loss


def learn_observed(run: SavedRun) -> Learned:
    """Returns the run after it has learned the examples that are due."""
    known = run.coder.known
    rows = known.unlearned_rows()
    if not len(rows):
        return Learned(run)
    family = run.family
    state = state_of(run)
    schedule = timetable(known.store, rows, state.plan, present=_present(known.store, rows))
    due_rows = np.concatenate([rows[:0], *(period.due_rows for period in schedule.periods)])
    if not len(due_rows):
        return Learned(with_state_in_memory(run, state))

    store, state = with_room(family, known.store, state, due_rows)
    learner = Learner(family, store, state, due_rows)
    for period in schedule.periods:
        learner.learn(period)
    warnings = [_describe_setback(**setback) for setback in learner.tally.setbacks]
    warnings += map(_describe_unusual_loss, learner.tally.unusual_times[:1])

    state = learner.state()
    store = learner.learned_store()
    second_stage = run.second_stage.after_learning(family.batcher(store))
    run = run.with_learned(store, state.whole_params(), second_stage)
    return Learned(with_state_in_memory(run, state), len(due_rows), tuple(warnings))


def _present(store: EventStore, unlearned_rows: np.ndarray) -> int:
    """Returns the time up to which labels are known: that of the latest observed example.

    That is usually the latest example that the model knows. But a run without a refit knows its
    held-out rows from the start. If the user observes those one period at a time, the run's last
    row must not make each of them due at once.
    """
    schema = store.schema
    has_observed_newer_rows = schema.known_until > schema.end
    if has_observed_newer_rows:
        return schema.known_until
    # The bounds keep the present after the learned rows, and before any wrongly dated event.
    latest_time = int(store.logged_times(unlearned_rows).max())
    return min(max(latest_time, schema.splits["train"].end), schema.known_until)


@dataclass(frozen=True)
class _StateInMemory:
    """This is the `SavedRun.learner` of a model that has begun to learn."""

    state: LearningState

    def write(self, folder: Path) -> None:
        self.state.write(folder / stored.FOLDER)


def with_state_in_memory(run: SavedRun, state: LearningState) -> SavedRun:
    """Returns a run that goes on learning from this state, and needs no folder for that."""
    return replace(run, learner=_StateInMemory(state))


def state_of(run: SavedRun) -> LearningState:
    """Returns the state in memory, or else the run's stored one, or else a first one."""
    if isinstance(run.learner, _StateInMemory):
        return run.learner.state
    # Loading has checked only the code that scores, and learning imports the loss too.
    refuse_code_inside(run.origin.folder, custom_code_references(run.config, training=True))
    family = run.family
    if run.learner is not None:
        if run.learner.is_intact():
            steps = learning_steps(family, run.network.model)
            return LearningState.read(run.learner.folder, steps, run.network.params)[0]
        run.learner.warn_of_loss(stacklevel=4)  # the caller of `learn`
    dataset = family.dataset(run.coder.store)
    plan = Plan.for_log(family, dataset).as_recorded(run.metrics)
    params = devices.from_host(run.network.params, run.split_arrays())
    return LearningState.first(family, dataset.batcher, params, plan)


def _describe_setback(time: str, cause: str) -> str:
    what = "gave a loss that is not a number" if cause == NAN else "made the model worse"
    return (
        f"Learning from the examples up to {time} UTC {what}. The model went back to its last good "
        "weights, and learns at half the rate for now."
    )


def _describe_unusual_loss(time: str) -> str:
    return (
        f"The loss on the examples up to {time} UTC lies far from its usual level, and the model "
        "learns from them all the same. If tastes have not changed, check their labels, and go "
        "back to an earlier save."
    )
