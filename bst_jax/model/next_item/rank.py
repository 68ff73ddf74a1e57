"""The second stage's model: a few small MLPs, each of which corrects the network's logit."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from bst_jax.core.batch import Array

MEMBERS = 4
# The network is too sure on new baskets, and the counts repeat much of it. So the fit starts from
# its logits drawn this far towards a typical candidate's.
SHRINKAGE, TYPICAL_LOGIT = 0.6, -7.0
# The activation is Swish, x · sigmoid(sharpness · x). A ReLU's gradient jumps at 0, so that its fit
# turns the last bit of a prior into another score. With a smooth one, the fit is reproducible.
SMOOTH_SHARPNESS = 1.0
RELU_SHARPNESS = 1e12


class Evidence(NamedTuple):
    """What the second stage reads of each pair of a user and an item."""

    priors: Array  # about the log-probability, by the network or what stands in for it
    repeats: Array
    affinities: Array

    @property
    def is_repeat(self) -> Any:
        """Whether the user has had a positive event with the item."""
        return self.repeats[:, 1] > 0


class Corrections(nn.Module):
    """Standardised inputs [..., F] and priors [...] → changes of the logit [..., MEMBERS]."""

    width: int = 24

    @nn.compact
    def __call__(self, inputs: jax.Array, priors: jax.Array, sharpness: Array) -> jax.Array:
        zeros = nn.initializers.zeros
        hidden = nn.Dense(MEMBERS * self.width, name="hidden")(inputs)
        hidden = hidden * nn.sigmoid(sharpness * hidden)
        output = self.param("output", zeros, (MEMBERS * self.width,))
        # As a product with a block-diagonal matrix, each member's sum is fast on a CPU.
        own = output[:, None] * jnp.eye(MEMBERS).repeat(self.width, 0)
        linear = nn.Dense(MEMBERS, kernel_init=zeros, name="linear")(inputs)
        return hidden @ own + linear + SHRINKAGE * (TYPICAL_LOGIT - priors[..., None])


class RankWeights(NamedTuple):
    params: Any
    scales: Array  # the affinities' usual sizes
    means: Array
    deviations: Array
    sharpness: Array  # of the activation

    def inputs(self, evidence: Evidence) -> jax.Array:
        priors, repeats, affinities = evidence
        parts = [priors[:, None], jnp.log1p(repeats), jnp.arcsinh(affinities / self.scales)]
        return (jnp.hstack(parts) - self.means) / self.deviations

    def corrections(self, evidence: Evidence) -> Any:
        with jax.default_matmul_precision("highest"):
            inputs = self.inputs(evidence)
            variables = {"params": self.params}
            return Corrections().apply(variables, inputs, evidence.priors, self.sharpness)
