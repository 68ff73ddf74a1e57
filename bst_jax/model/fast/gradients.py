"""This module has matrix products whose gradients are written out by hand.

The gradient of `a @ b` for `b` is `aᵀ @ grad`. On a CPU, XLA's fast matrix products take no
transposed left side, so the automatic gradient falls back to slow ones. The gradients here make a
transposed copy of the smaller array first.

A written-out gradient (`jax.custom_vjp`) rules out forward mode (`jax.jvp`). So the models use
these gradients only inside `fast_gradients()`, which the training step's network turns on.
Everywhere else, the functions are plain products that JAX differentiates itself.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import jax

from bst_jax.model.precision import with_matmul_precision

_ENABLED = ContextVar("fast_gradients", default=False)


@contextmanager
def fast_gradients(enabled: bool = True) -> Iterator[None]:
    """Turns the written-out gradients on, or off, for the code that is traced inside."""
    token = _ENABLED.set(enabled)
    try:
        yield
    finally:
        _ENABLED.reset(token)


def uses_fast_gradients() -> bool:
    """Returns whether the caller is inside `fast_gradients()`."""
    return _ENABLED.get()


def with_gradient(forward: Callable, backward: Callable, *arguments: Any) -> jax.Array:
    """Calls a `jax.custom_vjp` of two rules, whose products get the precision of this call.

    JAX traces the rules later, when the `with_matmul_precision` around the call has ended.

    Args:
        forward: It maps the arguments to the result and to the residuals that `backward` needs.
        backward: It maps the residuals and the result's gradient to the arguments' gradients.
        arguments: The arguments of `forward`.
    """
    precision = jax.config.values["jax_default_matmul_precision"]

    def with_precision(rule: Callable) -> Callable:
        def call(*values: Any) -> Any:
            with with_matmul_precision(precision):
                return rule(*values)

        return call

    def result_only(*values: Any) -> jax.Array:
        result, _ = forward(*values)
        return result

    function = jax.custom_vjp(with_precision(result_only))
    function.defvjp(with_precision(forward), with_precision(backward))
    return function(*arguments)


def transposed_product(left: jax.Array, right: jax.Array, large_left: bool = False) -> jax.Array:
    """Returns `left.mT @ right`, without giving XLA a product with a transposed left side.

    It makes a transposed copy of `left`. If `large_left` says that this would cost too much, it
    computes `(right.mT @ left).mT` instead. The barriers keep XLA from folding the copies back
    into the product.

    It is meant for backward passes. JAX 0.10's compiler can abort on a program that differentiates
    the `large_left` form and returns its result directly.
    """
    barrier = jax.lax.optimization_barrier
    if large_left:
        return barrier(barrier(right.mT) @ left).mT
    return barrier(left.mT) @ right


def matmul(left: jax.Array, right: jax.Array, large_left: bool = False) -> jax.Array:
    """Returns `left @ right`, for two arrays with the same leading axes.

    `large_left` says that `left` is much larger than the result, and should not be copied.
    """
    if not uses_fast_gradients():
        return left @ right
    return with_gradient(_matmul_forward, partial(_matmul_backward, large_left), left, right)


def _matmul_forward(left: jax.Array, right: jax.Array) -> tuple[jax.Array, tuple]:
    return left @ right, (left, right)


def _matmul_backward(
    large_left: bool, residuals: tuple, result_grad: jax.Array
) -> tuple[jax.Array, jax.Array]:
    left, right = residuals
    return result_grad @ right.mT, transposed_product(left, result_grad, large_left)


def matmul_transposed(left: jax.Array, right: jax.Array) -> jax.Array:
    """Returns `left @ right.mT`, for two arrays with the same leading axes."""
    if not uses_fast_gradients():
        return left @ right.mT
    return with_gradient(_transposed_forward, _transposed_backward, left, right)


def _transposed_forward(left: jax.Array, right: jax.Array) -> tuple[jax.Array, tuple]:
    return left @ right.mT, (left, right)


def _transposed_backward(residuals: tuple, result_grad: jax.Array) -> tuple[jax.Array, jax.Array]:
    left, right = residuals
    return result_grad @ right, transposed_product(result_grad, left)
