"""The matches and the item product, as matrix products over a whole window."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from bst_jax.model.timeline.attention import with_ones
from bst_jax.model.timeline.block import BIAS_GAIN
from bst_jax.model.timeline.inputs import Timeline


class TimelineMatches(nn.Module):
    """scale · Σ action / (m + 1) ⊕ log(1 + m) / 3, over all m events, and those sharing each id."""

    scale: float

    def __call__(self, line: Timeline) -> jax.Array:
        visible, actions = line.relations.visible, line.actions_WPA
        counted_WPF = with_ones(actions)
        columns = []
        for picked in (visible, *(visible & same for same in line.relations.same)):
            sums_WQF = picked.astype(actions.dtype) @ counted_WPF
            totals = 1 + sums_WQF[..., -1:]
            columns += [self.scale * sums_WQF[..., :-1] / totals, jnp.log(totals) / 3]
        return jax.lax.collapse(jnp.concatenate(columns, -1), 0, 2)


class TimelineProduct(nn.Module):
    """scale · (Σ r (1 + W action(s)) item(s)) · item(t) / √(1 + Σ r), element by element.

    It is `ItemProduct` with a weight r that falls, by learned powers, with an event's distances.
    """

    scale: float

    adds_to_logit = True

    @nn.compact
    def __call__(self, line: Timeline) -> jax.Array:
        pairs, width, zeros = line.relations, line.item_dim, nn.initializers.zeros
        items, dtype = line.events_WPF[..., :width], line.events_WPF.dtype
        if line.actions_WPA.shape[2]:
            gain = nn.Dense(width, use_bias=False, kernel_init=zeros, dtype=dtype, name="action")
            items *= 1 + BIAS_GAIN * gain(line.actions_WPA)
        decay = jnp.zeros(())
        for number, distance in enumerate(pairs.distances):
            decay += self.param(f"power_{number}", zeros, (), jnp.float32) * distance
        weights_WQP = jnp.exp(jnp.where(pairs.visible, -decay, -jnp.inf)).astype(dtype)
        sums = weights_WQP @ with_ones(items)
        taste_WQF = sums[..., :-1] * jax.lax.rsqrt(1 + sums[..., -1:])
        return jax.lax.collapse(self.scale * taste_WQF * line.candidates_WQF[..., :width], 0, 2)
