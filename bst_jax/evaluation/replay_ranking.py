"""This module measures how well a model ranks the catalogue while it goes on learning.

In a *replay*, the model takes the held-out rows in time order, a *period* at a time, and scores a
period before it learns from it. The users, the catalogue and the baskets are those on which the
*frozen* weights were measured. But each user is ranked by weights from shortly before their basket.
"""

from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa

from bst_jax.data.batches.batcher import Batcher
from bst_jax.evaluation.list_metrics import interval
from bst_jax.evaluation.metrics import REPLAY
from bst_jax.evaluation.ranking import Lists, Ranked, RankingMeasure
from bst_jax.evaluation.replay import Spans, means_by_span
from bst_jax.evaluation.top import Ranker

MAX_RANKERS = 16


class ReplayRanking:
    """A `ReplayRanking` ranks the catalogue for one split's users, period by period.

    Building a ranker is costly. So the users are cut into groups by the time of their baskets, and
    a whole group is ranked in the period of its earliest basket. The weights may thus be older than
    a user's own period allows, but are never newer. It keeps no state between its calls.

    The groups are those of the returning users. A new user joins the latest group that does not
    start after their basket, and the new users who come before all groups form one more.

    Args:
        ranking: The measure of the frozen weights. It must be able to measure the split.
        split: The split's name.
        max_rankers: The largest number of groups of returning users. Each needs a ranker.
    """

    def __init__(self, ranking: RankingMeasure, split: str, max_rankers: int = MAX_RANKERS) -> None:
        self._ranking = ranking
        self._split = split
        self._baskets = ranking.all_baskets(split)
        times = self._baskets.times
        returning_times = np.sort(ranking.baskets(split).times)
        firsts_of_groups = np.arange(max_rankers) * len(returning_times) // max_rankers
        group_starts = np.r_[times.min(), returning_times[firsts_of_groups]]
        self._ranked_at = group_starts[group_starts.searchsorted(times, "right") - 1]

    def measure_period(
        self, start_time: int, stop_time: int, batcher: Batcher, make_ranker: Callable[[], Ranker]
    ) -> dict[str, np.ndarray]:
        """Ranks for the users whose turn it is. Call it before learning from the period.

        Args:
            start_time: The period's first microsecond.
            stop_time: The first microsecond after it.
            batcher: The batcher of the log, with the codes that the weights have now.
            make_ranker: It builds the whole model's ranker, and is called only if there are users.

        Returns:
            Arrays with a row for each of those users, or {} if there are none. The arrays of
            several periods may be concatenated.
        """
        indices = np.flatnonzero((start_time <= self._ranked_at) & (self._ranked_at < stop_time))
        if not len(indices):
            return {}
        users = self._baskets.users_as_coded_by(batcher, indices)
        return {"users": indices} | self._ranking.lists(make_ranker(), users)._asdict()

    def join(self, parts: Iterable[dict[str, np.ndarray]], frozen_by_user: pa.Table) -> Ranked:
        """Returns the replay's measurements, from what `measure_period` gave for every period.

        Args:
            parts: The periods' results, in any order.
            frozen_by_user: The frozen weights' `Ranked.by_user`. The result's `by_user` is this
                table with further columns, such as `replay.recall@10`.
        """
        parts = [part for part in parts if part]
        indices = np.concatenate([np.zeros(0, int), *(part["users"] for part in parts)])
        order = np.argsort(indices)
        if not np.array_equal(indices[order], np.arange(len(self._ranked_at))):
            raise ValueError(f"The periods must cover the {self._split} split exactly once.")
        arrays = (np.concatenate([part[name] for part in parts])[order] for name in Lists._fields)
        metrics, by_user, shown = self._ranking.measure_lists(Lists(*arrays), {}, self._split)

        names = list(metrics["intervals"])
        frozen = {name: frozen_by_user[name].to_numpy() for name in names}
        replay = {name: by_user[name].to_numpy() for name in names}
        gains = {name: interval(replay[name] - frozen[name]) for name in names}
        plotted = f"recall@{metrics['k'][0]}"
        metrics["gain_over_frozen"] = gains
        metrics["over_time"] = self._over_time(plotted, frozen[plotted], replay[plotted])

        both_by_user = frozen_by_user
        for name in names:
            both_by_user = both_by_user.append_column(REPLAY + name, by_user[name])
        return Ranked(metrics, both_by_user, shown)

    def _over_time(self, metric: str, frozen: np.ndarray, replay: np.ndarray) -> dict:
        """Returns both models' mean of one metric in each span of time, from each user's value."""
        times = self._ranking.baskets(self._split).times
        spans = Spans(times, len(times))
        user_spans = spans.of(times)
        entries: list[dict] = [
            spans.times(span) | {"users": int(count)}
            for span, count in enumerate(np.bincount(user_spans))
        ]
        for name, values in (("frozen", frozen), ("replay", replay)):
            means = means_by_span(values, user_spans, len(spans))
            for entry, mean in zip(entries, means, strict=True):
                entry[name] = {metric: mean}
        return {"metric": metric, "spans": entries}
