"""This check measures the next-item model as it is delivered, on Online Retail's later purchases.

    python -m experiments.checks.refitting --path=transactions.parquet --workdir=runs/refitting

A run holds out its newest rows to validate and test, and its refit then trains on those too. The
check cuts the log at each date in turn, trains on what comes before, and recommends ten items to
each customer. It measures the recall of the customer's first basket after that date, in three ways:

    Returning customers   what `recommend` lists
    New products          what an index of the exported vectors lists, without the known products
    New customers         what `recommend` lists for a customer who is not in the log

Each is measured for a simple rule, for the model as it was tested, which has not trained on the
newest rows, and for the model that a run delivers by default, after its refit.
"""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import duckdb
import numpy as np
import pyarrow as pa
from absl import app, flags

from bst_jax import load_config, load_run, train_and_evaluate
from bst_jax.exporting.writing import write_vectors
from bst_jax.reports.sweep_tables import with_interval
from bst_jax.reports.text_tables import markdown
from bst_jax.serving.saved import open_run
from experiments.checks.predictions import mean_gain

_PATH = flags.DEFINE_string("path", None, "Online Retail, as Parquet or CSV.", required=True)
_WORKDIR = flags.DEFINE_string("workdir", None, "Finished runs in it are reused.", required=True)
_DATES = flags.DEFINE_list("dates", "2011-10-01,2011-11-01", "The dates at which to cut the log.")
_SEEDS = flags.DEFINE_integer("seeds", 3, "The number of seeds, at least 2.")

# `past` and `later` are the purchases before the cut and after it, and `top` the recommendations.
PURCHASES = """SELECT CustomerID::BIGINT::VARCHAR AS user_id, StockCode AS item_id,
    InvoiceDate::TIMESTAMP AS "timestamp" FROM invoice_lines
    WHERE Quantity > 0 AND CustomerID NOT NULL"""
FIRST_BASKETS = """SELECT DISTINCT user_id, item_id FROM (FROM later
    QUALIFY "timestamp" = min("timestamp") OVER (PARTITION BY user_id))"""
RETURNING = "FROM first_baskets SEMI JOIN past USING (user_id)"
NEW_PRODUCTS = f"FROM ({RETURNING}) ANTI JOIN past USING (user_id, item_id)"
NEW_CUSTOMERS = "FROM first_baskets ANTI JOIN past USING (user_id)"

BUY_AGAIN = """SELECT user_id, item_id FROM past GROUP BY user_id, item_id QUALIFY row_number()
    OVER (PARTITION BY user_id ORDER BY count(*) DESC, max("timestamp") DESC, item_id) <= 10"""
# It takes a query of (user_id, item_id, score), and keeps each user's best new products.
BEST_NEW = """SELECT user_id, item_id FROM ({}) ANTI JOIN past USING (user_id, item_id)
    QUALIFY row_number() OVER (PARTITION BY user_id ORDER BY score DESC, item_id) <= 10"""
BEST_SELLERS = BEST_NEW.format("""FROM (SELECT DISTINCT user_id FROM truth), (
    SELECT item_id, count(*) AS score FROM past
    WHERE "timestamp" > (SELECT max("timestamp") FROM past) - INTERVAL 14 DAY GROUP BY item_id)""")
NEAREST_VECTORS = BEST_NEW.format("""SELECT user_id, item_id,
    list_dot_product(users.vector, items.vector) AS score
    FROM (FROM users SEMI JOIN truth USING (user_id)) AS users, items""")
RECALL = """SELECT avg((top.item_id NOT NULL)::INT) AS recall
    FROM truth LEFT JOIN top USING (user_id, item_id) GROUP BY user_id ORDER BY user_id"""


def recommended(db: duckdb.DuckDBPyConnection, run: Path) -> pa.Table:
    """Returns what a run recommends to the customers in `truth`."""
    users = db.sql("SELECT DISTINCT user_id FROM truth").to_arrow_table()
    return load_run(run).recommend(users)


def nearest_vectors(db: duckdb.DuckDBPyConnection, run: Path) -> pa.Table:
    """Returns the new products whose exported vectors are nearest to those customers'."""
    folder = run.with_name(f"{run.name}-vectors")
    if not folder.exists():
        write_vectors(open_run(run), folder)
    for name in ("users", "items"):
        db.read_parquet(str(folder / f"{name}.parquet")).create_view(name)
    return db.sql(NEAREST_VECTORS).to_arrow_table()


class Task(NamedTuple):
    """A `Task` is one way of measuring a model."""

    title: str
    truth: str  # the query of the (user_id, item_id) pairs to find
    rule: str  # the query of a simple rule's lists
    lists: Callable[[duckdb.DuckDBPyConnection, Path], pa.Table]  # It gives a run's lists.


TASKS = (
    Task("Returning customers", RETURNING, BUY_AGAIN, recommended),
    Task("New products", NEW_PRODUCTS, BEST_SELLERS, nearest_vectors),
    Task("New customers", NEW_CUSTOMERS, BEST_SELLERS, recommended),
)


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


def measure_task(
    db: duckdb.DuckDBPyConnection, task: Task, runs_by_seed: list[dict[str, Path]]
) -> dict[str, str]:
    """Returns the table's cells for one task."""
    db.sql(task.truth).create_view("truth")

    def recall_by_user(recommendations: object) -> np.ndarray:
        db.register("top", recommendations)
        return db.sql(RECALL).fetchnumpy()["recall"]

    rule_recalls = recall_by_user(db.sql(task.rule))
    row = {"Customers": f"{len(rule_recalls):,}", "The rule": f"{rule_recalls.mean():.3f}"}

    recalls = {}  # Each has a row for each seed, and a column for each customer.
    for title in runs_by_seed[0]:
        by_seed = [recall_by_user(task.lists(db, runs[title])) for runs in runs_by_seed]
        recalls[title] = np.stack(by_seed)
        row[title] = f"{recalls[title].mean():.3f}"

    references = {"the rule": rule_recalls, "no refit": recalls["Without a refit"]}
    for name, reference in references.items():
        row[f"Lead over {name}"] = with_interval(mean_gain(recalls["Delivered"], reference))
    return row


def measure_date(db: duckdb.DuckDBPyConnection, date: str) -> list[dict[str, str]]:
    """Trains on the log up to this date, and returns a row of the table for each task."""
    purchases = db.sql(PURCHASES)
    purchases.filter(f"timestamp < '{np.datetime64(date)}'").create_view("past")
    purchases.filter(f"timestamp >= '{np.datetime64(date)}'").create_view("later")
    db.sql(FIRST_BASKETS).create_view("first_baskets")
    log = Path(_WORKDIR.value, f"{date}.csv")
    db.sql("FROM past").write_csv(str(log))

    runs_by_seed = [train_models(log, seed) for seed in range(_SEEDS.value)]
    return [
        {"Measured on": task.title, "The log ends": date} | measure_task(db, task, runs_by_seed)
        for task in TASKS
    ]


def main(_: list[str]) -> None:
    """Prints a row for each task and date."""
    Path(_WORKDIR.value).mkdir(parents=True, exist_ok=True)
    with duckdb.connect() as db:
        db.sql("FROM query_table(?)", params=[_PATH.value]).create_view("invoice_lines")
        rows = [row for date in _DATES.value for row in measure_date(db, date)]
    print(markdown(rows))


if __name__ == "__main__":
    app.run(main)
