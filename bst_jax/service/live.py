"""A `LiveModel` is a trained model that takes events and learns while it serves, and loses nothing.

Two rules make that work:

- A model is never changed once it is *published*, which is when requests can see it. Every change
  is made to a copy, is written to the journal, and only then takes the published model's place.
- A slow change, such as a round of learning, holds up nothing. The calls of `observe` that came
  meanwhile are then repeated on its copy, from the journal. A restart does just the same with the
  newest snapshot, so it arrives at the same model.

`journal.py` defines *call* and *snapshot*.
"""

import json
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from bst_jax.core.errors import UserError
from bst_jax.data.cache import cache_root
from bst_jax.runs.stored import StoredRun
from bst_jax.service import internals, warm_up
from bst_jax.service.chores import Chore, Worker
from bst_jax.service.journal import Journal, Progress, Row, Snapshot, StateError, as_json
from bst_jax.service.revisions import Revision, first_of_run, restored, run_id
from bst_jax.service.state import StateFolder
from bst_jax.serving.input_warnings import InputWarnings
from bst_jax.serving.trained import TrainedModel, load_run
from bst_jax.training.compilation import cache_compilations

__all__ = ["Listener", "LiveModel", "StateError", "Status"]
logger = logging.getLogger(__name__)

# A snapshot is due once a restart would have to repeat this much observing and learning.
MAX_RESTART_SECONDS = 20.0
MIN_DEFAULT_MAX_EVENTS = 5_000_000
_SHARE_KEPT_BY_EXPIRY = 0.9  # An expiry rewrites the whole log, so it makes room for a while.
# After this many passes, `observe` has to wait. Under a steady stream of calls, catching up would
# otherwise never end.
_CATCH_UP_PASSES = 4


@dataclass(frozen=True)
class Status:
    """A `Status` describes a `LiveModel` at one moment. Times are in seconds since 1970."""

    run: str  # a digest of the served run's files
    events: int  # how many the model knows
    present: float  # the time of its latest example
    weights_changed_at: float  # by the clock
    learned_until: float  # the time of the latest example that the weights have learned
    rounds: int  # those that have learned something since the service took up the run
    is_learning: bool  # whether a round is due or running
    learn_every: float  # It is 0 if learning is off.
    max_events: int
    error: str | None  # the latest failure of a task that has not succeeded since


class Listener:
    """A `Listener` is told what a `LiveModel` does, from any thread. This one ignores it all."""

    def report_input(self, warnings: InputWarnings) -> None:
        """Gets what was unknown or unused in a request."""

    def round_ended(self, examples: int, seconds: float) -> None:
        """Hears of a round whose weights are now served."""

    def setback(self, message: str) -> None:
        """Hears that a round did harm and was undone, or that its loss was unusual."""

    def failed(self, task: str, error: Exception) -> None:
        """Hears that a "round", an "expiry", a "snapshot" or a "rollout" has failed."""


