"""This file translates a JAX function of fixed shapes into ONNX nodes.

JAX traces the function into a *jaxpr*, which is a list of primitive operations. This file walks
through that list, and `operations.py` has the ONNX form of each primitive.

jax2onnx does this too, but it needs an older Orbax than our checkpoints do, so the two cannot be
installed together.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from bst_jax.exporting.onnx import constants
from bst_jax.exporting.onnx.graph import Graph, Value
from bst_jax.exporting.onnx.operations import SAME_MEANING, Rules, unsupported

# These primitives only wrap another jaxpr, which is inlined.
_CALLS = ("jit", "custom_jvp_call", "custom_vjp_call")
# These parameters say where or how fast an operation runs, or only repeat its result's shape or
# type. Any other one must be an argument of the operation's rule, or be None.
_IGNORED_PARAMETERS = {
    *("sharding", "out_sharding", "accuracy", "unroll", "linear"),
    *("unique_indices", "indices_are_sorted"),
    *("shape", "new_sizes", "new_dtype", "weak_type", "out_dtype", "preferred_element_type"),
}


def translate(graph: Graph, function: Callable, values: Any, shapes: Any) -> Value:
    """Adds the nodes that compute `function(values)`, and returns the one result.

    Args:
        graph: The graph to add to.
        function: A JAX function of one tree of arrays.
        values: That tree, with a `Value` in place of each array.
        shapes: The same tree, with arrays that have the right shapes and types.
    """
    jaxpr = jax.make_jaxpr(function)(shapes)
    (result,) = _evaluate(graph, jaxpr, jax.tree.leaves(values))
    return graph.value(result)


def _evaluate(graph: Graph, closed: ClosedJaxpr, arguments: Sequence) -> list:
    """Interprets a jaxpr whose arguments and results are each a `Value` or a constant array."""
    environment = dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))
    environment.update(zip(closed.jaxpr.invars, arguments, strict=True))

    def read(variable: Any) -> Any:
        if isinstance(variable, Literal):
            abstract_value: Any = variable.aval
            return np.asarray(variable.val, abstract_value.dtype)
        return environment[variable]

    for equation in closed.jaxpr.eqns:
        inputs = [read(variable) for variable in equation.invars]
        if equation.primitive.name in _CALLS:
            inner_jaxpr = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
            results = _evaluate(graph, inner_jaxpr, inputs)
        elif any(isinstance(x, Value) for x in inputs):
            results = _emit(graph, equation, [graph.value(x) for x in inputs])
        else:
            results = constants.compute(equation, inputs)
        if not isinstance(results, list | tuple):
            results = [results]
        environment.update(zip(equation.outvars, results, strict=True))
    return [read(variable) for variable in closed.jaxpr.outvars]


def _emit(graph: Graph, equation: JaxprEqn, inputs: list[Value]) -> Any:
    """Adds the nodes of one operation, and returns its result or the list of its results.

    A parameter that the operation's rule does not take is refused. Otherwise a new option of JAX
    could silently change the scores.
    """
    name = equation.primitive.name
    rule = getattr(Rules(graph, equation, _evaluate), f"emit_{name}", None)
    if rule is None and name not in SAME_MEANING:
        raise unsupported(f"JAX's operation {name!r}")

    accepted = inspect.signature(rule).parameters if rule else ()
    arguments = {}
    for key, value in equation.params.items():
        if key in accepted:
            arguments[key] = value
        elif key not in _IGNORED_PARAMETERS and value is not None:
            raise unsupported(f"JAX's operation {name!r} with {key}={value!r:.80}")
    if rule is None:
        return graph(SAME_MEANING[name], *inputs)
    return rule(*inputs, **arguments)
