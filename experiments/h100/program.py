"""This module reads what a compiled program does on each device, from XLA's text of it (HLO).

The text is a list of *computations*, each of which is a list of *instructions* such as this one:

    %sum = f32[4,8]{1,0} add(%x, %y), metadata={...}

A *fusion* is an instruction that runs a whole computation as one kernel. A *collective* is an
instruction that exchanges arrays between the devices.
"""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

_COLLECTIVE = r"(all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(-start)?"
# The result of these collectives is a tuple that also holds their operands.
_RETURNS_OPERANDS = ("all-gather-start", "collective-permute-start")
# These only name or pass on an array, or write a few of its rows in place.
_WRITES_LITTLE = {
    *("parameter", "tuple", "get-tuple-element", "bitcast", "while", "call", "opt-barrier"),
    *("scatter", "dynamic-update-slice"),
}

# This matches a computation's name and its body.
_COMPUTATION = re.compile(r"^(?:ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
# This matches an instruction's name, result type, kind, operands and attributes.
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]+)\((.*?)\)(.*)", re.MULTILINE)
# This matches the bits and the dimensions of an array's type, such as f32[4,8]. A bool has no bits.
_ARRAY_TYPE = re.compile(r"[a-z]+(\d*)\[([\d,]*)\]")
# This matches a product's contracted axes, in a `dot` or in the JSON of a library's call.
_CONTRACTED_AXES = re.compile(r"lhs_contracting_dim\w+[\":=]+[\[{](.*?)[\]}]")


class Instruction(NamedTuple):
    """An `Instruction` is one operation of a compiled program."""

    name: str
    kind: str  # such as "add" or "fusion"
    shapes: list[list[int]]  # the shape of each of its results
    bytes: int  # the size of all its results
    operands: list[str]  # the names of the instructions whose results it reads
    calls: str  # the name of the computation that a fusion runs, or ""
    contracted: list[int]  # the first operand's axes over which a matrix product sums


class Program:
    """A `Program` answers questions about the result of JAX's `lower(...).compile()`.

    Attributes:
        computations: The instructions of each computation, by its name.
        instructions: The instructions that are not inside a fusion.
        scratch_bytes: The memory of its temporary arrays.
        new_bytes: The memory of those outputs that do not reuse an argument's buffer.
        overwritten_bytes: The memory of the other outputs.
        bytes: All the memory that it needs, with its arguments.
    """

    def __init__(self, compiled: Any) -> None:
        self.computations = _parse_computations(compiled.as_text())
        memory = compiled.memory_analysis()
        self.scratch_bytes = memory.temp_size_in_bytes
        self.overwritten_bytes = memory.alias_size_in_bytes
        self.new_bytes = memory.output_size_in_bytes - self.overwritten_bytes
        self.bytes = memory.argument_size_in_bytes + self.new_bytes + self.scratch_bytes

        fused = {op.calls for op in self._all_instructions() if op.kind == "fusion"}
        self.instructions: list[Instruction] = []
        for name, instructions in self.computations.items():
            if name not in fused:
                self.instructions += instructions

    def count(self, pattern: str) -> int:
        """Returns the number of instructions, outside fusions, whose kind matches a pattern."""
        return len([op for op in self.instructions if re.fullmatch(pattern, op.kind)])

    def product_flops(self) -> int:
        """Returns the FLOPs of its matrix products. A loop's body counts once."""
        shapes = {op.name: op.shapes for op in self._all_instructions()}
        flops = 0
        for op in self._all_instructions():
            if op.contracted:
                left_shape = shapes[op.operands[0]][0]
                terms_per_output = math.prod(left_shape[axis] for axis in op.contracted)
                flops += 2 * math.prod(op.shapes[0]) * terms_per_output
        return flops

    def exchanges(self) -> list[int]:
        """Returns, for each collective, the bytes of its input or its output, whichever is more."""
        sizes = {op.name: op.bytes for op in self._all_instructions()}
        exchanged = []
        for op in self.instructions:
            if re.fullmatch(_COLLECTIVE, op.kind):
                input_bytes = sum(sizes[name] for name in op.operands)
                output_bytes = sizes[op.name]
                if op.kind in _RETURNS_OPERANDS:
                    output_bytes -= input_bytes
                exchanged.append(max(input_bytes, output_bytes))
        return exchanged

    def writing_whole(self, sizes: set[int]) -> list[str]:
        """Returns the instructions that write all of an array with one of these element counts."""

        def writes_whole_array(op: Instruction) -> bool:
            has_such_a_result = any(math.prod(shape) in sizes for shape in op.shapes)
            if op.kind in _WRITES_LITTLE or not has_such_a_result:
                return False
            if op.calls:  # A fusion writes what its instructions do.
                return any(map(writes_whole_array, self.computations[op.calls]))
            return True

        return [op.name for op in self.instructions if writes_whole_array(op)]

    def _all_instructions(self) -> Iterator[Instruction]:
        """Yields every instruction, also those inside fusions."""
        for instructions in self.computations.values():
            yield from instructions


def _parse_computations(text: str) -> dict[str, list[Instruction]]:
    computations = {}
    for name, body in _COMPUTATION.findall(text):
        computations[name] = [_parse_instruction(*parts) for parts in _INSTRUCTION.findall(body)]
    return computations


def _parse_instruction(
    name: str, result_type: str, kind: str, operands: str, attributes: str
) -> Instruction:
    shapes = []
    result_bytes = 0
    for bits, dimensions in _ARRAY_TYPE.findall(result_type):
        shape = _integers_in(dimensions)
        shapes.append(shape)
        result_bytes += math.prod(shape) * int(bits or 8) // 8
    return Instruction(
        name=name,
        kind=kind,
        shapes=shapes,
        bytes=result_bytes,
        operands=re.findall(r"%([\w.-]+)", operands),
        calls="".join(re.findall(r"calls=%([\w.-]+)", attributes)),
        contracted=_integers_in("".join(_CONTRACTED_AXES.findall(attributes))),
    )


def _integers_in(text: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", text)]
