"""A trained model as a ranker. Its scores are logits."""

from typing import NamedTuple

import jax
import numpy as np

from bst_jax.batch import REPEATS
from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.batches.windows import packed
from bst_jax.data.derived.interface import Targets
from bst_jax.model.interfaces import Traits
from bst_jax.ranking.top import Audience, Ranker
from bst_jax.scoring import Scorer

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

    def scores(self, audience: Audience) -> np.ndarray:
        return np.stack([self._of_one(audience[at : at + 1]) for at in range(len(audience))])

    def _of_one(self, user: Audience) -> np.ndarray:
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

    def scores(self, audience: Audience) -> np.ndarray:
        windows, sources, places = packed(audience.batcher, audience.spans)
        users = {field: codes[sources] for field, codes in audience.codes.items()}
        targets = self._targets(users, np.full(len(sources), -1))
        batch = windows.marked(self._batcher.complete(windows.past, targets))
        queries, had = self._scorer.queries(batch)[places], audience.had
        scores = queries @ self._vectors.T
        scores[had.owners, had.columns] = self._scorer.pair_logits(
            queries[had.owners], self._vectors[had.columns], audience.repeats.describe(*had.pairs)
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
