"""Fitting the second stage on validation baskets, which neither the network nor a count has seen.

Each member leaves out one fold of the users, so validation can still measure it.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bst_jax.data.counting.affinities import WIDTH
from bst_jax.data.derived.repeats import DESCRIBED
from bst_jax.evaluation.ranking import HeldOutBaskets
from bst_jax.evaluation.top import user_chunks
from bst_jax.model.next_item.rank import (
    MEMBERS,
    SHRINKAGE,
    SMOOTH_SHARPNESS,
    TYPICAL_LOGIT,
    Corrections,
    Evidence,
    RankWeights,
)
from bst_jax.scoring.scorer import in_calls
from bst_jax.second_stage.candidates import Match

INPUTS = 1 + DESCRIBED + WIDTH
BATCH, EPOCHS, FEWEST_STEPS = 32, 8, 400
LEARNING_RATE = 1e-2
L2 = 3.0  # against the summed loss of all baskets, so that a few baskets change little
LEVEL_WEIGHT = 0.1  # of the loss that keeps a logit near the item's log-probability
LEAST_DEVIATION = 0.3  # Dividing by less would blow up an input that is seldom set.


class Sample(NamedTuple):
    """The candidates of the validation baskets, by basket.

    The inputs from counts are the same on any machine, so they can be rounded to save memory. The
    network's are not: rounding would turn a difference in their last bit into a far larger one.
    """

    network_inputs: np.ndarray  # [pairs, 1]
    count_inputs: np.ndarray  # [pairs, INPUTS − 1], as float16
    priors: np.ndarray
    shares: np.ndarray  # of its basket; 0 for an item that is not in it
    edges: np.ndarray  # each basket's first pair, and then the end
    folds: np.ndarray


def folds_of(users: np.ndarray) -> np.ndarray:
    return users % MEMBERS


def unfitted(seed: int) -> RankWeights:
    """They leave the order of the priors as it is."""
    sharpness = np.array(SMOOTH_SHARPNESS, np.float32)
    init = jax.jit(Corrections().init)
    params = init(jax.random.key(seed), np.zeros(INPUTS), np.zeros(()), sharpness)["params"]
    ones = np.ones(INPUTS, np.float32)
    return RankWeights(jax.device_get(params), ones[:WIDTH], 0 * ones, ones, sharpness)


def idle() -> RankWeights:
    """They leave the priors, which are the first input, as they are."""
    weights = jax.tree.map(np.array, unfitted(0))
    linear = weights.params["linear"]
    linear["kernel"][0], linear["bias"][:] = SHRINKAGE, -SHRINKAGE * TYPICAL_LOGIT
    return weights


def fit(
    match: Match,
    baskets: HeldOutBaskets,
    size: int,
    seed: int,
    earlier: RankWeights | None = None,
    learning_rate: float = LEARNING_RATE,
) -> RankWeights:
    """The penalty draws the weights towards the `earlier` ones, or else towards 0."""
    weights, users = earlier or unfitted(seed), baskets.users
    if not len(users):
        return weights
    if not earlier:
        some = users[np.arange(0, len(users), len(users) // 1024 + 1)]
        part = some[user_chunks(len(some), len(some), match.items)[0]]
        weights = _standardising(weights, match.candidates(part, size, part.barred(False)).evidence)
    centre = weights.params if earlier else jax.tree.map(np.zeros_like, weights.params)
    sample = _sample(match, baskets, size, weights)
    steps = max(EPOCHS * len(users) // BATCH, FEWEST_STEPS)
    order = np.resize(np.random.default_rng(seed).permutation(len(users)), (steps, BATCH))
    width = int(np.diff(sample.edges).max())
    # A large basket tells more than one item does, but less than as many users would.
    l2 = L2 / np.sqrt(np.bincount(baskets.truth.owners)).sum()
    params = _fit(weights, centre, sample, order, l2, learning_rate, width)
    return weights._replace(params=jax.device_get(params))


def _standardising(weights: RankWeights, evidence: Evidence) -> RankWeights:
    sizes = abs(evidence.affinities)
    scales = sizes.sum(0, np.float64) / np.count_nonzero(sizes, 0).clip(1)
    weights = weights._replace(scales=np.where(scales > 0, scales, 1).astype(np.float32))
    inputs = in_calls(partial(_inputs, weights), evidence).astype(np.float64)
    moments = np.stack([inputs.mean(0), inputs.std(0).clip(LEAST_DEVIATION)], dtype=np.float32)
    return weights._replace(means=moments[0], deviations=moments[1])


def _sample(match: Match, baskets: HeldOutBaskets, size: int, weights: RankWeights) -> Sample:
    users, truth, parts = baskets.users, baskets.truth, []
    bought, sizes = truth.owners * match.items + truth.columns, np.bincount(truth.owners)
    for stretch in user_chunks(len(users), match.users_at_once, match.items):
        part = users[stretch]
        owners, columns, evidence, _ = match.candidates(part, size, part.barred(False))
        owners = owners + stretch.start
        shares = np.isin(owners * match.items + columns, bought) / sizes[owners]
        inputs = in_calls(partial(_inputs, weights), evidence)
        parts.append(
            (
                inputs[:, :1].copy(),  # A view would keep all the inputs in memory.
                inputs[:, 1:].astype(np.float16),
                evidence.priors,
                shares.astype(np.float32),
                owners.astype(np.int32),
            )
        )
    of_network, of_counts, priors, shares, owners = map(np.concatenate, zip(*parts, strict=True))
    edges = owners.searchsorted(np.arange(len(users) + 1))
    return Sample(of_network, of_counts, priors, shares, edges, folds_of(users.users))


_inputs = jax.jit(RankWeights.inputs)


@partial(jax.jit, static_argnames="width")
def _fit(
    start: RankWeights,
    centre: dict,
    sample: Sample,
    order: jax.Array,
    l2: float,
    learning_rate: float,
    width: int,
) -> dict:
    rate = optax.cosine_decay_schedule(learning_rate, len(order))
    optimizer = optax.chain(optax.clip_by_global_norm(10.0), optax.adam(rate))

    def loss(params: dict, baskets_B: jax.Array) -> jax.Array:
        pairs_BC = sample.edges[baskets_B, None] + jnp.arange(width)
        real_BC1 = (pairs_BC < sample.edges[baskets_B + 1, None])[..., None]
        take = partial(jnp.take, indices=pairs_BC, axis=0, mode="clip")
        inputs = jnp.concatenate([take(sample.network_inputs), take(sample.count_inputs)], -1)
        priors = take(sample.priors)
        shares = take(sample.shares)
        changes_BCM: Any = Corrections().apply({"params": params}, inputs, priors, start.sharpness)
        logits_BCM = priors[..., None] + changes_BCM
        shares_BC1 = shares[..., None] * real_BC1
        total_BM, found_B1 = jax.nn.logsumexp(logits_BCM, 1, where=real_BC1), shares_BC1.sum(1)
        softmax_BM = found_B1 * total_BM - (shares_BC1 * logits_BCM).sum(1)
        level_BM = jnp.exp(total_BM) - found_B1 * total_BM
        trains_BM = sample.folds[baskets_B, None] != jnp.arange(MEMBERS)
        away = jax.tree.map(lambda x, y: jnp.square(x - y).sum(), params, centre)
        penalty = away["hidden"]["kernel"] + away["output"] + away["linear"]["kernel"]
        losses_BM = (softmax_BM + LEVEL_WEIGHT * level_BM) * trains_BM
        return losses_BM.mean() + l2 / MEMBERS * penalty

    def step(state: tuple, baskets_B: jax.Array) -> tuple[tuple, None]:
        params, moments = state
        updates, moments = optimizer.update(jax.grad(loss)(params, baskets_B), moments)
        return (optax.apply_updates(params, updates), moments), None

    return jax.lax.scan(step, (start.params, optimizer.init(start.params)), order)[0][0]
