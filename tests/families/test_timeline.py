"""The timeline model's windows score like one example at a time, and leak nothing."""

from functools import cache
from itertools import pairwise
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bst_jax import UserError, build_model, load_config, load_dataset
from bst_jax.core.batch import WINDOW_STOP, WINDOW_USER
from bst_jax.data.batches.histories import Spans
from bst_jax.data.batches.packing import pack_members, pack_starts
from bst_jax.data.batches.windows import Windows, WindowShape, window_reach
from tests.helpers import START, TIMELINE, random_events
from tests.timeline_oracle import Event, Plain

CASES = {
    "one block": {},
    "three blocks": {"model.num_blocks": 3, "data.split.by": "user"},
    "sampled negatives": {"model.num_blocks": 2, "data.columns.label": "", "data.num_negatives": 2},
    "positives by index": {"data.history": "positive", "model.position": "index"},
    "even and unordered": {"model.even_attention": True, "model.position": "none"},
}
every_case = pytest.mark.parametrize("name", CASES)
# Long users and short ones. About four events of the log share each timestamp.
EVENTS = [
    e
    | {"user_id": "long" if i % 3 == 0 else e["user_id"]}
    | {"timestamp": START + (e["timestamp"] - START) // 240 * 240}
    for i, e in enumerate(random_events(120, users=12, items=30))
]


class Case:
    """A model with random weights on these events."""

    def __init__(self, overrides, events=EVENTS):
        plain = {"data.item_trends": False, "model.small_table_scale": 1.0}
        plain |= {"train.id_dropout_rate": 0.0}
        self.config = load_config("log.py:timeline", TIMELINE | plain | overrides)
        self.dataset = load_dataset(self.config, events=events)
        self.model, self.store = build_model(self.config, self.dataset), self.dataset.store
        batch, _ = next(self.dataset.batches())
        shapes = jax.eval_shape(self.model.initial_params, jax.random.key(0), batch)
        rng = np.random.default_rng(0)
        self.params = jax.tree.map(lambda s: rng.normal(0, 0.2, s.shape), shapes)
        self.apply = jax.jit(lambda params, batch: self.model.apply({"params": params}, batch))

    def windows(self, split):
        rows = self.dataset.splits[split]
        return self.dataset.stream.for_scoring(rows, np.arange(len(rows)), slice(None))

    def logits(self, split):
        scored = [
            (self.apply(self.params, b).logits["label"], real) for b, real in self.windows(split)
        ]
        return np.concatenate([logits[real] for logits, real in scored])

    def plain(self, params, split, count=None):
        store, plain = self.store, Plain(self.config, params)
        codes = {f: store.codes(f, np.arange(len(store.times))) for f in ("item", "category")}

        def event(row, item_row, action):
            ids = {field: column[item_row] for field, column in codes.items()}
            return Event(ids, store.times[row] // 10**6, action)

        examples = self.dataset.splits[split].all()
        for row, item_row in zip(examples.rows[:count], examples.item_rows, strict=False):
            before = (store.users == store.users[row]) & (store.times < store.times[row])
            if self.config.data.history == "positive":
                before &= store.labels == 1
            past = [event(r, r, 2 + store.labels[r]) for r in np.flatnonzero(before)]
            yield plain.logit_and_attention(past, event(row, item_row, None))


@cache
def case_of(name):
    return Case(CASES[name])


@every_case
def test_windows_and_single_rows_score_like_the_plain_model(name):
    case = case_of(name)
    for split in ("train", "valid"):
        expected = [logit for logit, _ in case.plain(case.params, split)]
        np.testing.assert_allclose(case.logits(split), expected, atol=2e-5)
    outputs = case.apply(case.params, case.dataset.batcher.gather(case.dataset.splits[split].all()))
    np.testing.assert_allclose(outputs.logits["label"], expected, atol=2e-5)


@pytest.mark.parametrize("name", ["one block", "three blocks"])
def test_attention_is_that_of_the_plain_model(name):
    case = case_of(name)
    batch, real = next(case.windows("train"))
    attention_BHT = case.apply(case.params, batch).encoded.attention_BHT[real]
    for actual_HT, (_, plain_HT) in zip(
        attention_BHT, case.plain(case.params, "train"), strict=False
    ):
        padding = actual_HT.shape[1] - plain_HT.shape[1]
        np.testing.assert_allclose(actual_HT, np.pad(plain_HT, [(0, 0), (padding, 0)]), atol=1e-5)


@pytest.mark.parametrize("name", ["three blocks", "sampled negatives"])
def test_gradients_are_those_of_the_plain_model(name):
    case, count, rng = case_of(name), 12, np.random.default_rng(1)
    batch, real = next(case.windows("train"))
    rows, mix = np.flatnonzero(real)[:count], rng.normal(size=count)
    gradient = jax.jit(jax.grad(lambda p: case.apply(p, batch).logits["label"][rows] @ mix))
    leaves, tree = jax.tree.flatten(case.params)
    for at, (path, leaf_grad) in enumerate(jax.tree.leaves_with_path(gradient(case.params))):
        step = 1e-6 * rng.normal(size=leaf_grad.shape)

        def moved(change, at=at):
            params = tree.unflatten([x + change if i == at else x for i, x in enumerate(leaves)])
            return [logit for logit, _ in case.plain(params, "train", count)] @ mix

        expected = (moved(step) - moved(-step)) / 2e-6
        assert (leaf_grad * step).sum() / 1e-6 == pytest.approx(expected, rel=2e-3, abs=2e-5), path


def test_no_score_sees_its_timestamp_its_future_or_another_user():
    """Split by a column, so that validation events lie among the training events of a window."""
    events = [
        e | {"split": ["train", "valid", "train", "test"][i % 4]} for i, e in enumerate(EVENTS)
    ]
    options = {"model.num_blocks": 2, "data.columns.split": "split"}
    times = sorted(e["timestamp"] for e in events if e["user_id"] == "long")
    cut = next(a for a, b in pairwise(times[15:]) if a == b)

    def hidden(e):
        return e["user_id"] != "long" or e["timestamp"] >= cut

    first = Case(options, events)
    second = Case(options, [e | {"label": e["label"] ^ hidden(e)} for e in events])
    for split in ("train", "valid"):
        rows = first.store.split_rows(split)
        is_long = np.array(first.store.raw_ids("user", rows).to_pylist()) == "long"
        early = first.store.times[rows] <= cut * 10**6
        changed = first.logits(split) != second.logits(split)
        assert not changed[is_long & early].any() and changed[is_long & ~early].all()


def test_a_large_basket_leaves_the_past_in_sight():
    basket = [EVENTS[0] | {"item_id": f"i{i}", "timestamp": START + 3601} for i in range(30)]
    case = Case({"model.num_blocks": 2}, EVENTS + basket)
    expected = [logit for logit, _ in case.plain(case.params, "train")]
    np.testing.assert_allclose(case.logits("train"), expected, atol=2e-5)


@pytest.mark.parametrize("name", ["one block", "sampled negatives"])
def test_an_epoch_holds_every_example_and_padding_weighs_nothing(name):
    dataset = case_of(name).dataset
    batches, split = list(dataset.batches("train", epoch=1)), dataset.splits["train"]
    examples = [
        (user, clock, label)
        for batch, (labels, weights) in batches
        for user, clock, label, weight in zip(
            batch.target[WINDOW_USER][:, 0],
            batch.target["clock"][:, 0],
            labels["label"],
            weights,
            strict=True,
        )
        if weight
    ]
    rows, _, labels = split.all()
    expected = zip(
        dataset.store.users[rows], dataset.store.times[rows] // 10**6, labels, strict=True
    )
    assert sorted(examples[: len(split)]) == sorted(expected)
    assert np.mean([truth.weights for _, truth in batches]) == pytest.approx(1, abs=0.05)


@settings(max_examples=60)
@given(
    st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=8), min_size=1, max_size=6),
    st.integers(1, 7),
    st.integers(1, 12),
    st.integers(0, 6),
)
def test_every_history_lies_whole_in_its_window(new_events, targets, length, spare):
    users = np.repeat(np.arange(len(new_events)), [len(new) for new in new_events])
    counts = np.concatenate([np.cumsum(new) for new in new_events])
    spans, shape = (
        Spans(users, 100 * users + counts, np.minimum(counts, length)),
        WindowShape(targets, length + spare),
    )
    edges = np.append(pack_starts(window_reach(spans, shape)), len(users))
    indexes, real = pack_members(edges, np.arange(len(edges) - 1), targets)
    assert list(indexes[real]) == list(range(len(users)))
    batcher = SimpleNamespace(rows_at=lambda rows, mask: rows, read_events=lambda rows, *_: rows)
    batcher.pasts = SimpleNamespace(times=np.zeros(100 * len(users) + counts.max() + shape.slots))
    windows = Windows.from_spans(batcher, Spans(*(x[indexes.ravel()] for x in spans)), shape, False)
    for (window, slot), at in np.ndenumerate(indexes):
        stop, size = windows.stops[window, slot], spans.length[at]
        assert list(windows.events[window, stop - size : stop]) == list(
            spans.stop[at] + np.arange(-size, 0)
        )
        assert (windows.slot_users[window, :stop][-length:] == users[at]).sum() == size


def test_memory_grows_with_the_history_and_not_with_its_square():
    events = [e | {"user_id": "one"} for e in random_events(5000)]

    def planned_bytes(length):
        case = Case({"data.max_history": length, "model.num_blocks": 2}, events)
        batch = next(case.dataset.batches())[0]
        assert WINDOW_STOP in batch.target
        gradient = jax.jit(jax.grad(lambda p, b: case.apply(p, b).logits["label"].sum()))
        return gradient.lower(case.params, batch).compile().memory_analysis().temp_size_in_bytes

    assert planned_bytes(4000) < 5 * planned_bytes(1000)


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ({"train.batch_windows": 5}, "not a multiple of train.batch_windows"),
        ({"model.num_heads": 3}, "does not divide.*model.hidden_dim"),
    ],
)
def test_sizes_that_do_not_fit_are_named(overrides, said):
    with pytest.raises(UserError, match=said):
        Case(overrides)
