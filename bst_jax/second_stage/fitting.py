"""This file fits the second stage's model on the validation baskets.

A *basket* is one user's positive events at one timestamp, such as the lines of an order. The model
corrects each candidate's *prior*, which is its logit from the next-item network. It reads how often
and how lately the user had the item, and the *affinities*: what item-to-item counts say of the
history and the item.

Neither the network nor the counts have seen the validation baskets, so the model learns how far to
trust each on new data. It is an ensemble. The users are divided into as many folds as it has
members, and each member leaves out one fold. So validation can still measure the model, by scoring
each user with the member that never saw them.

In the shapes, B is the number of baskets, C of a basket's candidates, and M of members.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bst_jax.core.count_columns import REPEAT_WIDTH
from bst_jax.data.counting.affinities import AFFINITY_WIDTH
from bst_jax.evaluation.held_out import HeldOutBaskets
from bst_jax.evaluation.top import UserBatch, user_chunks
from bst_jax.model.next_item.reranker import (
    MEMBERS,
    PULL_TO_TYPICAL,
    SMOOTH_SHARPNESS,
    TYPICAL_LOGIT,
    Corrections,
    Evidence,
    RankWeights,
)
from bst_jax.scoring.scorer import apply_in_calls
from bst_jax.second_stage.candidates import CandidateGenerator

# The model's inputs are the prior, then the repeat features, and then the affinities.
PRIOR_INPUT = 0
FIRST_COUNT_INPUT = 1
INPUT_WIDTH = FIRST_COUNT_INPUT + REPEAT_WIDTH + AFFINITY_WIDTH

BATCH_SIZE = 32  # baskets
EPOCHS = 8
MIN_STEPS = 400
LEARNING_RATE = 1e-2
MAX_GRADIENT_NORM = 10.0
L2 = 3.0  # It is relative to the summed loss of all baskets, so that a few baskets change little.
CALIBRATION_WEIGHT = 0.1  # of the loss that keeps a logit near the item's log-probability
MIN_DEVIATION = 0.3  # Dividing by less would blow up an input that is seldom set.
_STANDARDISING_USERS = 1024  # The inputs' means and deviations are estimated on about this many.

_standardised_inputs = jax.jit(RankWeights.inputs)


class _Examples(NamedTuple):
    """These are the model's inputs and targets for some (basket, candidate) pairs.

    The inputs from counts are the same on any machine, so they can be rounded to float16 to save
    memory. The prior's last bit may differ between machines, and rounding could magnify that.
    """

    prior_inputs: np.ndarray  # [pairs, 1]: the standardised prior
    count_inputs: np.ndarray  # [pairs, INPUT_WIDTH − 1], as float16
    priors: np.ndarray  # [pairs]
    shares: np.ndarray  # [pairs]: 1 / the basket's size for an item that is in it, and otherwise 0


class _TrainingSet(NamedTuple):
    """A `_TrainingSet` holds the candidates of all the validation baskets, basket after basket."""

    examples: _Examples
    edges: np.ndarray  # each basket's first pair, followed by the number of pairs
    folds: np.ndarray  # the fold of each basket's user


def user_folds(users: np.ndarray) -> np.ndarray:
    """Returns each user's fold, which is the index of the member that is not fitted on them."""
    return users % MEMBERS


@jax.jit
def _initial_params(seed: jax.Array, sharpness: jax.Array) -> Any:
    inputs = np.zeros(INPUT_WIDTH)
    return Corrections().init(jax.random.key(seed), inputs, np.zeros(()), sharpness)["params"]


def initial_weights(seed: int) -> RankWeights:
    """Returns the initial weights. They rescale the priors, but keep their order."""
    sharpness = np.array(SMOOTH_SHARPNESS, np.float32)
    return RankWeights(
        params=jax.device_get(_initial_params(np.uint32(seed), sharpness)),
        scales=np.ones(AFFINITY_WIDTH, np.float32),
        means=np.zeros(INPUT_WIDTH, np.float32),
        deviations=np.ones(INPUT_WIDTH, np.float32),
        sharpness=sharpness,
    )


