"""This module turns a lack of memory into an error that says which config keys to lower."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import jax

from bst_jax.core.errors import UserError

_CONTAINER_LIMIT_FILE = Path("/sys/fs/cgroup/memory.max")
_OUT_OF_MEMORY_PHRASES = ("RESOURCE_EXHAUSTED", "Out of memory")  # in XLA's errors
_REMEDY = (
    "For a smaller step, lower train.batch_size, data.max_history, model.num_blocks or "
    "model.mlp_dims, and on a log of requests train.batch_windows. "
    "For smaller tables, lower model.item_dim or raise data.min_count."
)


def require(needed_bytes: int, what: str) -> None:
    """Raises a `UserError` if the host cannot give that many bytes. `what` starts the message."""
    limit = _memory_limit()
    if limit is not None and needed_bytes > limit:
        raise UserError(
            f"{what} needs {needed_bytes / 1e9:,.1f} GB of memory, and there are "
            f"{limit / 1e9:,.1f}. {_REMEDY}"
        )


def _memory_limit() -> int | None:
    """Returns the lowest of the physical memory, the process's limits and the container's."""
    limits = []
    # Windows has neither `sysconf` nor `resource`. It needs no check: it promises no memory that it
    # lacks, so an allocation that is too large fails with an error.
    with suppress(AttributeError, ImportError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        import resource

        for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA):
            soft_limit, _ = resource.getrlimit(kind)
            limits.append(soft_limit)  # It is negative if there is no limit.
    if _CONTAINER_LIMIT_FILE.exists():
        text = _CONTAINER_LIMIT_FILE.read_text().strip()
        if text.isdecimal():  # It is "max" if there is no limit.
            limits.append(int(text))
    return min((limit for limit in limits if limit > 0), default=None)


@contextmanager
def explain_out_of_memory() -> Iterator[None]:
    """Raises a `UserError` with advice if the block runs out of memory, on the host or a device."""
    try:
        yield
    except UserError:
        raise
    except (MemoryError, jax.errors.JaxRuntimeError, ValueError) as error:
        says_out_of_memory = any(phrase in str(error) for phrase in _OUT_OF_MEMORY_PHRASES)
        if isinstance(error, MemoryError) or says_out_of_memory:
            raise UserError(f"Memory ran out ({error!s:.150}). {_REMEDY}") from None
        raise
