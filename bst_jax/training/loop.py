"""The training loop: dispatch steps, validate, keep the best weights, save."""

import logging
import signal
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from bst_jax.analysis.metrics import all_metrics
from bst_jax.errors import UserError
from bst_jax.training import checkpoints, devices, hosts
from bst_jax.training.interrupts import DeferredSignals, Interrupted
from bst_jax.training.monitor import Monitor
from bst_jax.training.schedule import Schedule
from bst_jax.training.step import Outcome, Params
from bst_jax.training.trainer import Trainer, copy_params

logger = logging.getLogger(__name__)
GO_ON, SAVE, STOP = range(3)  # What a host can wish for.
LOSS_POINTS_PER_EPOCH = 40
MIN_SECONDS_BETWEEN_SAVES = 120
WORK_PER_SAVE = 40  # Train this many times as long as the last save took, before the next.


@dataclass
class History:
    """What a checkpoint keeps beside the arrays."""

    step: int = 0
    losses: list[tuple[int, float]] = field(default_factory=list)
    evaluations: list[dict] = field(default_factory=list)  # validation metrics, with `step`
    train_seconds: float = 0.0
    checkpoint_seconds: float = 0.0

    @property
    def best(self) -> dict:
        return max(self.evaluations, key=lambda metrics: metrics["auc"])

    def stalled(self, patience: int) -> bool:
        return bool(patience and self.evaluations) and self.best not in self.evaluations[-patience:]


class Loop:
    def __init__(self, trainer: Trainer, train: ConfigDict, workdir: Path) -> None:
        self._trainer, self._train, self._workdir = trainer, train, workdir
        self._schedule = Schedule(train, trainer.stream.steps_per_epoch)
        self._folder = workdir / "checkpoints"
        self._in_flight: list[tuple[int, int, Outcome]] = []  # (step, count, outcome)
        self._window: list[tuple[int, float]] = []  # (count, loss) since the last curve point
        self._signals = DeferredSignals()
        self.best_params: Params
        self.best_logits: np.ndarray | None = None  # of validation, unless a resume has lost them
        if saved := checkpoints.newest_whole(self._folder):
            state = trainer.state_shapes()
            shapes = {"state": state, "best": state.params()}
            tree, notes = checkpoints.load(saved, shapes, trainer.split_arrays(shapes))
            self._state, self.best_params = tree["state"], tree["best"]
            self.history = History(**notes)
            logger.info("Resuming from step %d", self.history.step)
        else:
            self._state, self.history = trainer.initial_state(), History()
            self.best_params = copy_params(self._state)
        self.resumed_from_step = self._saved_step = self.history.step
        self._save_at = time.perf_counter() + MIN_SECONDS_BETWEEN_SAVES

    def run(self) -> None:
        history, last_step = self.history, self._schedule.last_step
        board = self._workdir / "tensorboard" if hosts.is_lead() else None
        with Monitor(board, history.step, last_step, self._trainer.stream.batch_size) as monitor:
            with self._signals:
                while history.step < last_step and not history.stalled(self._train.patience):
                    self.advance(monitor)
                self.read_outcomes(monitor)
                self.save()
            # After the checkpoint, since a longer run would not validate at this step.
            if not self._schedule.evaluates(history.step):
                self._evaluate(monitor)

    def advance(self, monitor: Monitor) -> None:
        """One dispatch, and the validation or checkpoint that is due after it."""
        started, first = time.perf_counter(), self.history.step
        step = self.history.step = self._schedule.next_stop(first)
        self._state, outcome = self._trainer.train(self._state, first, step - first, self._wish())
        self._in_flight.append((step, step - first, outcome))
        # One dispatch stays in flight, so the devices never wait for the host.
        wish = self.read_outcomes(monitor, keep=1)
        evaluates, saves = self._schedule.evaluates(step), self._schedule.saves(step)
        if wish or evaluates or saves:
            wish = max(wish, self.read_outcomes(monitor))
        self.history.train_seconds += time.perf_counter() - started
        if evaluates:
            self._evaluate(monitor)
        if wish or saves:
            self.save()
        if wish == STOP:
            raise Interrupted(self._signals.received or signal.SIGTERM)

    def read_outcomes(self, monitor: Monitor, keep: int = 0) -> int:
        """Waits for all but the last `keep` dispatches. Returns the hosts' highest wish."""
        wish = GO_ON
        while len(self._in_flight) > keep:
            step, count, outcome = self._in_flight.pop(0)
            loss = float(devices.first_copy(outcome.loss))
            wish = max(wish, int(devices.first_copy(outcome.wish)))
            _require_finite(loss, step)
            monitor.trained(step, loss)
            self._window.append((count, loss))
            steps = sum(count for count, _ in self._window)
            if steps * LOSS_POINTS_PER_EPOCH >= self._trainer.stream.steps_per_epoch:
                self._end_loss_window(step, monitor)
        if self._window and not keep:
            self._end_loss_window(self.history.step, monitor)
        return wish

    def _end_loss_window(self, step: int, monitor: Monitor) -> None:
        counts, losses = zip(*self._window, strict=True)
        self.history.losses.append((step, float(np.average(losses, weights=counts))))
        monitor.loss_point(*self.history.losses[-1])
        self._window.clear()

    def _evaluate(self, monitor: Monitor) -> None:
        split, params = self._trainer.splits["valid"], copy_params(self._state)
        logits, examples = self._trainer.score(params, split), split.all()
        _require_finite(logits, self.history.step)
        metrics = all_metrics(examples.labels, logits, split.store["user"][examples.rows])
        self.history.evaluations.append(metrics | {"step": self.history.step})
        if self.history.best is self.history.evaluations[-1]:
            self.best_params, self.best_logits = params, logits
        monitor.evaluated(self.history.step, metrics)

    def _wish(self) -> int:
        if self._signals.received:
            return STOP
        by_time = not self._train.checkpoint_every_steps
        return SAVE if by_time and time.perf_counter() >= self._save_at else GO_ON

    def save(self) -> None:
        if self._saved_step == self.history.step:
            return
        started, self._saved_step = time.perf_counter(), self.history.step
        tree = {"state": self._state, "best": self.best_params}
        path = self._folder / str(self.history.step)
        checkpoints.save(path, tree, self._trainer.split_arrays(tree), asdict(self.history))
        if hosts.is_lead():
            checkpoints.remove_old(self._folder)
        took = time.perf_counter() - started
        self.history.checkpoint_seconds += took
        self._save_at = started + max(MIN_SECONDS_BETWEEN_SAVES, WORK_PER_SAVE * took)


def _require_finite(values: float | np.ndarray, step: int) -> None:
    if not np.isfinite(values).all():
        raise UserError(
            f"The loss turned NaN or infinite by step {step}: training diverged. "
            "Lower train.learning_rate."
        )
