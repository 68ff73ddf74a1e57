"""The models' formulas in float64 NumPy, an example at a time. Padding is cut, not masked."""

import numpy as np


def leaky_relu(x):
    return np.where(x > 0, x, 0.01 * x)


def dense(p, x):
    return x @ p["kernel"] + p["bias"]


def layer_norm(p, x):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt(x.var(-1, keepdims=True) + 1e-6) * p["scale"] + p["bias"]


def mlp(p, x):
    for layer in range(len(p) - 1):
        x = leaky_relu(dense(p[f"hidden_{layer}"], x))
    return dense(p["output"], x)[..., 0]


def normalized(s):
    return 0.5 * s / np.sqrt((s**2).mean(-1, keepdims=True))


def multi_head(spec, p, s, size):
    heads, compared = [], normalized(s) if spec.qk_norm else s / size
    inputs = {"query": compared, "key": compared, "value": s}
    projected = [np.split(x @ p[name], spec.num_heads, -1) for name, x in inputs.items()]
    for q, k, v in zip(*projected, strict=True):
        weights = np.exp(q @ k.T / np.sqrt(q.shape[1]))
        weights = np.ones_like(weights) if spec.even_attention else weights
        heads.append(weights / weights.sum(1, keepdims=True) @ v)
    return np.concatenate(heads, -1) @ p["output"]


def block(spec, p, s, size):
    s = layer_norm(p["attention_norm"], s + multi_head(spec, p["attention"], s, size))
    return layer_norm(p["ffn_norm"], s + dense(p["ffn_out"], leaky_relu(dense(p["ffn_in"], s))))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def recurrence(p, inputs, weights):
    """The states of a GRU, after the one that it starts from."""
    states = [np.zeros(len(p["recurrent"]))]
    for x, weight in zip(inputs, weights, strict=True):
        h = states[-1]
        (xz, xr, xn), (hz, hr, hn) = (
            np.split(dense(p["input"], x), 3),
            np.split(h @ p["recurrent"], 3),
        )
        z = weight * sigmoid(xz + hz)
        states.append((1 - z) * h + z * np.tanh(xn + sigmoid(xr + hr) * hn))
    return np.array(states)


def last_state(spec, p, tokens):
    x, ones = normalized(tokens) if spec.qk_norm else tokens / spec.encoder_scale, [1] * len(tokens)
    if "gru" in p:
        return recurrence(p["gru"], x[:-1], ones[1:])[-1]
    interests = recurrence(p["extractor"], x[:-1], ones[1:])[1:]
    weights = np.exp(interests @ (x[-1] @ p["query"]["kernel"]) / np.sqrt(x.shape[1]))
    return recurrence(p["evolution"], interests, weights / (weights.sum() or 1))[-1]


def encode(spec, p, tokens, slots):
    """`spec` is the encoder, of which only the fields are read."""
    history, target, name = tokens[:-1], tokens[-1], type(spec).__name__
    if name == "WDL":
        return target
    if name == "WDLSeq":
        return np.r_[history.sum(0) / max(len(history), 1), target]
    if name in ("GRU", "DIEN"):
        return np.r_[spec.encoder_scale * last_state(spec, p, tokens), target]
    if name == "DIN":
        *past, t = normalized(tokens) if spec.qk_norm else tokens
        weights = [mlp(p["activation"], np.r_[s, t, s * t]) for s in past]
        weighted = [weight * s for weight, s in zip(weights, history, strict=True)]
        return np.r_[sum(weighted, 0 * target), target]
    for i in range(spec.num_blocks):
        tokens = block(spec, p[f"block_{i}"], tokens, 1 if i else spec.encoder_scale)
    tokens = spec.encoder_scale * tokens
    flat = np.pad(tokens, ((slots - len(tokens), 0), (0, 0))).ravel()
    return {"target": tokens[-1], "mean": tokens.mean(0), "flatten": flat}[spec.readout]


def summary(p, tokens, ids):
    t, n = tokens[-1], len(tokens) - 1
    total = np.zeros(len(p["pair"]["bias"]))
    for i, s in enumerate(tokens[:-1]):
        same = [v[i] == v[-1] != 1 for f, v in ids.items() if f not in ("gap", "index", "action")]
        total += leaky_relu(dense(p["pair"], np.r_[s, s * t, same]) + t @ p["target"]["kernel"])
    return np.r_[total / (n + 2), np.log(1 + n) / 3]


def matches(scale, parts, ids):
    described = [field for field in ids if field in ("gap", "index", "action")]
    columns = []
    for v in (v for field, v in ids.items() if field not in described):
        events = [i for i in range(len(v) - 1) if v[i] == v[-1] != 1]
        for field in described:
            columns.append(scale * parts[list(ids).index(field)][events].sum(0) / (len(events) + 1))
        columns.append(np.log(1 + len(events)) / 3)
    return np.hstack(columns)


def item_product(p, tokens, items):
    weights = 1 + tokens[:-1] @ p["weight"]
    return weights @ items[:-1] * items[-1] / np.sqrt(len(tokens))


def logit(model, params, batch, row):
    def feature(table):
        ids = [i for i in batch.target[table.field][row] if i]
        return table.scale * params["tables"][table.name][ids].sum(0) / max(len(ids), 1)

    ids = {
        field: np.r_[batch.history[field][row][batch.mask[row]], batch.target[field][row]]
        for field in (table.field for table in model.tables.token)
    }
    parts = [t.scale * params["tables"][t.name][ids[t.field]] for t in model.tables.token]
    back = np.arange(len(parts[0]))[::-1, None]
    for i in range(model.tables.sinusoid_dim):
        parts.append(
            (np.sin, np.cos)[i % 2](back / 10_000 ** ((i - i % 2) / model.tables.sinusoid_dim))
        )

    network, tokens = params["network"], np.hstack(parts)
    encoded = encode(model.encoder, network.get("encoder"), tokens, batch.mask.shape[1] + 1)
    features = [encoded, *map(feature, model.tables.other)]
    direct = sum(feature(table)[0] for table in model.tables.wide)
    additions = dict(model.additions)
    if "summary" in additions:
        features.append(summary(network["summary"], tokens, ids))
    if "matches" in additions:
        features.append(matches(additions["matches"].scale, parts, ids))
    if "product" in additions:
        features.append(
            additions["product"].scale * item_product(network["product"], tokens, parts[0])
        )
        direct += features[-1].sum()
    return mlp(network["mlp"], np.hstack(features)) + direct


def logits(model, params, batch):
    return np.array([logit(model, params, batch, row) for row in range(len(batch.mask))])


def loss(model, params, batch, labels):
    p = 1 / (1 + np.exp(-logits(model, params, batch)))
    return -np.mean(labels * np.log(p) + (1 - labels) * np.log(1 - p))
