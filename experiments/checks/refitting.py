"""This check measures what the refit is worth to the next-item model, on Online Retail.

    python -m experiments.checks.refitting --path=transactions.parquet --workdir=runs/refitting

A run holds out its newest rows to validate and test, and its refit then trains on those too. The
check cuts the log at each date in turn, and recommends ten items to each returning customer. It
compares the recall of the customer's first basket after that date, for these three:

    Buy it again       a rule that lists the items that the customer has bought most often
    Without a refit    the model as it was tested, which has not trained on the newest rows
    Delivered          the model that a run delivers by default, after its refit
"""

import shutil
from pathlib import Path

import duckdb
import numpy as np
from absl import app, flags

from bst_jax import load_config, load_run, train_and_evaluate
from bst_jax.reports.sweep_tables import with_interval
from bst_jax.reports.text_tables import markdown
from experiments.checks.predictions import mean_gain

_PATH = flags.DEFINE_string("path", None, "Online Retail, as Parquet or CSV.", required=True)
_WORKDIR = flags.DEFINE_string("workdir", None, "Finished runs in it are reused.", required=True)
_DATES = flags.DEFINE_list("dates", "2011-11-01,2011-11-15", "The dates at which to cut the log.")
_SEEDS = flags.DEFINE_integer("seeds", 3, "The number of seeds, at least 2.")

# `past` and `later` are the purchases before the cut and after it, and `top` the recommendations.
PURCHASES = """SELECT CustomerID::BIGINT::VARCHAR AS user_id, StockCode AS item_id,
    InvoiceDate::TIMESTAMP AS "timestamp" FROM invoice_lines
    WHERE Quantity > 0 AND CustomerID NOT NULL"""
TRUTH = """SELECT DISTINCT user_id, item_id FROM (FROM later SEMI JOIN past USING (user_id)
    QUALIFY "timestamp" = min("timestamp") OVER (PARTITION BY user_id))"""
BUY_AGAIN = """SELECT user_id, item_id FROM past GROUP BY user_id, item_id QUALIFY row_number()
    OVER (PARTITION BY user_id ORDER BY count(*) DESC, max("timestamp") DESC, item_id) <= 10"""
RECALL = """SELECT avg((top.item_id NOT NULL)::INT) AS recall
    FROM truth LEFT JOIN top USING (user_id, item_id) GROUP BY user_id ORDER BY user_id"""


def train_models(log: Path, seed: int) -> dict[str, Path]:
    """Trains the two models of one seed, and returns their folders by their titles."""
    stale = log.with_name(f"{log.stem}-{seed}-0")
    delivered = log.with_name(f"{log.stem}-{seed}-1")

    config = load_config("log.py:next_item", {"data.path": str(log), "seed": seed})
    config.train.refit = False
    train_and_evaluate(config, stale)

    # A copy of the finished run has only the refit left to do.
    if not delivered.exists():
        shutil.copytree(stale, delivered)
    config.train.refit = True
    train_and_evaluate(config, delivered)
    return {"Without a refit": stale, "Delivered": delivered}


def measure_date(db: duckdb.DuckDBPyConnection, date: str) -> dict[str, str]:
    """Trains on the log up to this date, and returns the table's row."""
    purchases = db.sql(PURCHASES)
    purchases.filter(f"timestamp < '{np.datetime64(date)}'").create_view("past")
    purchases.filter(f"timestamp >= '{np.datetime64(date)}'").create_view("later")
    log = Path(_WORKDIR.value, f"{date}.csv")
    db.sql("FROM past").write_csv(str(log))
    db.sql(TRUTH).create_view("truth")
    users = db.sql("SELECT DISTINCT user_id FROM truth").to_arrow_table()

    def recall_by_user(recommendations: object) -> np.ndarray:
        db.register("top", recommendations)
        return db.sql(RECALL).fetchnumpy()["recall"]

    rule_recalls = recall_by_user(db.sql(BUY_AGAIN))
    row = {
        "The log ends": date,
        "Customers": f"{len(users):,}",
        "Buy it again": f"{rule_recalls.mean():.3f}",
    }

    runs_by_seed = [train_models(log, seed) for seed in range(_SEEDS.value)]
    recalls = {}  # Each has a row for each seed, and a column for each customer.
    for title in runs_by_seed[0]:
        by_seed = [recall_by_user(load_run(runs[title]).recommend(users)) for runs in runs_by_seed]
        recalls[title] = np.stack(by_seed)
        row[title] = f"{recalls[title].mean():.3f}"

    references = {"the rule": rule_recalls, "no refit": recalls["Without a refit"]}
    for name, reference in references.items():
        row[f"Lead over {name}"] = with_interval(mean_gain(recalls["Delivered"], reference))
    return row


def main(_: list[str]) -> None:
    """Prints a row for each date."""
    Path(_WORKDIR.value).mkdir(parents=True, exist_ok=True)
    with duckdb.connect() as db:
        db.sql("FROM query_table(?)", params=[_PATH.value]).create_view("invoice_lines")
        print(markdown([measure_date(db, date) for date in _DATES.value]))


if __name__ == "__main__":
    app.run(main)
