"""Scoring a batch of any size on one device, and ranking a catalogue by such scores."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from bst_jax.core.batch import Batch
from bst_jax.core.errors import UserError
from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.derived.interface import Located, Pairs
from bst_jax.evaluation.top import DenseRanker, Ranker, UserBatch
from bst_jax.model.click_model import ClickModel
from bst_jax.training.step import Params

SMALL_CALL, LARGE_CALL = 128, 1024  # Batches are padded to one of two sizes, so each compiles once.
PAIRS_A_CALL = 4096
_ITEMS_AT_ONCE = 2**16


class Catalogue(NamedTuple):
    codes: dict[str, np.ndarray]  # of the items' own fields
    numbers: np.ndarray  # in the run's store, or −1

    @classmethod
    def of(cls, batcher: Batcher, rows: np.ndarray) -> "Catalogue":
        """Every item of the log, each described by one of these events."""
        codes = {field: batcher.store.target_codes(field, rows) for field in batcher.fields.item}
        return cls(codes, np.arange(len(rows)))

    def parts(self) -> list["Catalogue"]:
        starts = range(0, len(self.numbers), _ITEMS_AT_ONCE)
        return [jax.tree.map(lambda x, at=at: x[at : at + _ITEMS_AT_ONCE], self) for at in starts]


class VectorSpace(Protocol):
    """Unit vectors, whose products order the items that are new to a user as the network does."""

    def item_vectors(self) -> np.ndarray: ...

    def user_vectors(self, users: UserBatch) -> np.ndarray: ...


class Scorer:
    stages: tuple[str, ...] = ("network",)

    def __init__(self, model: ClickModel, params: Params) -> None:
        self.model, self.params = model, params

        def outputs(variables: dict, batch: Batch) -> tuple[jax.Array, jax.Array | None]:
            result: Any = model.apply(variables, batch)
            return model.stacked_logits(result), result.encoded.attention_BHT

        self._with_attention = jax.jit(outputs)
        self._logits = jax.jit(lambda variables, batch: outputs(variables, batch)[0])

    def logits(self, batch: Batch) -> np.ndarray:
        """A column for each label. A history of one row is shared by all the targets."""
        return self._by_rows({"params": self.params}, self.model.tables.fields_read(batch))

    def parts_and_attention(self, batch: Batch) -> tuple[list[np.ndarray], np.ndarray | None]:
        """Each stage's part of the logits, and the attention [B, H, T] if the encoder has one."""
        batch = self.model.tables.fields_read(batch)
        logits, attention = jax.device_get(self._with_attention({"params": self.params}, batch))
        return [logits], attention

    def ranker(self, batcher: Batcher, catalogue: Catalogue) -> Ranker:
        return self.network_ranker(batcher, catalogue)

    def network_ranker(self, batcher: Batcher, catalogue: Catalogue) -> DenseRanker:
        return PairRanker(self, batcher, catalogue)

    def vector_space(self, batcher: Batcher, catalogue: Catalogue) -> VectorSpace:
        raise UserError(
            "This run's model has no vector for each user and item. Train with the recipe "
            ":next_item."
        )

    def _by_rows(self, variables: dict, batch: Batch) -> np.ndarray:
        count, size, calls = len(batch.target["item"]), call_size(batch), []
        for start in range(0, count, size):
            if len(batch.mask) == 1:
                part = batch._replace(target=rows_of(batch.target, start, size))
            else:
                part = rows_of(batch, start, size)
            calls.append(self._logits(variables, part))
        return np.concatenate(jax.device_get(calls))[:count]


class PairRanker(DenseRanker):
    """It scores each user with each item. The context is unknown."""

    users_at_once = 8

    def __init__(self, scorer: Scorer, batcher: Batcher, catalogue: Catalogue) -> None:
        self._scorer, self._batcher, self._parts = scorer, batcher, catalogue.parts()
        self.items = len(catalogue.numbers)

    def scores(self, users: UserBatch) -> np.ndarray:
        return np.stack([self._of_one(users[at : at + 1]) for at in range(len(users))])

    def _of_one(self, user: UserBatch) -> np.ndarray:
        batcher, past, logits = self._batcher, user.histories.past_in(user.spans, user.times), []
        own, (listed,) = np.full(self.items, -1), np.nonzero(user.columns >= 0)
        own[user.columns[listed]], done = listed, 0
        for part in self._parts:
            columns = np.arange(done, done := done + len(part.numbers))
            each = user[np.zeros_like(columns)]
            targets = batcher.fields.blank_targets(
                part.codes | each.codes, part.numbers, user.times
            )
            items = Located(user.histories.store, own[columns])
            everyone = Located(user.everyone.store, user.everyone.items[columns])
            pairs = Pairs(items, each.users, each.stops, each.times, everyone)
            batch = batcher.complete(past, batcher.paired(targets, pairs))
            logits.append(self._scorer.logits(batch)[:, 0])
        return np.concatenate(logits)


def rows_of(tree: Any, start: int, count: int) -> Any:
    """The last row fills up what is missing."""
    return jax.tree.map(lambda x: x.take(start + np.arange(count), axis=0, mode="clip"), tree)


def in_calls(function: Callable[[Any], jax.Array], pairs: Any) -> np.ndarray:
    """A compiled function of each row of these arrays, in calls of one size."""
    count = len(jax.tree.leaves(pairs)[0])
    if not count:
        return np.zeros((like := jax.eval_shape(function, pairs)).shape, like.dtype)
    calls = [function(rows_of(pairs, at, PAIRS_A_CALL)) for at in range(0, count, PAIRS_A_CALL)]
    return np.concatenate(jax.device_get(calls))[:count]


def call_size(batch: Batch) -> int:
    return SMALL_CALL if len(batch.target["item"]) <= 4 * SMALL_CALL else LARGE_CALL
