"""Time and peak memory of `log.py:next_item` on a generated log with a large catalogue.

python -m experiments.checks.catalogue [--items=4000000]
"""

import tempfile
from pathlib import Path

from absl import app, flags

from experiments.checks.size import measure

_ITEMS = flags.DEFINE_integer("items", 4_000_000, "Each occurs in training.")

GENERATE = """
import duckdb, sys
items = int(sys.argv[2])
duckdb.sql(f'''
    SELECT hash(i) % {items // 40} AS user_id, i % {items} AS item_id,
        hash(item_id) % 10000 AS category, 1700000000 + i AS timestamp
    FROM range({items * 13 // 10}) AS events(i)''').write_csv(sys.argv[1])
"""


def main(_: list[str]) -> None:
    print("| Work | Seconds | Peak GB |\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        log, users, workdir = folder / "log.csv", folder / "users.csv", f"--workdir={folder}/run"
        measure("", folder, "-c", GENERATE, log, _ITEMS.value)
        users.write_text("\n".join(["user_id", *map(str, range(200))]))
        run = ["--config=configs/log.py:next_item", f"--config.data.path={log}", workdir]
        run += ["--config.train.max_steps=200", "--config.train.refit=False"]
        measure("A whole run of 200 steps", folder, "-m", "bst_jax.main", *run)
        options = [workdir, f"--users={users}", f"--output={folder}/top.csv"]
        measure("Recommending to 200 users", folder, "-m", "bst_jax.recommend", *options)


if __name__ == "__main__":
    app.run(main)
