"""The training loop: dispatch steps, validate, keep the best weights, save."""

import logging
import math
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from bst_jax.core.errors import UserError
from bst_jax.evaluation.metrics import best_validation, own_row_metric
from bst_jax.evaluation.requests import Requests
from bst_jax.evaluation.row_metrics import all_metrics
from bst_jax.settings import TrainSettings
from bst_jax.training import checkpoints, devices, hosts
from bst_jax.training.compilation import CompileTimer
from bst_jax.training.feed import Feed
from bst_jax.training.hosts import DeferredSignals, Interrupted
from bst_jax.training.monitor import Monitor
from bst_jax.training.schedule import Schedule
from bst_jax.training.step import Outcome, Params
from bst_jax.training.trainer import Trainer, copy_params

logger = logging.getLogger(__name__)
GO_ON, SAVE, STOP = range(3)  # What a host can request of all hosts, by priority.
LOSS_POINTS_PER_EPOCH = 40
MIN_SECONDS_BETWEEN_SAVES = 120
WORK_PER_SAVE = 40  # Train this many times as long as the last save took, before the next.


@dataclass
class Progress:
    """The record of a run so far. A checkpoint stores it beside the arrays, by these names."""

    step: int = 0
    losses: list[tuple[int, float]] = field(default_factory=list)
    evaluations: list[dict] = field(default_factory=list)  # validation metrics, with `step`
    train_metrics: dict[str, float] = field(default_factory=dict)  # means of the latest steps
    train_seconds: float = 0.0
    starting_seconds: float = 0.0  # of those, to compile and to draw the first weights
    waiting_seconds: float = 0.0  # and when the devices had no batch
    checkpoint_seconds: float = 0.0
    select_by: str = "auc"

    @property
    def best(self) -> dict:
        return best_validation(self.evaluations, self.select_by)

    @property
    def waiting_share(self) -> float:
        return self.waiting_seconds / (self.train_seconds - self.starting_seconds)

    def stalled(self, patience: int) -> bool:
        return bool(patience and self.evaluations) and self.best not in self.evaluations[-patience:]


