"""This module scores with the next-item model. `vector_ranker.py` ranks the catalogue with it.

A *window* is a run of consecutive events that several histories share.
"""

from typing import cast

import numpy as np

from bst_jax.core.batch import WINDOW_STOP, Batch
from bst_jax.data.batches.batcher import Batcher
from bst_jax.scoring.catalogue import Catalogue, VectorSpace
from bst_jax.scoring.scorer import Scorer
from bst_jax.scoring.vector_ranker import VectorRanker
from bst_jax.scoring.windows import apply_to_windows


class NextItemScorer(Scorer):
    """This `Scorer` also takes batches of windows, and gives the vectors of histories and items."""

    ranker_class = VectorRanker

    def logits(self, batch: Batch) -> np.ndarray:
        """Returns the logits, with a row for each target and a single column."""
        if WINDOW_STOP not in batch.target:
            return super().logits(batch)
        return apply_to_windows(self._logits, self.params, self.model.tables.select_fields(batch))

    def vector_space(self, batcher: Batcher, catalogue: Catalogue) -> VectorSpace:
        return cast(VectorRanker, self.network_ranker(batcher, catalogue))
