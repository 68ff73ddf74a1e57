"""A `Worker` is the thread that does a service's chores, such as learning, when they are due."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

logger = logging.getLogger(__name__)
RETRY_SECONDS = 10.0
_POLL_SECONDS = 0.5  # A chore can become due by the clock alone, and then nobody wakes the thread.


class Chore(NamedTuple):
    """A `Chore` is a piece of background work."""

    name: str
    is_due: Callable[[], bool]
    do: Callable[[], None]


class Worker:
    """A `Worker` does chores in turn. One that fails is tried again later, and the others go on."""

    def __init__(self, chores: Sequence[Chore]) -> None:
        self._chores = chores
        self._retry_times = dict.fromkeys(chores, 0.0)
        self._has_news = threading.Event()
        self._is_stopping = False
        self._thread = threading.Thread(target=self._work, name="chores", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        """Starts any chore that is now due, without waiting for it."""
        if any(map(self._is_ready, self._chores)):
            self._has_news.set()

    def stop(self) -> None:
        """Waits for the running chore, and starts no other."""
        self._is_stopping = True
        self._has_news.set()
        self._thread.join()

    def _is_ready(self, chore: Chore) -> bool:
        return time.monotonic() >= self._retry_times[chore] and chore.is_due()

    def _work(self) -> None:
        while not self._is_stopping:
            self._has_news.clear()
            for chore in self._chores:
                if not self._is_stopping and self._is_ready(chore):
                    self._try(chore)
                    self._has_news.set()
            if not self._is_stopping:
                self._has_news.wait(_POLL_SECONDS)

    def _try(self, chore: Chore) -> None:
        try:
            chore.do()
        except Exception:
            logger.exception("The %s failed. It is tried again in %g s.", chore.name, RETRY_SECONDS)
            self._retry_times[chore] = time.monotonic() + RETRY_SECONDS
