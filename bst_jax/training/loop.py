"""The training loop: dispatch steps, validate, keep the best weights, save."""

import logging
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

import jax
import numpy as np
from ml_collections import ConfigDict

from bst_jax.analysis.metrics import all_metrics
from bst_jax.errors import UserError
from bst_jax.training import checkpoints, devices, hosts
from bst_jax.training.monitor import Monitor
from bst_jax.training.schedule import Schedule
from bst_jax.training.step import Params
from bst_jax.training.trainer import Trainer, copy_params

logger = logging.getLogger(__name__)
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

    def out_of_patience(self, patience: int) -> bool:
        return bool(patience and self.evaluations) and self.best not in self.evaluations[-patience:]


class Loop:
    def __init__(self, trainer: Trainer, train: ConfigDict, workdir: Path) -> None:
        self._trainer, self._train, self._workdir = trainer, train, workdir
        self._schedule = Schedule(train, trainer.stream.steps_per_epoch)
        self._folder = workdir / "checkpoints"
        self._in_flight: list[tuple[int, int, jax.Array]] = []  # (step, count, loss)
        self._window: list[tuple[int, float]] = []  # (count, loss) since the last curve point
        self.best_params: Params
        if saved := checkpoints.newest_first(self._folder):
            state = trainer.state_shapes()
            shapes = {"state": state, "best": state.params()}
            tree, notes = checkpoints.load(saved[0], shapes, trainer.split_arrays(shapes))
            self._state, self.best_params, self.history = (
                tree["state"],
                tree["best"],
                History(**notes),
            )
            logger.info("Resuming from step %d", self.history.step)
        else:
            self._state, self.history = trainer.initial_state(), History()
            self.best_params = copy_params(self._state)
        self.resumed_from_step = self._saved_step = self.history.step
        self._save_at = time.perf_counter() + MIN_SECONDS_BETWEEN_SAVES

    def run(self) -> None:
        history, schedule = self.history, self._schedule
        board = self._workdir / "tensorboard" if hosts.is_lead() else None
        with Monitor(board, history.step, schedule.last_step, self._train.batch_size) as monitor:
            while history.step < schedule.last_step:
                if history.out_of_patience(self._train.patience):
                    break
                started = time.perf_counter()
                self._dispatch()
                evaluates, saves = schedule.evaluates(history.step), self._save_is_due()
                # One dispatch stays in flight, so the devices never wait for the host.
                self._read_losses(monitor, keep=0 if evaluates or saves else 1)
                history.train_seconds += time.perf_counter() - started
                if evaluates:
                    self._evaluate(monitor)
                if saves:
                    self._save()
        self._save()

    def _dispatch(self) -> None:
        step = self.history.step
        stop = self.history.step = self._schedule.next_stop(step)
        self._state, loss = self._trainer.train(self._state, step, stop - step)
        self._in_flight.append((stop, stop - step, loss))

    def _read_losses(self, monitor: Monitor, keep: int) -> None:
        while len(self._in_flight) > keep:
            step, count, stacked = self._in_flight.pop(0)
            loss = float(devices.first_copy(stacked))
            _require_finite(loss, step)
            monitor.trained(step, loss)
            self._window.append((count, loss))
            counts, losses = zip(*self._window, strict=True)
            if (
                not keep
                or sum(counts) * LOSS_POINTS_PER_EPOCH >= self._trainer.stream.steps_per_epoch
            ):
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
            self.best_params = params
        monitor.evaluated(self.history.step, metrics)

    def _save_is_due(self) -> bool:
        if self._train.checkpoint_every_steps:
            return self._schedule.saves(self.history.step)
        return hosts.any_wants(time.perf_counter() >= self._save_at, self.history.step)

    def _save(self) -> None:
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
