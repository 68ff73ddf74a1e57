"""The public face of a finished run."""

import threading
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from ml_collections import ConfigDict

from bst_jax.core.errors import UserError
from bst_jax.evaluation.row_metrics import probabilities
from bst_jax.evaluation.rows import score_columns
from bst_jax.serving.explanation import Explanation, attention_table
from bst_jax.serving.recommending import RecommendOptions, recommendations
from bst_jax.serving.request import open_request
from bst_jax.serving.saved import SavedRun, open_run
from bst_jax.serving.streaming import scores_of
from bst_jax.serving.vectors import similar_items


def load_run(workdir: str | Path) -> "TrainedModel":
    """Opens a finished run. It needs the run's folder, but neither the log nor the cache."""
    return TrainedModel(open_run(Path(workdir).expanduser()))


class TrainedModel:
    """A finished run, which scores rows, ranks candidates, recommends and explains a score.

    A table is a path, a pandas, Polars or Arrow table, a dict of columns or a list of rows.
    Without a `history` table, histories come from the run's log and from `observe`.
    """

    def __init__(self, run: SavedRun) -> None:
        self.config: ConfigDict = run.config
        self._saved, self._observing = run, threading.Lock()

    def observe(self, events: Any = None, *, clicks: Any = None) -> None:
        """Adds a table of events to the histories and counts. It changes no weight and no file.

        An event that is known already is replaced, so a later label can be sent as the same row.
        `clicks` is a table like the run's `data.clicks_path`, whose rows label impressions.
        """
        if events is None and clicks is None:
            raise UserError("observe needs a table of `events`, or one of `clicks`.")
        with self._observing:
            run = self._saved
            if events is not None:
                run = run.observing(events, "events")
            if clicks is not None:
                run = run.observing(clicks, "clicks", are_clicks=True)
            self._saved = run

    def score(self, rows: Any, history: Any = None, *, outcome: str | None = None) -> np.ndarray:
        """The probability of each row's label, from its user's events before its time.

        A row is scored at its display position, or at the top if it has none.
        Of several labels it is the first, unless `outcome` names another.
        """
        run, column = self._saved.for_request(), 0 if outcome is None else self._column(outcome)
        scores = scores_of(run, rows, history)
        run.coder.warnings.warn()
        return scores[:, column]

    def rank(
        self,
        candidates: Any,
        *,
        user: Any = None,
        time: Any = None,
        history: Any = None,
        context: Mapping[str, Any] | None = None,
        weights: Mapping[str, float] | None = None,
    ) -> pa.Table:
        """`item_id` and `score` of the candidates (ids, or a table of items), best first.

        Each candidate is scored as if it came first, so no display position affects the order.
        Unless given, `time` is one second after the user's last event. For a user without one, and
        with live counts and no `history`, it is one second after the latest example of anyone.
        `context` gives the request's other columns by name. With several labels the table has each
        `score_NAME` too, and `weights` make `score` their weighted sum.
        """
        run = self._saved.for_request()
        scores = np.empty((0, len(run.scorer.model.labels)))
        with open_request(run.coder, candidates, user, time, history, context) as request:
            if request.items:
                scores = probabilities(run.scorer.logits(request.batch()))
        run.coder.warnings.warn()
        columns = score_columns(run.coder.store.outcomes, scores)
        if weights:
            columns["score"] = scores[:, [*map(self._column, weights)]] @ [*weights.values()]
        table = pa.table({"item_id": pa.array(request.items, pa.string()), **columns})
        return table.take(np.argsort(-columns["score"], kind="stable"))

    def recommend(
        self,
        users: Any = None,
        *,
        k: int = 10,
        history: Any = None,
        seen: str | None = None,
        items: Any = None,
        rerank: "TrainedModel | None" = None,
        candidates: int = 100,
        exclude: Any = None,
        details: Any = None,
        cap: int | None = None,
        cap_by: str | None = None,
        progress: bool = False,
    ) -> pa.Table:
        """`user_id`, `rank`, `item_id` and `score` of each user's best `k` items.

        `users` is an id, a list of ids or a table; by default it is everyone with events. `items`
        lists the allowed items, as `rank` takes candidates. `seen` is "include" or "exclude", and
        by default what the run was measured with. A `rerank` model orders the best `candidates`.
        `exclude` lists items to leave out for everyone, or is a table of pairs of a user and an
        item. `details` is a table of items, whose columns are added. A list holds at most `cap`
        items of one category, or of one value of the column `cap_by`.
        """
        run = self._saved.for_request()
        second = rerank._saved if rerank else None
        options = RecommendOptions(
            users, k, history, seen, items, second, candidates, exclude, details, cap, cap_by
        )
        table = _scored(recommendations(run, options, progress))
        run.coder.warnings.warn()
        return table

    def similar(self, items: Any = None, k: int = 10, *, details: Any = None) -> pa.Table:
        """`item_id`, `rank`, `similar_item_id` and `score`: the cosine of the two items' vectors.

        `items` is an id, a list of ids, a table or its `Path`; by default it is every item.
        """
        run = self._saved.for_request()
        table = _scored(similar_items(run, items, k, details))
        run.coder.warnings.warn()
        return table

    def explain(
        self,
        item: Any,
        *,
        user: Any = None,
        time: Any = None,
        history: Any = None,
        context: Mapping[str, Any] | None = None,
    ) -> Explanation:
        """Each stage's part of one item's score, and its attention in the last block."""
        run = self._saved.for_request()
        with open_request(run.coder, [item], user, time, history, context) as request:
            batch = request.batch()
            items, gaps = request.history.shown(request.user, request.columns, request.time)
        run.coder.warnings.warn()
        parts, attention = run.scorer.parts_and_attention(batch)
        if attention is None:
            encoder = type(run.scorer.model.encoder).__name__
            raise UserError(f"This run's encoder, {encoder}, reports no attention to explain.")
        attention_HT = attention[0, :, -len(items) - 1 :]
        table = attention_table([*items, *request.items], [*gaps, 0], attention_HT)
        stages = {name: float(x[0, 0]) for name, x in zip(run.scorer.stages, parts, strict=True)}
        return Explanation(float(probabilities(np.sum(parts, 0))[0, 0]), table, stages)

    def _column(self, outcome: str) -> int:
        if outcome not in (labels := self._saved.scorer.model.labels):
            raise UserError(f"This run has no outcome {outcome!r}. It has: {', '.join(labels)}.")
        return labels.index(outcome)


def _scored(chunks: Iterable[tuple[pa.Table, np.ndarray]]) -> pa.Table:
    return pa.concat_tables(rows.append_column("score", [x[:, 0]]) for rows, x in chunks)
