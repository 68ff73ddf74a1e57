"""The precision of matrix products, in the forward pass and in written-out gradients."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax


def products_in(precision: str | None) -> AbstractContextManager:
    """Without a precision, the surrounding one holds."""
    return jax.default_matmul_precision(precision) if precision else nullcontext()


def with_gradient(forward: Callable, backward: Callable, *arguments: Any) -> jax.Array:
    """Calls a `jax.custom_vjp` of these rules, whose products have the precision of this call.

    JAX traces the rules later, when the `products_in` around the call has ended.
    """
    precision = jax.config.values["jax_default_matmul_precision"]

    def precise(rule: Callable) -> Callable:
        def call(*values: Any) -> Any:
            with products_in(precision):
                return rule(*values)

        return call

    function = jax.custom_vjp(precise(lambda *values: forward(*values)[0]))
    function.defvjp(precise(forward), precise(backward))
    return function(*arguments)