class LiveModel:
    """A `LiveModel` is ready once it is built. Any thread may call its methods.

    Args:
        workdir: The run's folder, which is only read. If the state is of another run, the service
            changes to this one, as in `reload`.
        state: The folder in which it keeps what it has observed and learned.
        learn_every: The seconds between two rounds. It is the run's own pace by default, and 0
            turns learning off.
        max_events: The oldest events expire beyond this number. By default it is twice the run's
            events, and at least 5 million.
        listener: It is told of requests, rounds and failures.
    """

    def __init__(
        self,
        workdir: Path,
        state: Path,
        learn_every: float | None = None,
        max_events: int | None = None,
        listener: Listener | None = None,
    ) -> None:
        if learn_every is not None and not 0 <= learn_every < math.inf:
            raise UserError(f"--learn_every is {learn_every}. Give seconds, or 0 for no learning.")
        if max_events is not None and max_events < 1:
            raise UserError(f"--max_events is {max_events}. Give at least 1.")
        self._workdir = Path(workdir).expanduser().absolute()
        self._folder = StateFolder(Path(state).expanduser().absolute())
        self._stated_pace = learn_every
        self._stated_max_events = max_events
        self._listener = listener or Listener()
        self._errors: dict[str, str] = {}  # by task, with the latest last
        # A thread that needs both locks takes them in this order.
        self._slow_change_lock = threading.Lock()
        self._publish_lock = threading.Lock()
        self._last_round_time = time.monotonic()
        self._events_after_expiry = 0
        self._is_closed = False
        self._current: Revision

        self._folder.refuse_overlap(self._workdir)
        if not self._folder.journal_path.exists():
            StoredRun.finished(self._workdir)  # A mistyped run must leave no new state behind.
        cache_compilations(cache_root("") / "compiled")
        with ExitStack() as resources:
            resources.enter_context(self._folder.claim())
            self._journal = Journal(self._folder.journal_path)
            resources.callback(self._journal.close)
            self._start()
            self._resources = resources.pop_all()
        self._worker = Worker(
            [
                self._chore("round", self._is_round_due, self._learn),
                self._chore("expiry", self._is_expiry_due, self._expire),
                self._chore("snapshot", self._is_snapshot_due, self._save),
            ]
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def model(self) -> TrainedModel:
        """This is the published model. Read it once for a request, and do not change it."""
        return self._current.model

    def observe(self, events: Sequence[dict] = (), clicks: Sequence[dict] = ()) -> None:
        """Takes rows as `TrainedModel.observe` does, and returns once they are on the disk.

        Raises:
            UserError: A row is faulty. Nothing has changed.
            StateError: The journal could not be written. Nothing has changed.
        """
        texts = {"events": as_json(events, "events"), "clicks": as_json(clicks, "clicks")}
        # The model gets the rows exactly as a restart would read them from the journal.
        tables = {name: [json.loads(text) for text in texts[name]] for name in texts if texts[name]}
        if not tables:
            return
        with self._publish_lock:
            start = time.monotonic()
            current = self._current
            model = current.model.copy()
            model.observe(**tables, strict=True)
            if internals.is_unchanged(model, current.model):  # Each row has a known `event_id`.
                return
            revision = current.changed_to(model, start)
            rows: list[Row] = []
            for name, table in tables.items():
                users = internals.users_of(model, table, name)
                rows += map(partial(Row, name), users, texts[name])
            call = self._journal.append(rows, model.event_count - current.model.event_count)
            self._current = replace(revision, call=call)
        self._worker.wake()

    def forget(self, user: Any) -> None:
        """Removes a user's events from the model and from all files of the state.

        A hash of the id stays, so that any run that is served later forgets the user too.
        """
        with self._slow_change():
            revision = self._current.draft()
            user = internals.spelled_user(revision.model, user)
            revision.model.forget(user)
            self._publish_with_snapshot(revision, without=user)
            self._folder.delete_other_snapshots()
            self._journal.empty_write_ahead_log()

    def reload(self) -> None:
        """Opens `workdir` anew, and changes to the run that it now holds, if that is another.

        The earlier run is served until the new one has all events, has learned them and is warm.

        Raises:
            UserError: The new run cannot be opened, or refuses an event. The earlier one stays.
            StateError: Its snapshot could not be written. The earlier one stays.
        """
        with self._slow_change(), self._reporting("rollout"):
            if run_id(self._workdir) != self._current.progress.run:
                self._roll_out()

    def status(self) -> Status:
        """Returns the state of this moment. It never waits."""
        revision = self._current
        errors = list(self._errors.values())
        return Status(
            run=revision.progress.run,
            events=revision.model.event_count,
            present=revision.model.present,
            weights_changed_at=revision.progress.weights_changed_at,
            learned_until=internals.learned_until(revision.model),
            rounds=revision.progress.rounds,
            is_learning=self._is_round_due(revision),
            learn_every=revision.learn_every,
            max_events=self._max_events(revision),
            error=errors[-1] if errors else None,
        )

    def close(self) -> None:
        """Finishes the running work, takes a snapshot for a quick restart, and frees the state."""
        self._worker.stop()
        with self._slow_change_lock, self._resources:
            needs_snapshot = self._current.restart_seconds > 0 and not self._is_closed
            self._is_closed = True
            if needs_snapshot:
                with _logging_state_errors():  # Without it, the next start only takes longer.
                    self._save()

    # Starting, and changing runs.

    def _start(self) -> None:
        """Publishes the model that was served last, or else that of the run in `workdir`."""
        self._folder.delete_other_snapshots()
        snapshot = self._journal.snapshot()
        progress = self._journal.progress()
        if snapshot is None or progress is None:
            self._roll_out()
        elif not self._folder.snapshot_path(snapshot.name).exists():
            logger.warning("The snapshot is missing. The run learns the journal's events anew.")
            self._roll_out()
        elif not self._try_other_run(progress):
            self._restore(snapshot, progress)
        with _logging_state_errors():  # A kill may have cut a `forget` short.
            self._journal.empty_write_ahead_log()

    def _try_other_run(self, progress: Progress) -> bool:
        """Changes to the run in `workdir` if that is another one. Returns whether it did."""
        try:
            with self._reporting("rollout"):
                if run_id(self._workdir) == progress.run:
                    return False
                self._roll_out()
        except Exception as error:  # The run's own code can raise anything.
            logger.error("The state's earlier run is served. %s", error)
            return False
        return True

    def _restore(self, snapshot: Snapshot, progress: Progress) -> None:
        """Repeats on the snapshot all that was done since, and publishes the result."""
        folder = self._folder.snapshot_path(snapshot.name)
        try:
            model, pace = self._open(folder)
        except UserError as error:
            raise UserError(
                f"The state's snapshot cannot be opened. If you delete {folder}, the run learns "
                f"the journal's events anew. The cause: {error}"
            ) from None
        revision = restored(Revision(model, snapshot.call, progress, pace), self._journal)
        _warm_up(revision)
        self._publish(revision)

    def _roll_out(self) -> None:
        """Tells the run in `workdir` all that the journal holds, and publishes it."""
        self._folder.refuse_overlap(self._workdir)
        folder = self._workdir.resolve()  # A link may be moved again meanwhile.
        run = run_id(folder)
        model, pace = self._open(folder)
        if run_id(folder) != run:
            raise UserError(f"{folder} was replaced while it was read. Try again.")
        with _naming_the_run(self._workdir):
            revision = first_of_run(model, run, pace, self._journal)
        with self._new_snapshot(revision) as snapshot:
            # A loaded model reads its arrays from their files, and the run's may be overwritten.
            model, _ = self._open(self._folder.snapshot_path(snapshot.name))
            revision = replace(revision, model=model)
            _warm_up(revision)
            record = partial(self._journal.set_snapshot, snapshot, revision.progress)
            with _naming_the_run(self._workdir):
                self._publish(revision, record)
        self._events_after_expiry = 0
        with _logging_state_errors():  # The new run is served by now, so this is no failure.
            self._tidy_up()
        logger.info("The run in %s is served, with %d events.", folder, model.event_count)

    def _open(self, folder: Path) -> tuple[TrainedModel, float]:
        """Returns the model of a run or a snapshot, and the seconds between its rounds."""
        model = internals.with_learner_in_memory(load_run(folder), self._stated_pace != 0)
        model.report_input = self._listener.report_input
        model.report_learning = self._report_setback
        if not internals.can_observe(model):
            return model, 0
        return model, internals.own_pace(model) if self._stated_pace is None else self._stated_pace

    # The chores.

    def _chore(self, name: str, is_due: Callable[[Revision], bool], work: Callable) -> Chore:
        def do() -> None:
            with self._slow_change(), self._reporting(name):
                if is_due(self._current):  # It may have waited for a rollout, which did its work.
                    work()

        return Chore(name, lambda: is_due(self._current), do)

    def _is_round_due(self, revision: Revision) -> bool:
        """Returns whether a round is due. It stays so until that round's model is published."""
        pace = revision.learn_every
        progress = revision.progress
        if not pace or revision.call == progress.round_call:
            return False
        is_in_new_period = revision.model.present // pace > progress.round_present // pace
        return is_in_new_period or time.monotonic() - self._last_round_time >= pace

    def _learn(self) -> None:
        start = time.monotonic()
        before = self._current
        revision, examples = before.after_learning()
        if internals.table_sizes(revision.model) != internals.table_sizes(before.model):
            warm_up.compile_requests(revision.model)
        warm_up.fill_caches(revision.model)

        present = revision.model.present
        progress = replace(revision.progress, round_call=revision.call, round_present=present)
        if examples:
            progress = replace(progress, rounds=progress.rounds + 1, weights_changed_at=time.time())
        revision = replace(revision, progress=progress)
        self._publish(revision, partial(self._journal.add_round, progress))
        self._last_round_time = time.monotonic()
        if examples:
            self._listener.round_ended(examples, time.monotonic() - start)

    def _max_events(self, revision: Revision) -> int:
        default = max(2 * revision.progress.run_events, MIN_DEFAULT_MAX_EVENTS)
        return self._stated_max_events or default

    def _is_expiry_due(self, revision: Revision) -> bool:
        # Events of one time stay together, so an expiry may have left more than it was meant to.
        limit = max(self._max_events(revision), self._events_after_expiry / _SHARE_KEPT_BY_EXPIRY)
        return revision.model.event_count > limit

    def _expire(self) -> None:
        revision = self._current.draft()
        revision.model.expire(max(int(_SHARE_KEPT_BY_EXPIRY * self._max_events(revision)), 1))
        self._publish_with_snapshot(revision)
        self._events_after_expiry = revision.model.event_count
        self._tidy_up()

    def _is_snapshot_due(self, revision: Revision) -> bool:
        return revision.restart_seconds > MAX_RESTART_SECONDS

    def _save(self) -> None:
        """Takes a snapshot of the published model, which stays published."""
        revision = self._current
        with self._new_snapshot(revision) as snapshot:
            self._journal.set_snapshot(snapshot, revision.progress)
        with self._publish_lock:
            seconds = self._current.restart_seconds - revision.restart_seconds
            self._current = replace(self._current, restart_seconds=seconds)
        self._tidy_up()

    # The steps of a slow change.

    @contextmanager
    def _slow_change(self) -> Iterator[None]:
        with self._slow_change_lock:
            if self._is_closed:
                raise StateError("The service has stopped.")
            yield

    def _publish(self, revision: Revision, record: Callable[[], None] = lambda: None) -> None:
        """Gives a revision the calls that it missed, lets `record` journal it, and serves it."""
        for _ in range(_CATCH_UP_PASSES):
            revision = revision.caught_up(self._journal, self._journal.last_call())
        with self._publish_lock:
            revision = revision.caught_up(self._journal, self._journal.last_call())
            record()
            self._current = revision

    def _publish_with_snapshot(self, revision: Revision, without: str | None = None) -> None:
        """Publishes a change that no restart repeats. `without` is a user whom it has forgotten."""
        warm_up.fill_caches(revision.model)
        with self._new_snapshot(revision) as snapshot:
            erasure = self._journal.erasure(without, revision.call) if without else None
            record = partial(self._journal.set_snapshot, snapshot, revision.progress, erasure)
            self._publish(replace(revision, restart_seconds=0.0), record)

    @contextmanager
    def _new_snapshot(self, revision: Revision) -> Iterator[Snapshot]:
        """Yields a snapshot for the block to record. If that fails, its room is freed again."""
        try:
            yield Snapshot(self._folder.write_snapshot(revision.model), revision.call)
        except Exception:
            with suppress(StateError):
                self._folder.delete_other_snapshots()
            raise

    def _tidy_up(self) -> None:
        """Removes from the disk all that the newest snapshot has made needless."""
        self._folder.delete_other_snapshots()
        self._journal.prune(self._max_events(self._current))

    # Reporting.

    @contextmanager
    def _reporting(self, task: str) -> Iterator[None]:
        """Shows a task's failure in the status, until that task next succeeds."""
        try:
            yield
        except Exception as error:
            self._errors.pop(task, None)
            self._errors[task] = f"The {task} failed. {error}"
            self._listener.failed(task, error)
            raise
        self._errors.pop(task, None)

    def _report_setback(self, message: str) -> None:
        logger.warning("%s", message)
        self._listener.setback(message)


def _warm_up(revision: Revision) -> None:
    warm_up.compile_requests(revision.model)
    warm_up.compile_learning(revision.model, learns=bool(revision.learn_every))


@contextmanager
def _naming_the_run(workdir: Path) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"The run in {workdir} refuses events of the journal. {error}") from None


@contextmanager
def _logging_state_errors() -> Iterator[None]:
    try:
        yield
    except StateError as error:
        logger.warning("%s", error)
