"""This module shows how training goes: in a progress bar, in log lines and in TensorBoard."""

import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from tqdm import tqdm

from bst_jax.core.imports import LazyModule
from bst_jax.evaluation.metrics import REQUEST_METRICS, metric_value, resolve_auto, title

tensorboard = LazyModule("tensorboardX")
logger = logging.getLogger(__name__)


class Monitor:
    """A `Monitor` reports what the training loop tells it. Use it as a context manager."""

    def __init__(self, folder: Path | None, step: int, last_step: int, batch_size: float) -> None:
        """Opens the progress bar and the TensorBoard files.

        Args:
            folder: The folder for TensorBoard. With None, as on all hosts but the first, the
                monitor shows and writes nothing.
            step: The step at which training starts or resumes.
            last_step: The step at which it ends.
            batch_size: The mean number of examples in a step.
        """
        self._writer = None
        if folder:
            # `purge_step` hides what an interrupted run wrote after its last checkpoint.
            self._writer = tensorboard.SummaryWriter(str(folder), purge_step=step + 1)
        self._batch_size = batch_size
        self._last_step = last_step
        self._timing_start: tuple[int, float] | None = None  # a step, and the time when it ended
        self._examples_per_second = 0.0
        wants_bar = folder is not None and logger.isEnabledFor(logging.INFO)
        self._bar = tqdm(
            total=last_step,
            initial=step,
            disable=None if wants_bar else True,  # With None, it shows only on a terminal.
            leave=False,
            bar_format="{percentage:3.0f}% |{bar}| {n}/{total}{postfix}, {remaining} left",
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
        if self._writer:
            self._writer.close()

    def show_step(self, step: int, loss: float) -> None:
        """Moves the progress bar to this step, and shows the loss and the speed beside it."""
        now = time.perf_counter()
        if self._timing_start is None:  # Timing starts after the first steps, which compile.
            self._timing_start = (step, now)
        start_step, start_time = self._timing_start
        if step > start_step:
            self._examples_per_second = (step - start_step) * self._batch_size / (now - start_time)
        text = f"loss {loss:.4f}, {self._examples_per_second:,.0f} examples/s"
        self._bar.set_postfix_str(text, refresh=False)
        self._bar.update(step - self._bar.n)

    def write_training_metrics(self, step: int, metrics: dict[str, float]) -> None:
        """Adds a point to TensorBoard's training curves."""
        scalars = {**metrics, "examples_per_second": self._examples_per_second}
        self._write_scalars(step, "train", scalars)

    def show_validation(
        self, step: int, metrics: dict, further_metrics: dict[str, float], select_by: str
    ) -> None:
        """Writes a validation to TensorBoard, and logs its AUC and one more metric.

        That is `select_by`, the metric that picks the best weights. If `select_by` is the AUC
        itself, the log loss takes its place.
        """
        values = {name: metrics[name] for name in ("auc", "logloss", "calibration")}
        values |= further_metrics
        if "requests" in metrics:
            values |= {name: metric_value(metrics, name) for name in REQUEST_METRICS}
        scalars = {name.replace("@", "_at_"): value for name, value in values.items()}
        self._write_scalars(step, "valid", scalars)
        self._timing_start = None  # The validation's time must not count against the speed.

        if self._writer:
            self._bar.clear()
            select_by = resolve_auto(select_by, metrics)
            logged_names = ("auc", "logloss" if select_by == "auc" else select_by)
            text = ", ".join(f"{title(name)} {values[name]:.4f}" for name in logged_names)
            logger.info("step %d/%d: validation %s", step, self._last_step, text)

    def _write_scalars(self, step: int, group: str, values: Mapping[str, float | None]) -> None:
        if not self._writer:
            return
        for name, value in values.items():
            if value is not None:
                self._writer.add_scalar(f"{group}/{name}", value, step)
