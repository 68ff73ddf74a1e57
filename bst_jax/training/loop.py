"""The training loop runs steps, validates, keeps the best weights and writes checkpoints.

It advances by dispatches. A dispatch is one call that runs several steps (see `dispatch.py`), and
it ends early where a validation or a checkpoint is due. A loop that finds a checkpoint in its
folder resumes from it, and gives the same weights as one that never stopped.

A *host* is one process of the run, with its devices. With each dispatch, every host sends a
`StopSignal`, so that all hosts save or stop at the same step.
"""

import logging
import math
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bst_jax.core.errors import UserError
from bst_jax.settings import TrainSettings
from bst_jax.training import checkpoints, devices, hosts
from bst_jax.training.compilation import CompileTimer
from bst_jax.training.dispatch import DispatchResult
from bst_jax.training.feed import Feed
from bst_jax.training.monitor import Monitor
from bst_jax.training.progress import Progress
from bst_jax.training.schedule import Schedule
from bst_jax.training.signals import DeferredSignals, Interrupted, StopSignal
from bst_jax.training.state import Params
from bst_jax.training.trainer import Trainer, copy_params
from bst_jax.training.validation import Validator

logger = logging.getLogger(__name__)

LOSS_POINTS_PER_EPOCH = 40  # The training curve has about this many points in an epoch.
# Unless `train.checkpoint_every_steps` is set, checkpoints go by time. They are at least
# MIN_SECONDS_BETWEEN_SAVES apart, and at least WORK_PER_SAVE times as long as the last save took.
# So a save of 1 second is followed by the next after 120 seconds, and one of 10 after 400.
MIN_SECONDS_BETWEEN_SAVES = 120
WORK_PER_SAVE = 40


class _InFlight(NamedTuple):
    """This is a dispatch that was started, and whose result the host has not yet read."""

    end_step: int
    step_count: int
    result: DispatchResult


class _DispatchMetrics(NamedTuple):
    """These are a finished dispatch's training metrics, as means over its steps."""

    step_count: int
    means: dict[str, float]


