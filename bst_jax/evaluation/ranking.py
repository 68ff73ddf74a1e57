"""This module measures how well a model ranks the whole catalogue.

A basket is a user's positive events at one timestamp. For each user, the model ranks all items from
the history before their first basket in a held-out split. The best items are then compared with
that basket, by the list metrics. The baselines of `rules.py` are measured on the same users.

A *list metric*, such as recall@10, is a mean over the users. The *second stage* is a small model
that re-ranks the network's best items by counts.
"""

import logging
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from bst_jax.core.chunks import row_chunks
from bst_jax.core.errors import UserError
from bst_jax.data.batches.baskets import Baskets, excludes_seen
from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.counting.known_baskets import KnownBaskets
from bst_jax.data.derived.interface import StoreItems
from bst_jax.data.draws import shuffled
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.indexes import changes
from bst_jax.data.store.known_order import delayed_times
from bst_jax.evaluation.list_metrics import (
    Truth,
    interval,
    mean_metrics,
    metrics_by_user,
    summarize,
)
from bst_jax.evaluation.metrics import LIST_METRICS, is_list_metric
from bst_jax.evaluation.rules import baselines
from bst_jax.evaluation.top import (
    MICROSECONDS_AFTER_LATEST_EVENT,
    DenseRanker,
    Ranker,
    UserBatch,
    top_columns,
    top_columns_with_and_without_seen,
)
from bst_jax.settings import TrainSettings

logger = logging.getLogger(__name__)

MIN_USERS = 10  # If `max_scores` allows fewer users, the catalogue is by default not ranked.
SHOWN_USERS = 5  # A report shows the lists of this many users,
SHOWN_ITEMS = 10  # with this many items in each.


class HeldOutBaskets:
    """These are the first baskets in a split of a random sample of its returning users.

    A user is returning if they have an event before that basket. The sample is the same in every
    run, and a larger sample contains a smaller one.

    Attributes:
        returning: The number of returning users in the split, whether sampled or not.
        users: The sampled users, each with their history up to the basket.
        truth: The items in those users' baskets.
    """

    def __init__(self, batcher: Batcher, split: str, max_users: int) -> None:
        store = batcher.store
        histories = batcher.histories.require_events("It cannot be ranked.")
        baskets = Baskets(batcher, _earliest_positives(store, store.split_rows(split)))
        basket_rows = baskets.rows(np.arange(len(baskets)))
        basket_users = store.users.take(basket_rows)

        first_baskets = np.flatnonzero(changes(basket_users))
        history_starts = histories.pasts.user_offsets.take(basket_users[first_baskets])
        has_history = histories.history_stops(basket_rows[first_baskets]) > history_starts
        candidates = first_baskets[has_history]
        self.returning = len(candidates)

        draws = shuffled(np.arange(min(max_users, len(candidates))), len(candidates), "users")
        sampled = candidates[np.sort(draws)]
        users = basket_users[sampled]
        stops = histories.history_stops(basket_rows[sampled])
        latest_events = stops - 1
        all_items = np.arange(store.item_count)
        user_codes = {
            field: histories.pasts.target_codes(field, latest_events)
            for field in batcher.fields.user
        }
        self.users = UserBatch(
            histories,
            all_items,  # The catalogue is all of the store's items, in their order.
            users,
            stops,
            delayed_times(histories.pasts, latest_events) + MICROSECONDS_AFTER_LATEST_EVENT,
            user_codes,
            StoreItems(store, all_items),
        )

        user_indices, rows = baskets.contents(sampled)
        items = store.items.take(rows)
        earlier_events = self.users.repeats.count(users[user_indices], items, stops[user_indices])
        self.truth = Truth(user_indices, items, earlier_events > 0)


def _earliest_positives(store: EventStore, rows: np.ndarray) -> np.ndarray:
    """Returns each user's positive rows of their earliest timestamp, within each chunk of rows.

    These hold every user's first basket. A user who spans two chunks gets a later basket as well.
    """
    earliest = []
    for chunk in row_chunks(len(rows)):
        positives = rows[chunk][store.labels.take(rows[chunk]) == 1]
        times = store.times.take(positives)
        starts_user = changes(store.users.take(positives))
        user_first_times = times[starts_user][starts_user.cumsum() - 1]
        earliest.append(positives[times == user_first_times])
    return np.concatenate(earliest)


