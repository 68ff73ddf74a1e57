"""This file applies the model's stages, whose shapes are fixed, to a batch of any size.

It loops over *blocks* of candidates, and pads the last block and the history. The graph holds the
network at a few sizes, which share their weights, and a request takes the smallest that it fits. A
*second stage*, which corrects the network's logits, reads no history and so needs only one size.

A *field* is one input of the model, such as `item` or a feature. Its *codes* are rows of an
embedding table. A *template* is a batch that has the shapes and the types of one block.
"""

from functools import partial
from typing import Any

import jax
import numpy as np

from bst_jax.core.batch import Batch
from bst_jax.data.batches.batcher import pad_lists
from bst_jax.data.store.coding import MAX_LIST_LENGTH
from bst_jax.exporting.onnx.features import padded_lists
from bst_jax.exporting.onnx.graph import Value
from bst_jax.exporting.onnx.network import translate
from bst_jax.exporting.stages import two_stage_scorer
from bst_jax.second_stage.scorer import TwoStageScorer
from bst_jax.serving.saved import SavedRun

BLOCK_SIZE = 64  # candidates
SHORT_HISTORY = 48  # A model with longer histories has a second network, for this many events.


def score_batch(run: SavedRun, batch: Batch, count: Value, stored_widths: dict[str, int]) -> Value:
    """Returns the probabilities of a batch's candidates, as [count, labels].

    Args:
        run: The run whose model is applied.
        batch: The codes of one history, which starts with the blank event, and of its candidates.
        count: The number of candidates.
        stored_widths: The widths of the lists that the run holds for its users and items.
    """
    graph = count.graph
    sample = run.coder.batcher.sample()
    logits = _network_logits(run, batch, sample, count, stored_widths)
    two_stages = two_stage_scorer(run)
    if two_stages:
        correct_block = partial(_correct_block, two_stages, logits, batch, sample)
        logits = logits + graph.in_parts(count, BLOCK_SIZE, correct_block)
    # ONNX Runtime's Sigmoid is too coarse for the next-item model's small scores.
    return graph("Reciprocal", graph("Exp", graph("Neg", logits)) + np.float32(1))


def _network_logits(
    run: SavedRun, batch: Batch, sample: Batch, count: Value, stored_widths: dict[str, int]
) -> Value:
    """Returns the network's logits, as [count, labels]. `sample` is a batch of one row."""
    graph = count.graph
    model = run.scorer.model
    sample = model.tables.select_fields(sample)
    full_length = sample.mask.shape[1]

    def score_with(length: int, list_widths: dict[str, int]) -> Value:
        template = _block_template(sample, length, list_widths)
        return graph.in_parts(count, BLOCK_SIZE, partial(_score_block, run, batch, template))

    usual_widths = {}
    for feature in run.coder.store.features:
        field = feature.field
        if feature.kind == "multi" and field in sample.target:
            # A side table may hold longer lists than the log does.
            usual_widths[field] = max(sample.target[field].shape[1], stored_widths.get(field, 0))

    def score_with_usual_lists() -> Value:
        score_long = partial(score_with, full_length, usual_widths)
        if not model.ignores_padding or full_length < 2 * SHORT_HISTORY:
            return score_long()
        is_long = batch.mask.sum(0) > SHORT_HISTORY
        return graph.if_else(is_long, score_long, partial(score_with, SHORT_HISTORY, usual_widths))

    if not usual_widths:
        return score_with_usual_lists()

    # A slower network takes the requests that bring longer lists than the run knows.
    excess_widths = []
    for field, width in usual_widths.items():
        excess_widths.append(batch.target[field].size(1) - width)
        if field in sample.history:
            excess_widths.append(batch.history[field].size(1) - width)
    has_longer_lists = graph("Max", *excess_widths) > 0
    max_widths = dict.fromkeys(usual_widths, MAX_LIST_LENGTH)
    score_longer_lists = partial(score_with, full_length, max_widths)
    return graph.if_else(has_longer_lists, score_longer_lists, score_with_usual_lists)