def weight_structure() -> RankWeights:
    """Returns a tree with the structure of the weights, for which nothing is compiled."""
    scalar = np.zeros((), np.float32)
    params = jax.eval_shape(_initial_params, np.uint32(0), scalar)
    return RankWeights(params, scales=scalar, means=scalar, deviations=scalar, sharpness=scalar)


def identity_weights() -> RankWeights:
    """Returns weights whose corrections are 0, for a run that has no basket to fit on."""
    weights = jax.tree.map(np.array, initial_weights(seed=0))
    # The linear part cancels the model's built-in pull of the prior towards a typical logit.
    linear = weights.params["linear"]
    linear["kernel"][PRIOR_INPUT] = PULL_TO_TYPICAL
    linear["bias"][:] = -PULL_TO_TYPICAL * TYPICAL_LOGIT
    return weights


def fit(
    generator: CandidateGenerator,
    baskets: HeldOutBaskets,
    size: int,
    seed: int,
) -> RankWeights:
    """Fits the model to pick each basket's items out of its user's candidates.

    Args:
        generator: It proposes the candidates, and computes their features.
        baskets: The validation baskets, one for each user.
        size: The number of candidates from each source.
        seed: It seeds the initial weights and the order of the baskets.
    """
    users = baskets.users
    weights = _with_standardisation(initial_weights(seed), _sample_evidence(generator, users, size))

    training_set = _build_training_set(generator, baskets, size, weights)
    max_candidates = int(np.diff(training_set.edges).max())
    steps = max(EPOCHS * len(users) // BATCH_SIZE, MIN_STEPS)
    permutation = np.random.default_rng(seed).permutation(len(users))
    baskets_by_step = np.resize(permutation, (steps, BATCH_SIZE))
    # A basket of n items counts as √n baskets: more than one item, but less than n users' items.
    basket_sizes = np.bincount(baskets.truth.user_indices)
    l2 = L2 / np.sqrt(basket_sizes).sum()

    params = _optimise(weights, training_set, baskets_by_step, l2, max_candidates)
    return weights._replace(params=jax.device_get(params))


def _sample_evidence(generator: CandidateGenerator, users: UserBatch, size: int) -> Evidence:
    """Returns the candidates' features for as many evenly spaced users as fit into memory."""
    stride = len(users) // _STANDARDISING_USERS + 1
    sample = users[np.arange(0, len(users), stride)]
    first_chunk = user_chunks(len(sample), len(sample), generator.catalogue_size)[0]
    sample = sample[first_chunk]
    return generator.candidates(sample, size, sample.barred(False)).evidence


def _with_standardisation(weights: RankWeights, evidence: Evidence) -> RankWeights:
    """Sets the scales, means and deviations that standardise inputs like these."""
    # Most affinities are 0, so a column's scale is the mean magnitude of its other values.
    magnitudes = abs(evidence.affinities)
    scales = magnitudes.sum(0, np.float64) / np.count_nonzero(magnitudes, 0).clip(min=1)
    weights = weights._replace(scales=np.where(scales > 0, scales, 1).astype(np.float32))

    inputs = apply_in_calls(partial(_standardised_inputs, weights), evidence).astype(np.float64)
    return weights._replace(
        means=inputs.mean(0).astype(np.float32),
        deviations=inputs.std(0).clip(min=MIN_DEVIATION).astype(np.float32),
    )


def _build_training_set(
    generator: CandidateGenerator, baskets: HeldOutBaskets, size: int, weights: RankWeights
) -> _TrainingSet:
    """Generates every basket's candidates, and marks those that the user really chose."""
    users = baskets.users
    chosen_keys = generator.pair_keys(baskets.truth.user_indices, baskets.truth.columns)
    basket_sizes = np.bincount(baskets.truth.user_indices)

    chunks = []
    candidate_counts = np.zeros(len(users), np.int64)
    for chunk in user_chunks(len(users), generator.users_per_chunk, generator.catalogue_size):
        chunk_users = users[chunk]
        candidates = generator.candidates(chunk_users, size, chunk_users.barred(False))
        candidate_counts[chunk] = np.bincount(candidates.user_indices, minlength=len(chunk_users))
        user_indices = chunk.start + candidates.user_indices
        is_chosen = np.isin(generator.pair_keys(user_indices, candidates.columns), chosen_keys)
        shares = np.where(is_chosen, 1 / basket_sizes[user_indices], 0)
        inputs = apply_in_calls(partial(_standardised_inputs, weights), candidates.evidence)
        chunks.append(
            _Examples(
                # A view would keep all the inputs in memory.
                prior_inputs=inputs[:, :FIRST_COUNT_INPUT].copy(),
                count_inputs=inputs[:, FIRST_COUNT_INPUT:].astype(np.float16),
                priors=candidates.evidence.priors,
                shares=shares.astype(np.float32),
            )
        )
    examples = jax.tree.map(lambda *arrays: np.concatenate(arrays), *chunks)
    edges = np.r_[0, candidate_counts.cumsum()]
    return _TrainingSet(examples, edges, user_folds(users.users))


@partial(jax.jit, static_argnames="max_candidates")
def _optimise(
    initial: RankWeights,
    training_set: _TrainingSet,
    baskets_by_step: jax.Array,
    l2: float,
    max_candidates: int,
) -> dict:
    """Runs all the steps of Adam as one compiled program, and returns the fitted parameters."""
    schedule = optax.cosine_decay_schedule(LEARNING_RATE, len(baskets_by_step))
    optimizer = optax.chain(optax.clip_by_global_norm(MAX_GRADIENT_NORM), optax.adam(schedule))

    def loss(params: dict, baskets_B: jax.Array) -> jax.Array:
        losses_BM = _basket_losses(
            params, initial.sharpness, training_set, baskets_B, max_candidates
        )
        return losses_BM.mean() + l2 / MEMBERS * _squared_norm(params)

    def step(state: tuple, baskets_B: jax.Array) -> tuple[tuple, None]:
        params, optimizer_state = state
        gradients = jax.grad(loss)(params, baskets_B)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state)
        return (optax.apply_updates(params, updates), optimizer_state), None

    initial_state = (initial.params, optimizer.init(initial.params))
    (params, _), _ = jax.lax.scan(step, initial_state, baskets_by_step)
    return params


