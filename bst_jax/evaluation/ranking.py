"""How well a model ranks the whole catalogue for the first basket of each user in a split."""

import logging
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from bst_jax.core.errors import UserError
from bst_jax.data.batches.baskets import Baskets, excludes_seen
from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.derived.interface import Located
from bst_jax.data.draws import shuffled
from bst_jax.evaluation.list_metrics import Truth, by_user, interval, summarize
from bst_jax.evaluation.metrics import LIST_METRICS, is_list_metric
from bst_jax.evaluation.rules import baselines
from bst_jax.evaluation.top import MOMENT, Ranker, UserBatch, top_items
from bst_jax.settings import TrainSettings

logger = logging.getLogger(__name__)
FEWEST_USERS = 10


class HeldOutBaskets:
    """A sample of the users whose first basket in a split has a past. A larger one holds it."""

    def __init__(self, batcher: Batcher, split: str, most: int) -> None:
        store, events = batcher.store, batcher.histories.of_events("It cannot be ranked.")
        baskets = Baskets(batcher, store[f"{split}_rows"])
        rows = baskets.rows(np.arange(len(baskets)))
        numbers = np.flatnonzero(np.diff(store["user"].take(rows), prepend=-1))
        users = store["user"].take(rows[numbers])
        numbers = numbers[events.stops_of(rows[numbers]) > store["all_offsets"].take(users)]
        self.returning = len(numbers)
        numbers = numbers[
            np.sort(shuffled(np.arange(min(most, len(numbers))), len(numbers), "users"))
        ]
        users, stops = store["user"].take(rows[numbers]), events.stops_of(rows[numbers])
        self.users = UserBatch(
            events,
            items := np.arange(len(store["item_codes"])),
            users,
            stops,
            store["time"].take(stops - 1) + MOMENT,
            {field: store.target_codes(field, stops - 1) for field in batcher.fields.user},
            Located(store, items),
        )
        owners, rows = baskets.contents(numbers)
        items = store["item"].take(rows)
        earlier = self.users.repeats.count(users[owners], items, stops[owners])
        self.truth = Truth(owners, items, earlier > 0)


class RankingMeasure:
    def __init__(
        self,
        batcher: Batcher,
        train: TrainSettings,
        ranker_of: Callable[[Any], Ranker],
        wanted: bool,
        most_scores: int,
    ) -> None:
        """`ranker_of` takes a model's weights. A list metric that selects makes it `wanted`."""
        self._batcher, self._train, self._ranker = batcher, train, ranker_of
        self._items, self._by_split = len(batcher.store["item_codes"]), dict[str, HeldOutBaskets]()
        affordable = most_scores // self._items
        self._most_users = train.ranking_users or (affordable if affordable >= FEWEST_USERS else 0)
        self._selects = is_list_metric(train.select_by)
        self._names = [f"{name}@{k}" for k in train.ranking_k for name in LIST_METRICS]
        if self._selects and train.select_by not in self._names:
            self._names.append(train.select_by)
        self._applies = (wanted or self._selects) and bool(self._names) and batcher.histories.timed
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

    def selected(self, params: Any) -> dict[str, float]:
        """The validation rows' ranking metrics, if one of them picks the checkpoint."""
        if not self._selects:
            return {}
        top = self._top(self._ranker(params), "valid")
        found = by_user(top, self._baskets("valid").truth, self._names)
        return {name: float(values.mean()) for name, values in found.items()}

    def summary(self, params: Any, split: str) -> dict:
        """The model's metrics, without the rules'."""
        top = self._top(self._ranker(params), split)
        return summarize(top, self._baskets(split).truth, self._names, self._items)

    def measure(self, params: Any, split: str) -> tuple[dict, pa.Table]:
        """The entry of metrics.json, and each user's own metrics."""
        baskets, names, store = self._baskets(split), self._names, self._batcher.store
        logger.info("Ranking the catalogue for %s %s users", f"{len(baskets.users):,}", split)
        top = self._top(self._ranker(params), split)
        own, rivals = by_user(top, baskets.truth, names), {}
        for name, rule in baselines(store, split).items():
            theirs = self._top(rule, split)
            gains = {
                metric: interval(own[metric] - values)
                for metric, values in by_user(theirs, baskets.truth, names).items()
            }
            rivals[name] = summarize(theirs, baskets.truth, names, self._items) | {
                "model_gain": gains
            }
        entry = summarize(top, baskets.truth, names, self._items) | {
            "k": list(self._train.ranking_k),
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
        if not self._batcher.histories.timed:
            return "the log has ready-made histories in place of events"
        if not self._most_users:
            return f"its {self._items:,} items take too long, unless train.ranking_users is set"
        return f"no user of the {split} split has an earlier event (see data.split)"

    def _top(self, ranker: Ranker, split: str) -> np.ndarray:
        users, k = self._baskets(split).users, max(self._train.ranking_k)
        return np.concatenate([t.columns for t in top_items(ranker, users, k, self._excludes_seen)])
