"""This module lets a run stop without losing work, when it gets Ctrl-C or SIGTERM.

The signal is first only noted. The host then sends a `StopSignal` with its next training steps, so
that all hosts learn of it at the same step. They save a checkpoint together, and then they stop.

A *host* is one process of the run, with its devices.
"""

import signal
import threading
from enum import IntEnum
from typing import Any

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class StopSignal(IntEnum):
    """A `StopSignal` is what a host asks all hosts to do next. The highest one wins."""

    CONTINUE = 0
    SAVE = 1  # Write a checkpoint, and continue.
    STOP = 2  # Write a checkpoint, and end the run.


class Interrupted(KeyboardInterrupt):
    """`Interrupted` is raised when a run ends because of the signal with this `number`."""

    def __init__(self, number: int = signal.SIGTERM) -> None:
        self.number = number


class DeferredSignals:
    """This context manager notes the first signal in its block, and raises `Interrupted` after it.

    After that first signal, Ctrl-C acts at once. SIGTERM stays deferred: it may come twice, from a
    scheduler and from a parent process, and must not interrupt the save.
    """

    def __init__(self) -> None:
        self.received = 0  # the number of the first signal, or 0 if none has come
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> None:
        # Python lets only the main thread set a handler.
        if threading.current_thread() is threading.main_thread():
            self._previous_handlers = {
                number: signal.signal(number, self._handle) for number in SIGNALS
            }

    def __exit__(self, exception_type: type | None, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
        if self.received and exception_type is None:
            raise Interrupted(self.received)

    def _handle(self, number: int, _frame: object) -> None:
        if not self.received:
            self.received = number
        signal.signal(signal.SIGINT, self._previous_handlers[signal.SIGINT] or signal.SIG_DFL)
