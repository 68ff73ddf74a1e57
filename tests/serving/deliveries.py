"""Streams of events for three kinds of log, and the ways in which a stream can be delivered."""

from dataclasses import dataclass

import numpy as np

from bst_jax import load_config
from tests.helpers import START, TIMELINE, TINY, impressions, untrained_run

NOW = START + 50 * 80
SHOWN, VIEWED = impressions(requests=80, users=6)
USERS = ["u0", "u1", "newcomer"]
ITEMS = ["i12", "i13", "i14", "i15", "i16", "new item"]


def _item(item):
    return {"item_id": item, "category": f"c{int(item[1:]) % 3}" if item[0] == "i" else "c9"}


def _requests(rng):
    """Yields rows that scroll into view one by one, so that a user's requests may overlap."""
    for request in range(rng.integers(2, 7)):
        user, time = str(rng.choice(USERS)), NOW + int(rng.integers(40))
        for position, item in enumerate(rng.choice(ITEMS, rng.integers(1, 5), replace=False)):
            time += int(rng.choice([0, 0, 3, 2000], p=[0.4, 0.3, 0.27, 0.03]))
            row = {"request_id": f"q{request}", "user_id": user, "timestamp": time}
            yield row | _item(str(item)) | {"position": position, "device": "phone"}


def _actions(rng, actions):
    """Returns distinct events, many of which share a user, an item and a second."""
    drawn = {
        (str(rng.choice(USERS)), str(rng.choice(ITEMS[-2:])), NOW + int(rng.integers(3)), str(act))
        for act in rng.choice(actions, rng.integers(3, 12))
    }
    names = ("user_id", "item_id", "timestamp", "action")
    return [dict(zip(names, values, strict=True)) for values in sorted(drawn)]


def _labelled(rng):
    shown = [row | {"label": int(rng.random() < 0.4)} for row in _requests(rng)]
    viewed = [row | {"request_id": None} for row in _actions(rng, ["view", "zoom"])]
    for row in shown[::3]:  # A skewed clock dates some of the views before their request.
        view = {key: row[key] for key in ("request_id", "user_id", "item_id")}
        viewed.append(view | {"timestamp": row["timestamp"] - 100, "action": "view"})
    return {"events": shown, "behaviour": viewed}


def _clicked(rng):
    shown = list(_requests(rng))
    clicks = [
        {key: row[key] for key in ("request_id", "user_id", "item_id")}
        | {"timestamp": row["timestamp"] + int(delay)}
        for row in shown
        for delay in rng.choice([0, 2, 90], rng.choice(3, p=[0.5, 0.3, 0.2]), replace=False)
    ]
    return {"events": shown, "clicks": clicks}


def _unlabelled(rng):
    rows = _actions(rng, ["view", "cart"])
    return {"events": [row | _item(row["item_id"]) for row in rows]}


@dataclass(frozen=True)
class Kind:
    """A kind of log: a run's tables, and a function that draws later rows of the same tables."""

    recipe: str
    options: dict
    tables: dict
    draw: object

    def config(self):
        return load_config(f"log.py:{self.recipe}", self.options)

    def write_run(self, folder):
        untrained_run(self.config(), folder, **self.tables)
        return folder

    def whole_log(self, later):
        return {name: rows + later[name] for name, rows in self.tables.items()}


def _without(rows, *names):
    return [{key: value for key, value in row.items() if key not in names} for row in rows]


_CLICKS = [row | {"timestamp": row["timestamp"] + 3} for row in SHOWN if row["label"]]
_TIMELINE = TIMELINE | {"data.features.context": "device"}
KINDS = {
    "labels": Kind(
        "timeline",
        _TIMELINE | {"data.columns.action": "action"},
        {"events": SHOWN, "behaviour": [row | {"request_id": "r0"} for row in VIEWED[:1]] + VIEWED},
        _labelled,
    ),
    "clicks": Kind(
        "timeline",
        _TIMELINE,
        {
            "events": _without(SHOWN, "label"),
            "clicks": _without(_CLICKS, "label", "position", "device", "category"),
        },
        _clicked,
    ),
    "actions": Kind(
        "",
        TINY | {"data.columns.action": "action"},
        {
            "events": [
                row | {"action": ("view", "cart")[row["position"] % 2]}
                for row in _without(SHOWN, "label", "request_id", "device")
            ]
        },
        _unlabelled,
    ),
}
KINDS["actions"].tables["events"] = _without(KINDS["actions"].tables["events"], "position")


def with_ids(later):
    """Returns the rows of all tables as pairs of `observe`'s argument and a row with an id."""
    rows = [("events", row) for row in later["events"]]
    rows += [("events", row | {"is_behaviour": True}) for row in later.get("behaviour", [])]
    rows += [("clicks", row) for row in later.get("clicks", [])]
    return [(name, row | {"event_id": f"e{index}"}) for index, (name, row) in enumerate(rows)]


def as_call(rows):
    """Returns the arguments with which one call of `observe` gives these rows."""
    names = dict.fromkeys(name for name, _ in rows)
    return {wanted: [row for name, row in rows if name == wanted] for wanted in names}


def unruly_calls(rows, rng):
    """Returns calls that bring the rows in any order and in pieces, and many of them again."""
    sent = list(rows)
    for name, row in rows:
        if rng.random() < 0.3:
            sent.append((name, row))
        if rng.random() < 0.3:
            sent.append((name, row | {"event_id": None}))
        if "label" in row and rng.random() < 0.5:  # the impression, before its label was known
            sent.append((name, row | {"label": 0, "event_id": f"shown {row['event_id']}"}))
    sent = [sent[index] for index in rng.permutation(len(sent))]
    # A sender may stamp a retry with a new time, and only its id then tells.
    sent += [(name, row | {"timestamp": row["timestamp"] + 7}) for name, row in rows[::4]]
    cuts = np.flatnonzero(rng.random(len(sent) - 1) < rng.choice([0.05, 0.5, 1])) + 1
    return [as_call(sent[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
