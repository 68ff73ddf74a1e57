"""Writing an ONNX graph with Python's operators."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bst_jax.core.errors import UserError

OPSETS = [helper.make_opsetid("", 20), helper.make_opsetid("ai.onnx.ml", 4)]
_MOST_REPEATS = 10_000


def _operator(op: str) -> Callable[["Value", Any], "Value"]:
    return lambda left, right: left.graph(op, left, right)


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of the graph. Whole numbers beside it are int64, and indexing takes rows."""

    graph: "Graph"
    name: str

    __add__, __sub__, __mul__ = _operator("Add"), _operator("Sub"), _operator("Mul")
    __floordiv__, __mod__, __and__ = _operator("Div"), _operator("Mod"), _operator("And")
    __lt__, __gt__, __ge__ = _operator("Less"), _operator("Greater"), _operator("GreaterOrEqual")
    __getitem__ = _operator("Gather")

    def astype(self, dtype: Any) -> "Value":
        return self.graph("Cast", self, to=element_type(dtype))

    def reshape(self, *shape: int) -> "Value":
        return self.graph("Reshape", self, np.array(shape, np.int64))

    def expanded(self, axis: int) -> "Value":
        return self.graph("Unsqueeze", self, [axis])

    def where(self, chosen: Any, other: Any) -> "Value":
        return self.graph("Where", self, chosen, other)

    def count(self, axis: int) -> "Value":
        return self.graph("ReduceSum", self.astype(np.int64), [axis], keepdims=0)


class Graph:
    def __init__(self) -> None:
        self.inputs: dict[str, onnx.ValueInfoProto] = {}
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, np.ndarray] = {}
        self._named: dict[int, tuple[Any, Value]] = {}  # by identity, so weights are held once
        self._count = 0

    def __call__(self, op: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        given, names = [self.value(x).name for x in inputs], [self._name() for _ in range(outputs)]
        self._nodes.append(helper.make_node(op, given, names, **attributes))
        values = [Value(self, name) for name in names]
        return values if outputs > 1 else values[0]

    def value(self, x: Any) -> Value:
        if isinstance(x, Value):
            return x
        if id(x) not in self._named:
            self._constants[name := self._name()] = np.asarray(x)
            self._named[id(x)] = x, Value(self, name)
        return self._named[id(x)][1]

    def input(self, name: str, dtype: Any, shape: tuple) -> Value:
        """An input that is asked for twice keeps its first type, and is cast."""
        self.inputs.setdefault(name, _declared(name, dtype, shape))
        same = self.inputs[name].type.tensor_type.elem_type == element_type(dtype)
        return Value(self, name) if same else Value(self, name).astype(dtype)

    def takes_text(self, name: str) -> bool:
        """Whether an input of this name has been declared, as text."""
        declared = self.inputs.get(name)
        return declared is not None and declared.type.tensor_type.elem_type == element_type(str)

    def optional_input(self, name: str, dtype: Any, shape: tuple) -> Value:
        """An input that a client may leave out. It then has no rows."""
        sizes = [size if isinstance(size, int) else 1 for size in shape[1:]]
        self._constants[name] = np.empty((0, *sizes), object if dtype is str else dtype)
        return self.input(name, dtype, shape)

    def unique(self, description: str) -> str:
        """A name for a node. ONNX Runtime quotes it if that node fails."""
        return f"{description} ({self._name()})"

    def look_up(self, keys: Value, codes: dict[str, int] | dict[float, int], default: int) -> Value:
        table: dict[str, Any] = {"values_int64s": [*codes.values()] or [default]}
        if isinstance(next(iter(codes), ""), str):
            table["keys_strings"] = [*codes] or [""]
        else:
            table["keys_tensor"] = numpy_helper.from_array(np.array([*codes], np.float64))
        return self("LabelEncoder", keys, domain="ai.onnx.ml", default_int64=default, **table)

    def for_each_row(self, rows: Value, body: Callable[[Value], Value]) -> Value:
        """Stacks the float32 results of `body` on each row of a matrix of int64."""
        block = self._inner(lambda row: [body(row)], [(np.int64, [None])], [np.float32])
        return self("Scan", rows, body=block, num_scan_inputs=1)

    def repeated(self, step: Callable, texts: Value, needed: Callable[[Value], Value]) -> Value:
        """Takes steps on the texts for as long as that is `needed`."""

        def body(_number: Value, _needed: Value, own: Value) -> list[Value]:
            return [needed(own := step(own)), own]

        block = self._inner(body, [(np.int64, []), (bool, []), (str, [None])], [bool, str])
        return self("Loop", _MOST_REPEATS, needed(texts), texts, body=block)

    def either(self, condition: Value, first: Callable, second: Callable) -> Value:
        """The float32 result of one of two functions. The other is not run."""
        one, other = (self._inner(lambda f=f: [f()], [], [np.float32]) for f in (first, second))
        return self("If", condition, then_branch=one, else_branch=other)

    def _inner(self, body: Callable, takes: list, gives: list) -> onnx.GraphProto:
        outer, self._nodes, given = self._nodes, [], [Value(self, self._name()) for _ in takes]
        results = [self("Identity", x) for x in body(*given)]
        first = [_declared(x.name, *form) for x, form in zip(given, takes, strict=True)]
        last = [_declared(x.name, dtype, None) for x, dtype in zip(results, gives, strict=True)]
        inner, self._nodes = _needed(self._nodes, {x.name for x in results}), outer
        return helper.make_graph(inner, self._name(), first, last)

    def model(self, outputs: dict[str, Value], shape: tuple) -> onnx.ModelProto:
        """Without the nodes, constants and inputs that these float32 outputs do not need."""
        ends = [helper.make_node("Identity", [x.name], [name]) for name, x in outputs.items()]
        nodes = _needed(self._nodes + ends, used := set(outputs))
        graph = helper.make_graph(
            nodes,
            "bst_jax",
            [declared for name, declared in self.inputs.items() if name in used],
            [_declared(name, np.float32, shape) for name in outputs],
            [
                numpy_helper.from_array(x, name)
                for name, x in self._constants.items()
                if name in used
            ],
        )
        if taken := outputs.keys() & self.inputs.keys():
            raise UserError(f"The column {taken.pop()!r} has the name of an output. Rename it.")
        return helper.make_model(graph, opset_imports=OPSETS, ir_version=9)

    def _name(self) -> str:
        self._count += 1
        return f"bst_jax/{self._count}"


def _declared(name: str, dtype: Any, shape: Any) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, element_type(dtype), shape)


def element_type(dtype: Any) -> int:
    return (
        onnx.TensorProto.STRING
        if dtype is str
        else helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    )


def _needed(nodes: list[onnx.NodeProto], used: set[str]) -> list[onnx.NodeProto]:
    """The nodes that lead to the `used` names, to which it adds all that they read."""
    kept = []
    for node in reversed(nodes):
        if used.intersection(node.output):
            kept.append(node)
            used.update(_names_read(node))
    return kept[::-1]


def _names_read(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for own in (own for attribute in node.attribute for own in attribute.g.node):
        yield from _names_read(own)
