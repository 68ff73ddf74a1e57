"""This module divides a sweep's trials among shards, such as machines that share its folder."""

import re
from dataclasses import dataclass

from bst_jax.core.errors import UserError
from bst_jax.sweeps.trials import Setting, Task, Trial


@dataclass(frozen=True)
class Shard:
    """A `Shard` is one of `count` shares of a sweep's trials. `Shard()` is the whole sweep."""

    index: int = 0
    count: int = 1

    @classmethod
    def of(cls, text: str) -> "Shard":
        """Parses the value of `--shard`. For example, "0/4" is the first of four shards."""
        match = re.fullmatch(r"(\d+)/(\d+)", text)
        if not match or int(match[1]) >= int(match[2]):
            raise UserError(f"--shard cannot be {text!r}. Give I/N, with I from 0 to N-1.")
        return cls(index=int(match[1]), count=int(match[2]))

    def tuning_trials(self, settings: list[Setting]) -> list[Trial]:
        """Returns this shard's share of the tuning trials."""
        return self._share([setting.tuning_trials for setting in settings])

    def final_trials(self, settings: list[Setting]) -> list[Trial]:
        """Returns this shard's share of the final trials that are known so far."""
        return self._share([setting.trials for setting in settings])

    def trials(self, settings: list[Setting]) -> list[Trial]:
        """Returns this shard's tuning trials, followed by its final trials."""
        return self.tuning_trials(settings) + self.final_trials(settings)

    def required_trials(self, settings: list[Setting]) -> list[Trial]:
        """Returns the trials without which this shard cannot finish.

        Those are its own final trials, and the tuning trials of all shards, which decide what the
        final trials are.
        """
        return Shard().tuning_trials(settings) + self.final_trials(settings)

    def pending_tasks(self, settings: list[Setting], tune_only: bool = False) -> list[Task]:
        """Returns this shard's tasks that can be done now: for tuning, and then the final ones."""
        folders = {trial.folder for trial in self.tuning_trials(settings)}
        tasks = [task for task in all_tuning_tasks(settings) if task.trial.folder in folders]
        if not tune_only:
            final_tasks = [Task(trial) for trial in self.final_trials(settings)]
            tasks += [task for task in final_tasks if task.pending]
        return tasks

    def awaited_tasks(self, settings: list[Setting]) -> list[Task]:
        """Returns the other shards' tuning tasks, which this shard has to wait for."""
        folders = {trial.folder for trial in self.tuning_trials(settings)}
        return [task for task in all_tuning_tasks(settings) if task.trial.folder not in folders]

    def _share(self, trials_by_setting: list[list[Trial]]) -> list[Trial]:
        """Deals the trials to the shards in turn, and returns this shard's.

        A setting has no final trials until its tuning ends. A trial's turn is counted as if every
        setting had its trials, so its shard does not depend on how far the other settings are.
        """
        share = []
        for setting_index, trials in enumerate(trials_by_setting):
            for turn, trial in enumerate(trials, start=setting_index * len(trials)):
                if turn % self.count == self.index:
                    share.append(trial)
        return share


def all_tuning_tasks(settings: list[Setting]) -> list[Task]:
    """Returns the tasks that the current tuning rounds lack, whichever shard they belong to."""
    return [task for setting in settings for task in setting.tuning_tasks]