def _basket_losses(
    params: dict,
    sharpness: jax.Array,
    training_set: _TrainingSet,
    baskets_B: jax.Array,
    max_candidates: int,
) -> jax.Array:
    """Returns each member's loss on each basket, as [B, M]. It is 0 on a member's own fold."""
    pairs_BC = training_set.edges[baskets_B, None] + jnp.arange(max_candidates)
    is_real_BC1 = (pairs_BC < training_set.edges[baskets_B + 1, None])[..., None]
    examples = training_set.examples
    take = partial(jnp.take, indices=pairs_BC, axis=0, mode="clip")
    inputs_BCF = jnp.concatenate([take(examples.prior_inputs), take(examples.count_inputs)], -1)
    priors_BC = take(examples.priors)
    shares_BC = take(examples.shares)

    corrections_BCM: Any = Corrections().apply({"params": params}, inputs_BCF, priors_BC, sharpness)
    logits_BCM = priors_BC[..., None] + corrections_BCM
    shares_BC1 = shares_BC[..., None] * is_real_BC1
    log_total_BM = jax.nn.logsumexp(logits_BCM, 1, where=is_real_BC1)
    recall_B1 = shares_BC1.sum(1)  # the share of the basket that is among the candidates

    cross_entropy_BM = recall_B1 * log_total_BM - (shares_BC1 * logits_BCM).sum(1)
    # A softmax ignores a shift of all the logits. This Poisson loss fixes their level: it is lowest
    # where the candidates' exp(logit) add up to the recall.
    calibration_BM = jnp.exp(log_total_BM) - recall_B1 * log_total_BM
    is_trained_BM = training_set.folds[baskets_B, None] != jnp.arange(MEMBERS)
    return (cross_entropy_BM + CALIBRATION_WEIGHT * calibration_BM) * is_trained_BM


def _squared_norm(params: dict) -> jax.Array:
    """Returns the sum of the parameters' squares, without the biases."""
    squares = jax.tree.map(lambda x: jnp.square(x).sum(), params)
    return squares["hidden"]["kernel"] + squares["output"] + squares["linear"]["kernel"]
