"""This file gives the ONNX form of each JAX primitive that an exported network may use.

To support a new primitive, add it to `SAME_MEANING`, or give `Rules` a method for it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.lax import GatherScatterMode

from bst_jax.core.errors import UserError
from bst_jax.exporting.onnx.graph import Graph, Value

# These primitives are each one ONNX operation with the same inputs.
SAME_MEANING = {
    **{name: name.title() for name in ("add", "sub", "div", "neg", "abs", "max", "min")},
    **{name: name.title() for name in ("exp", "log", "sqrt", "tanh", "sin", "cos", "erf", "pow")},
    **{"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"},
    **{"logistic": "Sigmoid", "asinh": "Asinh", "stop_gradient": "Identity", "copy": "Identity"},
}


def unsupported(what: str) -> UserError:
    """Returns the error for something that has no ONNX form here."""
    return UserError(f"The ONNX export lacks {what}. Use --format=jax.")


class Rules:
    """The method `emit_NAME` adds the nodes for one use of the primitive NAME, as in `jax.lax`.

    A method takes the primitive's inputs by position, and its parameters by their names in JAX.

    Args:
        graph: The graph to add to.
        equation: The jaxpr's equation, which has the shapes and types of the inputs and results.
        evaluate: It adds the nodes of an inner jaxpr, given the graph, that jaxpr and its inputs.
    """

    def __init__(
        self, graph: Graph, equation: Any, evaluate: Callable[[Graph, ClosedJaxpr, list], list]
    ) -> None:
        self.graph = graph
        self.input_shapes = [variable.aval.shape for variable in equation.invars]
        self.input_dtypes = [variable.aval.dtype for variable in equation.invars]
        self.result_shape = equation.outvars[0].aval.shape
        self.result_dtype = equation.outvars[0].aval.dtype
        self._result_is_bool = self.result_dtype == np.bool_
        self._evaluate = evaluate

    # Operations that work element by element.

    def emit_mul(self, left: Value, right: Value) -> Value:
        """Multiplies in the result's type."""
        return self._in_result_type(left, 0) * self._in_result_type(right, 1)

    def emit_ne(self, left: Value, right: Value) -> Value:
        """Tests for inequality."""
        return ~left.equals(right)

    def emit_and(self, left: Value, right: Value) -> Value:
        """Takes the logical AND of booleans, or the bitwise AND of integers."""
        return self.graph("And" if self._result_is_bool else "BitwiseAnd", left, right)

    def emit_or(self, left: Value, right: Value) -> Value:
        """Takes the logical OR of booleans, or the bitwise OR of integers."""
        return self.graph("Or" if self._result_is_bool else "BitwiseOr", left, right)

    def emit_not(self, x: Value) -> Value:
        """Negates booleans, or flips the bits of integers."""
        return self.graph("Not" if self._result_is_bool else "BitwiseNot", x)

    def emit_log1p(self, x: Value) -> Value:
        """Computes log(1 + x)."""
        return self.graph("Log", x + np.ones((), self.result_dtype))

    def emit_rsqrt(self, x: Value) -> Value:
        """Computes 1 / √x."""
        return self.graph("Reciprocal", self.graph("Sqrt", x))

    def emit_square(self, x: Value) -> Value:
        """Computes x²."""
        return x * x

    def emit_integer_pow(self, x: Value, y: int) -> Value:
        """Raises x to the constant power y."""
        return self.graph("Pow", x, np.array(y, self.result_dtype))

    def emit_select_n(self, which: Value, *cases: Value) -> Value:
        """Takes each element from the case that `which` numbers."""
        if self.input_dtypes[0] == np.bool_ and len(cases) == 2 and not self._result_is_bool:
            return which.where(cases[1], cases[0])
        # ONNX Runtime's Where cannot choose between booleans.
        dtype = np.int32 if self._result_is_bool else self.result_dtype
        result = cases[0].astype(dtype)
        for number, case in enumerate(cases[1:], 1):
            is_selected = which.astype(np.int64).equals(number)
            result = is_selected.where(case.astype(dtype), result)
        return result.astype(self.result_dtype)

    def emit_convert_element_type(self, x: Value) -> Value:
        """Casts to the result's type."""
        return self._in_result_type(x, 0)

    # Operations that rearrange elements.

    def emit_broadcast_in_dim(self, x: Value, broadcast_dimensions: tuple) -> Value:
        """Broadcasts to the result's shape. Axis i of x becomes `broadcast_dimensions[i]`."""
        order = np.argsort(broadcast_dimensions).tolist()
        sorted_shape = tuple(self.input_shapes[0][axis] for axis in order)
        sorted_x = self.emit_transpose(x, order)
        return self._broadcast_to_result(sorted_x, sorted_shape, sorted(broadcast_dimensions))

    def emit_reshape(self, x: Value, dimensions: tuple | None) -> Value:
        """Reshapes. `dimensions` is the order in which the axes are read, as under `order="F"`."""
        return self._reshape(self.emit_transpose(x, dimensions or ()), self.result_shape)

    def emit_squeeze(self, x: Value, dimensions: tuple) -> Value:
        """Drops axes of size 1."""
        return self._reshape(x, self.result_shape)

    def emit_transpose(self, x: Value, permutation: Sequence[int]) -> Value:
        """Permutes the axes, and adds no node if they are in order already."""
        order = [int(axis) for axis in permutation]
        return x if order == sorted(order) else self.graph("Transpose", x, perm=order)

    def emit_concatenate(self, *parts: Value, dimension: int) -> Value:
        """Joins arrays along an axis that they have."""
        return self.graph("Concat", *parts, axis=dimension)

    def emit_stack(self, *parts: Value, axis: int) -> Value:
        """Joins arrays along a new axis."""
        return self.graph("Concat", *(part.unsqueeze(axis) for part in parts), axis=axis)

    def emit_unstack(self, x: Value, axis: int) -> list[Value]:
        """Returns each slice along an axis, without that axis."""
        length = self.input_shapes[0][axis]
        return [self.graph("Gather", x, index, axis=axis) for index in range(length)]

    def emit_split(self, x: Value, sizes: tuple, axis: int) -> list[Value]:
        """Cuts an axis into parts of these sizes."""
        return self.graph("Split", x, np.array(sizes, np.int64), axis=axis, outputs=len(sizes))

    def emit_tile(self, x: Value, reps: tuple) -> Value:
        """Repeats the array along each axis."""
        return self.graph("Tile", x, reps)

    def emit_slice(
        self, x: Value, start_indices: tuple, limit_indices: tuple, strides: Any
    ) -> Value:
        """Takes a slice with constant bounds."""
        axes = list(range(len(self.result_shape)))
        steps = strides or [1] * len(axes)
        return self.graph("Slice", x, start_indices, limit_indices, axes, steps)

    def emit_pad(self, x: Value, filler: Value, padding_config: tuple) -> Value:
        """Pads the ends of each axis with a constant."""
        before, after, between = zip(*padding_config, strict=True)
        if any(between):
            raise unsupported("JAX's operation 'pad' with padding between elements")
        return self.graph("Pad", x, np.array(before + after, np.int64), filler)

    # Reductions.

    def emit_reduce_sum(self, x: Value, axes: tuple) -> Value:
        """Sums over some axes."""
        return self._reduce("ReduceSum", x, axes)

    def emit_reduce_max(self, x: Value, axes: tuple) -> Value:
        """Takes the maximum over some axes."""
        return self._reduce("ReduceMax", x, axes)

    def emit_reduce_or(self, x: Value, axes: tuple) -> Value:
        """Tests whether any boolean along some axes is True."""
        if not self._result_is_bool:
            raise unsupported("JAX's operation 'reduce_or' on integers")
        return self.emit_reduce_max(x.astype(np.int32), axes).astype(bool)

    # Operations that ONNX has no close match for.

    def emit_dot_general(
        self, left: Value, right: Value, dimension_numbers: tuple, precision: Any
    ) -> Value:
        """Computes any contraction as one product [batch, free, summed] @ [batch, summed, free]."""
        # A tuple of precision levels only allows rounding. Anything else names an algorithm, which
        # demands rounding to types of its own.
        if precision is not None and not isinstance(precision, tuple):
            raise unsupported(f"JAX's operation 'dot_general' with precision={precision}")
        (left_summed, right_summed), (left_batch, right_batch) = dimension_numbers
        left_shape, right_shape = self.input_shapes
        left_free = _other_axes(left_shape, [*left_summed, *left_batch])
        right_free = _other_axes(right_shape, [*right_summed, *right_batch])

        left_groups = [left_free, left_summed]
        right_groups = [right_summed, right_free]
        if left_batch:  # Without this axis, ONNX Runtime can prepare a matrix of weights once.
            left_groups.insert(0, left_batch)
            right_groups.insert(0, right_batch)
        left_matrices = self._merge_axes(self._in_result_type(left, 0), left_shape, left_groups)
        right_matrices = self._merge_axes(self._in_result_type(right, 1), right_shape, right_groups)
        product = self.graph("MatMul", left_matrices, right_matrices)
        is_plain_product = not left_batch and len(left_free) == len(right_free) == 1
        return product if is_plain_product else self._reshape(product, self.result_shape)

    def emit_gather(
        self,
        x: Value,
        starts: Value,
        dimension_numbers: Any,
        slice_sizes: tuple,
        mode: GatherScatterMode,
        fill_value: Any,
    ) -> Value:
        """Takes slices at computed starts, by indexing the flattened array.

        An element's flat index is the one that it would have if all the starts were 0, plus a shift
        for its slice's start. JAX works out the first part here, and the graph the second.
        """
        if mode == GatherScatterMode.ONE_HOT:
            raise unsupported("JAX's operation 'gather' with mode='one_hot'")
        shape, starts_shape = self.input_shapes
        flat_indices = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
        zero_starts = np.zeros(starts_shape, np.int32)
        base_indices = jax.lax.gather(
            flat_indices, zero_starts, dimension_numbers, slice_sizes, mode="clip"
        )

        indexed_axes = list(dimension_numbers.start_index_map)
        max_starts = np.subtract(shape, slice_sizes)[indexed_axes]
        strides = np.array(flat_indices.strides)[indexed_axes] // flat_indices.itemsize
        index_axis = len(starts_shape) - 1
        starts = starts.astype(np.int64)
        clipped_starts = self.graph("Min", self.graph("Max", starts, 0), max_starts)

        def for_each_element(value_by_slice: Value) -> Value:
            slice_axes = _other_axes(self.result_shape, dimension_numbers.offset_dims)
            return self._broadcast_to_result(value_by_slice, starts_shape[:-1], slice_axes)

        shifts = for_each_element((clipped_starts * strides).sum(index_axis))
        gathered = x.reshape(-1)[shifts + np.asarray(base_indices, np.int64)]
        if mode != GatherScatterMode.FILL_OR_DROP:
            return gathered
        is_out_of_bounds = self.emit_ne(starts, clipped_starts).sum(index_axis) > 0
        filler = self.graph.value(np.array(fill_value, self.result_dtype))
        return self.emit_select_n(for_each_element(is_out_of_bounds), gathered, filler)

    def emit_scan(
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
        """Unrolls a loop. Its inputs are constants, then the carried state, and then sequences."""
        if ft_in is not None:  # Since JAX 0.11, this groups the inputs, and `ft_out` the outputs.
            constant_group, carry_group, _ = ft_in.unpack()
            num_consts = len(list(constant_group))
            num_carry = len(list(carry_group))
        constants = inputs[:num_consts]
        carry = list(inputs[num_consts : num_consts + num_carry])
        sequences = inputs[num_consts + num_carry :]

        outputs_by_step = []
        for step in reversed(range(length)) if reverse else range(length):
            arguments = [*constants, *carry, *(sequence[step] for sequence in sequences)]
            results = [self.graph.value(x) for x in self._evaluate(self.graph, jaxpr, arguments)]
            carry = results[:num_carry]
            outputs_by_step.append(results[num_carry:])
        if reverse:
            outputs_by_step.reverse()
        stacked = [self.emit_stack(*steps, axis=0) for steps in zip(*outputs_by_step, strict=True)]
        return carry + stacked

    def _in_result_type(self, x: Value, position: int) -> Value:
        """Casts the input at this position to the result's type, which may be a wider one."""
        if self.input_dtypes[position] == self.result_dtype:
            return x
        return x.astype(self.result_dtype)

    def _reduce(self, operation: str, x: Value, axes: tuple) -> Value:
        # Given no axes, ONNX would reduce all of them, where JAX reduces none.
        return self.graph(operation, x, axes, keepdims=0) if axes else x

    def _reshape(self, x: Value, shape: Sequence[int]) -> Value:
        # Without `allowzero`, ONNX would read a size of 0 as "keep this axis".
        return self.graph("Reshape", x, np.array(shape, np.int64), allowzero=1)

    def _merge_axes(self, x: Value, shape: tuple, groups: list[Sequence[int]]) -> Value:
        """Transposes and reshapes, so that each group of axes becomes one axis."""
        order = [axis for group in groups for axis in group]
        sizes = [math.prod(shape[axis] for axis in group) for group in groups]
        transposed = self.emit_transpose(x, order)
        is_merged = all(len(group) == 1 for group in groups)
        return transposed if is_merged else self._reshape(transposed, sizes)

    def _broadcast_to_result(self, x: Value, shape: tuple, axes: Sequence[int]) -> Value:
        """Broadcasts x, which has this shape and lies along these ascending axes of the result."""
        sizes = np.ones(len(self.result_shape), np.int64)
        sizes[list(axes)] = shape
        aligned = self._reshape(x, sizes.tolist())
        return self.graph("Expand", aligned, np.array(self.result_shape, np.int64))


def _other_axes(shape: tuple, axes: Sequence[int]) -> list[int]:
    """Returns the axes of a shape that are not among these."""
    return [axis for axis in range(len(shape)) if axis not in axes]
