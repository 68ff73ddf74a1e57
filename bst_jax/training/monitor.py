"""Showing progress: a bar on a terminal, a line for each validation, and TensorBoard scalars."""

import logging
import time
from pathlib import Path

from tensorboardX import SummaryWriter
from tqdm import tqdm

from bst_jax.evaluation.metrics import REQUEST_METRICS, metric_in, settled, title

logger = logging.getLogger(__name__)


class Monitor:
    def __init__(self, folder: Path | None, step: int, last_step: int, batch_size: float) -> None:
        """`folder` takes the TensorBoard files. Other hosts than the first pass None."""
        self._board = folder and SummaryWriter(str(folder), purge_step=step + 1)
        self._batch_size, self._last_step = batch_size, last_step
        self._mark: tuple[int, float] | None = None
        self._speed = 0.0
        self._bar = tqdm(
            total=last_step,
            initial=step,
            disable=None if folder and logger.isEnabledFor(logging.INFO) else True,
            leave=False,
            bar_format="{percentage:3.0f}% |{bar}| {n}/{total}{postfix}, {remaining} left",
        )

    def __enter__(self) -> "Monitor":
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
        if self._board:
            self._board.close()

    def trained(self, step: int, loss: float) -> None:
        now = time.perf_counter()
        # Timing starts after the first dispatch, which compiles.
        first_step, start = self._mark = self._mark or (step, now)
        if step > first_step:
            self._speed = (step - first_step) * self._batch_size / (now - start)
        self._bar.set_postfix_str(f"loss {loss:.4f}, {self._speed:,.0f} examples/s", refresh=False)
        self._bar.update(step - self._bar.n)

    def curve_point(self, step: int, metrics: dict[str, float]) -> None:
        self._scalars(step, "train", {**metrics, "examples_per_second": self._speed})

    def evaluated(
        self, step: int, metrics: dict, further: dict[str, float], select_by: str
    ) -> None:
        values = {k: metrics[k] for k in ("auc", "logloss", "calibration")} | further
        if "requests" in metrics:
            values |= {name: metric_in(metrics, name) for name in REQUEST_METRICS}
        self._scalars(step, "valid", {k.replace("@", "_at_"): x for k, x in values.items()})
        self._mark = None
        if self._board:
            self._bar.clear()
            select_by = settled(select_by, metrics)
            shown = ("auc", "logloss" if select_by == "auc" else select_by)
            listed = ", ".join(f"{title(name)} {values[name]:.4f}" for name in shown)
            logger.info("step %d/%d: validation %s", step, self._last_step, listed)

    def _scalars(self, step: int, group: str, values: dict[str, float | None]) -> None:
        for name, value in values.items():
            if self._board and value is not None:
                self._board.add_scalar(f"{group}/{name}", value, step)
