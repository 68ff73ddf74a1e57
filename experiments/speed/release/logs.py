"""This module reads the real logs, and writes the files that the benchmark's tasks use.

Every log gets the usual column names, so both sides read it with `configs/log.py`.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import duckdb

from experiments.speed.workload import generated_log

NEW_SHARE = 0.02  # This share of a log's events, the latest, is kept from training.
TABLE_ROWS = 150_000  # the most rows of the table that `score` and `predict` get


@dataclass(frozen=True)
class Source:
    """A `Source` says where a log lies in the folder of logs, and how it is read."""

    title: str
    file: str
    query: str = "FROM '{file}'"  # SQL that gives the events
    behaviour_file: str = ""
    keys: dict[str, Any] = field(default_factory=dict)  # the config keys that the log needs
    recipe: str = "timeline"  # the recipe with which its interfaces are timed


_RATINGS = """
    SELECT column0 AS user_id, column1 AS item_id, make_timestamp(column3 * 1000000) AS timestamp,
        (column2 >= 4)::INT AS label
    FROM read_csv('{file}', header = false)
"""
_PURCHASES = """
    SELECT CustomerID AS user_id, StockCode AS item_id, InvoiceDate AS timestamp
    FROM '{file}' WHERE CustomerID IS NOT NULL AND Quantity > 0
"""

SOURCES = {
    "globo": Source(
        "Globo", "globo/impressions.parquet", behaviour_file="globo/other_clicks.parquet"
    ),
    "trivago": Source(
        "Trivago",
        "trivago/impressions.parquet",
        behaviour_file="trivago/actions.parquet",
        keys={
            "data.columns.action": "action",
            "data.features.context": ("position", "price:numeric", "device", "platform"),
            "data.split.test_fraction": 0.2,
        },
    ),
    "ebnerd-demo": Source(
        "EB-NeRD",
        "ebnerd-demo/impressions.parquet",
        behaviour_file="ebnerd-demo/reads.parquet",
        keys={"data.features.context": ("device_type", "is_subscriber", "on_article")},
        recipe="",
    ),
    # Without this key, 6f5a20e takes an update's new users for a swap of the two id columns.
    "ml-100k": Source(
        "ML-100K", "ml-100k/u.data", _RATINGS, keys={"data.literal_values": ("user_id",)}
    ),
    "ml-100k-start": Source(
        "ML-100K's first 20,000 rows", "ml-100k/u.data", f"{_RATINGS} ORDER BY 3, 1, 2 LIMIT 20000"
    ),
    "lastfm": Source(
        "LastFM", "lastfm/events.parquet", keys={"data.split.by": "user"}, recipe="next_item"
    ),
    "online-retail": Source(
        "Online Retail", "online-retail/transactions.parquet", _PURCHASES, recipe="next_item"
    ),
}
# These logs are generated, with histories that are always full. The value is the number of users.
GENERATED = {"random": 10_000, "random-long": 200}


class Files(NamedTuple):
    """`Files` are the parts of one log. Each dict holds the config keys that read a part."""

    whole: dict[str, Any]
    old: dict[str, Any]  # all but the latest events
    new: dict[str, Any]  # the latest events
    table: Path  # the last rows of the log, for scoring


def title_of(log: str) -> str:
    """Returns the name that the table gives a log."""
    return "random events" if log in GENERATED else SOURCES[log].title


class Logs:
    """`Logs` writes each log's files when they are first needed. Both sides read the same ones."""

    def __init__(self, data: Path, scratch: Path) -> None:
        self._data = data
        self._scratch = scratch
        self._files: dict[str, Files] = {}

    def missing_file(self, log: str) -> Path | None:
        """Returns a file that this log needs and the folder lacks, or None."""
        if log not in SOURCES:
            return None
        source = SOURCES[log]
        paths = [self._data / name for name in (source.file, source.behaviour_file) if name]
        return next((path for path in paths if not path.exists()), None)

    def files(self, log: str) -> Files:
        """Returns the parts of a log."""
        if log not in self._files:
            folder = self._scratch / log
            folder.mkdir(parents=True)
            if log in GENERATED:
                source = Source(log, str(generated_log(folder, 4000, GENERATED[log])))
            else:
                source = SOURCES[log]
            with duckdb.connect() as database:
                self._files[log] = self._write(database, source, folder)
        return self._files[log]

    def _write(self, database: duckdb.DuckDBPyConnection, source: Source, folder: Path) -> Files:
        events = database.sql(source.query.format(file=self._data / source.file))
        relations = {"path": events}
        if source.behaviour_file:
            behaviour_path = self._data / source.behaviour_file
            relations["behaviour_path"] = database.read_parquet(str(behaviour_path))
        ((cut,),) = events.aggregate(f"quantile_disc(timestamp, {1 - NEW_SHARE})").fetchall()

        def write_part(part: str, condition: str) -> dict[str, Any]:
            keys = dict(source.keys)
            for key, relation in relations.items():
                rows = relation.filter(condition)
                if len(rows):  # A log of behaviour may end before the latest events.
                    path = folder / f"{part}-{key}.parquet"
                    rows.write_parquet(str(path))
                    keys[f"data.{key}"] = str(path)
            return keys

        table = folder / "table.parquet"
        first_row = max(len(events) - TABLE_ROWS, 0)
        events.limit(TABLE_ROWS, first_row).write_parquet(str(table))
        return Files(
            whole=write_part("whole", "true"),
            old=write_part("old", f"timestamp < '{cut}'"),
            new=write_part("new", f"timestamp >= '{cut}'"),
            table=table,
        )
