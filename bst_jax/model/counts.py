"""This module turns live counts into inputs of the MLP.

*Live counts* say what was known of an item and of a user just before a row, such as the item's
clicks so far. An *impression* is one showing of an item, clicked or not. *Behaviour* is events that
only enter histories, and are never scored.

The counts are whole numbers of any size, whose columns core/count_columns.py names. An MLP needs
inputs of a size near 1, so these modules take logarithms and ratios. They have no parameters. Each
takes one field of the batch, and its output joins the MLP's input (see additions.py).
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from bst_jax.core.batch import ITEM_COUNTS, USER_COUNTS, WHOLE_SHARE, WINDOWS
from bst_jax.core.count_columns import ItemCountColumns, UserCountColumn, user_count_table


class ItemCountInputs(nn.Module):
    """This turns an item's raw counts into MLP inputs: log counts, smoothed click odds and ages.

    Most inputs come once for each of W *windows*: all of the item's impressions, its latest 1, its
    latest 4, and so on. These are not the timeline model's windows of events.
    """

    field = ITEM_COUNTS

    def __call__(self, counts_BF: jax.Array) -> jax.Array:
        counts = ItemCountColumns.split(counts_BF.astype(jnp.float32))
        clicks_BW = counts.clicks
        window_sizes_W = np.array([np.inf, *WINDOWS], np.float32)
        impressions_BW = jnp.minimum(counts.impressions, window_sizes_W)
        log_odds_BW = jnp.log((clicks_BW + 0.5) / (impressions_BW - clicks_BW + 2))

        # A click in a short list says less than one in a long list. So the clicks are also
        # compared with those expected from the item's share of each list that showed it. With a
        # share of 1/10 in each of 50 lists, 5 clicks are expected.
        shares_BW = counts.mean_shares / WHOLE_SHARE
        log_lifts_BW = jnp.log((clicks_BW + 1) / (impressions_BW * shares_BW + 1))
        log_list_lengths_BW = -jnp.log(jnp.where(shares_BW > 0, shares_BW, 1))

        ages_BF = jnp.concatenate([counts.window_ages, counts.click_ages], axis=1)
        inputs = [
            _log_count(counts.impressions),
            _log_count(clicks_BW),
            log_odds_BW / 2 + 0.5,
            log_lifts_BW,
            log_list_lengths_BW / 2,
            _log_age(ages_BF),
            _has_event(ages_BF),
        ]
        return jnp.concatenate(inputs, axis=1)


class UserCountInputs(nn.Module):
    """This turns a user's raw counts into MLP inputs: their activity overall and with this item.

    Each input comes once for each of the K kinds of event: impressions, clicks and behaviour.
    """

    field = USER_COUNTS

    def __call__(self, counts_BF: jax.Array) -> jax.Array:
        table = user_count_table(counts_BF.astype(jnp.float32))
        latest_age_BK = table[..., UserCountColumn.LATEST_AGE]
        item_age_BK = table[..., UserCountColumn.AGE_WITH_ITEM]
        events_back_BK = table[..., UserCountColumn.EVENTS_SINCE_ITEM]
        item_recency_BK = jnp.where(events_back_BK > 0, 1 / jnp.maximum(events_back_BK, 1), 0)
        inputs = [
            _log_count(table[..., UserCountColumn.EVENTS]),
            _log_age(latest_age_BK),
            _has_event(latest_age_BK),
            jnp.log1p(table[..., UserCountColumn.EVENTS_WITH_ITEM]),
            _log_age(item_age_BK),
            _has_event(item_age_BK),
            _log_count(events_back_BK),
            item_recency_BK,
        ]
        return jnp.concatenate(inputs, axis=1)


def _log_count(counts: jax.Array) -> jax.Array:
    """Returns log(1 + count) / 3, which is about 1 at a count of 20."""
    return jnp.log1p(counts) / 3


def _log_age(ages: jax.Array) -> jax.Array:
    """Returns the logarithm of ages in seconds, shifted to be about 0 at one hour.

    An age of 0 means that there is no event, and gives 0.
    """
    return jnp.where(ages > 0, jnp.log(jnp.maximum(ages, 1)) / 3 - 2.7, 0)


def _has_event(ages: jax.Array) -> jax.Array:
    """Returns 0.5 where an age belongs to an event, and 0 where there is none."""
    return jnp.minimum(ages, 1) / 2
