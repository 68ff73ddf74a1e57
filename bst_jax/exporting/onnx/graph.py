"""These classes let Python code build an ONNX graph much as it would compute with NumPy.

    graph = Graph()
    x = graph.input("x", np.float32, ("rows",))
    y = graph("Exp", x) + np.float32(1)  # This adds two nodes and a constant.
    model = graph.model({"y": y}, ("rows",))

ONNX converts no types by itself. A Python int becomes an int64 and a Python float a float64, so
other constants need a NumPy type, as above.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bst_jax.core.errors import UserError

OPSETS = [helper.make_opsetid("", 20), helper.make_opsetid("ai.onnx.ml", 4)]
_MAX_LOOP_STEPS = 10_000


def _binary_operator(operation: str) -> Callable[["Value", Any], "Value"]:
    """Returns a method of `Value` that adds a node of this ONNX operation."""
    return lambda left, right: left.graph(operation, left, right)


@dataclass(frozen=True, eq=False)
class Value:
    """A `Value` stands for a tensor of the graph. Each operation on it adds a node.

    `values[indices]` takes rows, and a negative index counts from the end.
    """

    graph: "Graph"
    name: str

    __add__ = _binary_operator("Add")
    __sub__ = _binary_operator("Sub")
    __mul__ = _binary_operator("Mul")
    __floordiv__ = _binary_operator("Div")  # Unlike Python, ONNX rounds integers towards 0.
    __mod__ = _binary_operator("Mod")
    __and__ = _binary_operator("And")
    __or__ = _binary_operator("Or")
    __lt__ = _binary_operator("Less")
    __gt__ = _binary_operator("Greater")
    __ge__ = _binary_operator("GreaterOrEqual")
    __getitem__ = _binary_operator("Gather")
    equals = _binary_operator("Equal")

    def __invert__(self) -> "Value":
        return self.graph("Not", self)

    def astype(self, dtype: Any) -> "Value":
        """Casts the tensor to a NumPy type, or to `str`."""
        return self.graph("Cast", self, to=_element_type(dtype))

    def reshape(self, *shape: int) -> "Value":
        """Gives the tensor a new shape, in which one size may be −1."""
        return self.graph("Reshape", self, np.array(shape, np.int64))

    def unsqueeze(self, axis: int) -> "Value":
        """Inserts an axis of size 1."""
        return self.graph("Unsqueeze", self, [axis])

    def where(self, if_true: Any, if_false: Any) -> "Value":
        """Chooses between two values element by element, with this tensor as the condition."""
        return self.graph("Where", self, if_true, if_false)

    def sum(self, axis: int) -> "Value":
        """Sums integers or booleans along an axis, as int64."""
        # Up to version 1.30, ONNX Runtime ignores a negative axis if the tensor is empty.
        assert axis >= 0
        return self.graph("ReduceSum", self.astype(np.int64), [axis], keepdims=0)

    def size(self, axis: int) -> "Value":
        """Returns the length of an axis, as a scalar."""
        return self.graph("Shape", self)[axis]

    def without_last_row(self) -> "Value":
        """Returns what `tensor[:-1]` would be in NumPy."""
        return self.graph("Slice", self, [0], [-1])


class Graph:
    """A `Graph` collects nodes, constants and inputs, and finally makes a model of them."""

    def __init__(self) -> None:
        self._inputs: dict[str, onnx.ValueInfoProto] = {}
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, np.ndarray] = {}
        # Constants are recognised by their `id`, so that weights that are used twice are stored
        # once. The object itself is held too, or Python could give its id to another one.
        self._constant_by_id: dict[int, tuple[Any, Value]] = {}
        self._names_given = 0

    def __call__(self, operation: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        """Adds a node, and returns its output, or a list of them if it has several `outputs`.

        An input that is not a `Value` becomes a constant.
        """
        input_names = [self.value(x).name for x in inputs]
        output_names = [self._new_name() for _ in range(outputs)]
        self._nodes.append(helper.make_node(operation, input_names, output_names, **attributes))
        values = [Value(self, name) for name in output_names]
        return values if outputs > 1 else values[0]

    def value(self, x: Any) -> Value:
        """Returns a `Value` as it is, and makes a constant of an array, a list or a scalar."""
        if isinstance(x, Value):
            return x
        if id(x) not in self._constant_by_id:
            name = self._new_name()
            self._constants[name] = np.asarray(x)
            self._constant_by_id[id(x)] = (x, Value(self, name))
        _, constant = self._constant_by_id[id(x)]
        return constant

    def input(self, name: str, dtype: Any, shape: tuple) -> Value:
        """Declares an input. One that was declared before keeps its first type, and is cast."""
        declared = self._inputs.setdefault(name, _declaration(name, dtype, shape))
        value = Value(self, name)
        return value if _has_type(declared, dtype) else value.astype(dtype)

    def optional_input(self, name: str, dtype: Any, shape: tuple) -> Value:
        """Declares an input that a client may leave out, in which case it has no rows."""
        # In ONNX, a constant with the name of an input is that input's default.
        row_shape = [size if isinstance(size, int) else 1 for size in shape[1:]]
        self._constants[name] = np.empty((0, *row_shape), object if dtype is str else dtype)
        return self.input(name, dtype, shape)

    def takes_text(self, name: str) -> bool:
        """Returns whether an input of this name has been declared as text."""
        return name in self._inputs and _has_type(self._inputs[name], str)

    def node_name(self, description: str) -> str:
        """Returns a unique name with this description. ONNX Runtime quotes it if the node fails."""
        return f"{description} ({self._new_name()})"

    def look_up(self, keys: Value, table: dict[str, int] | dict[float, int], default: int) -> Value:
        """Maps each text or float64 to its integer in the table, or else to the default."""
        # ONNX refuses an empty table, so that gets one entry that changes nothing.
        attributes: dict[str, Any] = {"values_int64s": list(table.values()) or [default]}
        if isinstance(next(iter(table), ""), str):
            attributes["keys_strings"] = list(table) or [""]
        else:
            attributes["keys_tensor"] = numpy_helper.from_array(np.array(list(table), np.float64))
        return self("LabelEncoder", keys, domain="ai.onnx.ml", default_int64=default, **attributes)

    def in_parts(self, count: Value, size: int, body: Callable[[Value], Value]) -> Value:
        """Returns a float32 matrix of `count` rows, which `body` computes `size` rows at a time.

        `body` gets the rows' indices. The last part is filled up by repeating the last index. The
        nodes that do not depend on the indices run only once, before the loop.
        """
        part_starts = self("Range", 0, count, size).unsqueeze(1)
        indices = self("Min", part_starts + np.arange(size), count - 1)
        subgraph = self._subgraph(lambda part: [body(part)], [(np.int64, [None])], [np.float32])
        self._nodes += _take_invariant_nodes(subgraph)
        parts = self("Scan", indices, body=subgraph, num_scan_inputs=1)
        return self("Flatten", parts, axis=2)[self("Range", 0, count, 1)]

    def while_loop(
        self, condition: Callable[[Value], Value], step: Callable[[Value], Value], texts: Value
    ) -> Value:
        """Applies `step` to a vector of texts for as long as the condition holds for them."""

        def body(_iteration: Value, _goes_on: Value, current: Value) -> list[Value]:
            updated = step(current)
            return [condition(updated), updated]

        subgraph = self._subgraph(body, [(np.int64, []), (bool, []), (str, [None])], [bool, str])
        return self("Loop", _MAX_LOOP_STEPS, condition(texts), texts, body=subgraph)

    def if_else(
        self, condition: Value, if_true: Callable[[], Value], if_false: Callable[[], Value]
    ) -> Value:
        """Returns the float32 result of one of two branches. The other one is not run."""
        then_branch = self._subgraph(lambda: [if_true()], [], [np.float32])
        else_branch = self._subgraph(lambda: [if_false()], [], [np.float32])
        return self("If", condition, then_branch=then_branch, else_branch=else_branch)

    def model(self, outputs: dict[str, Value], shape: tuple) -> onnx.ModelProto:
        """Returns the model with these float32 outputs of one shape.

        It leaves out the nodes, the constants and the inputs that the outputs do not need.
        """
        clashes = outputs.keys() & self._inputs.keys()
        if clashes:
            raise UserError(f"The column {clashes.pop()!r} has the name of an output. Rename it.")
        naming_nodes = [
            helper.make_node("Identity", [value.name], [name]) for name, value in outputs.items()
        ]
        nodes, used_names = _pruned(self._nodes + naming_nodes, set(outputs))
        graph = helper.make_graph(
            nodes,
            "bst_jax",
            inputs=[declared for name, declared in self._inputs.items() if name in used_names],
            outputs=[_declaration(name, np.float32, shape) for name in outputs],
            initializer=[
                numpy_helper.from_array(array, name)
                for name, array in self._constants.items()
                if name in used_names
            ],
        )
        return helper.make_model(graph, opset_imports=OPSETS, ir_version=9)

    def _subgraph(
        self,
        body: Callable[..., list[Value]],
        parameter_types: Sequence[tuple[Any, list]],
        result_dtypes: Sequence[Any],
    ) -> onnx.GraphProto:
        """Records the nodes that `body` adds as the graph of a loop or a branch.

        Args:
            body: It takes a `Value` for each parameter, and may also read those of the outer graph.
            parameter_types: The dtype and the shape of each parameter.
            result_dtypes: The dtype of each result.
        """
        outer_nodes = self._nodes
        self._nodes = []
        parameters = [Value(self, self._new_name()) for _ in parameter_types]
        # A subgraph's result must come from one of its own nodes.
        results = [self("Identity", result) for result in body(*parameters)]
        nodes, _ = _pruned(self._nodes, {result.name for result in results})
        self._nodes = outer_nodes

        inputs = [
            _declaration(parameter.name, dtype, shape)
            for parameter, (dtype, shape) in zip(parameters, parameter_types, strict=True)
        ]
        outputs = [
            _declaration(result.name, dtype, None)
            for result, dtype in zip(results, result_dtypes, strict=True)
        ]
        return helper.make_graph(nodes, self._new_name(), inputs, outputs)

    def _new_name(self) -> str:
        self._names_given += 1
        return f"bst_jax/{self._names_given}"


def _element_type(dtype: Any) -> int:
    """Returns ONNX's number for a NumPy type, or for `str`."""
    if dtype is str:
        return onnx.TensorProto.STRING
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _declaration(name: str, dtype: Any, shape: Any) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, _element_type(dtype), shape)


