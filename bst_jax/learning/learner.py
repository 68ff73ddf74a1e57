"""The `Learner` runs rounds of learning on a log, and scores with the weights of the moment.

A *round* takes the examples whose labels have become known. It gives embeddings to their new ids,
takes a few gradient steps, and lets the guard judge the result. A *store* is the prepared log, and
a *code* is a row of an embedding table.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np

from bst_jax.core.batch import Batch
from bst_jax.data.batches.examples import Split
from bst_jax.data.batches.learned_items import LearnedItems
from bst_jax.data.batches.rounds import Round, RoundStream
from bst_jax.data.reading.times import iso_time
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.growth import NewCodes, with_room_for
from bst_jax.data.store.learned import as_learned
from bst_jax.data.store.splits import TRAIN
from bst_jax.evaluation.top import FullRanker
from bst_jax.families.family import Family
from bst_jax.learning.guard import Losses
from bst_jax.learning.periods import END_OF_TIME, Period
from bst_jax.learning.state import LearningState, copy_state
from bst_jax.learning.steps import StepSize
from bst_jax.scoring.catalogue import Catalogue
from bst_jax.scoring.placement import AllDevices
from bst_jax.scoring.scorer import Scorer
from bst_jax.training import devices, feed

# Newer weights are promoted to the good ones after at least this many full batches of evidence. A
# promotion copies the weights, so a model with large tables needs more: one batch for every
# `_WEIGHTS_PER_PROMOTION_BATCH` numbers in its tables.
_MIN_PROMOTION_BATCHES = 2
_WEIGHTS_PER_PROMOTION_BATCH = 2**22
_CATCH_UP_FACTOR = 1.0  # After a change of taste, a lower rate factor may rise to this one.
_REPLAYED_SHARE = 0.5  # A replay with its trials takes about this share of an epoch's steps.


@dataclass
class Tally:
    """A `Tally` counts what some rounds have done."""

    rounds: int = 0
    steps: int = 0
    examples: int = 0
    setbacks: list[dict[str, str]] = field(default_factory=list)  # each one's "time" and "cause"
    unusual_times: list[str] = field(default_factory=list)  # of rounds with an unusual loss
    # For each round: the number of steps so far, and the round's mean loss.
    losses: list[tuple[int, float]] = field(default_factory=list)


def with_room(
    family: Family, store: EventStore, state: LearningState, rows: np.ndarray
) -> tuple[EventStore, LearningState]:
    """Returns the store and the state with tables that have room for the new ids of these rows."""
    roomy_store = with_room_for(store, rows)
    if roomy_store.schema.fields == store.schema.fields:
        return store, state
    return roomy_store, state.with_larger_tables(family, store, family.batcher(roomy_store))


class Learner:
    """A `Learner` takes one model through the rounds of some of a store's rows.

    It changes neither the store nor the state that it is given. Both must come from `with_room`.

    Args:
        family: The model's family.
        store: The log.
        state: The weights so far, and the plan.
        coming_rows: All the examples that the rounds will bring.
        max_steps: If it is not 0, the rounds take no more steps than this in all.

    Attributes:
        batcher: It makes batches with the codes that have been given so far.
        tally: What the rounds have done so far.
        plan: How it learns.
    """

    def __init__(
        self,
        family: Family,
        store: EventStore,
        state: LearningState,
        coming_rows: np.ndarray,
        max_steps: int = 0,
    ) -> None:
        self._family = family
        self._codes = NewCodes(store, family.data.min_count, coming_rows)
        self._items = LearnedItems(self._codes.store, coming_rows)
        self._learned_rows = [coming_rows[:0]]
        self.batcher = family.batcher(self._codes.store)
        # Features that count the training rows must also count those that the rounds will learn. An
        # update's new training rows are left out, since the features have them already.
        uncounted_rows = coming_rows[store.split_numbers.take(coming_rows) != TRAIN]
        for feature in self.batcher.fields.by_feature:
            feature.expect(uncounted_rows)
        self._rounds = family.rounds(self.batcher, state.plan.step_shape())
        self.tally = Tally()
        self.plan = state.plan
        self._max_steps = max_steps or math.inf
        self.restore(state)
        # This goes by the whole log and not by the coming rows. So a run, its updates and its
        # loaded model mostly compile the same programs, and find them in the cache.
        step_shape = state.plan.step_shape()
        self._expected_steps = _REPLAYED_SHARE * store.event_count / step_shape.batch_size
        sample_inputs = partial(self._sample_inputs, coming_rows)
        state.steps.start_compiling(state.current, sample_inputs, self._expected_steps)

        table_sizes = (table.rows * table.width for table in state.steps.model.tables.all)
        promotion_batches = max(
            _MIN_PROMOTION_BATCHES, sum(table_sizes) / _WEIGHTS_PER_PROMOTION_BATCH
        )
        self._promotion_examples = promotion_batches * state.plan.shape.batch_size

    def restore(self, state: LearningState) -> None:
        """Takes over a state's weights and guard. To resume, first `skip` the finished periods."""
        self._state = replace(state, current=copy_state(state.current))

    def state(self) -> LearningState:
        """Returns the state after the rounds so far, which later rounds do not change."""
        return replace(self._state, current=copy_state(self._state.current))

    @property
    def was_cut_short(self) -> bool:
        """This says whether the rounds have used up their steps."""
        return self.tally.steps >= self._max_steps

    def network_ranker(self) -> FullRanker:
        """Returns the network's ranker of the catalogue, which may be used until the next round."""
        catalogue = Catalogue.from_store(self.batcher, self._items.item_rows())
        placement = AllDevices(self._state.steps.large_tables)
        return self._scorer.placed_ranker(self._state.params(), placement, self.batcher, catalogue)

    @cached_property
    def _scorer(self) -> Scorer:
        return self._family.scorer(self._state.steps.model, {})

    def coded_store(self) -> EventStore:
        """Returns the store with the codes so far. Its splits are as they were."""
        return self._codes.snapshot()

    def learned_store(self) -> EventStore:
        """Returns the store with the codes so far, in which the learned rows are training rows."""
        return as_learned(self.coded_store(), np.concatenate(self._learned_rows))

    def score(self, split: Split, numbers: np.ndarray, at_top: bool = False) -> np.ndarray:
        """Returns the logits of some ascending examples of a split, with a column for each label.

        With `at_top`, each is scored as if it were displayed first in its list.
        """
        params = self._state.params()
        logits_of = partial(self._state.steps.logits, expected_calls=self._expected_steps)
        batches = self._scoring_batches(split, numbers, at_top)
        started = [(logits_of(params, batch), is_example) for batch, is_example in batches]
        return np.concatenate([devices.first_copy(logits)[mask] for logits, mask in started])

    def start_compiling_scores(self, split: Split) -> None:
        """Lets another thread compile what `score` needs. Only a single host may call it."""
        batch, _ = next(self._scoring_batches(split, np.arange(1), at_top=False))
        self._state.steps.logits.start_compiling(
            self._state.params(), batch, expected_calls=self._expected_steps
        )

    def _scoring_batches(
        self, split: Split, numbers: np.ndarray, at_top: bool
    ) -> Iterator[tuple[Batch, np.ndarray]]:
        """Yields this host's stacked share of each batch, with a mask that is False at padding."""
        batcher = self.batcher.at_top() if at_top else self.batcher
        share = devices.host_share(self._rounds.scoring_parts)
        tables = self._state.steps.model.tables
        for batch, is_example in self._rounds.for_scoring(batcher, split, numbers, share):
            yield devices.by_device(tables.select_fields(batch)), is_example

    def skip(self, period: Period) -> None:
        """Does all of a period's round but its steps, as a resumed run does for past periods."""
        rows = period.due_rows
        if not len(rows):
            return
        self._take_up(rows)
        self._advance(rows)

    def learn(self, period: Period) -> None:
        """Runs the round that follows a period."""
        rows = period.due_rows
        if not len(rows):
            return
        self._take_up(rows)
        latest_time = int(self.batcher.store.times.take(rows).max())
        if not self.was_cut_short:
            seed = hash((self._family.config.seed, latest_time))
            round_ = Round(rows, period.present, self._items, seed)
            if batches := self._rounds.for_learning(round_):
                time = latest_time if period.present == END_OF_TIME else period.present
                self._learn_with_guard(batches, time)
        self._advance(rows)

    def _take_up(self, rows: np.ndarray) -> None:
        self._codes.give(rows)
        self._items.add(rows)
        self._learned_rows.append(rows)

    def _advance(self, rows: np.ndarray) -> None:
        """Lets the features that count training rows see a round's rows, once it has ended."""
        latest_time = int(self.batcher.store.times.take(rows).max())
        for feature in self.batcher.fields.by_feature:
            feature.advance(latest_time)

    def _learn_with_guard(self, batches: RoundStream, time: int) -> None:
        """Takes a round's steps. Then it keeps their result, or goes back to the good weights."""
        state = self._state
        may_promote = state.guard.examples + batches.examples_by_step[0] >= self._promotion_examples
        before_round = copy_state(state.current) if may_promote else None

        first_batch, last_batch = self._take_steps(batches)
        guard = state.guard.after(first_batch)
        time_text = iso_time(time)
        if guard.is_unusual(first_batch):
            self.tally.unusual_times.append(time_text)
        if cause := guard.setback(last_batch):
            self.tally.setbacks.append({"time": time_text, "cause": cause})
            self.restore(replace(state, current=state.good, guard=guard.after_setback()))
        elif before_round is not None and guard.is_no_worse:
            # The evidence is about the weights from before this round, so those are the good ones.
            guard = guard.after_promotion(max(_CATCH_UP_FACTOR / state.plan.rate_factor, 1.0))
            self._state = replace(self._state, good=before_round, guard=guard)
        else:
            self._state = replace(self._state, guard=guard)

    def _take_steps(self, batches: RoundStream) -> tuple[Losses, Losses]:
        """Takes a step on each of a round's batches, and returns what the guard needs.

        Returns:
            The first batch's loss under the good weights, and under those from before the round.
            Then the last batch's loss before its step, and after it.
        """
        state = self._state
        steps = state.steps
        rate = (
            self._family.train.learning_rate * state.plan.rate_factor * state.guard.rate_multiplier
        )
        step_count = int(min(len(batches.examples_by_step), self._max_steps - self.tally.steps))
        examples_by_step = batches.examples_by_step[:step_count].tolist()

        learn = partial(steps.learn, expected_calls=self._expected_steps)
        loss_of = partial(steps.loss, expected_calls=self._expected_steps)
        current = state.current
        losses = []
        for step, examples in enumerate(examples_by_step):
            inputs = self._inputs(batches, step)
            if step == 0:
                good_loss = loss_of(state.good.params(), *inputs)
            size = StepSize(rate, examples, examples / state.plan.shape.batch_size)
            current, loss = learn(current, *inputs, size.stacked())
            losses.append(loss)
        final_loss = loss_of(current.params(), *inputs)
        self._state = replace(state, current=current)

        step_losses = [_to_float(loss) for loss in losses]
        self.tally.rounds += 1
        self.tally.steps += step_count
        self.tally.examples += sum(examples_by_step)
        mean_loss = float(np.average(step_losses, weights=examples_by_step))
        if math.isfinite(mean_loss):
            self.tally.losses.append((self.tally.steps, mean_loss))
        first_batch = Losses(examples_by_step[0], _to_float(good_loss), step_losses[0])
        # A loss in between that is not a number counts against the last step too.
        loss_after = _to_float(final_loss) if math.isfinite(mean_loss) else math.nan
        return first_batch, Losses(examples_by_step[-1], step_losses[-1], loss_after)

    def _sample_inputs(self, rows: np.ndarray) -> tuple[Any, Any] | None:
        """Returns inputs of the shape that all steps have, from a few of these rows."""
        few_rows = rows[: self.plan.shape.rows_per_part]
        batches = self._rounds.for_learning(Round(few_rows, END_OF_TIME, self._items, seed=0))
        return self._inputs(batches, 0) if batches else None

    def _inputs(self, batches: RoundStream, step: int) -> tuple[Any, Any]:
        """Returns this host's share of a step's batch and supervision, stacked by device."""
        stream = batches.stream
        batch, supervision = stream.batches(step, 1, devices.host_share(stream.parts))
        return devices.by_device((feed.compact(self._state.steps.model.tables, batch), supervision))


def _to_float(stacked: jax.Array) -> float:
    return float(devices.first_copy(stacked))
