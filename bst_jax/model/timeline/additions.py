"""This module has the timeline model's forms of two additions: the matches and the item product.

An *addition* is a module whose output joins the MLP's input. model/additions.py has BST's forms.
The ones here take a `Timeline`: W windows, each a run of P events with Q candidates (targets) that
are scored against them. One matrix product serves all the candidates of a window. An event's
*action* is what the user did, such as a click or a skip.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

from bst_jax.model.fast.gradients import matmul
from bst_jax.model.layers import append_ones
from bst_jax.model.timeline.block import BIAS_GAIN
from bst_jax.model.timeline.inputs import Timeline


class TimelineMatches(nn.Module):
    """This says how often, and with which actions, the user met the candidate's item or category.

    For a group of m events, it gives

        scale · Σ action / (m + 1)  ⊕  log(1 + m) / 3

    The first group is the whole history. Then comes a group for each id of the candidate: the
    events with the same item, the events with the same category, and so on.
    """

    scale: float

    def __call__(self, timeline: Timeline) -> jax.Array:
        visible_WQP = timeline.relations.visible
        groups = [visible_WQP]
        groups += [visible_WQP & same_WQP for same_WQP in timeline.relations.same]
        actions_WPF = append_ones(timeline.actions_WPA)  # The ones count the group's events.
        columns = []
        for is_member_WQP in groups:
            sums_WQF = matmul(is_member_WQP.astype(actions_WPF.dtype), actions_WPF, large_left=True)
            totals_WQ1 = 1 + sums_WQF[..., -1:]
            columns.append(self.scale * sums_WQF[..., :-1] / totals_WQ1)
            columns.append(jnp.log(totals_WQ1) / 3)
        return jax.lax.collapse(jnp.concatenate(columns, axis=-1), 0, 2)


class TimelineProduct(nn.Module):
    """This multiplies the candidate's item embedding with a weighted sum of the history's.

    Over the visible events s, for the candidate t, and element by element, it gives

        scale · (Σ r (1 + W action(s)) item(s)) · item(t) / √(1 + Σ r)

    It is `ItemProduct` with a weight r for each event. r is a power law, with learned exponents,
    in how many events and how many seconds back the event lies.
    """

    scale: float

    adds_to_logit = True

    @nn.compact
    def __call__(self, timeline: Timeline) -> jax.Array:
        item_dim = timeline.item_dim
        dtype = timeline.events_WPF.dtype
        zeros = nn.initializers.zeros

        items_WPF = timeline.events_WPF[..., :item_dim]
        if timeline.has_actions:
            gain = nn.Dense(item_dim, use_bias=False, kernel_init=zeros, dtype=dtype, name="action")
            items_WPF *= 1 + BIAS_GAIN * gain(timeline.actions_WPA)

        # The distances are logarithms, so exp(−power · distance) is a power law.
        decay = jnp.zeros(())
        for index, distance_WQP in enumerate(timeline.relations.distances):
            decay += self.param(f"power_{index}", zeros, (), jnp.float32) * distance_WQP
        weights_WQP = jnp.exp(jnp.where(timeline.relations.visible, -decay, -jnp.inf)).astype(dtype)

        # The last column of the sums is Σ r.
        sums_WQF = matmul(weights_WQP, append_ones(items_WPF), large_left=True)
        taste_WQF = sums_WQF[..., :-1] * jax.lax.rsqrt(1 + sums_WQF[..., -1:])
        candidate_items_WQF = timeline.candidates_WQF[..., :item_dim]
        return jax.lax.collapse(self.scale * taste_WQF * candidate_items_WQF, 0, 2)
