"""A `Revision` is a model together with how far it has come through the journal.

The functions here build one from the journal: exactly as it was, from a snapshot, or anew, from a
run. `journal.py` defines *call* and *snapshot*.
"""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from bst_jax.core import files
from bst_jax.core.errors import UserError
from bst_jax.runs.stored import StoredRun, settings_digest
from bst_jax.service import internals
from bst_jax.service.journal import Call, JournalReader, Progress, batches, windows
from bst_jax.serving.event_ids import EVENT_ID
from bst_jax.serving.trained import TrainedModel


@dataclass(frozen=True)
class Revision:
    """A `Revision` may be shared between threads, since its methods change only copies."""

    model: TrainedModel
    call: int  # the last one that the model has observed
    progress: Progress
    learn_every: float
    restart_seconds: float = 0.0  # what its calls and rounds since the newest snapshot have taken

    def draft(self) -> Self:
        """Returns a revision with a copy of the model, which the caller may change."""
        return replace(self, model=self.model.copy())

    def caught_up(self, journal: JournalReader, last_call: int) -> Self:
        """Returns the revision after the journal's later calls, up to this one."""
        if last_call == self.call:
            return self
        start = time.monotonic()
        model = _after_calls(self.model, journal.calls(self.call, last_call))
        return replace(self.changed_to(model, start), call=last_call)

    def after_learning(self) -> tuple[Self, int]:
        """Returns the revision after a round, and the number of examples that it has learned."""
        start = time.monotonic()
        model = self.model.copy()
        examples = model.learn()
        return self.changed_to(model, start), examples

    def changed_to(self, model: TrainedModel, start: float) -> Self:
        """Returns the revision of a model whose change began at this `time.monotonic()`."""
        seconds = self.restart_seconds + time.monotonic() - start
        return replace(self, model=model, restart_seconds=seconds)


def restored(snapshot: Revision, journal: JournalReader) -> Revision:
    """Repeats on the newest snapshot all the calls and rounds that came after it."""
    revision = snapshot
    for call in journal.rounds():
        revision, _ = revision.caught_up(journal, call).after_learning()
    return revision.caught_up(journal, journal.last_call())


def first_of_run(model: TrainedModel, run: str, pace: float, journal: JournalReader) -> Revision:
    """Tells a newly loaded run all that the journal holds, and lets it learn unless `pace` is 0."""
    run_events = model.event_count
    if forgotten := journal.forgotten_among(internals.all_users(model)):
        model.forget(forgotten)
    call = journal.last_call()
    for calls in windows(journal.calls(through=call)):
        try:
            model = _after_batches(model, _without_repeated_ids(model, calls))
        except UserError:  # Tables may be sound alone and not together, as with two time formats.
            model = _after_calls(model, calls)
    rounds = 1 if pace and model.learn() else 0
    progress = Progress(run, run_events, rounds, call, model.present, time.time())
    return Revision(model, call, progress, pace)


def run_id(folder: Path) -> str:
    """Returns a digest of what decides a run's scores, wherever its folder lies."""
    StoredRun.finished(folder)
    digests = [files.folder_digests(folder / part) for part in ("weights", "store")]
    return files.digest([*digests, settings_digest(folder)])


def _without_repeated_ids(model: TrainedModel, calls: Iterable[Call]) -> Iterator[Call]:
    """Leaves out the rows whose `event_id` came earlier, since batches change the rows' order."""
    spelling = internals.spelling_of(model, EVENT_ID)
    earlier_ids: set[str | None] = set()

    def is_first(row: dict) -> bool:
        event_id = spelling.value(row.get(EVENT_ID))
        is_new = event_id is None or event_id not in earlier_ids
        earlier_ids.add(event_id)
        return is_new

    for call in calls:
        events = list(filter(is_first, call.events))
        yield Call(call.number, events, list(filter(is_first, call.clicks)))


def _after_calls(model: TrainedModel, calls: Iterable[Call]) -> TrainedModel:
    model = model.copy()
    for call in calls:
        model.observe(call.events or None, clicks=call.clicks or None, strict=True)
    return model


def _after_batches(model: TrainedModel, calls: Iterable[Call]) -> TrainedModel:
    model = model.copy()
    for table_name, rows in batches(calls):
        model.observe(**{table_name: rows}, strict=True)
    return model