def _block_template(sample: Batch, length: int, list_widths: dict[str, int]) -> Batch:
    """Returns a template with a history of this length, given a batch of one row."""
    history = {field: codes[:, -length:] for field, codes in sample.history.items()}
    target = {field: codes.repeat(BLOCK_SIZE, 0) for field, codes in sample.target.items()}
    for field, width in list_widths.items():
        target[field] = pad_lists(target[field], width)
        if field in history:
            history[field] = pad_lists(history[field], width)
    return Batch(history, target, sample.mask[:, -length:])


def _fit_to_template(run: SavedRun, batch: Batch, template: Batch, candidates: Value) -> Batch:
    """Returns these candidates and the history, with the template's fields, shapes and types."""
    graph = candidates.graph
    columns = {feature.field: feature.column for feature in run.coder.store.features}

    def like_template(field: str, codes: Value, dtype: np.dtype) -> Value:
        if field in run.coder.store.list_fields:
            codes = _with_width(codes, template.target[field].shape[1], columns[field])
        return codes.astype(dtype)

    target = {}
    for field, like in template.target.items():
        codes = batch.target[field]
        rows = graph("Min", candidates, codes.size(0) - 1)  # Shared codes have only one row.
        target[field] = like_template(field, codes[rows], like.dtype).reshape(*like.shape)

    # The blank event pads the history on the left, and the mask then zeroes its codes.
    length = template.mask.shape[1]
    slots = graph("Max", batch.mask.size(0) + np.arange(-length, 0), 0)
    mask = batch.mask[slots]
    history = {}
    for field, like in template.history.items():
        codes = like_template(field, batch.history[field][slots], like.dtype)
        history[field] = (codes * mask.unsqueeze(1).astype(like.dtype)).reshape(*like.shape)
    return Batch(history, target, mask.reshape(1, length))


def _with_width(lists: Value, width: int, column: str) -> Value:
    """Pads lists [rows, K] to this width. A request with wider ones fails, and is told why."""
    graph = lists.graph
    rule = graph.node_name(f"A list of {column} may have up to {width:,} values")
    checked_width = graph("Gather", np.full(width + 1, width), lists.size(1), name=rule)
    return padded_lists(lists, checked_width)


def _score_block(run: SavedRun, batch: Batch, template: Batch, candidates: Value) -> Value:
    """Applies the network to these candidates, and returns [BLOCK_SIZE, labels] logits."""
    graph = candidates.graph
    model = run.scorer.model
    params = run.scorer.params
    tables = params["tables"]
    block = _fit_to_template(run, batch, template, candidates)

    def table_ids(table_name: str, inputs: Batch) -> jax.Array:
        return model.tables.ids(inputs)[table_name]

    # The embeddings are looked up here. Translating a lookup would make an index array as large as
    # its table.
    embeddings = {}
    for name, table in tables.items():
        ids = translate(graph, partial(table_ids, name), block, template)
        embeddings[name] = graph.value(table)[ids]
    embedding_shapes = jax.eval_shape(
        lambda: {name: tables[name][ids] for name, ids in model.tables.ids(template).items()}
    )

    def network(inputs: Any) -> jax.Array:
        outputs = model.network().apply({"params": params["network"]}, *inputs)
        return model.stacked_logits(outputs)

    logits = translate(graph, network, (embeddings, block), (embedding_shapes, template))
    return logits.reshape(BLOCK_SIZE, len(model.labels))  # The loop must know this shape.


def _correct_block(
    scorer: TwoStageScorer, logits: Value, batch: Batch, sample: Batch, candidates: Value
) -> Value:
    """Returns what the second stage adds to these candidates' logits, as [BLOCK_SIZE, 1]."""
    block = {}
    template = {}
    for field in scorer.correction_fields:
        like = sample.target[field].repeat(BLOCK_SIZE, 0)
        template[field] = like
        block[field] = batch.target[field][candidates].astype(like.dtype).reshape(*like.shape)

    def corrections(inputs: Any) -> jax.Array:
        return scorer.traceable_corrections(*inputs)

    values = (logits[candidates].reshape(BLOCK_SIZE, 1), block)
    shapes = (np.zeros((BLOCK_SIZE, 1), np.float32), template)
    return translate(candidates.graph, corrections, values, shapes).reshape(BLOCK_SIZE, 1)
