"""This file joins the coding of the inputs and the model's stages into one ONNX model.

A request may have any number of candidates and of past events. Their fields are computed here,
without padding, and `blocks.py` then applies the network and any second stage to them.

A *field* is one input of the model, such as `item` or a feature. Its *codes* are rows of an
embedding table. In the shapes, K is the number of values in a field's row, which is 1 except for
lists and vectors.
"""

import onnx

from bst_jax.core.batch import IDENTITY, Batch
from bst_jax.exporting.onnx.blocks import score_batch
from bst_jax.exporting.onnx.derived import DerivedInputs, derived_codes
from bst_jax.exporting.onnx.features import CANDIDATES, output_indices
from bst_jax.exporting.onnx.graph import Graph
from bst_jax.exporting.onnx.pairs import history_identity, pair_values
from bst_jax.exporting.onnx.raw import RawRequest
from bst_jax.serving.saved import SavedRun


def onnx_model(run: SavedRun, metadata: dict[str, str]) -> onnx.ModelProto:
    """Returns the run's model as an ONNX model that takes raw values, with this metadata."""
    graph = Graph()
    request = RawRequest(graph, run.coder)
    batch = _build_batch(run, request)
    scores = score_batch(run, batch, request.candidate_count, request.stored_widths)
    outputs = {
        name: graph("Gather", scores, index, axis=1)
        for name, index in output_indices(run.coder).items()
    }
    model = graph.model(outputs, (CANDIDATES,))
    onnx.helper.set_model_props(model, metadata)
    return model


def _build_batch(run: SavedRun, request: RawRequest) -> Batch:
    """Computes every field for the candidates, as `Batcher.complete` does.

    The history's codes are [1 + events, K], and start with the blank event. The targets' are
    [candidates, K], or [1, K] if they are shared.
    """
    graph = request.graph
    batcher = run.coder.batcher
    rows = request.events.latest_rows(batcher.histories.length, batcher.histories.positive_only)
    history = {}
    for field in batcher.histories.fields:
        if field == IDENTITY:
            history[field] = history_identity(request, rows)
        else:
            history[field] = request.events.codes[field][rows]
    target = request.targets()

    inputs = DerivedInputs(
        graph,
        target_codes=target,
        items=request.store_items,
        time=request.time,
        history_times=request.events.times[rows],
    )
    for derived_feature in batcher.fields.by_feature:
        derived = derived_codes(derived_feature, inputs)
        for field, codes in derived.history.items():
            history[field] = graph.value(codes).unsqueeze(1)
        for field, codes in derived.target.items():
            target[field] = graph.value(codes).unsqueeze(1)

    for feature in batcher.pair_features:
        target[feature.field] = pair_values(feature, request, rows)
    return Batch(history, target, mask=rows > 0)
