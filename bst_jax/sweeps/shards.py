"""One of several shares of a sweep's trials."""

import re
from dataclasses import dataclass

from bst_jax.core.errors import UserError
from bst_jax.sweeps.trials import Setting, Task, Trial


@dataclass(frozen=True)
class Shard:
    index: int = 0
    count: int = 1

    @classmethod
    def of(cls, text: str) -> "Shard":
        parts = re.fullmatch(r"(\d+)/(\d+)", text)
        if not parts or int(parts[1]) >= int(parts[2]):
            raise UserError(f"--shard cannot be {text!r}. Give I/N, with I from 0 to N-1.")
        return cls(int(parts[1]), int(parts[2]))

    def tuning_trials(self, settings: list[Setting]) -> list[Trial]:
        return self._dealt([setting.tuning_trials for setting in settings])

    def final_trials(self, settings: list[Setting]) -> list[Trial]:
        return self._dealt([setting.trials for setting in settings])

    def trials(self, settings: list[Setting]) -> list[Trial]:
        return self.tuning_trials(settings) + self.final_trials(settings)

    def depends_on(self, settings: list[Setting]) -> list[Trial]:
        """Its final trials, and the tuning of all shards, which decides what those are."""
        return Shard().tuning_trials(settings) + self.final_trials(settings)

    def tasks(self, settings: list[Setting]) -> tuple[list[Task], list[Task]]:
        """Its own tasks that are due, and the tuning tasks of others, which it has to await."""
        tuning = [task for setting in settings for task in setting.tuning_tasks]
        own = {trial.folder for trial in self.tuning_trials(settings)}
        final = [task for task in map(Task, self.final_trials(settings)) if task.due]
        awaited = [task for task in tuning if task.trial.folder not in own]
        return [task for task in tuning if task.trial.folder in own] + final, awaited

    def _dealt(self, by_setting: list[list[Trial]]) -> list[Trial]:
        """Like cards. A trial's place does not depend on which other settings have trials yet."""
        return [
            trial
            for number, trials in enumerate(by_setting)
            for place, trial in enumerate(trials, number * len(trials))
            if place % self.count == self.index
        ]
