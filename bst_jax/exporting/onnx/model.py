"""This file joins the coding of the inputs and the network into one ONNX model.

A request may have any number of candidates, but the translated network has fixed shapes. So the
graph loops over *blocks* of candidates, and pads the last block.

A *field* is one input of the model, such as `item` or a feature. Its *codes* are rows of an
embedding table. In the shapes, L is the history's length and K is the number of values in a field's
row, which is 1 except for lists and vectors.
"""

from functools import partial
from typing import Any

import jax
import numpy as np
import onnx

from bst_jax.core.batch import IDENTITY, Batch
from bst_jax.data.batches.batcher import pad_lists
from bst_jax.data.batches.histories import Histories
from bst_jax.data.store.coding import MAX_LIST_LENGTH
from bst_jax.exporting.onnx.derived import DerivedInputs, derived_codes
from bst_jax.exporting.onnx.features import CANDIDATES, output_indices, padded_lists
from bst_jax.exporting.onnx.graph import Graph, Value
from bst_jax.exporting.onnx.network import translate
from bst_jax.exporting.onnx.pairs import history_identity, pair_values
from bst_jax.exporting.onnx.raw import RawRequest
from bst_jax.serving.saved import SavedRun

BLOCK_SIZE = 64  # candidates


def onnx_model(run: SavedRun, metadata: dict[str, str]) -> onnx.ModelProto:
    """Returns the run's network as an ONNX model that takes raw values, with this metadata."""
    graph = Graph()
    request = RawRequest(graph, run.coder)
    count = request.candidate_count
    padded_count = (count + BLOCK_SIZE - 1) // BLOCK_SIZE * BLOCK_SIZE
    padded_candidates = graph("Min", graph("Range", 0, padded_count, 1), count - 1)
    blocks = padded_candidates.reshape(-1, BLOCK_SIZE)

    label_count = len(run.coder.store.outcomes) or 1
    padded_scores = _score_blocks(run, request, blocks).reshape(-1, label_count)
    scores = padded_scores[graph("Range", 0, count, 1)]
    outputs = {
        name: graph("Gather", scores, index, axis=1)
        for name, index in output_indices(run.coder).items()
    }
    model = graph.model(outputs, (CANDIDATES,))
    onnx.helper.set_model_props(model, metadata)
    return model


def _score_blocks(run: SavedRun, request: RawRequest, blocks: Value) -> Value:
    """Returns the scores of candidates [blocks, BLOCK_SIZE], with a last axis for the labels.

    A feature that holds lists needs a fixed width too. The usual network is as wide as the lists
    that the run knows. A second, slower one takes the requests that bring longer lists.
    """
    graph = request.graph
    sample = run.scorer.model.tables.select_fields(run.coder.batcher.sample())

    def score_with(list_widths: dict[str, int]) -> Value:
        template = _block_template(sample, list_widths)

        def score_block(candidates: Value) -> Value:
            return _score_batch(run, graph, _build_batch(run, request, candidates), template)

        return graph.for_each_row(blocks, score_block)

    usual_widths = {}
    for feature in run.coder.store.features:
        field = feature.field
        if feature.kind == "multi" and field in sample.target:
            # A side table may hold longer lists than the log does.
            stored_width = request.stored_widths.get(field, 0)
            usual_widths[field] = max(sample.target[field].shape[1], stored_width)
    if not usual_widths:
        return score_with({})

    target_codes = request.targets(blocks[0])
    excess_widths = []
    for field, width in usual_widths.items():
        excess_widths.append(target_codes[field].size(1) - width)
        if field in sample.history:
            excess_widths.append(request.events.codes[field].size(1) - width)
    has_longer_lists = graph("Max", *excess_widths) > 0
    max_widths = dict.fromkeys(usual_widths, MAX_LIST_LENGTH)
    return graph.if_else(
        has_longer_lists, partial(score_with, max_widths), partial(score_with, usual_widths)
    )


def _block_template(sample: Batch, list_widths: dict[str, int]) -> Batch:
    """Returns a batch with the shapes and types of one block, given a batch of one row."""
    history = dict(sample.history)
    target = {field: codes.repeat(BLOCK_SIZE, 0) for field, codes in sample.target.items()}
    for field, width in list_widths.items():
        target[field] = pad_lists(target[field], width)
        if field in history:
            history[field] = pad_lists(history[field], width)
    return Batch(history, target, sample.mask)


