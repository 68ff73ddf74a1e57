"""A JAX function of fixed shapes as ONNX nodes.

jax2onnx does this too, but needs an older Orbax than our checkpoints do, so no install holds both.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal
from jax.lax import GatherScatterMode

from bst_jax.core.errors import UserError
from bst_jax.exporting.onnx.graph import Graph, Value

_SAME_MEANING = {
    **{name: name.title() for name in ("add", "sub", "div", "neg", "abs", "max", "min")},
    **{name: name.title() for name in ("exp", "log", "sqrt", "tanh", "sin", "cos", "erf", "pow")},
    **{"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"},
    **{"logistic": "Sigmoid", "stop_gradient": "Identity", "copy": "Identity"},
}
_CALLS = ("jit", "custom_jvp_call", "custom_vjp_call")
# Parameters that say where or how fast an operation runs, or that only repeat its result's shape
# or type. Any other one must be named by the operation's rule, or be unset.
_WITHOUT_EFFECT = {
    *("sharding", "out_sharding", "accuracy", "unroll", "linear"),
    *("unique_indices", "indices_are_sorted"),
    *("shape", "new_sizes", "new_dtype", "weak_type", "out_dtype", "preferred_element_type"),
}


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
        else:
            results = _converted(graph, step, [*map(graph.value, inputs)])
        known |= zip(
            step.outvars, results if isinstance(results, list | tuple) else [results], strict=True
        )
    return [*map(read, closed.jaxpr.outvars)]


def _converted(graph: Graph, step: Any, inputs: list[Value]) -> Any:
    """The results of one operation. A parameter that its rule does not take is refused."""
    name = step.primitive.name
    rule = getattr(_Rules(graph, step), f"of_{name}", None)
    if rule is None and name not in _SAME_MEANING:
        raise _lack(f"JAX's operation {name!r}")
    taken = inspect.signature(rule).parameters if rule else ()
    for key, value in step.params.items():
        if key not in taken and key not in _WITHOUT_EFFECT and value is not None:
            raise _lack(f"JAX's operation {name!r} with {key}={value!r:.80}")
    if rule is None:
        return graph(_SAME_MEANING[name], *inputs)
    return rule(*inputs, **{key: value for key, value in step.params.items() if key in taken})


def _lack(what: str) -> UserError:
    return UserError(f"The ONNX export lacks {what}. Use --format=jax.")


class _Rules:
    """A method for each operation, with its inputs and parameters."""

    def __init__(self, graph: Graph, step: Any) -> None:
        self.graph, self.step, self.shapes = graph, step, [x.aval.shape for x in step.invars]
        self.shape, self.dtype = step.outvars[0].aval.shape, step.outvars[0].aval.dtype

    def of_mul(self, left: Value, right: Value) -> Value:
        return self._as_result(left, 0) * self._as_result(right, 1)

    def of_ne(self, left: Value, right: Value) -> Value:
        return self.graph("Not", self.graph("Equal", left, right))

    def of_and(self, left: Value, right: Value) -> Value:
        return self.graph("And" if self.dtype == bool else "BitwiseAnd", left, right)

    def of_or(self, left: Value, right: Value) -> Value:
        return self.graph("Or" if self.dtype == bool else "BitwiseOr", left, right)

    def of_not(self, x: Value) -> Value:
        return self.graph("Not" if self.dtype == bool else "BitwiseNot", x)

    def of_log1p(self, x: Value) -> Value:
        return self.graph("Log", x + np.ones((), self.dtype))

    def of_rsqrt(self, x: Value) -> Value:
        return self.graph("Reciprocal", self.graph("Sqrt", x))

    def of_square(self, x: Value) -> Value:
        return x * x

    def of_integer_pow(self, x: Value, y: int) -> Value:
        return self.graph("Pow", x, np.array(y, self.dtype))

    def of_select_n(self, which: Value, *cases: Value) -> Value:
        wide = np.int32 if self.dtype == bool else self.dtype
        chosen = cases[0].astype(wide)
        for number, case in enumerate(cases[1:], 1):
            is_chosen = self.graph("Equal", which.astype(np.int64), number)
            chosen = is_chosen.where(case.astype(wide), chosen)
        return chosen.astype(self.dtype)

    def of_convert_element_type(self, x: Value) -> Value:
        return x.astype(self.dtype)

    def of_broadcast_in_dim(self, x: Value, broadcast_dimensions: tuple) -> Value:
        order = np.argsort(broadcast_dimensions).tolist()
        shape = tuple(self.shapes[0][axis] for axis in order)
        return self._spread(self.of_transpose(x, order), shape, sorted(broadcast_dimensions))

    def of_reshape(self, x: Value, dimensions: tuple | None) -> Value:
        """`dimensions` is the order in which the axes are read, as under `order="F"`."""
        return self._shaped(self.of_transpose(x, dimensions or ()), self.shape)

    def of_squeeze(self, x: Value, dimensions: tuple) -> Value:
        return self._shaped(x, self.shape)

    def of_transpose(self, x: Value, permutation: Sequence[int]) -> Value:
        order = [int(axis) for axis in permutation]
        return x if order == sorted(order) else self.graph("Transpose", x, perm=order)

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
            raise _lack("JAX's operation 'pad' with padding between elements")
        return self.graph("Pad", x, np.array(before + after, np.int64), filler)

    def of_reduce_sum(self, x: Value, axes: tuple) -> Value:
        return self._reduced("ReduceSum", x, axes)

    def of_reduce_max(self, x: Value, axes: tuple) -> Value:
        return self._reduced("ReduceMax", x, axes)

    def of_reduce_or(self, x: Value, axes: tuple) -> Value:
        if self.dtype != bool:
            raise _lack("JAX's operation 'reduce_or' on integers")
        return self.of_reduce_max(x.astype(np.int32), axes).astype(bool)

    def of_dot_general(
        self, left: Value, right: Value, dimension_numbers: tuple, precision: Any
    ) -> Value:
        # A level of precision only allows rounding. An algorithm demands it, in types of its own.
        if precision is not None and not isinstance(precision, tuple):
            raise _lack(f"JAX's operation 'dot_general' with precision={precision}")
        left = self._as_result(left, 0)
        right = self._as_result(right, 1)
        matrices: list[Value] = []
        for x, shape, summed, batch in zip(
            (left, right), self.shapes, *dimension_numbers, strict=True
        ):
            free = [axis for axis in range(len(shape)) if axis not in (*summed, *batch)]
            groups = (batch, summed, free) if matrices else (batch, free, summed)
            ordered = self.of_transpose(x, [axis for group in groups for axis in group])
            matrices.append(self._shaped(ordered, [math.prod(shape[a] for a in g) for g in groups]))
        return self._shaped(self.graph("MatMul", *matrices), self.shape)

    def of_gather(
        self,
        x: Value,
        starts: Value,
        dimension_numbers: Any,
        slice_sizes: tuple,
        mode: GatherScatterMode,
        fill_value: Any,
    ) -> Value:
        """Each element's place in the flat array is its place for starts of 0, plus a shift."""
        if mode == GatherScatterMode.ONE_HOT:
            raise _lack("JAX's operation 'gather' with mode='one_hot'")
        shape, of_starts = self.shapes
        places = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
        zeros = np.zeros(of_starts, np.int32)
        first = jax.lax.gather(places, zeros, dimension_numbers, slice_sizes, mode="clip")
        axes = [*dimension_numbers.start_index_map]
        last = np.subtract(shape, slice_sizes)[axes]
        strides = np.array(places.strides)[axes] // places.itemsize
        starts = starts.astype(np.int64)
        inside = self.graph("Min", self.graph("Max", starts, 0), last)
        kept = [a for a in range(len(self.shape)) if a not in dimension_numbers.offset_dims]
        shifts = self._spread((inside * strides).count(-1), of_starts[:-1], kept)
        gathered = x.reshape(-1)[shifts + np.asarray(first, np.int64)]
        if mode != GatherScatterMode.FILL_OR_DROP:
            return gathered
        outside = self.of_ne(starts, inside).count(-1) > 0
        filler = self.graph.value(np.array(fill_value, self.dtype))
        return self.of_select_n(self._spread(outside, of_starts[:-1], kept), gathered, filler)

    def of_scan(
        self,
        *inputs: Value,
        jaxpr: ClosedJaxpr,
        length: int,
        reverse: bool,
        num_consts: int = 0,
        num_carry: int = 0,
        ft_in: Any = None,
        ft_out: Any = None,
    ) -> list:
        fixed = num_consts
        carried = num_carry
        if ft_in is not None:  # Since JAX 0.11, this groups the inputs, and `ft_out` the outputs.
            fixed, carried, _ = (len([*part]) for part in ft_in.unpack())
        carry, results = inputs[fixed : fixed + carried], []
        direction = -1 if reverse else 1
        for at in range(length)[::direction]:
            own = [*inputs[:fixed], *carry, *(x[at] for x in inputs[fixed + carried :])]
            outputs = [*map(self.graph.value, _evaluate(self.graph, jaxpr, own))]
            carry = tuple(outputs[:carried])
            results.append(outputs[carried:])
        return [
            *carry,
            *(self.of_stack(*x, axis=0) for x in zip(*results[::direction], strict=True)),
        ]

    def _as_result(self, x: Value, position: int) -> Value:
        """The input at this position in the result's type, which a parameter may have widened."""
        return x if self.step.invars[position].aval.dtype == self.dtype else x.astype(self.dtype)

    def _reduced(self, op: str, x: Value, axes: tuple) -> Value:
        """Given no axes, ONNX would reduce all of them, where JAX reduces none."""
        return self.graph(op, x, axes, keepdims=0) if axes else x

    def _shaped(self, x: Value, shape: Sequence[int]) -> Value:
        return self.graph("Reshape", x, np.array(shape, np.int64), allowzero=1)

    def _spread(self, x: Value, shape: tuple, axes: Sequence[int]) -> Value:
        sizes = np.ones(len(self.shape), np.int64)
        sizes[[*axes]] = shape
        return self.graph("Expand", self._shaped(x, sizes.tolist()), np.array(self.shape, np.int64))
