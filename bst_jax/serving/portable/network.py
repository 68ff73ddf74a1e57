"""A JAX function of fixed shapes as ONNX nodes.

jax2onnx does this too, but needs an older Orbax than our checkpoints do, so no install holds both.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

from bst_jax.core.errors import UserError
from bst_jax.serving.portable.graph import Graph, Value

_SAME_MEANING = {
    **{name: name.title() for name in ("add", "sub", "mul", "div", "neg", "abs", "max", "min")},
    **{name: name.title() for name in ("exp", "log", "sqrt", "tanh", "sin", "cos", "erf", "pow")},
    **{"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"},
    **{"logistic": "Sigmoid", "stop_gradient": "Identity", "copy": "Identity"},
}
_CALLS = ("jit", "custom_jvp_call", "custom_vjp_call")


def translated(graph: Graph, function: Callable, values: Any, shapes: Any) -> Value:
    """`function(values)`, for a tree of values with these shapes and types."""
    (result,) = _evaluate(graph, jax.make_jaxpr(function)(shapes), jax.tree.leaves(values))
    return graph.value(result)


def _evaluate(graph: Graph, closed: ClosedJaxpr, arguments: Sequence) -> list:
    known = dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))
    known |= zip(closed.jaxpr.invars, arguments, strict=True)

    def read(variable: Any) -> Any:
        is_literal = isinstance(variable, Literal)
        return np.asarray(variable.val, variable.aval.dtype) if is_literal else known[variable]

    for step in closed.jaxpr.eqns:
        inputs, name = [*map(read, step.invars)], step.primitive.name
        if name in _CALLS:
            results = _evaluate(
                graph, step.params.get("jaxpr") or step.params["call_jaxpr"], inputs
            )
        elif not any(isinstance(x, Value) for x in inputs):
            results = step.primitive.bind(*inputs, **step.params)
        elif name in _SAME_MEANING:
            results = graph(_SAME_MEANING[name], *inputs)
        elif rule := getattr(_Rules(graph, step), f"of_{name}", None):
            results = rule(*map(graph.value, inputs), **step.params)
        else:
            raise UserError(f"The ONNX export lacks JAX's operation {name!r}. Use --format=jax.")
        known |= zip(
            step.outvars, results if isinstance(results, list | tuple) else [results], strict=True
        )
    return [*map(read, closed.jaxpr.outvars)]


class _Rules:
    """A method for each operation, with its inputs and parameters."""

    def __init__(self, graph: Graph, step: Any) -> None:
        self.graph, self.step, self.shapes = graph, step, [x.aval.shape for x in step.invars]
        self.shape, self.dtype = step.outvars[0].aval.shape, step.outvars[0].aval.dtype

    def of_ne(self, left: Value, right: Value) -> Value:
        return self.graph("Not", self.graph("Equal", left, right))

    def of_and(self, left: Value, right: Value) -> Value:
        return self.graph("And" if self.dtype == bool else "BitwiseAnd", left, right)

    def of_or(self, left: Value, right: Value) -> Value:
        return self.graph("Or" if self.dtype == bool else "BitwiseOr", left, right)

    def of_not(self, x: Value) -> Value:
        return self.graph("Not" if self.dtype == bool else "BitwiseNot", x)

    def of_log1p(self, x: Value, **_: Any) -> Value:
        return self.graph("Log", x + np.ones((), self.dtype))

    def of_rsqrt(self, x: Value, **_: Any) -> Value:
        return self.graph("Reciprocal", self.graph("Sqrt", x))

    def of_square(self, x: Value) -> Value:
        return x * x

    def of_integer_pow(self, x: Value, y: int) -> Value:
        return self.graph("Pow", x, np.array(y, self.dtype))

    def of_select_n(self, which: Value, first: Value, second: Value) -> Value:
        wide = np.int32 if self.dtype == bool else self.dtype
        return which.astype(bool).where(second.astype(wide), first.astype(wide)).astype(self.dtype)

    def of_convert_element_type(self, x: Value, **_: Any) -> Value:
        return x.astype(self.dtype)

    def of_broadcast_in_dim(self, x: Value, broadcast_dimensions: tuple, **_: Any) -> Value:
        return self._spread(x, self.shapes[0], broadcast_dimensions)

    def of_reshape(self, x: Value, **_: Any) -> Value:
        return self._shaped(x, self.shape)

    of_squeeze = of_reshape

    def of_transpose(self, x: Value, permutation: tuple) -> Value:
        return self.graph("Transpose", x, perm=permutation)

    def of_concatenate(self, *parts: Value, dimension: int) -> Value:
        return self.graph("Concat", *parts, axis=dimension)

    def of_stack(self, *parts: Value, axis: int) -> Value:
        return self.graph("Concat", *(part.expanded(axis) for part in parts), axis=axis)

    def of_unstack(self, x: Value, axis: int) -> list[Value]:
        return [self.graph("Gather", x, at, axis=axis) for at in range(self.shapes[0][axis])]

    def of_split(self, x: Value, sizes: tuple, axis: int) -> list[Value]:
        return self.graph("Split", x, np.array(sizes, np.int64), axis=axis, outputs=len(sizes))

    def of_tile(self, x: Value, reps: tuple) -> Value:
        return self.graph("Tile", x, reps)

    def of_slice(self, x: Value, start_indices: tuple, limit_indices: tuple, strides: Any) -> Value:
        axes = [*range(len(self.shape))]
        return self.graph(
            "Slice", x, start_indices, limit_indices, axes, strides or [1] * len(axes)
        )

    def of_pad(self, x: Value, filler: Value, padding_config: tuple) -> Value:
        before, after, between = zip(*padding_config, strict=True)
        if any(between):
            raise UserError("The ONNX export cannot pad between elements. Use --format=jax.")
        return self.graph("Pad", x, np.array(before + after, np.int64), filler)

    def of_reduce_sum(self, x: Value, axes: tuple, **_: Any) -> Value:
        return self.graph("ReduceSum", x, axes, keepdims=0)

    def of_reduce_max(self, x: Value, axes: tuple, **_: Any) -> Value:
        return self.graph("ReduceMax", x, axes, keepdims=0)

    def of_reduce_or(self, x: Value, axes: tuple, **_: Any) -> Value:
        return self.of_reduce_max(x.astype(np.int32), axes).astype(bool)

    def of_dot_general(
        self, left: Value, right: Value, dimension_numbers: tuple, **_: Any
    ) -> Value:
        matrices: list[Value] = []
        for x, shape, summed, batch in zip(
            (left, right), self.shapes, *dimension_numbers, strict=True
        ):
            free = [axis for axis in range(len(shape)) if axis not in (*summed, *batch)]
            groups = (batch, summed, free) if matrices else (batch, free, summed)
            ordered = self.graph("Transpose", x, perm=[int(a) for group in groups for a in group])
            matrices.append(self._shaped(ordered, [math.prod(shape[a] for a in g) for g in groups]))
        return self._shaped(self.graph("MatMul", *matrices), self.shape)

    def of_gather(self, x: Value, starts: Value, **params: Any) -> Value:
        """Each element's place in the flat array is its place for starts of 0, plus a shift."""
        (shape, of_starts), numbers = self.shapes, params["dimension_numbers"]
        places = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
        first = self.step.primitive.bind(places, np.zeros(of_starts, np.int32), **params)
        axes = [*numbers.start_index_map]
        last, strides = (
            np.subtract(shape, params["slice_sizes"])[axes],
            np.array(places.strides) // 4,
        )
        inside = self.graph("Min", self.graph("Max", starts.astype(np.int64), 0), last)
        kept = [axis for axis in range(len(self.shape)) if axis not in numbers.offset_dims]
        shifts = self._spread((inside * strides[axes]).count(-1), of_starts[:-1], kept)
        return x.reshape(-1)[shifts + np.asarray(first, np.int64)]

    def of_scan(self, *inputs: Value, jaxpr: ClosedJaxpr, length: int, **params: Any) -> list:
        if "ft_in" in params:  # Since JAX 0.11
            fixed, carried, _ = (len([*part]) for part in params["ft_in"].unpack())
        else:
            fixed, carried = params["num_consts"], params["num_carry"]
        carry, results = inputs[fixed : fixed + carried], []
        direction = -1 if params["reverse"] else 1
        for at in range(length)[::direction]:
            own = [*inputs[:fixed], *carry, *(x[at] for x in inputs[fixed + carried :])]
            outputs = [*map(self.graph.value, _evaluate(self.graph, jaxpr, own))]
            carry = tuple(outputs[:carried])
            results.append(outputs[carried:])
        return [
            *carry,
            *(self.of_stack(*x, axis=0) for x in zip(*results[::direction], strict=True)),
        ]

    def _shaped(self, x: Value, shape: Sequence[int]) -> Value:
        return self.graph("Reshape", x, np.array(shape, np.int64), allowzero=1)

    def _spread(self, x: Value, shape: tuple, axes: Sequence[int]) -> Value:
        sizes = np.ones(len(self.shape), np.int64)
        sizes[[*axes]] = shape
        return self.graph("Expand", self._shaped(x, sizes.tolist()), np.array(self.shape, np.int64))
