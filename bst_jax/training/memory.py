"""Saying which keys to lower when memory does not suffice."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import jax

from bst_jax.core.errors import UserError

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_REMEDY = (
    "For a smaller step, lower train.batch_size, data.max_history, model.num_blocks or "
    "model.mlp_dims, and on a log of requests train.batch_windows. "
    "For smaller tables, lower model.item_dim or raise data.min_count."
)


def require(needed: int, what: str) -> None:
    limits = []
    # Windows has neither of these. It promises no memory that it lacks, so an allocation fails.
    with suppress(AttributeError, ImportError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        import resource

        limits += [resource.getrlimit(x)[0] for x in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    if _CONTAINER_LIMIT.exists() and (text := _CONTAINER_LIMIT.read_text().strip()).isdecimal():
        limits.append(int(text))
    if needed > (limit := min((limit for limit in limits if limit > 0), default=needed)):
        raise UserError(
            f"{what} needs {needed / 1e9:,.1f} GB of memory, and there are {limit / 1e9:,.1f}. "
            + _REMEDY
        )


@contextmanager
def explaining_exhaustion() -> Iterator[None]:
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError, ValueError) as error:
        marks = ("RESOURCE_EXHAUSTED", "Out of memory")
        if isinstance(error, UserError) or not (
            isinstance(error, MemoryError) or any(mark in str(error) for mark in marks)
        ):
            raise
        raise UserError(f"Memory ran out ({error!s:.150}). {_REMEDY}") from None