def _build_batch(run: SavedRun, request: RawRequest, candidates: Value) -> Batch:
    """Computes every field for these candidates, as `Batcher.complete` does.

    The history's codes are [L, K], and the targets' are [candidates, K], or [1, K] if they are
    shared. `_fit_to_template` gives them the shapes and the types that the network takes.
    """
    graph = request.graph
    batcher = run.coder.batcher
    rows = _history_rows(request, batcher.histories)
    history = {}
    for field in batcher.histories.fields:
        if field == IDENTITY:
            history[field] = history_identity(request, rows)
        else:
            history[field] = request.events.codes[field][rows]
    target = request.targets(candidates)

    inputs = DerivedInputs(
        graph,
        target_codes=target,
        items=request.store_items[candidates],
        time=request.time,
        history_times=request.events.times[rows],
        history_length=batcher.histories.length,
    )
    for derived_feature in batcher.fields.by_feature:
        derived = derived_codes(derived_feature, inputs)
        for field, codes in derived.history.items():
            history[field] = graph.value(codes).unsqueeze(1)
        for field, codes in derived.target.items():
            target[field] = graph.value(codes).unsqueeze(1)

    for feature in batcher.pair_features:
        if feature.field in run.scorer.model.tables.raw:  # The second stage's are not exported.
            target[feature.field] = pair_values(feature, request, candidates, rows)
    return Batch(history, target, mask=(rows > 0).unsqueeze(0))


def _history_rows(request: RawRequest, histories: Histories) -> Value:
    """Returns the rows of the latest L events that enter the history, padded on the left with 0.

    Row 0 is the blank event of `Events`. It is always kept, and the mask hides it later.
    """
    graph = request.graph
    events = request.events
    rows = events.visible_rows
    if histories.positive_only:
        is_blank_event = rows < 1
        enters = (events.labels[rows] > 0) | (events.behaviour[rows] > 0) | is_blank_event
        rows = graph("Compress", rows, enters)
    padded_rows = graph("Pad", rows, [histories.length, 0])
    return padded_rows[np.arange(-histories.length, 0)]


def _fit_to_template(run: SavedRun, graph: Graph, batch: Batch, template: Batch) -> Batch:
    """Gives the template's fields their shapes and types, and zeroes the history's padding."""

    def with_width(field: str, codes: Value) -> Value:
        if field in run.coder.store.list_fields:
            return padded_lists(codes, template.target[field].shape[1])
        return codes

    target = {}
    for field, like in template.target.items():
        codes = with_width(field, batch.target[field]).astype(like.dtype)
        target[field] = graph("Expand", codes, like.shape)
    history = {}
    for field, like in template.history.items():
        codes = with_width(field, batch.history[field]).astype(like.dtype)
        mask = batch.mask.reshape(-1, 1).astype(like.dtype)
        history[field] = (codes * mask).reshape(*like.shape)
    return Batch(history, target, batch.mask)


def _score_batch(run: SavedRun, graph: Graph, batch: Batch, template: Batch) -> Value:
    """Applies the network to one block, and returns its probabilities as [BLOCK_SIZE, labels]."""
    model = run.scorer.model
    params = run.scorer.params
    tables = params["tables"]
    batch = _fit_to_template(run, graph, batch, template)

    def table_ids(table_name: str, inputs: Batch) -> jax.Array:
        return model.tables.ids(inputs)[table_name]

    # The embeddings are looked up here. Translating a lookup would make an index array as large as
    # its table.
    embeddings = {}
    for name, table in tables.items():
        ids = translate(graph, partial(table_ids, name), batch, template)
        embeddings[name] = graph.value(table)[ids]
    embedding_shapes = jax.eval_shape(
        lambda: {name: tables[name][ids] for name, ids in model.tables.ids(template).items()}
    )

    def network(inputs: Any) -> jax.Array:
        outputs = model.network().apply({"params": params["network"]}, *inputs)
        return model.stacked_logits(outputs)

    logits = translate(graph, network, (embeddings, batch), (embedding_shapes, template))
    logits = logits.reshape(BLOCK_SIZE, len(model.labels))  # The loop must know this shape.
    # ONNX Runtime's Sigmoid is too coarse for the next-item model's small scores.
    return graph("Reciprocal", graph("Exp", graph("Neg", logits)) + np.float32(1))
