"""This check measures the next-item model's time and peak memory on a large catalogue.

    python -m experiments.checks.catalogue [--items=4000000]

It generates a log, trains `log.py:next_item` on it briefly, and recommends to 200 users.
"""

import tempfile
from pathlib import Path

from absl import app, flags

from experiments.checks.size import TABLE_HEADER, measure

_ITEMS = flags.DEFINE_integer("items", 4_000_000, "The number of items in the catalogue.")

# This writes a log that cycles through the items 1.3 times, so that each occurs in training.
GENERATE = """
import duckdb, sys
items = int(sys.argv[2])
duckdb.sql(f'''
    SELECT hash(i) % {items // 40} AS user_id, i % {items} AS item_id,
        hash(item_id) % 10000 AS category, 1700000000 + i AS timestamp
    FROM range({items * 13 // 10}) AS events(i)''').write_csv(sys.argv[1])
"""


def main(_: list[str]) -> None:
    """Prints a row for the run, and one for the recommendations."""
    print(TABLE_HEADER)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        log = folder / "log.csv"
        measure("", folder, "-c", GENERATE, log, _ITEMS.value)
        users = folder / "users.csv"
        users.write_text("\n".join(["user_id", *map(str, range(200))]))

        train_flags = [
            "--config=configs/log.py:next_item",
            f"--config.data.path={log}",
            f"--workdir={folder}/run",
            "--config.train.max_steps=200",
            "--config.train.refit=False",
        ]
        measure("A whole run of 200 steps", folder, "-m", "bst_jax.main", *train_flags)

        recommend_flags = [
            f"--workdir={folder}/run",
            f"--users={users}",
            f"--output={folder}/top.csv",
        ]
        measure("Recommending to 200 users", folder, "-m", "bst_jax.recommend", *recommend_flags)


if __name__ == "__main__":
    app.run(main)
