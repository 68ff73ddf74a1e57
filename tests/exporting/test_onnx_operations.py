"""The converter honours each parameter of an operation, or refuses it by name."""

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from jax import lax

from bst_jax import UserError
from bst_jax.exporting.onnx import network, operations
from bst_jax.exporting.onnx.graph import Graph

X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)


def indexes(x):
    """Whole numbers from −6 to 6 that depend on the input, so some lie outside any axis."""
    return (x[0, 0] * 0).astype(jnp.int32) + jnp.array([-6, -1, 2, 6])


def small_integers(x):
    return (x * 50).astype(jnp.int8)


HONOURED = {
    "reshape in Fortran's order": lambda x: x.reshape(4, 6, order="F"),
    "ravel in Fortran's order": lambda x: x.ravel("F"),
    "reshape with dimensions": lambda x: lax.reshape(x, (6, 4), dimensions=(1, 2, 0)),
    "squeeze": lambda x: x[:1, :, :1].squeeze((0, 2)),
    "broadcast that transposes": lambda x: lax.broadcast_in_dim(x, (4, 5, 2, 3), (2, 3, 0)),
    "sum over no axis": lambda x: x.sum(()) + x,
    "maximum over no axis": lambda x: lax.reduce_max(x, ()) + x,
    "take that fills": lambda x: jnp.take(x, indexes(x), 2, fill_value=7),
    "take that fills with NaN": lambda x: jnp.take(x, indexes(x), 1),
    "take that clips": lambda x: jnp.take(x, indexes(x), 2, mode="clip"),
    "take along an axis": lambda x: jnp.take_along_axis(x, indexes(x) + (x > 0), 1),
    "select among three": lambda x: lax.select_n((x > 0) + (x > 1).astype(int), x, 2 * x, -x),
    "product in a wider type": lambda x: lax.mul(*[small_integers(x)] * 2, out_dtype=jnp.int32),
    "matrix product in a wider type": lambda x: jnp.matmul(
        small_integers(x), small_integers(x).mT, preferred_element_type=jnp.int32
    ),
    "inverse hyperbolic sine": lambda x: jnp.arcsinh(100 * x),
    "select between two": lambda x: jnp.where(x > 0, x, 7),
    "slice with strides": lambda x: lax.slice(x, (0, 0, 1), (2, 3, 4), (1, 2, 2)),
    "negative padding": lambda x: lax.pad(x, 3.0, ((0, 1, 0), (-1, 0, 0), (2, -1, 0))),
    "scan in reverse": lambda x: lax.scan(lambda c, a: (c * a, c), x[0], x, reverse=True)[1],
}
REFUSED = {
    "'pad' with padding between": lambda x: lax.pad(x, 0.0, ((0, 0, 1),) * 3),
    "'dot_general' with precision": lambda x: jnp.matmul(x, x.mT, precision="BF16_BF16_F32"),
    "'reduce_or' on integers": lambda x: lax.reduce_or(x.astype(int), (1,)),
    "'cumsum'": lambda x: x.cumsum(1),
}


def converted(function):
    graph = Graph()
    result = network.translate(graph, function, graph.input("x", np.float32, X.shape), X)
    model = graph.model({"y": result.astype(np.float32)}, None)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": X})[0]


@pytest.mark.parametrize("case", HONOURED)
def test_a_parameter_is_honoured(case):
    with jax.default_matmul_precision("highest"):
        expected = np.asarray(HONOURED[case](jnp.asarray(X)), np.float32)
        np.testing.assert_allclose(converted(HONOURED[case]), expected, 1e-5, strict=True)


ON_CONSTANTS = HONOURED | {
    "arithmetic": lambda x: jnp.maximum(x * x - x, 0.5) + x[:, :1],
    "comparisons": lambda x: (x < 1) & (x <= x[:1]) & (x > -1) & (x == x),
    "integers that wrap around": lambda x: small_integers(x) * small_integers(x),
    "floats beyond an integer's range": lambda x: (x * 1e12).astype(jnp.int32) // 2**30,
    "joining": lambda x: jnp.concatenate([x, 2 * x], 1),
    "random keys": lambda x: jax.random.normal(jax.random.split(jax.random.key(0))[1], x.shape),
}


@pytest.mark.parametrize("case", ON_CONSTANTS)
def test_operations_on_constants_give_what_jax_gives(case):
    def function(x):
        return ON_CONSTANTS[case](jnp.asarray(X)).astype(jnp.float32) + x[0, 0, 0]

    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(converted(function), function(X), 1e-5, 1e-6, strict=True)


@pytest.mark.parametrize("count", [1, 3, 4, 9])
def test_a_loop_covers_every_row_and_runs_its_invariant_nodes_once(count):
    graph = Graph()
    x = graph.input("x", np.float32, ("rows", 2))
    scale = graph.input("scale", np.float32, (1,))
    y = graph.in_parts(x.size(0), 3, lambda rows: x[rows] * graph("Exp", scale))
    model = graph.model({"y": y}, None)
    assert "Exp" in [node.op_type for node in model.graph.node]

    feed = {"x": X.reshape(-1, 2)[:count], "scale": np.float32([2])}
    (result,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    np.testing.assert_allclose(result, feed["x"] * np.exp(2), 1e-6)


@pytest.mark.parametrize("cause", REFUSED)
def test_what_the_converter_lacks_is_named(cause):
    with pytest.raises(UserError, match=f"{cause}.*--format=jax"):
        converted(REFUSED[cause])


def test_a_parameter_that_no_rule_takes_is_refused(monkeypatch):
    monkeypatch.setattr(operations.Rules, "emit_reshape", lambda rules, x: x)
    with pytest.raises(UserError, match="'reshape' with dimensions="):
        converted(HONOURED["ravel in Fortran's order"])
