"""The training batch of any step, as a function of the seed and the step alone."""

import numpy as np

from bst_jax.batch import Batch, Supervision
from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.batches.examples import Split
from bst_jax.data.batches.id_dropout import IdDropout
from bst_jax.data.draws import shuffled


class TrainingStream:
    def __init__(
        self, split: Split, batcher: Batcher, batch_size: int, id_dropout_rate: float, seed: int
    ) -> None:
        self._split, self._batcher, self._seed = split, batcher, seed
        self._id_dropout_rate = id_dropout_rate
        self.batch_size = batch_size
        self.steps_per_epoch = -(-len(split) // batch_size)

    def batches(
        self, step: int, count: int, share: slice = slice(None)
    ) -> tuple[Batch, Supervision]:
        """`count` consecutive batches of one epoch, concatenated, with their labels.

        `share` picks the rows of each batch that this host trains on. An epoch's last batch is
        filled up with rows of its first.
        """
        epoch, first = divmod(step, self.steps_per_epoch)
        steps = first + np.arange(count)
        places = (steps[:, None] * self.batch_size + np.arange(self.batch_size)[share]).ravel()
        size = len(self._split)
        numbers = shuffled(places % size, size, "order", self._seed, epoch)
        examples = self._split.take(numbers, self._seed, epoch)
        counters = places + epoch * self.steps_per_epoch * self.batch_size
        dropout = IdDropout(self._id_dropout_rate, self._seed, counters)
        return self._batcher.gather(examples, dropout), self._split.supervision(examples)
