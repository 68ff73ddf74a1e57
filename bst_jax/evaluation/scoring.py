"""Scoring a batch of any size on one device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from bst_jax.core.batch import REPEATS, Batch
from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.batches.windows import packed
from bst_jax.data.derived.interface import Targets
from bst_jax.evaluation.top import Ranker, UserBatch
from bst_jax.model.click_model import ClickModel
from bst_jax.model.interfaces import Traits
from bst_jax.model.next_item.head import PairLogits
from bst_jax.model.next_item.model import PAIRS
from bst_jax.model.timeline.encoder import CACHE
from bst_jax.training.step import Params

SMALL_CALL, LARGE_CALL = 128, 1024  # Batches are padded to one of two sizes, so each compiles once.
WINDOWS_A_CALL, PAIRS_A_CALL = 16, 4096


class Scorer:
    def __init__(self, model: ClickModel, params: Params) -> None:
        self.model, self.params = model, params

        def outputs(variables: dict, batch: Batch) -> tuple[jax.Array, jax.Array | None]:
            result: Any = model.apply(variables, batch)
            return model.stacked_logits(result), result.encoded.attention_BHT

        self._with_attention = jax.jit(outputs)
        self._logits = jax.jit(lambda variables, batch: outputs(variables, batch)[0])
        self._vectors = jax.jit(lambda variables, batch: model.apply(variables, batch).vectors)  # type: ignore[union-attr]
        self._cache = jax.jit(lambda *args: model.apply(*args, mutable=[CACHE])[1])

    def logits(self, batch: Batch) -> np.ndarray:
        """A column for each label. A history of one row is shared by all the targets."""
        batch, count, calls = self.model.tables.fields_read(batch), len(batch.target["item"]), []
        size = SMALL_CALL if count <= 4 * SMALL_CALL else LARGE_CALL
        variables, shared = {"params": self.params}, len(batch.mask) == 1
        if shared and count > size and Traits.of(self.model.encoder).reads_timeline:
            variables |= self._cache(variables, batch._replace(target=_rows(batch.target, 0, 1)))
        for start in range(0, count, size):
            part = (
                batch._replace(target=_rows(batch.target, start, size))
                if shared
                else _rows(batch, start, size)
            )
            calls.append(self._logits(variables, part))
        return np.concatenate(jax.device_get(calls))[:count]

    def window_logits(self, batch: Batch) -> np.ndarray:
        """The logits of a batch of windows."""
        return self._by_windows(self._logits, batch)

    def queries(self, batch: Batch) -> np.ndarray:
        """The next-item model's vector for the past of each target in a batch of windows."""
        return self._by_windows(lambda *args: self._vectors(*args).queries_BF, batch)

    def item_vectors(self, batch: Batch) -> np.ndarray:
        """The next-item model's vector for each target of one shared history."""
        batch, count = self.model.tables.fields_read(batch), len(batch.target["item"])
        parts = (_rows(batch.target, start, LARGE_CALL) for start in range(0, count, LARGE_CALL))
        calls = (self._vectors({"params": self.params}, batch._replace(target=p)) for p in parts)
        return np.concatenate([np.asarray(call.targets_BF) for call in calls])[:count]

    def pair_logits(
        self, queries: np.ndarray, items: np.ndarray, repeats: np.ndarray
    ) -> np.ndarray:
        """The next-item model's logit for each row of vectors and repeats."""
        variables, pairs = (
            {"params": self.params["network"][PAIRS]},
            (queries, items[:, None], repeats[:, None]),
        )
        calls = [
            _pair_logits(variables, *_rows(pairs, start, PAIRS_A_CALL))
            for start in range(0, len(queries), PAIRS_A_CALL)
        ]
        return np.concatenate([np.empty((0, 1), np.float32), *jax.device_get(calls)])[
            : len(queries), 0
        ]

    def logits_and_attention(self, batch: Batch) -> tuple[np.ndarray, np.ndarray | None]:
        """The attention is [B, H, T], or None for an encoder that reports none."""
        batch = self.model.tables.fields_read(batch)
        return jax.device_get(self._with_attention({"params": self.params}, batch))

    def _by_windows(self, function: Callable[[dict, Batch], jax.Array], batch: Batch) -> np.ndarray:
        batch, windows, calls = self.model.tables.fields_read(batch), len(batch.mask), []
        by_window = jax.tree.map(lambda x: x.reshape(windows, -1, *x.shape[1:]), batch)
        for start in range(0, windows, WINDOWS_A_CALL):
            part = _rows(by_window, start, WINDOWS_A_CALL)
            flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), part)
            calls.append(function({"params": self.params}, flat))
        return np.concatenate(jax.device_get(calls))[: len(batch.target["item"])]


