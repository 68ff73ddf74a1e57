"""The JAX format's `model.jax` is the run's scoring function, serialized by `jax.export`.

A *field* is one input of the model, such as `item` or a feature. It holds *codes*, which are rows
of an embedding table. `manifest.py` tells a client how to compute them.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import export

from bst_jax.core.batch import UNKNOWN, Batch
from bst_jax.exporting.stages import two_stage_scorer
from bst_jax.serving.saved import SavedRun


def export_scoring_function(run: SavedRun, sample: Batch) -> export.Exported:
    """Returns the function `score(history, target, mask)`, with the run's weights built in.

    Its arguments are the parts of a `Batch`, with any number of rows. It returns a probability for
    each row, or one for each row and label if the run has several labels.

    Args:
        run: The run to export.
        sample: A batch of the fields that the model reads, which shows their shapes and types.
    """
    model = run.scorer.model
    store = run.coder.store
    two_stages = two_stage_scorer(run)

    def score(history: dict, target: dict, mask: jax.Array) -> jax.Array:
        target = dict(target)
        # As in `Batcher.complete`, an item without a display position counts as shown first.
        # `top_codes` has the first position's code for each feature that holds positions.
        for field, top_code in store.schema.top_codes.items():
            if field in target:
                target[field] = jnp.where(target[field] == UNKNOWN, top_code, target[field])
        outputs: Any = model.apply({"params": run.scorer.params}, Batch(history, target, mask))
        logits = model.stacked_logits(outputs)
        if two_stages:
            logits += two_stages.traceable_corrections(logits, target)
        scores = jax.nn.sigmoid(logits)
        return scores if store.outcomes else scores[:, 0]

    exporter = export.export(jax.jit(score), platforms=("cpu", "cuda", "tpu"))
    return exporter(*_input_shapes(run, sample))


def _input_shapes(run: SavedRun, sample: Batch) -> Batch:
    """Returns the inputs' shapes, in which the rows and the width of each list are symbolic."""
    length = run.coder.batcher.histories.length
    list_fields = [feature.field for feature in run.coder.store.features if feature.kind == "multi"]
    size_names = ["rows", *(f"{field}_values" for field in list_fields)]
    rows, *list_widths = export.symbolic_shape(", ".join(size_names))
    widths: dict[str, Any] = {field: codes.shape[1] for field, codes in sample.target.items()}
    widths.update(zip(list_fields, list_widths, strict=True))

    history = {}
    for field, codes in sample.history.items():
        shape = (rows, length, widths[field]) if codes.ndim == 3 else (rows, length)
        history[field] = jax.ShapeDtypeStruct(shape, codes.dtype)
    target = {
        field: jax.ShapeDtypeStruct((rows, widths[field]), codes.dtype)
        for field, codes in sample.target.items()
    }
    return Batch(history, target, mask=jax.ShapeDtypeStruct((rows, length), np.bool_))
