"""What their descriptions are worth for products that training never saw, on Online Retail.

python -m experiments.checks.new_items --path=online-retail/transactions.parquet --workdir=runs/new

A fifth of the products are held out of the log. Those in each returning customer's first test
basket are then sought among the held-out ones alone, from the history before the test period.
A model without descriptions cannot tell them apart, so it does as well as chance.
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
_WORKDIR = flags.DEFINE_string("workdir", None, "Finished runs in it are kept.", required=True)
_ENCODER = flags.DEFINE_string("encoder", "sentence-transformers/all-MiniLM-L6-v2", "For `text`.")
_SEEDS = flags.DEFINE_integer("seeds", 3, "At least 2.")

K, TEST_START = 10, "2011-11-01"
FEATURES = {"Words": ("description:multi",), "Text": ("description:text",)}
TABLES = f"""
CREATE TABLE log AS
    SELECT CustomerID::VARCHAR AS user_id, StockCode AS item_id, InvoiceDate AS timestamp,
        first(trim(Description)) OVER (PARTITION BY item_id ORDER BY timestamp, Description)
            AS description,
        md5_number_lower(item_id) % 5 = 0 AS held_out, timestamp >= '{TEST_START}' AS in_test
    FROM lines WHERE Quantity > 0 AND CustomerID IS NOT NULL;
CREATE TABLE kept AS SELECT * EXCLUDE held_out FROM log WHERE NOT held_out ORDER BY ALL;
CREATE TABLE truth AS
    SELECT DISTINCT user_id, item_id FROM log
    WHERE in_test AND user_id IN (SELECT user_id FROM kept WHERE NOT in_test)
    QUALIFY timestamp = min(timestamp) OVER (PARTITION BY user_id) AND held_out
"""
RECALL = """
SELECT count(top.rank) / count(*) AS recall FROM truth LEFT JOIN top USING (user_id, item_id)
GROUP BY user_id ORDER BY user_id
"""


def main(_: list[str]) -> None:
    db = duckdb.connect()
    db.read_parquet(_PATH.value).create_view("lines")
    db.execute(TABLES)

    def table(query: str) -> pa.Table:
        return db.sql(query).to_arrow_table()

    items = table("SELECT DISTINCT item_id, description FROM log WHERE held_out ORDER BY ALL")
    users = table("SELECT DISTINCT user_id FROM truth ORDER BY ALL")
    events, history = table("FROM kept"), table("FROM kept WHERE NOT in_test")

    def recalls(name: str, seed: int) -> np.ndarray:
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
        db.register("top", load_run(run).recommend(users, k=K, history=history, items=items))
        return table(RECALL)["recall"].to_numpy()

    found = {name: np.stack([recalls(name, s) for s in range(_SEEDS.value)]) for name in FEATURES}
    print(f"{len(users):,} customers, {len(items):,} products, chance {K / len(items):.4f}")
    rows = [{"Description as": n, f"Recall@{K}": f"{r.mean():.4f}"} for n, r in found.items()]
    print(markdown(rows))
    for other, recall in (("chance", K / len(items)), ("words", found["Words"])):
        difference = mean_gain(found["Text"], recall)
        print(f"Text less {other}: {with_interval(difference)}")


if __name__ == "__main__":
    app.run(main)
