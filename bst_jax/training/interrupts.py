"""Putting off Ctrl-C and SIGTERM until the run is saved."""

import signal
import threading
from typing import Any

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int = signal.SIGTERM) -> None:
        self.number = number


class DeferredSignals:
    """Notes the first signal in its block, and raises at the end. Ctrl-C then acts at once.

    SIGTERM may come twice, from a scheduler and from a parent process, and must not cost the save.
    """

    def __init__(self) -> None:
        self.received = 0
        self._before: dict[int, Any] = {}

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._before = {number: signal.signal(number, self._note) for number in SIGNALS}

    def __exit__(self, kind: type | None, *_: object) -> None:
        self._restore()
        if self.received and kind is None:
            raise Interrupted(self.received)

    def _note(self, number: int, _: object) -> None:
        self.received = self.received or number
        signal.signal(signal.SIGINT, self._before[signal.SIGINT] or signal.SIG_DFL)

    def _restore(self) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler or signal.SIG_DFL)
