"""A `Program` is compiled with no more effort than its work repays.

On a CPU, XLA takes longer to optimise a training step than a small log takes to train. This is one
such step, of the timeline model with 256 examples, on one core:

    effort    compiling    a step
    full      7.4 s        3.3 ms
    medium    2.7 s        4.1 ms
    low       0.7 s        12 ms

All three compute the same function, but may round differently. So the effort follows only from a
program and from the size of its log. It never depends on a timing, or on when a run stops.
"""

import os
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.extend.core import Jaxpr, jaxprs_in_params

from bst_jax.core.threads import THREADS

FULL = "full"
MEDIUM = "medium"
LOW = "low"

# A program's work is the count of the numbers that its operations compute, over all its calls. At
# these counts, the slower calls lose about as much time as the quicker compilation saves.
_MAX_LOW_WORK = 4e8
_MAX_MEDIUM_WORK = 15e9

_QUICK_OPTIONS: dict[str, Any] = {
    "xla_llvm_disable_expensive_passes": True,
    # By default, each program is cut into 32 parts, and a small one waits for all of a large one's.
    "xla_cpu_parallel_codegen_split_count": THREADS,
}
if jax.__version_info__ < (0, 11):  # Later versions have no such option for a single program.
    _QUICK_OPTIONS["xla_cpu_use_fusion_emitters"] = False  # The older generator is twice as quick.
_COMPILER_OPTIONS = {
    MEDIUM: _QUICK_OPTIONS | {"xla_backend_optimization_level": 1},
    LOW: _QUICK_OPTIONS | {"xla_backend_optimization_level": 0},
}


def jit_for_few_calls(function: Callable) -> Callable:
    """Jits a function with low effort, for a caller who knows that its work is small."""
    options = _COMPILER_OPTIONS[LOW] if _may_lower_effort() else None
    return jax.jit(function, compiler_options=options)


def _may_lower_effort() -> bool:
    # A user who has chosen a level of optimisation gets that one.
    has_chosen = "xla_backend_optimization_level" in os.environ.get("XLA_FLAGS", "")
    return jax.default_backend() == "cpu" and not has_chosen


class Program:
    """A `Program` wraps a function from `jax.jit` or `jax.pmap`. Threads may share it.

    Its methods take the function's arguments, and `expected_calls`: about how often the function
    will be called in all, with arguments of those shapes. For a function that loops over steps, it
    is the number of steps.
    """

    def __init__(self, function: Any) -> None:
        self._function = function
        self._lowerings: dict[Hashable, _Lowering] = {}  # by the arguments' shapes and types
        self._lock = threading.Lock()

    def __call__(self, *arguments: Any, expected_calls: float = 1) -> Any:
        """Returns the function's result."""
        # Only the function itself can join the arrays of several hosts, or run op by op.
        is_debugging = jax.config.values["jax_disable_jit"] or jax.config.values["jax_debug_nans"]
        if jax.process_count() > 1 or is_debugging:
            return self._function(*arguments)
        compiled = self.start_compiling(*arguments, expected_calls=expected_calls).result()
        return compiled(*arguments)

    def start_compiling(self, *arguments: Any, expected_calls: float = 1) -> Future:
        """Traces the function, and returns while another thread compiles it.

        An argument may be a `jax.ShapeDtypeStruct`. The future gives a `jax.stages.Compiled`.
        """
        lowering = self._lowering(arguments)
        return lowering.compiling(lowering.effort(expected_calls))

    def _lowering(self, arguments: tuple) -> "_Lowering":
        arrays, structure = jax.tree.flatten(arguments)
        key = (structure, *((array.shape, array.dtype) for array in arrays))
        with self._lock:
            if key not in self._lowerings:
                lowered = self._function.lower(*arguments)
                traced = jax.make_jaxpr(self._function)(*arguments)  # JAX has cached the trace.
                self._lowerings[key] = _Lowering(lowered, _computed_numbers(traced.jaxpr))
            return self._lowerings[key]


@dataclass
class _Lowering:
    """This is a function that was traced for some shapes, with its compilations by their effort."""

    lowered: Any
    work_per_call: int
    compilations: dict[str, Future] = field(default_factory=dict)
    lock: Any = field(default_factory=threading.Lock)

    def effort(self, expected_calls: float) -> str:
        if not _may_lower_effort():
            return FULL
        work = expected_calls * self.work_per_call
        if work <= _MAX_LOW_WORK:
            return LOW
        return MEDIUM if work <= _MAX_MEDIUM_WORK else FULL

    def compiling(self, effort: str) -> Future:
        with self.lock:
            if effort not in self.compilations:
                # XLA releases the GIL while it compiles, so the caller can trace the next program.
                pool = ThreadPoolExecutor(1)
                options = _COMPILER_OPTIONS.get(effort)
                self.compilations[effort] = pool.submit(self.lowered.compile, options)
                pool.shutdown(wait=False)
            return self.compilations[effort]


def _computed_numbers(jaxpr: Jaxpr) -> int:
    """Returns how many numbers all of a traced function's operations give.

    A loop's body counts once, so a dispatch of several steps counts as one step.
    """
    count = 0
    for operation in jaxpr.eqns:
        if inner_functions := list(jaxprs_in_params(operation.params)):
            count += sum(map(_computed_numbers, inner_functions))
        else:
            count += sum(getattr(result.aval, "size", 0) for result in operation.outvars)
    return count
