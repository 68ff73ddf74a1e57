"""How well a model ranks the whole catalogue for the first basket of each user in a split."""

import logging
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from bst_jax.core.chunks import row_chunks
from bst_jax.core.errors import UserError
from bst_jax.data.batches.baskets import Baskets, excludes_seen
from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.counting.known_baskets import KnownBaskets
from bst_jax.data.derived.interface import Located
from bst_jax.data.draws import shuffled
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.indexes import changes
from bst_jax.data.store.pasts import delayed_times
from bst_jax.evaluation.list_metrics import Truth, by_user, interval, means, summarize
from bst_jax.evaluation.metrics import LIST_METRICS, is_list_metric
from bst_jax.evaluation.rules import baselines
from bst_jax.evaluation.top import MOMENT, DenseRanker, Ranker, UserBatch, top_columns
from bst_jax.settings import TrainSettings

logger = logging.getLogger(__name__)
FEWEST_USERS = 10
SHOWN_USERS, SHOWN_ITEMS = 5, 10


class HeldOutBaskets:
    """A sample of the users whose first basket in a split has a past. A larger one holds it."""

    def __init__(self, batcher: Batcher, split: str, most: int) -> None:
        store, events = batcher.store, batcher.histories.of_events("It cannot be ranked.")
        baskets = Baskets(batcher, _first_instants(store, store.split_rows(split)))
        rows = baskets.rows(np.arange(len(baskets)))
        numbers = np.flatnonzero(np.diff(store.users.take(rows), prepend=-1))
        users = store.users.take(rows[numbers])
        numbers = numbers[events.stops_of(rows[numbers]) > events.pasts["all_offsets"].take(users)]
        self.returning = len(numbers)
        numbers = numbers[
            np.sort(shuffled(np.arange(min(most, len(numbers))), len(numbers), "users"))
        ]
        users, stops = store.users.take(rows[numbers]), events.stops_of(rows[numbers])
        self.users = UserBatch(
            events,
            items := np.arange(len(store.item_codes)),
            users,
            stops,
            delayed_times(events.pasts, stops - 1) + MOMENT,
            {name: events.pasts.target_codes(name, stops - 1) for name in batcher.fields.user},
            Located(store, items),
        )
        owners, rows = baskets.contents(numbers)
        items = store.items.take(rows)
        earlier = self.users.repeats.count(users[owners], items, stops[owners])
        self.truth = Truth(owners, items, earlier > 0)


def _first_instants(store: EventStore, rows: np.ndarray) -> np.ndarray:
    """Each user's earliest positive rows in each stretch, which hold the first basket."""
    kept = []
    for part in row_chunks(len(rows)):
        own = rows[part][store.labels.take(rows[part]) == 1]
        new, times = changes(store.users.take(own)), store.times.take(own)
        kept.append(own[times == times[new][new.cumsum() - 1]])
    return np.concatenate(kept)


class Shown(NamedTuple):
    """One user's items, for a person to judge. They are numbers in the store."""

    past: np.ndarray  # the latest first
    listed: np.ndarray
    basket: np.ndarray


class Ranked(NamedTuple):
    metrics: dict  # the entry of metrics.json
    by_user: pa.Table
    shown: list[Shown]


class RankingMeasure:
    def __init__(
        self,
        batcher: Batcher,
        train: TrainSettings,
        network_of: Callable[[Any], DenseRanker],
        wanted: bool,
        most_scores: int,
    ) -> None:
        """`network_of` takes a model's weights. A list metric that selects makes it `wanted`."""
        self.batcher, self._train, self.network = batcher, train, network_of
        self._known = dict[str, KnownBaskets]()
        self._items, self._by_split = len(batcher.store.item_codes), dict[str, HeldOutBaskets]()
        self.affordable_users = affordable = most_scores // self._items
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
        top = self._top(self.network(params), "valid", self._excludes_seen)
        found = by_user(top, self._baskets("valid").truth, self._names)
        return {name: float(values.mean()) for name, values in found.items()}

    def known(self, split: str) -> KnownBaskets:
        """What may be counted for this split. The rules and a second stage share it."""
        if split not in self._known:
            self._known = {split: KnownBaskets(self.batcher.histories, split)}
        return self._known[split]

    def compared(self, own: pa.Table, rival: Ranker, split: str) -> dict:
        """A rival's metrics, and the gains over it of the model whose users have these values."""
        summary, top = self._measured(rival, split)
        theirs = by_user(top, self._baskets(split).truth, self._names)
        gains = {name: interval(own[name].to_numpy() - theirs[name]) for name in self._names}
        return summary | {"model_gain": gains}

    def measure(self, model: Ranker, stages: dict[str, Ranker], split: str) -> Ranked:
        """Beside each of the model's `stages` alone, and beside the rules."""
        baskets, names, pasts = self._baskets(split), self._names, self.batcher.histories.pasts
        logger.info("Ranking the catalogue for %s %s users", f"{len(baskets.users):,}", split)
        entry, top = self._measured(model, split)
        ids = pasts.own_ids("user", baskets.users.stops - 1)
        own = pa.table({"user_id": ids, **by_user(top, baskets.truth, names)})
        compared = partial(self.compared, own, split=split)
        entry |= {
            "k": list(self._train.ranking_k),
            "of_users": baskets.returning,
            "items": self._items,
            "seen": "exclude" if self._excludes_seen else "include",
            "stages": {name: compared(stage) for name, stage in stages.items()},
            "baselines": {n: compared(rule) for n, rule in baselines(self.known(split)).items()},
        }
        return Ranked(entry, own, _shown(baskets, top))

    def _measured(self, ranker: Ranker, split: str) -> tuple[dict, np.ndarray]:
        truth, top = self._baskets(split).truth, self._top(ranker, split, self._excludes_seen)
        summary = summarize(top, truth, self._names, self._items)
        if not self._excludes_seen:
            new = self._top(ranker, split, exclude_seen=True), truth.where(~truth.repeated)
            summary["new_only"] = means(*new, self._names)
        return summary, top

    @cached_property
    def _excludes_seen(self) -> bool:
        return excludes_seen(self.batcher)

    def _baskets(self, split: str) -> HeldOutBaskets:
        if split not in self._by_split:
            self._by_split[split] = HeldOutBaskets(self.batcher, split, self._most_users)
        return self._by_split[split]

    def _obstacle(self, split: str) -> str:
        if not self.batcher.histories.timed:
            return "the log has ready-made histories in place of events"
        if not self._most_users:
            return f"its {self._items:,} items take too long, unless train.ranking_users is set"
        return f"no user of the {split} split has an earlier event (see data.split)"

    def _top(self, ranker: Ranker, split: str, exclude_seen: bool) -> np.ndarray:
        users, k = self._baskets(split).users, max(self._train.ranking_k)
        return top_columns(ranker, users, k, exclude_seen)


def _shown(baskets: HeldOutBaskets, top: np.ndarray) -> list[Shown]:
    """Of users who are drawn without a look at their lists."""
    places = shuffled(np.arange(min(SHOWN_USERS, len(top))), len(top), "shown users")
    (owners, items, _), truth = baskets.users[places].latest, baskets.truth
    return [
        Shown(
            items[owners == at][::-1][:SHOWN_ITEMS],
            top[place][top[place] >= 0][:SHOWN_ITEMS],
            truth.columns[truth.owners == place],
        )
        for at, place in enumerate(places)
    ]
