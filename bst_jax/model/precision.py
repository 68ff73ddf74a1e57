"""This module sets the precision of matrix products, which accelerators can trade for speed."""

from contextlib import AbstractContextManager, nullcontext

import jax


def with_matmul_precision(precision: str | None) -> AbstractContextManager:
    """Returns a context in which matrix products have this precision, such as "highest".

    With None or an empty string, the surrounding precision holds.
    """
    if not precision:
        return nullcontext()
    return jax.default_matmul_precision(precision)
