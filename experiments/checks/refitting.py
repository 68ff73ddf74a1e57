"""What the README's two commands deliver on Online Retail, beside a stale model and a retraining.

python -m experiments.checks.refitting --path=transactions.parquet --workdir=runs/refitting

The log ends at each date in turn. The truth is each returning customer's first basket after it.
"""

import shutil
from pathlib import Path

import duckdb
import numpy as np
from absl import app, flags
from ml_collections import ConfigDict

from bst_jax import load_config, load_run, train_and_evaluate
from bst_jax.core.files import DIGESTS, read_json, write_digests, write_json
from bst_jax.data.store.prepare import era_edges
from bst_jax.families import family_of
from bst_jax.reports.sweep_tables import with_interval
from bst_jax.reports.text_tables import markdown
from bst_jax.runs import staging
from bst_jax.runs.refit import refit
from bst_jax.runs.stored import StoredRun
from bst_jax.training.checkpoints import second_stage_in
from experiments.checks.predictions import mean_gain

_PATH = flags.DEFINE_string("path", None, "Online Retail, as Parquet or CSV.", required=True)
_WORKDIR = flags.DEFINE_string("workdir", None, "Finished runs in it are kept.", required=True)
_DATES = flags.DEFINE_list("dates", "2011-11-01,2011-11-15", "Where the log ends.")
_SEEDS = flags.DEFINE_integer("seeds", 3, "At least 2.")

PURCHASES = """SELECT CustomerID::BIGINT::VARCHAR AS user_id, StockCode AS item_id,
    InvoiceDate::TIMESTAMP AS "timestamp" FROM lines WHERE Quantity > 0 AND CustomerID NOT NULL"""
TRUTH = """SELECT DISTINCT user_id, item_id FROM (FROM later SEMI JOIN past USING (user_id)
    QUALIFY "timestamp" = min("timestamp") OVER (PARTITION BY user_id))"""
BUY_AGAIN = """SELECT user_id, item_id FROM past GROUP BY user_id, item_id QUALIFY row_number()
    OVER (PARTITION BY user_id ORDER BY count(*) DESC, max("timestamp") DESC, item_id) <= 10"""
RECALL = """SELECT avg((top.item_id NOT NULL)::INT) AS recall
    FROM truth LEFT JOIN top USING (user_id, item_id) GROUP BY user_id ORDER BY user_id"""


def retrain(config: ConfigDict, caught_up: Path, folder: Path) -> None:
    """A copy of the run, trained anew on all rows for the epochs that validation chose."""
    shutil.copytree(caught_up, folder)
    facts = read_json(folder / "store/facts.json") | {"era_edges": era_edges(folder / "store")}
    write_json(folder / "store/facts.json", facts)
    (folder / "store" / DIGESTS).unlink()
    write_digests(folder / "store")
    whole, metrics = StoredRun(folder).store, read_json(folder / "metrics.json")
    config.train.init_rows = "all"
    examples = metrics["examples"] * metrics["best_step"] / metrics["steps"]
    examples /= np.mean(whole["trained"])
    config.train.max_steps = round(examples / family_of(config).dataset(whole).stream.rows_per_step)
    with staging.staged(folder):
        refit(
            config, whole, None, second_stage_in(folder / "weights"), folder, folder / "retraining"
        )


def models(log: Path, seed: int) -> dict[str, Path]:
    names = ("Without a refit", "Delivered", "Retrained")
    stale, fresh, retrained = (log.with_name(f"{log.stem}-{seed}-{n}") for n in range(3))
    config = load_config("log.py:next_item", {"data.path": str(log), "seed": seed})
    config.train.refit = False
    train_and_evaluate(config, stale)
    if not fresh.exists():
        shutil.copytree(stale, fresh)
    config.train.refit = True
    train_and_evaluate(config, fresh)
    if not (retrained / "retraining").exists():
        retrain(config, fresh, retrained)
    return dict(zip(names, (stale, fresh, retrained), strict=True))


def measured(db: duckdb.DuckDBPyConnection, date: str) -> dict[str, str]:
    log, purchases = Path(_WORKDIR.value, f"{date}.csv"), db.sql(PURCHASES)
    for name, sign in (("past", "<"), ("later", ">=")):
        purchases.filter(f"timestamp {sign} '{np.datetime64(date)}'").create_view(name)
    db.sql("FROM past").write_csv(str(log))
    db.sql(TRUTH).create_view("truth")
    users = db.sql("SELECT DISTINCT user_id FROM truth").to_arrow_table()

    def recall(top: object) -> np.ndarray:
        db.register("top", top)
        return db.sql(RECALL).fetchnumpy()["recall"]

    rule, runs = recall(db.sql(BUY_AGAIN)), [models(log, seed) for seed in range(_SEEDS.value)]
    found = {n: np.stack([recall(load_run(r[n]).recommend(users)) for r in runs]) for n in runs[0]}
    row = {
        "The log ends": date,
        "Customers": f"{len(users):,}",
        "Buy it again": f"{rule.mean():.3f}",
    }
    row |= {name: f"{own.mean():.3f}" for name, own in found.items()}
    for name, other in (("the rule", rule), ("the retrained", found["Retrained"])):
        lead = mean_gain(found["Delivered"], other)
        row[f"Lead over {name}"] = with_interval(lead)
    return row


def main(_: list[str]) -> None:
    Path(_WORKDIR.value).mkdir(parents=True, exist_ok=True)
    with duckdb.connect() as db:
        db.sql("FROM query_table(?)", params=[_PATH.value]).create_view("lines")
        print(markdown([measured(db, date) for date in _DATES.value]))


if __name__ == "__main__":
    app.run(main)
