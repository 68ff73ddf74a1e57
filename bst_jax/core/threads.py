"""This module runs work in threads. That pays for NumPy, which releases the GIL while it works."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

Argument = TypeVar("Argument")
Result = TypeVar("Result")

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
THREADS = min(_CORES or 1, 8)  # Their number is capped, since each holds a result in memory.


def prefetch(
    function: Callable[[Argument], Result], arguments: Iterable[Argument], threads: int = 0
) -> Generator[Future[Result], None, None]:
    """Yields the future of `function(argument)` for each argument, in order.

    It prefetches: while the caller uses one result, the next `threads` calls are under way. Closing
    the generator cancels the calls that have not begun, and does not wait for the others.
    Without a number of `threads`, it takes one for each core.
    """
    threads = threads or THREADS
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[Result]] = deque()
    try:
        for argument in arguments:
            pending.append(pool.submit(function, argument))
            if len(pending) > threads:
                yield pending.popleft()
        while pending:
            yield pending.popleft()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class locked_cached_property(Generic[Result]):
    """This decorator makes a cached property that threads can share: it is computed only once.

    Each object has a lock, so different objects compute their values side by side.
    `functools.cached_property` has one lock for all objects in Python 3.11, and none after it.
    """

    def __init__(self, compute: Callable[[Any], Result]) -> None:
        self._compute = compute
        self._name = compute.__name__

    def __get__(self, instance: Any, _: type | None = None) -> Result:
        # Once the value is among the instance's attributes, Python no longer calls this method.
        attributes = vars(instance)
        with attributes.setdefault("_once_lock", threading.RLock()):
            if self._name not in attributes:
                attributes[self._name] = self._compute(instance)
            return attributes[self._name]