@jax.jit
def _pair_logits(variables: dict, *pairs: jax.Array) -> Any:
    with jax.default_matmul_precision("highest"):
        return PairLogits().apply(variables, *pairs)


def _rows(tree: Any, start: int, count: int) -> Any:
    """The last row fills up what is missing."""
    return jax.tree.map(lambda x: x.take(start + np.arange(count), axis=0, mode="clip"), tree)


_ITEMS_AT_ONCE = 2**16


class Catalogue(NamedTuple):
    codes: dict[str, np.ndarray]  # of the items' own fields
    numbers: np.ndarray  # in the run's store, or −1

    @classmethod
    def of(cls, batcher: Batcher, rows: np.ndarray) -> "Catalogue":
        """Every item of the log, each described by one of these events."""
        codes = {field: batcher.target_codes(field, rows) for field in batcher.item_fields}
        return cls(codes, np.arange(len(rows)))

    def parts(self) -> list["Catalogue"]:
        starts = range(0, len(self.numbers), _ITEMS_AT_ONCE)
        return [jax.tree.map(lambda x, at=at: x[at : at + _ITEMS_AT_ONCE], self) for at in starts]


class PairRanker:
    """A click model, which scores each user with each item. The context is unknown."""

    users_at_once = 8

    def __init__(self, scorer: Scorer, batcher: Batcher, catalogue: Catalogue) -> None:
        self._scorer, self._batcher, self._parts = scorer, batcher, catalogue.parts()
        self.items = len(catalogue.numbers)

    def scores(self, users: UserBatch) -> np.ndarray:
        return np.stack([self._of_one(users[at : at + 1]) for at in range(len(users))])

    def _of_one(self, user: UserBatch) -> np.ndarray:
        past, logits = user.batcher.past_in(user.spans, user.times), []
        for part in self._parts:
            shared = {f: np.repeat(x, len(part.numbers), 0) for f, x in user.codes.items()}
            targets = _targets(self._batcher, part.codes | shared, part.numbers, user.times)
            logits.append(self._scorer.logits(self._batcher.complete(past, targets))[:, 0])
        return np.concatenate(logits)


class VectorRanker:
    """The next-item model: one matrix product, and a second look at the items that users had."""

    users_at_once = 1024

    def __init__(self, scorer: Scorer, batcher: Batcher, catalogue: Catalogue) -> None:
        self._scorer, self._batcher, self.items = scorer, batcher, len(catalogue.numbers)
        sample = batcher.sample()
        self._no_repeats = 0 * sample.target[REPEATS]
        self._vectors = np.empty((self.items, scorer.model.encoder.hidden_dim + 1), np.float32)
        past = batcher.past_of(batcher.store["train_rows"][:1])
        for number, part in enumerate(catalogue.parts()):
            batch = batcher.complete(past, self._targets(part.codes, part.numbers))
            self._vectors[number * _ITEMS_AT_ONCE :][: len(part.numbers)] = scorer.item_vectors(
                batch
            )

    def scores(self, users: UserBatch) -> np.ndarray:
        windows, sources, places = packed(users.batcher, users.spans)
        own = {field: codes[sources] for field, codes in users.codes.items()}
        targets = self._targets(own, np.full(len(sources), -1))
        batch = windows.marked(self._batcher.complete(windows.past, targets))
        queries, seen = self._scorer.queries(batch)[places], users.seen
        scores = queries @ self._vectors.T
        scores[seen.owners, seen.columns] = self._scorer.pair_logits(
            queries[seen.owners],
            self._vectors[seen.columns],
            users.repeats.describe(*seen.pairs),
        )
        return scores

    def _targets(self, codes: dict[str, np.ndarray], numbers: np.ndarray) -> Targets:
        codes = codes | {REPEATS: np.repeat(self._no_repeats, len(numbers), 0)}
        return _targets(self._batcher, codes, numbers, np.zeros(1, np.int64))


def model_ranker(scorer: Scorer, batcher: Batcher, catalogue: Catalogue) -> Ranker:
    by_vectors = Traits.of(scorer.model.encoder).picks_from_catalogue
    return (VectorRanker if by_vectors else PairRanker)(scorer, batcher, catalogue)


def _targets(
    batcher: Batcher, codes: dict[str, np.ndarray], numbers: np.ndarray, time: np.ndarray
) -> Targets:
    """The fields that `codes` lacks are unknown."""
    return Targets(
        batcher.blank_codes(len(numbers)) | codes, numbers, np.repeat(time, len(numbers))
    )
