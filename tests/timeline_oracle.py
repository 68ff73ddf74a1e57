"""This is the timeline model for one example and its whole history, in float64 NumPy and loops."""

from typing import NamedTuple

import numpy as np

from bst_jax.core.batch import UNKNOWN


class Event(NamedTuple):
    """A past event, or the target with an action of None."""

    ids: dict  # codes by token field
    second: int
    action: int | None


def dense(params, x):
    return x @ params["kernel"] + params.get("bias", 0)


def rms_norm(params, x):
    return x / np.sqrt((x**2).mean() + 1e-6) * params["scale"]


class Plain:
    """Reads the config's keys, and takes nothing from the model but its parameters."""

    def __init__(self, config, params):
        self.config, self.keys = config, config.model
        self.tables, self.network = params["tables"], params["network"]
        self.encoder = self.network["encoder"]

    def logit_and_attention(self, past, target):
        keys, encoder, scale = self.keys, self.encoder, self.keys.encoder_scale
        events = [*past, target]
        tokens = [self.token(event) for event in events]
        for number in range(keys.num_blocks):
            reaches = [keys.event_reach] * len(past) + [self.config.data.max_history]
            block = encoder[f"block_{number}"]
            results = [self.block(block, events, tokens, at, n) for at, n in enumerate(reaches)]
            tokens = [output for output, *_ in results]
        _, heads, attention = results[-1]
        seen = past[-self.config.data.max_history :]
        recency = [np.log1p(len(seen))]
        if keys.position == "gap":
            recency.append(self.distances(target, seen[-1], 1)[1] if seen else 0)
        encoded = np.r_[rms_norm(encoder["norm"], tokens[-1]), heads, recency]
        product = self.product(seen, target)
        x = np.r_[scale * encoded, self.features(target), self.matches(seen, target), product]
        for layer in range(len(keys.mlp_dims)):
            x = dense(self.network["mlp"][f"hidden_{layer}"], x)
            x = np.maximum(x, 0.01 * x)
        return dense(self.network["mlp"]["output"], x)[0] + product.sum(), attention

    def features(self, event):
        return np.concatenate([self.tables[field][code] for field, code in event.ids.items()])

    def action(self, event):
        return self.tables["action"][event.action] if "action" in self.tables else np.zeros(0)

    def token(self, event):
        scale = self.keys.encoder_scale
        x = dense(self.encoder["features"], self.features(event) / scale)
        if event.action is None or "action" not in self.tables:
            return x
        shift, gain = np.split(dense(self.encoder["action"], self.action(event) / scale), 2)
        return x * (1 + gain) + shift

    def distances(self, late, early, back):
        both = [np.log(back) / 2, np.log1p(late.second - early.second) / 4]
        return both[: {"none": 0, "index": 1, "gap": 2}[self.keys.position]]

    def same(self, late, early):
        return [code == early.ids[field] != UNKNOWN for field, code in late.ids.items()]

    def block(self, block, events, tokens, at, reach):
        count = self.keys.num_heads
        normed = rms_norm(block["norm"], tokens[at])
        query = dense(block["query"], normed).reshape(count, -1)
        weights, values = [], []
        for earlier in range(max(at - reach, 0), at):
            other, pair = rms_norm(block["norm"], tokens[earlier]), (events[at], events[earlier])
            key = dense(block["key"], other).reshape(count, -1)
            related = np.array([1, *self.distances(*pair, at - earlier), *self.same(*pair)])
            score = (query * key).sum(1) / (2 * np.sqrt(key.shape[1])) + 8 * related @ block["bias"]
            weights.append(np.exp(np.minimum(score, 30) * (not self.keys.even_attention)))
            values.append(dense(block["value"], other).reshape(count, -1))
        total = 1 + sum(weights, np.zeros(count))
        mixed = sum((w[:, None] * v for w, v in zip(weights, values, strict=True)), 0 * query)
        heads = np.c_[mixed / total[:, None], np.log(total) / 3].ravel()
        gate = dense(block["gate"], normed)
        output = tokens[at] + dense(block["output"], heads * gate / (1 + np.exp(-gate)))
        return output, heads, np.array([*weights, np.ones(count)]).T / total[:, None]

    def matches(self, seen, target):
        groups = [[e for e in seen if self.same(target, e)[i]] for i in range(len(target.ids))]
        columns, zeros = [], 0 * self.action(Event({}, 0, 0))
        for group in (seen, *groups):
            mean = sum(map(self.action, group), zeros) / (1 + len(group))
            columns += [*(self.keys.match_scale * mean), np.log1p(len(group)) / 3]
        return columns

    def product(self, seen, target):
        params, items = self.network.get("product", {}), self.tables["item"]
        taste, total = 0, 1
        for back, event in enumerate(reversed(seen), 1):
            distances = enumerate(self.distances(target, event, back))
            weight = np.exp(-sum(params[f"power_{k}"] * distance for k, distance in distances))
            gain = 8 * dense(params["action"], self.action(event)) if "action" in params else 0
            taste, total = taste + weight * (1 + gain) * items[event.ids["item"]], total + weight
        return self.keys.product_scale * taste / np.sqrt(total) * items[target.ids["item"]]