class Loop:
    """A `Loop` trains one model to its end. Call `run`, and then read `best_params`."""

    def __init__(
        self,
        trainer: Trainer,
        train: TrainSettings,
        workdir: Path,
        further_metrics: Callable[[Params], dict[str, float]] = lambda params: {},
        while_compiling: Callable[[Params], None] = lambda params: None,
    ) -> None:
        """Resumes from the newest intact checkpoint, or else draws the first weights.

        Args:
            trainer: It runs the steps.
            train: The config's `train.*` keys.
            workdir: The run's folder.
            further_metrics: It gives more metrics for each validation, from the parameters.
            while_compiling: It is called with the first parameters while a new run compiles.
        """
        self._trainer = trainer
        self._train = train
        self._workdir = workdir
        self._further_metrics = further_metrics
        self._checkpoint_folder = workdir / "checkpoints"
        self._schedule = Schedule(train, trainer.dataset.stream.steps_per_epoch)
        self._validator = Validator(trainer.dataset.splits["valid"], train.select_by)
        self._signals = DeferredSignals()
        self._in_flight: deque[_InFlight] = deque()
        self._since_curve_point: list[_DispatchMetrics] = []

        self.progress = Progress(select_by=train.select_by)
        self.best_params: Params
        # The validation logits of `best_params`. None if it was loaded from a checkpoint.
        self.best_logits: np.ndarray | None = None
        checkpoint = checkpoints.newest_intact(self._checkpoint_folder)
        if checkpoint:
            self._resume(checkpoint)
        else:
            self._start(while_compiling)

        self.resumed_from_step = self.progress.step
        self._saved_step = self.progress.step
        self._next_save_time = time.perf_counter() + MIN_SECONDS_BETWEEN_SAVES
        self.feed = Feed(trainer.gatherer, partial(_dispatches, self._schedule))

    def _start(self, while_compiling: Callable[[Params], None]) -> None:
        start_time = time.perf_counter()
        self._state, self.best_params = self._trainer.start(while_compiling)
        seconds = time.perf_counter() - start_time
        self.progress.train_seconds = seconds
        self.progress.starting_seconds = seconds

    def _resume(self, checkpoint: Path) -> None:
        state_shapes = self._trainer.state_shapes
        shapes = {"state": state_shapes, "best": state_shapes.params()}
        tree, progress = checkpoints.load(checkpoint, shapes, self._trainer.split_arrays(shapes))
        self._state = tree["state"]
        self.best_params = tree["best"]
        self.progress = Progress(**(progress | {"select_by": self._train.select_by}))
        if self.progress.step > self._schedule.last_step:
            raise UserError(
                f"{checkpoint} lies past step {self._schedule.last_step:,}, where this run would "
                "end. Raise train.num_epochs or train.max_steps again, or give another --workdir."
            )
        logger.info("Resuming from step %d", self.progress.step)

    @property
    def ended(self) -> bool:
        """Whether training has reached its last step, or has stopped early for lack of gains."""
        at_last_step = self.progress.step >= self._schedule.last_step
        return at_last_step or self.progress.stalled(self._train.patience)

    def run(self, validations: float = math.inf) -> None:
        """Trains to the end, or saves and pauses once the run has had `validations` validations."""
        with self._open_monitor() as monitor:
            with self._signals, closing(self.feed):
                while not self.ended and len(self.progress.evaluations) < validations:
                    self.advance(monitor)
                self.collect_results(monitor)
                self.save()
            if self.ended and not self._schedule.validates_at(self.progress.step):
                # The last weights are validated too. This follows the save, because a longer run
                # that resumes from that checkpoint would not validate at this step.
                self._validate(monitor)

    def _open_monitor(self) -> Monitor:
        return Monitor(
            self._workdir / "tensorboard" if hosts.is_lead() else None,
            self.progress.step,
            self._schedule.last_step,
            self._trainer.dataset.stream.rows_per_step,
        )

    def advance(self, monitor: Monitor) -> None:
        """Runs one dispatch, and then the validation or the checkpoint that is due after it."""
        start_time = time.perf_counter()
        self._start_dispatch()
        # One dispatch stays in flight, so the devices work while the next one is sent.
        stop_signal = self.collect_results(monitor, keep=1)
        validation_is_due = self._schedule.validates_at(self.progress.step)
        save_is_due = self._schedule.saves_at(self.progress.step)
        if validation_is_due or save_is_due or stop_signal != StopSignal.CONTINUE:
            stop_signal = max(stop_signal, self.collect_results(monitor))
        self.progress.train_seconds += time.perf_counter() - start_time

        if validation_is_due:
            self._validate(monitor)
        if save_is_due or stop_signal != StopSignal.CONTINUE:
            self.save()
        if stop_signal == StopSignal.STOP:
            # If the signal came to another host, this one has received none.
            raise Interrupted(self._signals.received or signal.SIGTERM)

    def _start_dispatch(self) -> None:
        """Sends the next batches to the devices, and does not wait for the steps to finish."""
        inputs, waiting_seconds = self.feed.next(self.progress.step, self._devices_are_idle)
        self.progress.waiting_seconds += waiting_seconds
        self.progress.step += inputs.steps
        # `Trainer.start` usually compiles the step. It compiles here after a resume, and on several
        # hosts.
        with CompileTimer() as compile_timer:
            self._state, result = self._trainer.train(self._state, inputs, self._stop_signal())
        self.progress.starting_seconds += compile_timer.seconds
        self._in_flight.append(_InFlight(self.progress.step, inputs.steps, result))

    def _stop_signal(self) -> StopSignal:
        """Returns what this host asks all hosts to do after the next dispatch."""
        if self._signals.received:
            return StopSignal.STOP
        saves_by_time = not self._train.checkpoint_every_steps
        if saves_by_time and time.perf_counter() >= self._next_save_time:
            return StopSignal.SAVE
        return StopSignal.CONTINUE

    def _devices_are_idle(self) -> bool:
        return all(dispatch.result.stop_signal.is_ready() for dispatch in self._in_flight)

    def collect_results(self, monitor: Monitor, keep: int = 0) -> StopSignal:
        """Waits for all but the last `keep` dispatches in flight, and records their metrics.

        Returns:
            The highest stop signal that any host sent with those dispatches.
        """
        steps_per_epoch = self._trainer.dataset.stream.steps_per_epoch
        stop_signal = StopSignal.CONTINUE
        while len(self._in_flight) > keep:
            end_step, step_count, result = self._in_flight.popleft()
            means = {name: float(devices.first_copy(x)) for name, x in result.metrics.items()}
            stop_signal = max(stop_signal, StopSignal(int(devices.first_copy(result.stop_signal))))
            _require_finite(means["loss"], end_step)
            monitor.show_step(end_step, means["loss"])

            self._since_curve_point.append(_DispatchMetrics(step_count, means))
            steps_since_point = sum(dispatch.step_count for dispatch in self._since_curve_point)
            if steps_since_point * LOSS_POINTS_PER_EPOCH >= steps_per_epoch:
                self._add_curve_point(end_step, monitor)
        if self._since_curve_point and keep == 0:
            self._add_curve_point(self.progress.step, monitor)
        return stop_signal

    def _add_curve_point(self, step: int, monitor: Monitor) -> None:
        """Records the mean training metrics of the steps since the curve's last point."""
        dispatches = self._since_curve_point
        step_counts = [dispatch.step_count for dispatch in dispatches]
        means = {}
        for name in dispatches[0].means:
            values = [dispatch.means[name] for dispatch in dispatches]
            means[name] = float(np.average(values, weights=step_counts))
        self.progress.train_metrics = means
        self.progress.losses.append((step, means["loss"]))
        monitor.write_training_metrics(step, means)
        dispatches.clear()

    def _validate(self, monitor: Monitor) -> None:
        """Measures the current weights on the validation split, and keeps them if they are best."""
        step = self.progress.step
        validator = self._validator
        params = copy_params(self._state)
        logits = self._trainer.score(params, validator.split)
        _require_finite([logits.min(), logits.max()], step)

        main_logits = logits[:, 0]
        metrics = validator.metrics(main_logits)
        further_metrics = validator.custom_metric(main_logits) | self._further_metrics(params)
        evaluation = metrics | further_metrics | {"step": step}
        self.progress.evaluations.append(evaluation)
        if self.progress.best is evaluation:
            self.best_params = params
            self.best_logits = logits
        monitor.show_validation(step, metrics, further_metrics, self._train.select_by)

    def save(self) -> None:
        """Writes a checkpoint of the state and the best parameters, unless this step has one."""
        if self._saved_step == self.progress.step:
            return
        start_time = time.perf_counter()
        self._saved_step = self.progress.step
        tree = {"state": self._state, "best": self.best_params}
        path = self._checkpoint_folder / str(self.progress.step)
        checkpoints.save(path, tree, self._trainer.split_arrays(tree), asdict(self.progress))
        if hosts.is_lead():
            checkpoints.remove_old(self._checkpoint_folder)
        self.progress.checkpoint_seconds += time.perf_counter() - start_time
        self._next_save_time = next_save_time(start_time)


def next_save_time(start_time: float) -> float:
    """Returns when the next checkpoint is due, given when the one that was just saved began."""
    seconds = time.perf_counter() - start_time
    return start_time + max(MIN_SECONDS_BETWEEN_SAVES, WORK_PER_SAVE * seconds)


def _dispatches(schedule: Schedule, step: int) -> Iterator[range]:
    """Yields the steps of each dispatch, from `step` to the end of training."""
    while step < schedule.last_step:
        end = schedule.dispatch_end(step)
        yield range(step, end)
        step = end


def _require_finite(values: float | list, step: int) -> None:
    if not np.isfinite(values).all():
        raise UserError(
            f"The loss turned NaN or infinite by step {step}: training diverged. "
            "Lower train.learning_rate."
        )
