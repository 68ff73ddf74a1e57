"""A replay takes a learner through a timetable: it measures each period, and then learns from it.

It saves checkpoints as training does, and a replay that finds one resumes from it. It then gives
the same weights and measurements as one that never stopped.

A *period* is a span of log time, and a *round* is the learning that follows it. A *host* is one
process of the run.
"""

import signal
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from bst_jax.data.batches.examples import Split
from bst_jax.families.family import Family
from bst_jax.learning.learner import Learner, Tally
from bst_jax.learning.periods import Period
from bst_jax.learning.state import LearningState
from bst_jax.training import checkpoints, hosts, loop
from bst_jax.training.signals import DeferredSignals, Interrupted, StopSignal

Arrays = dict[str, np.ndarray]
# It measures the learner on a period. The arrays of all periods are concatenated by name.
Measure = Callable[[Learner, Period], Arrays]


@dataclass(frozen=True)
class Replayed:
    """This is what a replay has measured."""

    arrays: Arrays
    resumed_from_step: int  # the learner's step at the checkpoint that it resumed from, or 0


def replay(
    family: Family, learner: Learner, periods: list[Period], measure: Measure, folder: Path
) -> Replayed:
    """Measures and learns each period in turn. All hosts call it.

    Args:
        family: The model's family.
        learner: The learner, which the rounds change.
        periods: The periods, in order.
        measure: What to measure in each period, before its round.
        folder: Where this replay, and no other, keeps its checkpoints.
    """
    parts: list[Arrays] = []
    periods_done = 0
    if checkpoint := _newest_checkpoint(folder):
        periods_done = int(checkpoint.name)
        for period in periods[:periods_done]:
            learner.skip(period)
        state = learner.state()
        state, notes = LearningState.read(checkpoint, state.steps, state.param_shapes())
        learner.restore(state)
        learner.tally = Tally(**notes["tally"])
        parts.append(checkpoints.load_host_arrays(checkpoint))
    resumed_from_step = learner.tally.steps if periods_done else 0
    saver = _Saver(folder, learner, family.train.checkpoint_every_steps, has_saved=periods_done > 0)

    signals = DeferredSignals()
    with signals:
        for number, period in enumerate(periods[periods_done:], periods_done + 1):
            parts.append(measure(learner, period))
            learner.learn(period)
            stop_signal = saver.agreed_signal(signals.received, is_last=number == len(periods))
            # After `max_steps`, a checkpoint would let a run with a higher limit skip these rounds.
            if stop_signal != StopSignal.CONTINUE and not learner.was_cut_short:
                saver.save(number, _concatenated(parts))
            if stop_signal == StopSignal.STOP:
                # If the signal came to another host, this one has received none.
                raise Interrupted(signals.received or signal.SIGTERM)
    return Replayed(_concatenated(parts), resumed_from_step)


def _newest_checkpoint(folder: Path) -> Path | None:
    if hosts.is_lead():
        checkpoints.remove_unfinished(folder)
    hosts.wait_for_all(f"replay {folder.name}")
    return checkpoints.newest_intact(folder)


class _Saver:
    """A `_Saver` decides when a replay saves, and names each checkpoint by the periods done."""

    def __init__(self, folder: Path, learner: Learner, every_steps: int, has_saved: bool) -> None:
        self._folder = folder
        self._learner = learner
        self._every_steps = every_steps
        self._saved_step = learner.tally.steps
        self._next_save_time = time.perf_counter() + loop.MIN_SECONDS_BETWEEN_SAVES
        self._has_saved = has_saved

    def agreed_signal(self, received_signal: int, is_last: bool) -> StopSignal:
        """Returns what all hosts do after this period."""
        if self._every_steps:
            is_due = self._learner.tally.steps >= self._saved_step + self._every_steps
        else:
            is_due = time.perf_counter() >= self._next_save_time
        # A replay that was long enough for a checkpoint saves its end, so it is not done again.
        is_due |= is_last and self._has_saved
        own_signal = StopSignal.SAVE if is_due else StopSignal.CONTINUE
        if received_signal:
            own_signal = StopSignal.STOP
        return StopSignal(hosts.highest(own_signal))

    def save(self, periods_done: int, arrays: Arrays) -> None:
        """Writes a checkpoint of the learner, and of the measurements so far."""
        start_time = time.perf_counter()
        notes = {"tally": asdict(self._learner.tally)}
        self._learner.state().write(self._folder / str(periods_done), notes, arrays)
        if hosts.is_lead():
            checkpoints.remove_old(self._folder)
        self._has_saved = True
        self._saved_step = self._learner.tally.steps
        self._next_save_time = loop.next_save_time(start_time)


def _concatenated(parts: list[Arrays]) -> Arrays:
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: np.concatenate([part[name] for part in parts if name in part]) for name in names}


def measure_nothing(learner: Learner, period: Period) -> Arrays:
    """This is the `Measure` of rows that are only learned."""
    return {}


class ExampleScores:
    """This `Measure` scores every example of a split in the period of its time.

    Args:
        split: The split.
        also_at_top: Whether each example is also scored as if it were displayed first.
    """

    def __init__(self, split: Split, also_at_top: bool = False) -> None:
        self._split = split
        self._also_at_top = also_at_top
        times = split.store.times.take(split.rows(np.arange(len(split))))
        self._by_time = np.argsort(times, kind="stable")
        self._sorted_times = times[self._by_time]

    def __call__(self, learner: Learner, period: Period) -> Arrays:
        start, stop = self._sorted_times.searchsorted([period.start, period.stop])
        if start == stop:
            return {}
        numbers = np.sort(self._by_time[start:stop])
        arrays = {"numbers": numbers, "logits": learner.score(self._split, numbers)}
        if self._also_at_top:
            arrays["logits_at_top"] = learner.score(self._split, numbers, at_top=True)
        return arrays


def in_split_order(arrays: Arrays, name: str = "logits") -> np.ndarray:
    """Returns one of the arrays of `ExampleScores` in the order of the split's examples."""
    return arrays[name][np.argsort(arrays["numbers"])]