class ExampleList(NamedTuple):
    """This is one user's example list, for a report. Its items are numbers in the store."""

    history: np.ndarray  # the user's latest items, the latest first
    listed: np.ndarray  # the model's best items
    basket: np.ndarray  # the items that the user took next


class Ranked(NamedTuple):
    """This is the result of measuring a model on one split."""

    metrics: dict  # the entry "ranking" of the split's metrics
    by_user: pa.Table  # each user's id and list metrics
    shown: list[ExampleList]


class RankingMeasure:
    """A `RankingMeasure` ranks the catalogue during one run, always for the same users."""

    def __init__(
        self,
        batcher: Batcher,
        train: TrainSettings,
        network: Callable[[Any], DenseRanker],
        wanted: bool,
        max_scores: int,
    ) -> None:
        """Decides whether the catalogue is ranked, and for how many users.

        Args:
            batcher: The batcher of the log.
            train: The config's `train.*` keys.
            network: It turns the model's parameters into a ranker.
            wanted: Whether to rank. If `train.select_by` is a list metric, it ranks in any case.
            max_scores: How many pairs of a user and an item the model can score in good time. It
                sets the number of users, unless `train.ranking_users` does.
        """
        self.batcher = batcher
        self.network = network
        self._train = train
        self._item_count = batcher.store.item_count
        self._known_baskets: dict[str, KnownBaskets] = {}
        self._held_out_baskets: dict[str, HeldOutBaskets] = {}

        self.affordable_users = max_scores // self._item_count
        default_users = self.affordable_users if self.affordable_users >= MIN_USERS else 0
        self._max_users = train.ranking_users or default_users

        self._selects_checkpoint = is_list_metric(train.select_by)
        self._metric_names = [f"{name}@{k}" for k in train.ranking_k for name in LIST_METRICS]
        if self._selects_checkpoint and train.select_by not in self._metric_names:
            self._metric_names.append(train.select_by)

        is_wanted = wanted or self._selects_checkpoint
        self._is_enabled = is_wanted and bool(self._metric_names) and batcher.histories.timed
        if self._selects_checkpoint and not self.can_measure("valid"):
            raise UserError(
                f"train.select_by is {train.select_by}, but {self._why_not('valid')}. Mend that, "
                "or set train.select_by=auc."
            )

    def can_measure(self, split: str) -> bool:
        """Returns whether ranking is turned on, and the split has a user to rank for."""
        return self._is_enabled and len(self._baskets(split).users) > 0

    def warnings(self, splits: tuple[str, ...]) -> list[str]:
        """Returns a warning for each reason why one of these splits cannot be ranked as wanted."""
        if not self._is_enabled:
            return []
        reasons = [self._why_not(split) for split in splits if not self.can_measure(split)]
        return [
            f"The catalogue was not ranked, since {reason}." for reason in dict.fromkeys(reasons)
        ]

    def selection_metrics(self, params: Any) -> dict[str, float]:
        """Returns the list metrics on validation if one of them picks the checkpoint, or {}."""
        if not self._selects_checkpoint:
            return {}
        baskets = self._baskets("valid")
        k = max(self._train.ranking_k)
        top = top_columns(self.network(params), baskets.users, k, self._excludes_seen)
        metrics = metrics_by_user(top, baskets.truth, self._metric_names)
        return {name: float(values.mean()) for name, values in metrics.items()}

    def known_baskets(self, split: str) -> KnownBaskets:
        """Returns the baskets before this split, which the baselines and a second stage count."""
        if split not in self._known_baskets:
            # They are large, so only the latest split's are cached.
            self._known_baskets = {split: KnownBaskets(self.batcher.histories, split)}
        return self._known_baskets[split]

    def measure(self, model: Ranker, stages: dict[str, Ranker], split: str) -> Ranked:
        """Measures a model, and compares it with the baselines and with each of its `stages`.

        `stages` holds the parts of the model that can rank alone, such as its network, by name.
        """
        baskets = self._baskets(split)
        logger.info("Ranking the catalogue for %s %s users", f"{len(baskets.users):,}", split)
        entry, top = self._rank_and_summarize(model, split)
        user_ids = self.batcher.histories.pasts.raw_ids("user", baskets.users.stops - 1)
        metrics = metrics_by_user(top, baskets.truth, self._metric_names)
        by_user = pa.table({"user_id": user_ids, **metrics})

        def compare_all(rivals: dict[str, Any]) -> dict[str, dict]:
            return {
                name: self.compare_with(by_user, rival, split) for name, rival in rivals.items()
            }

        entry |= {
            "k": list(self._train.ranking_k),
            "of_users": baskets.returning,
            "items": self._item_count,
            "seen": "exclude" if self._excludes_seen else "include",
            "stages": compare_all(stages),
            "baselines": compare_all(baselines(self.known_baskets(split))),
        }
        return Ranked(entry, by_user, _example_lists(baskets, top))

    def compare_with(self, model_by_user: pa.Table, rival: Ranker, split: str) -> dict:
        """Returns a rival's metrics, and under "model_gain" the intervals of model minus rival.

        `model_by_user` is the model's `Ranked.by_user` on the same split.
        """
        summary, top = self._rank_and_summarize(rival, split)
        rival_by_user = metrics_by_user(top, self._baskets(split).truth, self._metric_names)
        gains = {
            name: interval(model_by_user[name].to_numpy() - rival_by_user[name])
            for name in self._metric_names
        }
        return summary | {"model_gain": gains}

    def _rank_and_summarize(self, ranker: Ranker, split: str) -> tuple[dict, np.ndarray]:
        """Returns a ranker's metrics, and its lists.

        If the lists may hold items that the user has had, the metrics also get "new_only". That
        measures the lists without such items, against the new items of each basket.
        """
        baskets = self._baskets(split)
        truth = baskets.truth
        k = max(self._train.ranking_k)
        if self._excludes_seen:
            top = top_columns(ranker, baskets.users, k, True)
            return summarize(top, truth, self._metric_names, self._item_count), top
        top, unseen_top = top_columns_with_and_without_seen(ranker, baskets.users, k)
        summary = summarize(top, truth, self._metric_names, self._item_count)
        new_items = truth.where(~truth.repeated)
        summary["new_only"] = mean_metrics(unseen_top, new_items, self._metric_names)
        return summary, top

    @cached_property
    def _excludes_seen(self) -> bool:
        return excludes_seen(self.batcher)

    def _baskets(self, split: str) -> HeldOutBaskets:
        if split not in self._held_out_baskets:
            self._held_out_baskets[split] = HeldOutBaskets(self.batcher, split, self._max_users)
        return self._held_out_baskets[split]

    def _why_not(self, split: str) -> str:
        """Returns why this split cannot be measured, as the end of a sentence."""
        if not self.batcher.histories.timed:
            return "the log has ready-made histories in place of events"
        if not self._max_users:
            return (
                f"its {self._item_count:,} items take too long, unless train.ranking_users is set"
            )
        return f"no user of the {split} split has an earlier event (see data.split)"


def _example_lists(baskets: HeldOutBaskets, top: np.ndarray) -> list[ExampleList]:
    """Returns the lists of a few users. They are drawn at random, and not picked to look good."""
    drawn_users = shuffled(np.arange(min(SHOWN_USERS, len(top))), len(top), "shown users")
    event_users, event_items, _ = baskets.users[drawn_users].latest
    truth = baskets.truth
    examples = []
    for index, user in enumerate(drawn_users):
        latest_first = event_items[event_users == index][::-1]
        listed = top[user][top[user] >= 0]
        basket = truth.columns[truth.user_indices == user]
        examples.append(ExampleList(latest_first[:SHOWN_ITEMS], listed[:SHOWN_ITEMS], basket))
    return examples
