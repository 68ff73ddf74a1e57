"""A `Schedule` says at which steps a run validates, saves and ends.

The schedule of the learning rate is another matter, and is in `optimizer.py`.
"""

from bst_jax.settings import TrainSettings


class Schedule:
    """A `Schedule` counts steps that are done: step 100 is the moment after the 100th update."""

    def __init__(self, train: TrainSettings, steps_per_epoch: int) -> None:
        self._steps_per_epoch = steps_per_epoch
        self._validations_per_epoch: int = train.evals_per_epoch
        self._steps_per_save: int = train.checkpoint_every_steps  # 0 if saves go by time
        self._steps_per_dispatch: int = train.steps_per_dispatch
        self.last_step: int = train.num_epochs * steps_per_epoch
        if train.max_steps:
            self.last_step = min(self.last_step, train.max_steps)

    def dispatch_end(self, step: int) -> int:
        """Returns where the dispatch (one call that runs several steps) from `step` ends.

        It ends early at a validation, a save or the last step. Every epoch ends with a validation,
        so a dispatch never crosses into the next epoch.
        """
        ends = [step + self._steps_per_dispatch, self._next_validation(step), self.last_step]
        if self._steps_per_save:
            saves_done = step // self._steps_per_save
            ends.append((saves_done + 1) * self._steps_per_save)
        return min(ends)

    def validates_at(self, step: int) -> bool:
        """Returns whether a validation is due at this step."""
        return step == self._next_validation(step - 1)

    def saves_at(self, step: int) -> bool:
        """Returns whether `train.checkpoint_every_steps` asks for a checkpoint at this step."""
        return self._steps_per_save > 0 and step % self._steps_per_save == 0

    def _next_validation(self, step: int) -> int:
        """Returns the first step after `step` at which a validation is due.

        The n-th is due at ⌈n · steps_per_epoch / validations_per_epoch⌉. With 10 steps and 3
        validations in an epoch, those are the steps 4, 7, 10, 14 and so on.
        """
        validations_done = step * self._validations_per_epoch // self._steps_per_epoch
        numerator = (validations_done + 1) * self._steps_per_epoch
        return (numerator + self._validations_per_epoch - 1) // self._validations_per_epoch
