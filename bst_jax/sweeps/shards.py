"""This module divides a sweep's trials among shards, such as machines that share its folder.

A `Setting` is one combination of the swept config values. A `Trial` is one run with its own folder.
A setting's *final* trials, one for each seed and test period, give its results. If the experiment
tunes, *tuning* trials first try candidate values, such as learning rates. They train in rounds, and
only the better half goes on after each (see `halving.py`).

A `Task` is a piece of work on a trial: to train it to its end, or only to the end of a round. So a
tuning trial can take several tasks, and a final trial takes one.
"""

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
        """Returns this shard's tuning trials, followed by its final trials.

        Note that `Setting.trials`, unlike this, holds only final trials.
        """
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
        """Returns the other shards' pending tuning tasks, which this shard awaits or takes over."""
        folders = {trial.folder for trial in self.tuning_trials(settings)}
        return [task for task in all_tuning_tasks(settings) if task.trial.folder not in folders]

    def _share(self, trials_by_setting: list[list[Trial]]) -> list[Trial]:
        """Deals the trials to the shards in turn, and returns this shard's.

        Every setting has equally many trials, except that it has no final ones until its tuning
        ends. Turns are counted as if the earlier settings had theirs already. With 3 trials a
        setting, the second setting always has turns 3, 4 and 5, which two shards take as 1, 0, 1.
        So a trial never changes its shard, and in the end the shares differ by one trial at most.

        Tuning trials are dealt with all candidates included, even those that have dropped out.
        Later rounds therefore reassign nothing, but their work can fall unevenly on the shards.
        """
        share = []
        for setting_index, trials in enumerate(trials_by_setting):
            for turn, trial in enumerate(trials, start=setting_index * len(trials)):
                if turn % self.count == self.index:
                    share.append(trial)
        return share


def all_tuning_tasks(settings: list[Setting]) -> list[Task]:
    """Returns the pending tasks of each setting's current tuning round, for all shards."""
    return [task for setting in settings for task in setting.tuning_tasks]