class Loop:
    def __init__(
        self,
        trainer: Trainer,
        train: TrainSettings,
        workdir: Path,
        further_metrics: Callable[[Params], dict[str, float]] = lambda params: {},
        saved_in: Path | None = None,
    ) -> None:
        """On a data set without validation rows, the best weights are the last."""
        self._validates = "valid" in trainer.dataset.splits
        self._further_metrics = further_metrics
        self._trainer, self._train, self._workdir = trainer, train, workdir
        self._schedule = Schedule(train, trainer.dataset.stream.steps_per_epoch)
        self._folder = saved_in or workdir / "checkpoints"
        self._in_flight: list[tuple[int, int, Outcome]] = []  # (step, count, outcome)
        self._window: list[tuple[int, dict]] = []  # (count, metrics) since the last curve point
        self._signals = DeferredSignals()
        self.best_params: Params
        self.best_logits: np.ndarray | None = None  # of the validation rows; None after a resume
        if saved := checkpoints.newest_intact(self._folder):
            state = trainer.state_shapes
            shapes = {"state": state, "best": state.params()}
            tree, notes = checkpoints.load(saved, shapes, trainer.split_arrays(shapes))
            self._state, self.best_params = tree["state"], tree["best"]
            self.progress = Progress(**notes | {"select_by": train.select_by})
            if self.progress.step > self._schedule.last_step:
                raise UserError(
                    f"{saved} lies past step {self._schedule.last_step:,}, where this run would "
                    "end. Raise train.num_epochs or train.max_steps again, or give another "
                    "--workdir."
                )
            logger.info("Resuming from step %d", self.progress.step)
        else:
            started = time.perf_counter()
            self._state, self.best_params = trainer.start()
            seconds = time.perf_counter() - started
            self.progress = Progress(select_by=train.select_by)
            self.progress.train_seconds = self.progress.starting_seconds = seconds
        self.resumed_from_step = self._saved_step = self.progress.step
        self._save_at = time.perf_counter() + MIN_SECONDS_BETWEEN_SAVES
        self.feed = Feed(trainer.gatherer, partial(_dispatches, self._schedule, trainer))

    @property
    def ended(self) -> bool:
        progress = self.progress
        return progress.step >= self._schedule.last_step or progress.stalled(self._train.patience)

    def run(self, validations: float = math.inf) -> None:
        """Trains to the end, or pauses with a checkpoint once it has that many validations."""
        progress, last_step = self.progress, self._schedule.last_step
        board = self._workdir / ("tensorboard" if self._validates else "tensorboard/refit")
        rows = self._trainer.dataset.stream.rows_per_step
        with Monitor(board if hosts.is_lead() else None, progress.step, last_step, rows) as monitor:
            with self._signals, closing(self.feed):
                while not self.ended and len(progress.evaluations) < validations:
                    self.advance(monitor)
                self.read_outcomes(monitor)
                self.save()
            if not self._validates:
                self.best_params = copy_params(self._state)
            # The checkpoint must not hold this validation: a longer run would not make it.
            elif self.ended and not self._schedule.evaluates(progress.step):
                self._evaluate(monitor)

    def advance(self, monitor: Monitor) -> None:
        """One dispatch, and the validation or checkpoint that is due after it."""
        started = time.perf_counter()
        inputs, waited = self.feed.next(self.progress.step, self._devices_are_idle)
        self.progress.waiting_seconds += waited
        step = self.progress.step = self.progress.step + inputs.steps
        # A step compiles here after a resume, on several hosts, and for an accelerator's leftovers.
        with CompileTimer() as compiling:
            self._state, outcome = self._trainer.train(self._state, inputs, self._request())
        self.progress.starting_seconds += compiling.seconds
        self._in_flight.append((step, inputs.steps, outcome))
        # One dispatch stays in flight, so the devices work while the next is sent.
        request = self.read_outcomes(monitor, keep=1)
        evaluates, saves = self._schedule.evaluates(step), self._schedule.saves(step)
        if request or evaluates or saves:
            request = max(request, self.read_outcomes(monitor))
        self.progress.train_seconds += time.perf_counter() - started
        if evaluates and self._validates:
            self._evaluate(monitor)
        if request or saves:
            self.save()
        if request == STOP:
            raise Interrupted(self._signals.received or signal.SIGTERM)

    def _devices_are_idle(self) -> bool:
        return all(outcome.request.is_ready() for _, _, outcome in self._in_flight)

    def read_outcomes(self, monitor: Monitor, keep: int = 0) -> int:
        """Waits for all but the last `keep` dispatches. Returns the hosts' highest request."""
        request = GO_ON
        while len(self._in_flight) > keep:
            step, count, outcome = self._in_flight.pop(0)
            metrics = {k: float(devices.first_copy(x)) for k, x in outcome.metrics.items()}
            request = max(request, int(devices.first_copy(outcome.request)))
            _require_finite(metrics["loss"], step)
            monitor.trained(step, metrics["loss"])
            self._window.append((count, metrics))
            steps = sum(count for count, _ in self._window)
            if steps * LOSS_POINTS_PER_EPOCH >= self._trainer.dataset.stream.steps_per_epoch:
                self._end_loss_window(step, monitor)
        if self._window and not keep:
            self._end_loss_window(self.progress.step, monitor)
        return request

    def _end_loss_window(self, step: int, monitor: Monitor) -> None:
        counts, metrics = zip(*self._window, strict=True)
        means = {k: float(np.average([m[k] for m in metrics], weights=counts)) for k in metrics[0]}
        self.progress.train_metrics = means
        self.progress.losses.append((step, means["loss"]))
        monitor.curve_point(step, means)
        self._window.clear()

    def _evaluate(self, monitor: Monitor) -> None:
        split, params = self._trainer.dataset.splits["valid"], copy_params(self._state)
        logits, examples = self._trainer.score(params, split), split.all()
        _require_finite([logits.min(), logits.max()], self.progress.step)
        labels = next(iter(split.outcomes(examples).values()))
        rows = labels, logits[:, 0], split.store.column("user", examples.rows)
        metrics = all_metrics(*rows[:2]) | Requests(split).summary(logits[:, 0])
        further = own_row_metric(self._train.select_by, *rows) | self._further_metrics(params)
        self.progress.evaluations.append(metrics | further | {"step": self.progress.step})
        if self.progress.best is self.progress.evaluations[-1]:
            self.best_params, self.best_logits = params, logits
        monitor.evaluated(self.progress.step, metrics, further, self._train.select_by)

    def _request(self) -> int:
        if self._signals.received:
            return STOP
        by_time = not self._train.checkpoint_every_steps
        return SAVE if by_time and time.perf_counter() >= self._save_at else GO_ON

    def save(self) -> None:
        if self._saved_step == self.progress.step:
            return
        started, self._saved_step = time.perf_counter(), self.progress.step
        tree = {"state": self._state, "best": self.best_params}
        path = self._folder / str(self.progress.step)
        checkpoints.save(path, tree, self._trainer.split_arrays(tree), asdict(self.progress))
        if hosts.is_lead():
            checkpoints.remove_old(self._folder)
        took = time.perf_counter() - started
        self.progress.checkpoint_seconds += took
        self._save_at = started + max(MIN_SECONDS_BETWEEN_SAVES, WORK_PER_SAVE * took)


def _dispatches(schedule: Schedule, trainer: Trainer, step: int) -> Iterator[range]:
    while step < schedule.last_step:
        yield range(step, step := step + trainer.steps_at_once(schedule.next_stop(step) - step))


def _require_finite(values: float | list, step: int) -> None:
    if not np.isfinite(values).all():
        raise UserError(
            f"The loss turned NaN or infinite by step {step}: training diverged. "
            "Lower train.learning_rate."
        )
