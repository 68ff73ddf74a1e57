"""How well a model ranks the whole catalogue for the first basket of each user in a split."""

import logging
from functools import cached_property

import numpy as np
import pyarrow as pa

from bst_jax.core.errors import UserError
from bst_jax.data.batches.baskets import Baskets, excludes_seen
from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.draws import shuffled
from bst_jax.evaluation.list_metrics import Truth, by_user, interval, summarize
from bst_jax.evaluation.rules import baselines
from bst_jax.evaluation.scoring import Catalogue, Scorer, model_ranker
from bst_jax.evaluation.top import MOMENT, Ranker, UserBatch, top_items
from bst_jax.model.interfaces import Traits
from bst_jax.settings import ROW_METRICS, TrainSettings
from bst_jax.training import devices
from bst_jax.training.step import Params
from bst_jax.training.trainer import Trainer

logger = logging.getLogger(__name__)
# Without train.ranking_users, a split gets as many users as have this many scores in all.
CLICK_SCORES, NEXT_ITEM_SCORES = 1_500_000, 1_000_000_000
FEWEST_USERS = 10


class HeldOutBaskets:
    """A sample of the users whose first basket in a split has a past. A larger one holds it."""

    def __init__(self, batcher: Batcher, split: str, most: int) -> None:
        store = batcher.store
        baskets = Baskets(batcher, store[f"{split}_rows"])
        rows = baskets.rows(np.arange(len(baskets)))
        numbers = np.flatnonzero(np.diff(store["user"].take(rows), prepend=-1))
        users = store["user"].take(rows[numbers])
        numbers = numbers[batcher.stops_of(rows[numbers]) > store["all_offsets"].take(users)]
        self.returning = len(numbers)
        numbers = numbers[
            np.sort(shuffled(np.arange(min(most, len(numbers))), len(numbers), "users"))
        ]
        users, stops = store["user"].take(rows[numbers]), batcher.stops_of(rows[numbers])
        self.users = UserBatch(
            batcher,
            np.arange(len(store["item_codes"])),
            users,
            stops,
            store["time"].take(stops - 1) + MOMENT,
            {field: batcher.target_codes(field, stops - 1) for field in batcher.user_fields},
        )
        owners, events = baskets.contents(numbers)
        items = store["item"].take(events)
        earlier = self.users.repeats.count(users[owners], items, stops[owners])
        self.truth = Truth(owners, items, earlier > 0)


class RankingMeasure:
    """It applies to the next-item model, and to any model on a log without labels."""

    def __init__(self, trainer: Trainer, train: TrainSettings) -> None:
        self._trainer, self._train, self._batcher = trainer, train, trainer.dataset.batcher
        self._scorer, store = Scorer(trainer.model, {}), trainer.dataset.store
        by_vectors = Traits.of(trainer.model.encoder).picks_from_catalogue
        self._items, self._by_split = len(store["item_codes"]), dict[str, HeldOutBaskets]()
        affordable = (NEXT_ITEM_SCORES if by_vectors else CLICK_SCORES) // self._items
        self._most_users = train.ranking_users or affordable * (affordable >= FEWEST_USERS)
        self._selects = train.select_by not in ROW_METRICS
        wanted = by_vectors or not store.labelled or self._selects
        self._applies = wanted and bool(train.ranking_k) and not self._batcher.ready_made
        if self._selects and not self.can_measure("valid"):
            raise UserError(
                f"train.select_by is {train.select_by}, but {self._obstacle('valid')}. Mend that, "
                "or set train.select_by=auc."
            )

    def can_measure(self, split: str) -> bool:
        return self._applies and len(self._baskets(split).users) > 0

    def warnings(self, splits: tuple[str, ...]) -> list[str]:
        lacking = [split for split in splits if self._applies and not self.can_measure(split)]
        reasons = dict.fromkeys(map(self._obstacle, lacking))
        return [f"The catalogue was not ranked, since {reason}." for reason in reasons]

    def selected(self, params: Params) -> dict[str, float]:
        """The validation rows' ranking metrics, if one of them picks the checkpoint."""
        if not self._selects:
            return {}
        top = self._top(self._ranker(params), "valid")
        found = by_user(top, self._baskets("valid").truth, self._train.ranking_k)
        return {name: float(values.mean()) for name, values in found.items()}

    def summary(self, params: Params, split: str) -> dict:
        """The model's metrics, without the rules'."""
        top = self._top(self._ranker(params), split)
        return summarize(top, self._baskets(split).truth, self._train.ranking_k, self._items)

    def measure(self, params: Params, split: str) -> tuple[dict, pa.Table]:
        """The entry of metrics.json, and each user's own metrics."""
        baskets, cutoffs, store = self._baskets(split), self._train.ranking_k, self._batcher.store
        logger.info("Ranking the catalogue for %s %s users", f"{len(baskets.users):,}", split)
        top = self._top(self._ranker(params), split)
        own, rivals = by_user(top, baskets.truth, cutoffs), {}
        for name, rule in baselines(store, split).items():
            theirs = self._top(rule, split)
            gains = {
                metric: interval(own[metric] - values)
                for metric, values in by_user(theirs, baskets.truth, cutoffs).items()
            }
            rivals[name] = summarize(theirs, baskets.truth, cutoffs, self._items) | {
                "model_gain": gains
            }
        entry = summarize(top, baskets.truth, cutoffs, self._items) | {
            "k": list(cutoffs),
            "of_users": baskets.returning,
            "items": self._items,
            "seen": "exclude" if self._excludes_seen else "include",
            "baselines": rivals,
        }
        return entry, pa.table({"user_id": store.own_ids("user", baskets.users.stops - 1), **own})

    @cached_property
    def _excludes_seen(self) -> bool:
        return excludes_seen(self._batcher)

    def _baskets(self, split: str) -> HeldOutBaskets:
        if split not in self._by_split:
            self._by_split[split] = HeldOutBaskets(self._batcher, split, self._most_users)
        return self._by_split[split]

    def _obstacle(self, split: str) -> str:
        if self._batcher.ready_made:
            return "the log has ready-made histories in place of events"
        if not self._most_users:
            return f"its {self._items:,} items take too long, unless train.ranking_users is set"
        return f"no user of the {split} split has an earlier event (see data.split)"

    def _ranker(self, params: Params) -> Ranker:
        shapes = self._trainer.state_shapes.params()
        self._scorer.params = devices.on_one_device(
            params, self._trainer.split_arrays(params), shapes
        )
        return model_ranker(
            self._scorer,
            self._batcher,
            Catalogue.of(self._batcher, self._batcher.training_item_rows),
        )

    def _top(self, ranker: Ranker, split: str) -> np.ndarray:
        users, k = self._baskets(split).users, max(self._train.ranking_k)
        return np.concatenate([t.columns for t in top_items(ranker, users, k, self._excludes_seen)])
