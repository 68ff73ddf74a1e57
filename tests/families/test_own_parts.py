"""A block, a head, a loss and a metric of one's own, in each family."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pyarrow.parquet as pq
import pytest

from bst_jax import (
    ListMetric,
    RowMetric,
    UserError,
    load_config,
    load_dataset,
    load_run,
    train_and_evaluate,
)
from bst_jax.config.experiments import load_experiment
from bst_jax.core.files import read_json, write_json
from bst_jax.evaluation.metrics import metric_named
from bst_jax.evaluation.row_metrics import auc
from bst_jax.evaluation.statistics import difference
from bst_jax.families import family_of
from bst_jax.model.interfaces import Relations
from bst_jax.model.timeline.block import CustomBlock
from bst_jax.runs.building import build_trainer
from bst_jax.training.devices import AXIS
from tests.helpers import NEXT_ITEM, TIMELINE, TINY, purchases, random_events, untrained_run


class Attention(nn.Module):
    sharpness: float = 1.0

    @nn.compact
    def __call__(self, queries, events, relations, train):
        scores = self.sharpness * nn.Dense(queries.shape[2])(queries) @ events.mT
        weights = nn.softmax(
            jnp.where(self.seen(relations), scores - sum(relations.distances), -1e9)
        )
        return queries + nn.Dense(queries.shape[2])(weights @ events), weights[:, None]

    def seen(self, relations):
        return relations.visible


class Head(nn.Module):
    outputs: int
    width: int = 5

    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(self.outputs)(jnp.tanh(nn.Dense(self.width)(x)))


def squared(logits, labels):
    return (nn.sigmoid(logits) - labels) ** 2


def softmax(logits, labels, counts):
    return (labels * (jax.nn.logsumexp(logits, 1, counts, keepdims=True) - logits)).sum(1)


class Brier(RowMetric):
    higher_is_better = False

    def __call__(self, labels, scores, users):
        return np.mean((scores - labels) ** 2)


class ReciprocalRank(ListMetric):
    title = "MRR"

    def __call__(self, hits, sizes):
        return hits.any(1) / (1 + hits.argmax(1))


def own(name):
    return f"{__name__}:{name}"


PARTS = {"model.block": own("Attention"), "model.head": own("Head"), "model.num_blocks": 2}
BY_ROWS = {"train.loss": own("squared"), "train.select_by": own("Brier")}
BY_LISTS = {"train.loss": own("softmax"), "train.select_by": own("ReciprocalRank@10")}
CASES = {
    "": (TINY | BY_ROWS, random_events()),
    "timeline": (TIMELINE | BY_ROWS, random_events()),
    "next_item": (NEXT_ITEM | BY_LISTS, purchases()),
}


@pytest.mark.parametrize("recipe", CASES)
def test_all_four_train_select_and_serve(tmp_path, recipe):
    options, events = CASES[recipe]
    options = options | PARTS | {"model.options.width": 3, "model.options.sharpness": 0.5}
    metrics = train_and_evaluate(load_config(f"log.py:{recipe}", options), tmp_path, events=events)
    model, name = load_run(tmp_path), options["train.select_by"]
    arrays = {
        jax.tree_util.keystr(k): x for k, x in jax.tree.leaves_with_path(model._saved.scorer.params)
    }
    assert any("block_1']['Dense_1" in key for key in arrays)
    assert any("['head']['Dense_1']['bias']" in key and len(x) == 3 for key, x in arrays.items())

    tested = pq.read_table(tmp_path / "predictions.parquet")
    for row in tested.to_pylist()[::9]:  # Alone, a row has no window that could show its future.
        request = {"user": row["user_id"], "time": row["timestamp"]}
        explained = model.explain(row["item_id"], **request)
        assert explained.score == pytest.approx(row["score"], rel=1e-4)
        assert explained.table["attention"].to_numpy().sum() == pytest.approx(1, abs=1e-5)

    validations = {own["step"]: own[name] for own in read_json(tmp_path / "validations.json")}
    if recipe == "next_item":
        by_user = pq.read_table(tmp_path / "ranking.parquet")
        assert metrics["test"]["ranking"][name] == pytest.approx(np.mean(by_user[name]))
        assert np.array_equal(np.array(by_user[name]) > 0, np.array(by_user["hit_rate@10"]) > 0)
        assert validations[metrics["best_step"]] == max(validations.values())
    else:
        errors = tested["score"].to_numpy() - tested["label"].to_numpy()
        assert metrics["test"][name] == pytest.approx(np.mean(errors**2))
        assert validations[metrics["best_step"]] == min(validations.values())
    assert ("MRR" if recipe == "next_item" else "Brier") in (tmp_path / "report.html").read_text()
    assert __name__ in read_json(tmp_path / "run.json")["own_code"]


def test_a_softmax_of_ones_own_is_the_shipped_loss():
    def first_loss(name):
        config = load_config(
            "log.py:next_item", NEXT_ITEM | {"train.loss": name, "train.softmax_items": 8}
        )
        trainer = build_trainer(config, load_dataset(config, events=purchases()))
        state, (batch, choices) = trainer.state_shapes, trainer.dataset.stream.batches(0, 1)
        rng = np.random.default_rng(0)
        params = jax.tree.map(lambda s: rng.normal(0, 0.3, s.shape).astype(s.dtype), state.params())

        def loss(_):
            return trainer.steps.objective(trainer.model.apply({"params": params}, batch), choices)

        return float(jax.jit(jax.vmap(loss, axis_name=AXIS))(np.zeros(1))[0])

    assert first_loss(own("softmax")) == pytest.approx(first_loss("cross_entropy"), rel=1e-5)


class Unmasked(Attention):
    def seen(self, relations):
        return True


class Causal(Attention):
    def seen(self, relations):
        return jnp.tril(jnp.ones(relations.visible.shape[1:], bool))


class Convolved(nn.Module):
    @nn.compact
    def __call__(self, queries, events, relations, train):
        return nn.Conv(queries.shape[2], (3,), padding="CAUSAL")(queries)


class PeekingInTraining(nn.Module):
    def __call__(self, queries, events, relations, train):
        return queries + events.mean(1, keepdims=True) if train else queries


class BatchCentred(Head):
    def __call__(self, x, train):
        return super().__call__(x - x.mean(0), train)


class Counting(nn.Module):
    def __call__(self, queries, events, relations, train):
        return queries + sum(
            x.sum(2, keepdims=True) for x in (*relations.same, *relations.distances)
        )


def test_a_block_gets_no_relation_to_a_hidden_event():
    visible = np.array([[[False, True, False]]])
    relations = Relations(visible, [np.full((1, 1, 3), 10.0)], [np.ones((1, 1, 3), bool)])
    block = CustomBlock(Counting().bind({}))
    read = block(jnp.zeros((1, 1, 2)), block.remember(np.ones((1, 3, 2))), relations, False)
    assert read.output_WQD.tolist() == [[[11, 11]]]


def test_an_update_imports_nothing_from_the_earlier_runs_folder(tmp_path, monkeypatch):
    untrained_run(load_config("log.py", TINY), run := tmp_path / "theirs", events=random_events())
    (run / "part.py").write_text("raise AssertionError('imported')")
    config = read_json(run / "config.json")
    config["train"]["loss"] = "theirs.part:loss"
    write_json(run / "config.json", config)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match="inside the run's folder"):
        load_dataset(load_config("log.py", {"train.init_from": str(run)}), events=random_events())


class Centred(nn.Module):
    def __call__(self, queries, events, relations, train):
        return queries - queries.mean(1, keepdims=True)


class Narrowing(nn.Module):
    outputs: int = 0

    def __call__(self, x, *others):
        return x[..., :2]


@pytest.mark.parametrize(
    ("recipe", "overrides", "message"),
    [
        ("timeline", {"model.block": own("Unmasked")}, "Unmasked depends on .* not visible"),
        ("timeline", {"model.block": own("Causal")}, "Causal depends on"),
        ("timeline", {"model.block": own("Convolved")}, "Convolved depends on"),
        ("timeline", {"model.block": own("PeekingInTraining")}, "PeekingInTraining depends on"),
        ("timeline", {"model.head": own("BatchCentred")}, "depends on the batch's other rows"),
        ("next_item", {"model.head": own("BatchCentred")}, "depends on the batch's other rows"),
        ("next_item", {"model.block": own("Centred")}, "Centred depends on other queries"),
        ("", {"model.block": own("Narrowing")}, r"Narrowing returned \(3, 3, 2\)"),
        ("", {"model.head": own("Narrowing")}, r"returned \(1, 2\), where \(1, 1\)"),
        ("", {"model.head": own("Centred")}, "lacks the field `outputs"),
        ("", {"model.block": own("Attention"), "model.name": "din"}, "din has no blocks"),
        ("", PARTS | {"model.options.wdth": 3}, "'wdth'.*sharpness, width"),
        (
            "",
            PARTS | {"model.options.width": "two"},
            "width is the text 'two', but must be of type int",
        ),
        ("next_item", {"train.loss": own("squared")}, "takes logits, labels and counts"),
        ("", {"train.select_by": own("ReciprocalRank")}, "not a subclass of .*RowMetric"),
        ("", {"train.select_by": own("ReciprocalRank@7")}, "change train.ranking_k"),
    ],
)
def test_a_part_that_cannot_work_is_named(tmp_path, recipe, overrides, message):
    options, events = CASES[recipe]
    with pytest.raises(UserError, match=message):
        config = load_config(f"log.py:{recipe}", options | overrides)
        train_and_evaluate(config, tmp_path, events=events)


def test_keys_that_only_the_replaced_parts_read_get_a_warning():
    config = load_config("log.py", PARTS | {"model.num_heads": 8, "model.mlp_dims": "4"})
    warned = [warning.split()[0] for warning in family_of(config).key_warnings()]
    assert warned == ["model.mlp_dims", "model.num_heads"]


def test_a_sweeps_own_metric_selects_too():
    assert load_experiment("seeds", {"metric": own("Brier")}).fixed["train.select_by"] == own(
        "Brier"
    )
    with pytest.raises(UserError, match="must be that too"):
        load_experiment("seeds", {"metric": own("Brier"), "train.select_by": "auc"})


class OwnAuc(RowMetric):
    def __call__(self, labels, scores, users):
        return auc(labels, scores)


def test_the_jackknife_gives_about_delongs_interval():
    rng, ratios = np.random.default_rng(0), []
    users, ids = np.repeat(np.arange(300), 5), np.array([f"u{n}" for n in range(300)], object)
    for _ in range(8):
        labels = rng.integers(2, size=len(users))
        sides = [labels * rng.normal(1, 1, 300)[users] + rng.normal(size=len(users)) for _ in "ab"]
        ours, shipped = (
            difference(*(metric_named(name).estimate(labels, [x, x], users, ids) for x in sides))
            for name in (own("OwnAuc"), "auc")
        )
        assert ours.mean == pytest.approx(shipped.mean)
        ratios.append(ours.margin / shipped.margin)
    assert 0.95 < np.mean(ratios) < 1.15