def _has_type(declared: onnx.ValueInfoProto, dtype: Any) -> bool:
    return declared.type.tensor_type.elem_type == _element_type(dtype)


def _pruned(
    nodes: list[onnx.NodeProto], outputs: set[str]
) -> tuple[list[onnx.NodeProto], set[str]]:
    """Returns the nodes that the outputs depend on, and the names of all the tensors involved."""
    used_names = set(outputs)
    needed_nodes = []
    for node in reversed(nodes):
        if used_names.intersection(node.output):
            needed_nodes.append(node)
            used_names.update(_names_read(node))
    return needed_nodes[::-1], used_names


def _take_invariant_nodes(body: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Removes the nodes of a loop's body that do not depend on its inputs, and returns them."""
    varying_names = {parameter.name for parameter in body.input}
    result_names = {result.name for result in body.output}
    invariant_nodes = []
    varying_nodes = []
    for node in body.node:
        if varying_names.intersection(_names_read(node)) or result_names.intersection(node.output):
            varying_nodes.append(node)
            varying_names.update(node.output)
        else:
            invariant_nodes.append(node)
    del body.node[:]
    body.node.extend(varying_nodes)
    return invariant_nodes


def _names_read(node: onnx.NodeProto) -> Iterator[str]:
    """Yields the names of the tensors that a node reads, including those in its subgraphs."""
    yield from node.input
    for attribute in node.attribute:
        for inner_node in attribute.g.node:
            yield from _names_read(inner_node)
