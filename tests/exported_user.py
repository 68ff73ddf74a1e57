"""Scores raw events with an export, following docs/export.md, without bst_jax or Flax.

python exported_user.py EXPORT EVENTS.json
"""

import bisect
import json
import math
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from jax import export

folder = Path(sys.argv[1])
inputs = json.loads((folder / "inputs.json").read_text())
vocabularies = {
    name: dict(zip(*pq.read_table(folder / name).to_pydict().values(), strict=True))
    for field in inputs["fields"].values()
    if (name := field.get("vocabulary"))
}


def splitmix64(counter, start):
    bits = (counter * 0x9E3779B97F4A7C15 + start) % 2**64
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
    return bits ^ bits >> 31


def trend_code(field, target):
    item, now = str(target["item_id"]), target["timestamp"] * 10**6
    filters = [("item", "=", item), ("time", "<", now)]
    rows = pq.read_table(folder / field["events"], filters=filters).to_pydict()
    count, clicks = len(rows["time"]), sum(rows["label"])
    if field["kind"] == "item_count":
        return 2 + int(2 * math.log2(1 + count))
    if field["kind"] == "item_odds":
        return 34 + math.floor(4 * math.log2((clicks + 2) / (count - clicks + 2)))
    if count < field["back"]:
        return 1
    age = min(now, field["end"]) - rows["time"][-field["back"]]
    return 2 + int(2 * math.log2(1 + age / 1e6))


def age(now, then):
    return 1 + max(now - then, 0) // 10**6


def item_counts(field, target):
    item, now = str(target["item_id"]), target["timestamp"] * 10**6
    filters = [("item", "=", item), ("time", "<", now - field["delay"])]
    rows = pq.read_table(folder / field["events"], filters=filters).to_pylist()
    windows = [rows, *(rows[-size:] for size in field["windows"])]
    clicks = [[row for row in rows if row["label"]][-back:] for back in field["latest_clicks"]]
    return [
        len(rows),
        *(sum(row["label"] for row in own) for own in windows),
        *(sum(row["share"] for row in own) // max(len(own), 1) for own in windows),
        *(
            age(min(now, field["clock_stop"]), own[0]["time"]) if own else 0
            for own in windows + clicks
        ),
    ]


def user_counts(target):
    past, found = past_of(target), []
    for kind in (past, [event for event in past if event["label"]], []):
        places = [at for at, event in enumerate(kind) if event["item_id"] == target["item_id"]]
        for own in (kind, [kind[at] for at in places]):
            found += [len(own), 1 + target["timestamp"] - own[-1]["timestamp"] if own else 0]
        found.append(len(kind) - places[-1] if places else 0)
    return found


def baskets_back(keys):
    """How many runs of equal keys each one lies before the last."""
    starts_basket = [at == 0 or key != keys[at - 1] for at, key in enumerate(keys)]
    baskets = np.cumsum(starts_basket, dtype=int)
    return baskets.max(initial=0) - baskets


def repeats(target):
    past = past_of(target)
    places = [at for at, event in enumerate(past) if event["item_id"] == target["item_id"]]
    if not places:
        return [0] * 9
    back = 1 + baskets_back([event["timestamp"] for event in past])
    positives = sum(past[at]["label"] for at in places)
    seconds = past[-1]["timestamp"] - past[places[-1]]["timestamp"]
    latest_three = [*back[places[::-1]], 0, 0][:3]
    return [len(places), positives, len(past), back[0], seconds, back[places[0]], *latest_three]


@cache
def rows_by_key(file_name, key_columns):
    """A table's rows by their first columns, and without those."""
    rows = [tuple(row.values()) for row in pq.read_table(folder / file_name).to_pylist()]
    return {row[:key_columns]: row[key_columns:] for row in rows}


def affinities(field, target):
    past = [event for event in past_of(target) if event["label"]][-field["max_events"] :]
    times = [event["timestamp"] for event in past]
    ages = baskets_back(range(len(past)) if field["file_order"] else times)
    weights = np.array(field["decays"]) ** ages[:, None]
    weights /= weights.sum(0)

    (code,) = codes("item", target, target)
    neighbours = rows_by_key(field["neighbours"], 2)
    closeness = np.zeros((len(field["measures"]), len(field["decays"])))
    shares = np.zeros(len(field["decays"]))
    for event, weight in zip(past, weights, strict=True):
        pair = (*codes("item", event, target), code)
        if pair in neighbours:
            closeness += np.outer(neighbours[pair], weight)
        if event["item_id"] == target["item_id"]:
            shares += weight
    stats = rows_by_key(field["item_stats"], 1)[0 if code == 1 and shares.any() else code,]
    return [*closeness.ravel(), *shares, *stats, len(past), len(set(ages)), sum(ages == 0)]


def past_of(target):
    own = (event for event in events if event["user_id"] == target["user_id"])
    known_until = target["timestamp"] - inputs["history_delay"] / 10**6
    return [event for event in own if event["timestamp"] < known_until]


def codes(name, event, target):
    field = inputs["fields"][name]
    kind, value = field["kind"], event.get(field.get("column"))
    if kind == "gap":
        return [2 + int(2 * math.log2(1 + target["timestamp"] - event["timestamp"]))]
    if kind == "clock":
        return [event["timestamp"] % field["period"]]
    if kind == "era":
        time = math.inf if event is target else event["timestamp"] * 10**6
        return [2 + bisect.bisect_right(field["edges"], time)]
    if kind == "repeats":
        return repeats(target)
    if kind == "affinities":
        return affinities(field, target)
    if kind == "identity":
        return [2 + [e["item_id"] for e in events].index(event["item_id"])]
    if kind in ("item_counts", "user_counts"):
        return item_counts(field, target) if "events" in field else user_counts(target)
    if "events" in field:
        return [trend_code(field, target)]
    if kind == "latest_click_position":
        clicks = [past[field["column"]] for past in past_of(target) if past["label"]]
        return [2 + bisect.bisect_right(field["edges"], clicks[-1]) if clicks else 1]
    if kind == "label":
        return [1 if event is target else 2 + value]
    if kind == "numeric":
        return [2 + bisect.bisect_right(field["edges"], value)]
    if kind == "cross":
        number = 0
        for part, rows in field["parts"].items():
            number = number * rows + codes(part, event, target)[0]
        if math.prod(field["parts"].values()) > field["max_rows"]:
            number = splitmix64(number % 2**64, field["hash_start"]) % field["max_rows"]
        return [2 + number]
    found = [
        vocabularies[field["vocabulary"]].get(str(v), 1)
        for v in (value if kind == "multi" else [value])
    ]
    return found + [0] * (4 - len(found)) * (kind == "multi")


events, length = json.loads(Path(sys.argv[2]).read_text()), inputs["max_history"]
pasts = [past_of(target)[-length:] for target in events]
history = {
    name: np.int32(
        [
            [0] * (length - len(past)) + [codes(name, event, target)[0] for event in past]
            for target, past in zip(events, pasts, strict=True)
        ]
    )
    for name in inputs["history_fields"]
}
target = {
    name: np.array(
        [codes(name, e, e) for e in events], "float32" if name == "affinities" else "int32"
    )
    for name in inputs["target_fields"]
}
model = export.deserialize(bytearray((folder / "model.jax").read_bytes()))
scores = model.call(history, target, history["item"] != 0).tolist()
history, target = ({name: array[-1:] for name, array in part.items()} for part in (history, target))
alone = model.call(history, target, history["item"] != 0).tolist()
assert not {"bst_jax", "flax"} & set(sys.modules)
print(json.dumps(scores + alone))
