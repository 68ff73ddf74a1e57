"""An export holds all the stages of a model, and this file says what those are.

Every model has a network. The next-item model may also have a *second stage*, which corrects the
network's logits with counts from the log. A *field* is one input of the model, such as `item`.
"""

from bst_jax.core.batch import Batch
from bst_jax.second_stage.scorer import TwoStageScorer
from bst_jax.serving.saved import SavedRun


def two_stage_scorer(run: SavedRun) -> TwoStageScorer | None:
    """Returns the run's scorer if it corrects the network's logits, and otherwise None."""
    return run.scorer if isinstance(run.scorer, TwoStageScorer) else None


def select_model_fields(run: SavedRun, batch: Batch) -> Batch:
    """Returns the batch without the fields that no stage reads."""
    selected = run.scorer.model.tables.select_fields(batch)
    scorer = two_stage_scorer(run)
    if scorer is None:
        return selected
    for_corrections = {field: batch.target[field] for field in scorer.correction_fields}
    return Batch(selected.history, selected.target | for_corrections, selected.mask)
