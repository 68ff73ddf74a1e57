"""This module has the second stage's model, which corrects the next-item network's logits.

The network finds a user's best candidates. The second stage then reads how often the user had each
of them, and what item-to-item counts say of it. Its model is an ensemble of a few small MLPs, the
*members*. Each is fitted without one fold of the users, and gives a correction to the logit.
bst_jax/second_stage/ fits and applies them.

An item's *prior* is its logit before the correction. The network is trained so that this logit is
also about the log-probability that the item comes next.

This stage is part of one trained model. It is not the `--rerank` of recommend.py, which reorders
the items with the model of a second run.
"""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from bst_jax.core.batch import Array
from bst_jax.core.count_columns import RepeatColumn

MEMBERS = 4

# The network is overconfident on events that it was not trained on, and the counts repeat much of
# what it knows. So every correction has a fixed term that moves the prior this share of the way
# towards the logit of a typical candidate (a probability of about 1 in 1,000). A prior of −2
# becomes −5. Both numbers are constants and are not fitted, but the learned terms can cancel the
# pull.
PULL_TO_TYPICAL = 0.6
TYPICAL_LOGIT = -7.0

# The activation is Swish, x · sigmoid(sharpness · x). A ReLU's gradient jumps at 0, so a rounding
# error in an input could change the fitted weights and the scores. A smooth activation keeps the
# fit reproducible. This sharpness is unrelated to the one in the click models' softmax loss.
SMOOTH_SHARPNESS = 1.0
RELU_SHARPNESS = 1e12  # This makes it a ReLU, for stored weights that were fitted with one.


class Evidence(NamedTuple):
    """This is what the second stage reads, with a row for each pair of a user and an item."""

    # The network's logits. In the report's counts-only baseline, `FrequencyRanker` gives them.
    priors: Array
    repeats: Array  # how often and how lately the user had the item; see `RepeatColumn`
    affinities: Array  # what item-to-item counts say of the user's history and the item

    @property
    def is_repeat(self) -> Any:
        """This says whether the user has had a positive event with the item."""
        return self.repeats[:, RepeatColumn.ITEM_POSITIVES] > 0


class Corrections(nn.Module):
    """This is the ensemble. Each member is an MLP with one hidden layer, plus a linear model."""

    width: int = 24  # of each member's hidden layer

    @nn.compact
    def __call__(self, inputs: jax.Array, priors: jax.Array, sharpness: Array) -> jax.Array:
        """Returns each member's change of the logit, as [..., MEMBERS].

        Args:
            inputs: The standardised evidence [..., F].
            priors: The logits before the correction [...].
            sharpness: The activation's sharpness; see SMOOTH_SHARPNESS.
        """
        zeros = nn.initializers.zeros
        # The members' hidden layers lie side by side in one array.
        hidden = nn.Dense(MEMBERS * self.width, name="hidden")(inputs)
        hidden = hidden * nn.sigmoid(sharpness * hidden)
        output_weights = self.param("output", zeros, (MEMBERS * self.width,))
        # Each member sums its own units. As a block-diagonal product, that is fast on a CPU.
        block_diagonal = output_weights[:, None] * jnp.eye(MEMBERS).repeat(self.width, axis=0)
        linear = nn.Dense(MEMBERS, kernel_init=zeros, name="linear")(inputs)
        return (
            hidden @ block_diagonal + linear + PULL_TO_TYPICAL * (TYPICAL_LOGIT - priors[..., None])
        )


class RankWeights(NamedTuple):
    """This is a fitted second stage: the ensemble's parameters, and how its inputs are scaled."""

    params: Any  # of `Corrections`
    scales: Array  # the affinities' usual sizes
    means: Array  # of each input, before it is standardised
    deviations: Array  # the standard deviation of each input
    sharpness: Array  # of the activation

    def inputs(self, evidence: Evidence) -> jax.Array:
        """Returns the evidence as standardised inputs of `Corrections`."""
        columns = [
            evidence.priors[:, None],
            jnp.log1p(evidence.repeats),
            jnp.arcsinh(evidence.affinities / self.scales),  # like a logarithm, but for any sign
        ]
        return (jnp.hstack(columns) - self.means) / self.deviations

    def corrections(self, evidence: Evidence) -> Any:
        """Returns each member's change of each pair's logit, as [pairs, MEMBERS]."""
        with jax.default_matmul_precision("highest"):
            inputs = self.inputs(evidence)
            variables = {"params": self.params}
            return Corrections().apply(variables, inputs, evidence.priors, self.sharpness)
