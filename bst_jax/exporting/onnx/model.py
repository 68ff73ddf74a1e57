"""Joining the coding and the network. The network has fixed shapes, and takes a block at a time."""

from typing import Any

import jax
import numpy as np
import onnx

from bst_jax.core.batch import IDENTITY, Batch
from bst_jax.data.batches.batcher import widened
from bst_jax.data.store.coding import MAX_LIST_LENGTH
from bst_jax.evaluation.rows import score_columns
from bst_jax.exporting.onnx.derived import Block, derive
from bst_jax.exporting.onnx.features import CANDIDATES, padded_lists
from bst_jax.exporting.onnx.graph import Graph, Value
from bst_jax.exporting.onnx.network import translated
from bst_jax.exporting.onnx.pairs import pair_values, past_identity
from bst_jax.exporting.onnx.raw import RawRequest
from bst_jax.serving.saved import SavedRun

BLOCK = 64  # candidates


def onnx_model(run: SavedRun, metadata: dict[str, str]) -> onnx.ModelProto:
    graph = Graph()
    raw = RawRequest(graph, run.coder)
    outcomes = run.coder.store.outcomes
    count = raw.candidates
    padded = graph("Range", 0, (count + BLOCK - 1) // BLOCK * BLOCK, 1)
    blocks = graph("Min", padded, count - 1).reshape(-1, BLOCK)
    sample = run.scorer.model.tables.fields_read(run.coder.batcher.sample())
    features = run.coder.store.features
    lists = [f.field for f in features if f.kind == "multi" and f.field in sample.target]
    # A side table may hold longer lists than the log does.
    widths = {f: max(sample.target[f].shape[1], raw.stored_widths.get(f, 0)) for f in lists}

    def scored(list_widths: dict[str, int]) -> Value:
        like = _with_list_widths(sample, list_widths)
        return graph.for_each_row(
            blocks, lambda places: _scores(run, graph, _batch(run, raw, places), like)
        )

    if lists:  # A second network takes lists that are longer than any that the run knows.
        targets = raw.targets(blocks[0])
        given = [(targets[f], f) for f in lists]
        given += [(raw.past[f], f) for f in lists if f in sample.history]
        excess = [graph("Shape", x)[1] - widths[f] for x, f in given]
        scores = graph.either(
            graph("Max", *excess) > 0,
            lambda: scored(dict.fromkeys(lists, MAX_LIST_LENGTH)),
            lambda: scored(widths),
        )
    else:
        scores = scored({})
    scores = scores.reshape(-1, len(outcomes) or 1)[graph("Range", 0, count, 1)]
    columns = score_columns(outcomes, np.arange(len(outcomes) or 1)[None])
    outputs = {name: graph("Gather", scores, at[0], axis=1) for name, at in columns.items()}
    model = graph.model(outputs, (CANDIDATES,))
    onnx.helper.set_model_props(model, metadata)
    return model


def _with_list_widths(sample: Batch, widths: dict[str, int]) -> Batch:
    def fitted(part: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {f: widened(x, widths[f]) if f in widths else x for f, x in part.items()}

    return Batch(fitted(sample.history), fitted(sample.target), sample.mask)


def _batch(run: SavedRun, raw: RawRequest, places: Value) -> Batch:
    """`Batcher.complete`, with the codes as int64 and one row for all where they share it."""
    graph, batcher, rows = raw.graph, run.coder.batcher, raw.earlier
    if batcher.histories.positive_only:
        enters = raw.past_labels[rows] + raw.past_behaviour[rows] > 0
        rows = graph("Compress", rows, graph("Or", enters, rows < 1))
    rows = graph("Pad", rows, [batcher.histories.length, 0])[
        np.arange(-batcher.histories.length, 0)
    ]
    history = {
        field: past_identity(raw, rows) if field == IDENTITY else raw.past[field][rows]
        for field in batcher.histories.fields
    }
    target = raw.targets(places)
    block = Block(
        graph,
        target,
        raw.item_numbers[places],
        raw.time,
        raw.past_times[rows],
        batcher.histories.length,
    )
    for feature in batcher.fields.by_feature:
        earlier, own = derive(feature, block)
        history |= {field: graph.value(x).expanded(1) for field, x in earlier.items()}
        target |= {field: graph.value(x).expanded(1) for field, x in own.items()}
    read = (own for own in batcher.pair_features if own.field in run.scorer.model.tables.raw)
    target |= {own.field: pair_values(own, raw, places, rows) for own in read}
    return Batch(history, target, (rows > 0).expanded(0))


def _scores(run: SavedRun, graph: Graph, batch: Batch, sample: Batch) -> Value:
    model, params = run.scorer.model, run.scorer.params
    batch = model.tables.fields_read(batch)
    for part in (batch.history, batch.target):
        for field in sorted(run.coder.store.list_fields.intersection(part)):
            part[field] = padded_lists(part[field], sample.target[field].shape[1])
    sample = sample._replace(target={f: x.repeat(BLOCK, 0) for f, x in sample.target.items()})
    history, target = {}, {}
    for field, like in sample.target.items():
        target[field] = graph("Expand", batch.target[field].astype(like.dtype), like.shape)
    for field, like in sample.history.items():
        codes = batch.history[field].astype(like.dtype) * batch.mask.reshape(-1, 1).astype(
            like.dtype
        )
        history[field] = codes.reshape(*like.shape)
    batch = Batch(history, target, batch.mask)

    # The tables are read here, so that the translated part holds no large array.
    rows, tables = {}, params["tables"]
    for name, table in tables.items():
        ids = translated(graph, lambda own, name=name: model.tables.ids(own)[name], batch, sample)
        rows[name] = graph.value(table)[ids]
    of_rows = jax.eval_shape(
        lambda: {n: tables[n][at] for n, at in model.tables.ids(sample).items()}
    )

    def network(inputs: Any) -> jax.Array:
        outputs = model.network().apply({"params": params["network"]}, *inputs)
        return model.stacked_logits(outputs)

    logits = translated(graph, network, (rows, batch), (of_rows, sample))
    logits = logits.reshape(BLOCK, len(model.labels))  # Scan must know its rows' shape.
    # ONNX Runtime's Sigmoid is coarse for the next-item model's small scores.
    return graph("Reciprocal", graph("Exp", graph("Neg", logits)) + np.float32(1))
