"""An item with several categories has their mean in its token, or the next-item model their sum."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from bst_jax import build_model, load_config, load_dataset, load_run, train_and_evaluate
from bst_jax.core.batch import FIRST_CODE, PADDING
from tests.helpers import ADDITIONS, TWO_STAGES, log_config, random_events, scores_in, write_csv

GENRES = ["Action", "Drama", "Horror", "War"]


@pytest.fixture
def config(tmp_path):
    def genres(item):
        return "|".join(g for bit, g in enumerate(GENRES) if (int(item[1:]) % 15 + 1) >> bit & 1)

    events = [event | {"category": genres(event["item_id"])} for event in random_events()]
    return log_config(write_csv(tmp_path / "log.csv", events))


@pytest.mark.parametrize("pool", [np.mean, np.sum])
def test_a_list_scores_like_one_category_with_the_pooled_embedding(config, pool):
    if pool is np.sum:
        config = load_config("log.py:next_item", TWO_STAGES | {"data.path": config.data.path})
    dataset = load_dataset(config)
    assert sorted(dataset.store.tables["category"]["value"].to_pylist()) == GENRES
    model, batch = (
        build_model(config, dataset),
        dataset.batcher.gather(dataset.splits["valid"].all()),
    )
    params = jax.jit(model.init)(jax.random.key(0), batch)
    tables = params["params"]["tables"]
    table = np.asarray(tables["category"]) * 30
    tables["category"] = table
    logits = jax.jit(model.apply)(params, batch).logits["label"]

    # The plain model gets a row of its table for each token.
    lists = np.concatenate([batch.history["category"], batch.target["category"][:, None]], 1)
    means = [
        pool(table[ids[ids != PADDING]], 0) if ids.any() else table[0] for ids in np.vstack(lists)
    ]
    codes = FIRST_CODE + np.arange(len(means)).reshape(lists.shape[:2])
    tables["category"] = np.vstack([table[:FIRST_CODE], means])
    single = batch._replace(
        history=batch.history | {"category": codes[:, :-1]},
        target=batch.target | {"category": codes[:, -1:]},
    )
    resized = tuple(replace(t, rows=len(tables[t.name])) for t in model.tables.token)
    plain = model.copy(tables=replace(model.tables, token=resized))
    np.testing.assert_allclose(
        jax.jit(plain.apply)(params, single).logits["label"], logits, atol=1e-5
    )


def test_such_a_run_serves_its_own_scores(config, tmp_path):
    config = log_config(config.data.path, ADDITIONS)
    train_and_evaluate(config, tmp_path / "run")
    model, tested = load_run(tmp_path / "run"), tmp_path / "run/predictions.parquet"
    for history in (None, config.data.path):
        np.testing.assert_allclose(
            model.score(tested, history), scores_in(tested.parent), atol=1e-5
        )
    row = {"user_id": "u1", "item_id": "i7", "timestamp": 2 * 10**9}
    ranked = model.rank(["i7"], user="u1", time=row["timestamp"])
    assert ranked["score"].to_numpy() == pytest.approx(model.score([row]), abs=1e-5)
