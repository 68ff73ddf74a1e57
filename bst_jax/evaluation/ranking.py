"""This module measures how well a model ranks the whole catalogue.

A basket is a user's positive events at one timestamp. For each user, the model ranks all items from
the history before their first basket in a held-out split. The best items are then compared with
that basket, by the list metrics. The baselines of `rules.py` are measured on the same users.

The headline metrics are those of the *returning* users, who have an event before that basket. A
*slice* is a group of users that is also measured by itself: the *new* users, who have no such
event, and the returning users with only one or two.

A *list metric*, such as recall@10, is a mean over the users. The *second stage* is a small model
that re-ranks the network's best items by counts.
"""

import logging
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from bst_jax.core.errors import UserError
from bst_jax.data.batches.baskets import excludes_seen
from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.counting.known_baskets import KnownBaskets, shared_baskets
from bst_jax.data.draws import shuffled
from bst_jax.evaluation.held_out import HeldOutBaskets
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
    FullRanker,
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
# Each slice's users have from the first to the second of these numbers of earlier events.
SLICES = {"new_users": (0, 0), "short_histories": (1, 2)}
# New users are a side figure, so their sample may add only about this share to the time of ranking.
_NEW_USERS_SHARE = 0.25


class ExampleList(NamedTuple):
    """This is one user's example list, for a report. Its items are numbers in the store."""

    history: np.ndarray  # the user's latest items, the latest first
    listed: np.ndarray  # the model's best items
    basket: np.ndarray  # the items that the user took next


class Lists(NamedTuple):
    """These are a ranker's best items for each user, as columns in [users, k] arrays."""

    top: np.ndarray
    unseen_top: np.ndarray  # the best of the items that the user has not had

    def where(self, mask: np.ndarray) -> "Lists":
        """Returns the lists of the users at which the mask is True."""
        return Lists(self.top[mask], self.unseen_top[mask])


class Ranked(NamedTuple):
    """This is the result of measuring a model on one split."""

    metrics: dict  # the entry "ranking" of the split's metrics
    by_user: pa.Table  # each returning user's id and list metrics
    shown: list[ExampleList]


