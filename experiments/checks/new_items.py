"""This check measures what descriptions are worth for products that training never saw.

    python -m experiments.checks.new_items --path=online-retail/transactions.parquet \\
      --workdir=runs/new

A fifth of Online Retail's products are held out of the log. For each returning customer, the model
then ranks the held-out products alone, from the history before the test period. It should find
those that are in the customer's first test basket.

One model reads a description as a bag of words, and another through a text encoder. A model without
descriptions cannot tell the held-out products apart, so it would do as well as chance.
"""

from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
from absl import app, flags

from bst_jax import load_config, load_run, train_and_evaluate
from bst_jax.reports.sweep_tables import with_interval
from bst_jax.reports.text_tables import markdown
from experiments.checks.predictions import mean_gain

_PATH = flags.DEFINE_string("path", None, "Online Retail, as Parquet.", required=True)
_WORKDIR = flags.DEFINE_string("workdir", None, "Finished runs in it are reused.", required=True)
_ENCODER = flags.DEFINE_string(
    "encoder", "sentence-transformers/all-MiniLM-L6-v2", "The text encoder."
)
_SEEDS = flags.DEFINE_integer("seeds", 3, "The number of seeds, at least 2.")

K = 10  # the length of each recommended list
TEST_START = "2011-11-01"
FEATURES = {"Words": ("description:multi",), "Text": ("description:text",)}
# `log` has all purchases, and `visible` those of the products that are not held out. `truth` has
# the held-out products in each returning customer's first test basket.
TABLES = f"""
CREATE TABLE log AS
    SELECT CustomerID::VARCHAR AS user_id, StockCode AS item_id, InvoiceDate AS timestamp,
        first(trim(Description)) OVER (PARTITION BY item_id ORDER BY timestamp, Description)
            AS description,
        md5_number_lower(item_id) % 5 = 0 AS held_out, timestamp >= '{TEST_START}' AS in_test
    FROM invoice_lines WHERE Quantity > 0 AND CustomerID IS NOT NULL;
CREATE TABLE visible AS SELECT * EXCLUDE held_out FROM log WHERE NOT held_out ORDER BY ALL;
CREATE TABLE truth AS
    SELECT DISTINCT user_id, item_id FROM log
    WHERE in_test AND user_id IN (SELECT user_id FROM visible WHERE NOT in_test)
    QUALIFY timestamp = min(timestamp) OVER (PARTITION BY user_id) AND held_out
"""
# This gives each customer's recall, of the recommendations in the table `top`.
RECALL = """
SELECT count(top.rank) / count(*) AS recall FROM truth LEFT JOIN top USING (user_id, item_id)
GROUP BY user_id ORDER BY user_id
"""


def main(_: list[str]) -> None:
    """Trains each model on each seed, and prints their recall and the gains."""
    db = duckdb.connect()
    db.read_parquet(_PATH.value).create_view("invoice_lines")
    db.execute(TABLES)

    def table(query: str) -> pa.Table:
        return db.sql(query).to_arrow_table()

    items = table("SELECT DISTINCT item_id, description FROM log WHERE held_out ORDER BY ALL")
    users = table("SELECT DISTINCT user_id FROM truth ORDER BY ALL")
    events = table("FROM visible")
    history = table("FROM visible WHERE NOT in_test")

    def train_and_measure(name: str, seed: int) -> np.ndarray:
        """Trains one model, and returns each customer's recall."""
        run = Path(_WORKDIR.value, f"{name}-{seed}")
        options = {
            "seed": seed,
            "train.refit": False,  # The test events are the truth.
            "data.columns.label": "",
            "data.split.valid_start": "2011-10-18",
            "data.split.test_start": TEST_START,
            "data.features.item": FEATURES[name],
            "data.features.list_separator": " ",
            "data.features.text_encoder": _ENCODER.value,
        }
        train_and_evaluate(load_config("log.py:next_item", options), run, events=events)
        top = load_run(run).recommend(users, k=K, history=history, items=items)
        db.register("top", top)
        return table(RECALL)["recall"].to_numpy()

    recalls = {}  # Each has a row for each seed, and a column for each customer.
    rows = []
    for name in FEATURES:
        recalls[name] = np.stack([train_and_measure(name, seed) for seed in range(_SEEDS.value)])
        rows.append({"Description as": name, f"Recall@{K}": f"{recalls[name].mean():.4f}"})

    chance = K / len(items)
    print(f"{len(users):,} customers, {len(items):,} products, chance {chance:.4f}")
    print(markdown(rows))
    for name, reference in (("chance", chance), ("words", recalls["Words"])):
        gain = mean_gain(recalls["Text"], reference)
        print(f"Text less {name}: {with_interval(gain)}")


if __name__ == "__main__":
    app.run(main)
