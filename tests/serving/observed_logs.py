"""Logs that go on after a run's end, with ids and values that the run has not seen."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bst_jax import load_config
from bst_jax.core.batch import UNKNOWN
from bst_jax.data.store.learned import as_learned
from tests.helpers import START, TIMELINE, TINY, TWO_STAGES, impressions, purchases, untrained_run

CUT = START + 50 * 200
DATES = {"data.split.valid_start": str(START + 8000), "data.split.test_start": str(START + 9000)}
LETTER_COUNTS = SimpleNamespace(
    SentenceTransformer=lambda name: SimpleNamespace(
        encode=lambda texts: [[text.count(letter) for letter in "abc"] for text in texts]
    )
)


@dataclass(frozen=True)
class Case:
    """A log, of which a run has the events before `cut`."""

    recipe: str
    options: dict
    events: list
    cut: int = CUT
    behaviour: list = field(default_factory=list)
    tables: dict = field(default_factory=dict)

    def config(self, **overrides):
        return load_config(f"log.py:{self.recipe}", self.options | overrides)

    def tables_until(self, time):
        logs = {"events": self.events, "behaviour": self.behaviour}
        earlier = {name: [e for e in log if e["timestamp"] < time] for name, log in logs.items()}
        return self.tables | {name: log for name, log in earlier.items() if log}

    def write_run(self, folder):
        untrained_run(self.config(), folder, **self.tables_until(self.cut))
        return folder

    def later_events(self):
        """The events that the run lacks, as one stream in the order of time."""
        blank = dict.fromkeys(
            key for log in (self.events, self.behaviour) for key in log[:1] and log[0]
        )
        later = [blank | e for e in self.events + self.behaviour if e["timestamp"] >= self.cut]
        return sorted(later, key=lambda event: event["timestamp"])


def _shop(seconds_per_row=0):
    """Impressions with a feature of each kind. New users come, and new values of each feature."""
    rng = np.random.default_rng(0)
    shown, viewed = impressions()
    for event in shown + viewed:
        if event["timestamp"] >= CUT - 5 and event["user_id"] in ("u1", "u2", "u3"):
            event["user_id"] = f"new {9 - int(event['user_id'][1:])}"
    for event in shown:
        period = (event["timestamp"] - START) // 1500
        event["timestamp"] += seconds_per_row * event["position"]
        event |= {
            "price": round(rng.uniform(1, 9), 1) if rng.random() < 0.9 else None,
            "campaign": f"k{period + rng.integers(2)}",
            "tags": "|".join(f"t{tag}" for tag in period + rng.choice(4, rng.integers(3), False)),
            "query": "a" * (1 + period) + "b" * int(rng.integers(3)),
            "tier": f"tier {event['user_id'][0]}",
            "worth": int(rng.integers(1, 5)),
            "like": int(rng.integers(2)) if rng.random() < 0.7 else None,
        }
    items = [
        {"item_id": f"i{item}", "brand": f"b{item // 4}", "shape": str([item % 3, item / 7])}
        for item in range(60)
    ]
    return shown, viewed, {"items": items}


def _cases():
    features = DATES | {
        "data.features.user": "tier",
        "data.features.item": "brand,shape:vector",
        "data.features.context": "device,price:numeric,campaign,tags:multi",
        "data.columns.weight": "worth",
    }
    shown, viewed, tables = _shop()
    scrolled, _, _ = _shop(seconds_per_row=2)
    outcomes = {"data.columns.labels": "label,like", "data.item_trends": True}
    outcomes["data.features.context"] = features["data.features.context"] + ",query:text"
    outcomes["data.features.text_encoder"] = "letters"
    # A second copy of an event would replace the first if it came in a later call.
    bought = list({tuple(event.values()): event for event in purchases()}.values())
    cut = START + 85 * 86_400
    for event in bought:
        if event["timestamp"] >= cut and event["item_id"] in ("i1", "i2", "i3"):
            event |= {"item_id": f"new {event['item_id']}", "category": "new"}
    days = {"data.split.valid_start": 65, "data.split.test_start": 75}
    dates = {key: str(START + 86_400 * day) for key, day in days.items()}
    with_actions = TIMELINE | features | {"data.columns.action": "action"}
    return {
        "behaviour": Case("timeline", with_actions, shown, behaviour=viewed, tables=tables),
        "outcomes": Case("", TINY | features | outcomes, scrolled, tables=tables),
        "baskets": Case("next_item", TWO_STAGES | dates, bought, cut),
    }


CASES = _cases()


def in_pieces(events, seed):
    cuts = np.sort(np.random.default_rng(seed).choice(range(1, len(events)), 6, replace=False))
    return [events[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]


def as_file(events, folder):
    """A file always goes through the full reader."""
    pq.write_table(pa.Table.from_pylist(events), folder / "observed.parquet")
    return folder / "observed.parquet"


def after_learning(run, rows):
    """The run once these rows count as learned, and a new item has the code of the first item."""
    store = as_learned(run.coder.known.store, rows)
    codes = store.item_codes.copy()
    new_items = np.flatnonzero(codes == UNKNOWN)
    codes[new_items[np.isin(new_items, store.items[rows])][-1]] = codes[0]
    return run.with_learned(store.with_codes("item", codes), run.network.params, run.second_stage)
