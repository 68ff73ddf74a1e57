"""This file computes the operations of a jaxpr whose inputs are all constants.

JAX would compile each of them, which takes seconds for a whole network. So NumPy does the common
ones, and JAX does only the rest.
"""

import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

_ELEMENTWISE: dict[str, Callable] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "eq", "lt", "le", "gt")},
    **{"and": operator.and_, "max": np.maximum},
}


def compute(equation: JaxprEqn, inputs: list) -> Any:
    """Returns the result of one operation, or the list of its results."""
    variables: list = [*equation.invars, *equation.outvars]
    dtypes = [variable.aval.dtype for variable in variables]
    has_random_keys = any(jax.dtypes.issubdtype(dtype, jax.dtypes.extended) for dtype in dtypes)
    if not has_random_keys:
        with np.errstate(all="ignore"):  # JAX does not warn of an overflow either.
            result = _in_numpy(equation, [np.asarray(x) for x in inputs])
        if result is not None:
            return np.asarray(result)
    return equation.primitive.bind(*inputs, **equation.params)


def _in_numpy(equation: JaxprEqn, inputs: list[np.ndarray]) -> np.ndarray | None:
    """Returns an operation's result, or None if JAX has to compute it."""
    if len(equation.outvars) != 1 or not inputs:
        return None
    name = equation.primitive.name
    params = equation.params
    result: Any = equation.outvars[0].aval
    x = inputs[0]

    if name in _ELEMENTWISE and result.dtype in (x.dtype, np.bool_):
        return _ELEMENTWISE[name](*inputs)
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        return x.reshape(result.shape)
    if name == "concatenate":
        return np.concatenate(inputs, params["dimension"])
    if name == "slice":
        steps = params["strides"] or [1] * x.ndim
        return x[tuple(map(slice, params["start_indices"], params["limit_indices"], steps))]
    # The two differ in how they turn a float that is out of range into an integer.
    if name == "convert_element_type" and (x.dtype.kind in "biu" or result.dtype.kind == "f"):
        return x.astype(result.dtype)
    if name == "broadcast_in_dim":
        axes = list(params["broadcast_dimensions"])
        with_all_axes = x.reshape(x.shape + (1,) * (result.ndim - x.ndim))
        return np.broadcast_to(np.moveaxis(with_all_axes, range(x.ndim), axes), result.shape)
    return None
