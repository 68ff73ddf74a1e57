"""At which steps a run evaluates, saves and ends."""

from bst_jax.settings import TrainSettings


class Schedule:
    def __init__(self, train: TrainSettings, steps_per_epoch: int) -> None:
        self._epoch = steps_per_epoch
        self._evals: int = train.evals_per_epoch
        self._save_every: int = train.checkpoint_every_steps
        self._dispatch: int = train.steps_per_dispatch
        self.last_step: int = train.num_epochs * steps_per_epoch
        if train.max_steps:
            self.last_step = min(self.last_step, train.max_steps)

    def next_stop(self, step: int) -> int:
        """Where the dispatch that starts at `step` ends. It never crosses an epoch."""
        stops = [step + self._dispatch, self._next_evaluation(step), self.last_step]
        if self._save_every:
            stops.append(step - step % self._save_every + self._save_every)
        return min(stops)

    def evaluates(self, step: int) -> bool:
        return step == self._next_evaluation(step - 1)

    def saves(self, step: int) -> bool:
        return self._save_every > 0 and step % self._save_every == 0

    def _next_evaluation(self, step: int) -> int:
        done = step * self._evals // self._epoch
        return -(-(done + 1) * self._epoch // self._evals)
