"""The training batch of any step, as a function of the seed and the step alone."""

import numpy as np

from bst_jax.batch import Batch
from bst_jax.data.batches import Batcher, IdDropout
from bst_jax.data.draws import shuffled
from bst_jax.data.examples import Split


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
    ) -> tuple[Batch, np.ndarray]:
        """`share` of each of `count` batches of one epoch, end to end, and their labels.

        An epoch's last batch is filled up from its first.
        """
        epoch, first = divmod(step, self.steps_per_epoch)
        steps = first + np.arange(count)
        places = (steps[:, None] * self.batch_size + np.arange(self.batch_size)[share]).ravel()
        size = len(self._split)
        numbers = shuffled(places % size, size, "order", self._seed, epoch)
        examples = self._split.take(numbers, self._seed, epoch)
        counters = places + epoch * self.steps_per_epoch * self.batch_size
        dropout = IdDropout(self._id_dropout_rate, self._seed, counters)
        return self._batcher.gather(examples, dropout), examples.labels.astype(np.float32)