class RankingMeasure:
    """A `RankingMeasure` ranks the catalogue during one run, always for the same users."""

    def __init__(
        self,
        batcher: Batcher,
        train: TrainSettings,
        network: Callable[[Any], FullRanker],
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
        self._held_out_baskets: dict[str, HeldOutBaskets] = {}
        self._returning_baskets: dict[str, HeldOutBaskets] = {}
        self._rule_lists: dict[str, dict[str, Lists]] = {}

        self.affordable_users = max_scores // self._item_count
        default_users = self.affordable_users if self.affordable_users >= MIN_USERS else 0
        self._max_users = train.ranking_users or default_users
        max_new_users = max(int(_NEW_USERS_SHARE * self._max_users), MIN_USERS)
        self._max_new_users = min(max_new_users, self._max_users)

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
        """Returns whether ranking is turned on, and the split has a returning user."""
        return self._is_enabled and len(self.baskets(split).users) > 0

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
        baskets = self.baskets("valid")
        k = max(self._train.ranking_k)
        top = top_columns(self.network(params), baskets.users, k, self._excludes_seen)
        metrics = metrics_by_user(top, baskets.truth, self._metric_names)
        return {name: float(values.mean()) for name, values in metrics.items()}

    def all_baskets(self, split: str) -> HeldOutBaskets:
        """Returns all the users who are ranked in this split, and the baskets that they took."""
        if split not in self._held_out_baskets:
            self._held_out_baskets[split] = HeldOutBaskets(
                self.batcher, split, self._max_users, self._max_new_users
            )
        return self._held_out_baskets[split]

    def baskets(self, split: str) -> HeldOutBaskets:
        """Returns those of `all_baskets` that the headline metrics cover: the returning users'."""
        if split not in self._returning_baskets:
            baskets = self.all_baskets(split)
            self._returning_baskets[split] = baskets.where(~baskets.is_new)
        return self._returning_baskets[split]

    def known_baskets(self, split: str) -> KnownBaskets:
        """Returns the baskets before this split, which the baselines and a second stage count."""
        return shared_baskets(self.batcher.histories, split)

    def measure(
        self, model: Ranker, stages: dict[str, Ranker], split: str, vectors: Ranker | None = None
    ) -> Ranked:
        """Measures a model, and compares it with the baselines and with each of its stages.

        Args:
            model: The whole model.
            stages: The parts of the model that can rank alone, by name. Without a "network" among
                them, the model is its network.
            split: The split's name.
            vectors: The network's `vector_index`, if it has one. It is measured as a further stage.
        """
        users = self.all_baskets(split).users
        logger.info("Ranking the catalogue for %s %s users", f"{len(users):,}", split)
        lists = self.lists(model, users)
        stage_lists = {name: self.lists(stage, users) for name, stage in stages.items()}
        if vectors is not None:
            network_lists = stage_lists.get("network", lists)
            stage_lists["vectors"] = self._lists_of_vectors(vectors, users, network_lists)
        return self.measure_lists(lists, stage_lists, split)

    def measure_lists(self, lists: Lists, stages: dict[str, Lists], split: str) -> Ranked:
        """Does what `measure` does, for the lists of all the users of `all_baskets`."""
        all_baskets = self.all_baskets(split)
        is_returning = ~all_baskets.is_new
        entry = self._entry(lists, stages, split, is_returning, all_baskets.returning)
        entry["slices"] = {}
        for name, bounds in SLICES.items():
            is_member = _is_within(all_baskets.earlier_events, bounds)
            of_users = int(_is_within(all_baskets.earlier_events_of_all, bounds).sum())
            if is_member.any():
                entry["slices"][name] = self._entry(lists, stages, split, is_member, of_users)

        baskets = self.baskets(split)
        top = lists.top[is_returning]
        user_ids = self.batcher.histories.pasts.raw_ids("user", baskets.users.stops - 1)
        metrics = metrics_by_user(top, baskets.truth, self._metric_names)
        by_user = pa.table({"user_id": user_ids, **metrics})
        return Ranked(entry, by_user, _example_lists(baskets, top))

    def compare_with(self, model_by_user: pa.Table, rival: Ranker, split: str) -> dict:
        """Returns a rival's metrics, and under "model_gain" the intervals of model minus rival.

        `model_by_user` is the model's `Ranked.by_user` on the same split, so both sides are
        measured on the returning users.
        """
        baskets = self.baskets(split)
        model_metrics = {name: model_by_user[name].to_numpy() for name in self._metric_names}
        return self._compare(model_metrics, self.lists(rival, baskets.users), baskets.truth)

    def lists(self, ranker: Ranker, users: UserBatch) -> Lists:
        """Returns a ranker's best items for these users."""
        k = max(self._train.ranking_k)
        if self._excludes_seen:
            top = top_columns(ranker, users, k, True)
            return Lists(top, top)
        return Lists(*top_columns_with_and_without_seen(ranker, users, k))

    def _lists_of_vectors(self, vectors: Ranker, users: UserBatch, network: Lists) -> Lists:
        """Returns a vector index's lists. Without the seen items, those are the network's."""
        if self._excludes_seen:
            return network
        top = top_columns(vectors, users, max(self._train.ranking_k), False)
        return Lists(top, network.unseen_top)

    def _lists_of_rules(self, split: str) -> dict[str, Lists]:
        if split not in self._rule_lists:
            users = self.all_baskets(split).users
            rules = baselines(self.known_baskets(split))
            self._rule_lists[split] = {name: self.lists(one, users) for name, one in rules.items()}
        return self._rule_lists[split]

    def _entry(
        self, lists: Lists, stages: dict[str, Lists], split: str, mask: np.ndarray, of_users: int
    ) -> dict:
        """Returns the metrics of the model, of its stages and of the baselines for some users.

        The mask picks those users from `all_baskets`. They are a sample of `of_users` users.
        """
        truth = self.all_baskets(split).truth.of_users(mask)
        model_metrics = metrics_by_user(lists.top[mask], truth, self._metric_names)

        def compare_all(rivals: dict[str, Lists]) -> dict[str, dict]:
            return {
                name: self._compare(model_metrics, rival.where(mask), truth)
                for name, rival in rivals.items()
            }

        return self._summarize(lists.where(mask), truth) | {
            "k": list(self._train.ranking_k),
            "of_users": of_users,
            "items": self._item_count,
            "seen": "exclude" if self._excludes_seen else "include",
            "stages": compare_all(stages),
            "baselines": compare_all(self._lists_of_rules(split)),
        }

    def _compare(self, model_metrics: dict[str, np.ndarray], rival: Lists, truth: Truth) -> dict:
        rival_metrics = metrics_by_user(rival.top, truth, self._metric_names)
        gains = {
            name: interval(model_metrics[name] - rival_metrics[name]) for name in self._metric_names
        }
        return self._summarize(rival, truth) | {"model_gain": gains}

    def _summarize(self, lists: Lists, truth: Truth) -> dict:
        """Returns the metrics of a ranker's lists.

        If the lists may hold items that the user has had, the metrics also get "new_only". That
        measures the lists without such items, against the new items of each basket.
        """
        summary = summarize(lists.top, truth, self._metric_names, self._item_count)
        if not self._excludes_seen:
            new_items = truth.where(~truth.repeated)
            summary["new_only"] = mean_metrics(lists.unseen_top, new_items, self._metric_names)
        return summary

    @cached_property
    def _excludes_seen(self) -> bool:
        return excludes_seen(self.batcher)

    def _why_not(self, split: str) -> str:
        """Returns why this split cannot be measured, as the end of a sentence."""
        if not self.batcher.histories.timed:
            return "the log has ready-made histories in place of events"
        if not self._max_users:
            return (
                f"its {self._item_count:,} items take too long, unless train.ranking_users is set"
            )
        return f"no user of the {split} split has an earlier event (see data.split)"


def _is_within(counts: np.ndarray, bounds: tuple[int, int]) -> np.ndarray:
    """Returns True for each count that lies between the bounds, or on one of them."""
    fewest, most = bounds
    return (fewest <= counts) & (counts <= most)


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
