"""Multi-head self-attention, for all tokens or for the target alone."""

import flax.linen as nn
import jax
import jax.numpy as jnp


class SelfAttention(nn.Module):
    """MultiHead(S) = Concat(head_1, ..., head_H) W_O, where head = softmax(QKᵀ/√E) V."""

    width: int
    num_heads: int

    def setup(self) -> None:
        shape = (self.width, self.width)
        self.weights = [
            self.param(name, nn.initializers.lecun_normal(), shape)
            for name in ("query", "key", "value", "output")
        ]

    def __call__(self, tokens_BTD: jax.Array, mask_BT: jax.Array) -> jax.Array:
        w_query, w_key, w_value, w_output = self._heads(tokens_BTD.dtype)
        query = jnp.einsum("btd,dhe->bthe", tokens_BTD, w_query)
        key = jnp.einsum("btd,dhe->bthe", tokens_BTD, w_key)
        value = jnp.einsum("btd,dhe->bthe", tokens_BTD, w_value)
        scores_BHQT = jnp.einsum("bqhe,bthe->bhqt", query, key)
        attention = _softmax(scores_BHQT, mask_BT[:, None, None])
        heads = jnp.einsum("bhqt,bthe->bqhe", attention, value)
        return jnp.einsum("bqhe,hed->bqd", heads, w_output)

    def target_only(
        self, history_BLD: jax.Array, target_BD: jax.Array, mask_BL: jax.Array
    ) -> jax.Array:
        """The target's row of `__call__`, without forming K or V.

        q·(s W_K) = (q W_Kᵀ)·s and Σ a (s W_V) = (Σ a s) W_V, so one query can attend over the raw
        tokens. A history of one row serves every target.
        """
        w_query, w_key, w_value, w_output = self._heads(target_BD.dtype)
        query = jnp.einsum("bd,dhe->bhe", target_BD, w_query)
        probe_BHD = jnp.einsum("bhe,dhe->bhd", query, w_key)
        past_BHL = jnp.einsum("bhd,bld->bhl", probe_BHD, history_BLD)
        own_BH1 = (probe_BHD * target_BD[:, None]).sum(-1, keepdims=True)
        scores_BHT = jnp.concatenate([past_BHL, own_BH1], -1)
        attention = _softmax(scores_BHT, with_target(mask_BL)[:, None])
        mixed_BHD = jnp.einsum("bhl,bld->bhd", attention[..., :-1], history_BLD)
        mixed_BHD += attention[..., -1:] * target_BD[:, None]
        heads = jnp.einsum("bhd,dhe->bhe", mixed_BHD, w_value)
        return jnp.einsum("bhe,hed->bd", heads, w_output)

    def _heads(self, dtype: jnp.dtype) -> list[jax.Array]:
        """W_Q/√E, W_K and W_V as [D, H, E], and W_O as [H, E, D]."""
        head_dim = self.width // self.num_heads
        query, key, value, output = self.weights
        split = [w.reshape(self.width, -1, head_dim) for w in (query / head_dim**0.5, key, value)]
        return [w.astype(dtype) for w in (*split, output.reshape(-1, head_dim, self.width))]


def with_target(mask_BL: jax.Array) -> jax.Array:
    return jnp.pad(mask_BL, ((0, 0), (0, 1)), constant_values=True)


def _softmax(scores: jax.Array, mask: jax.Array) -> jax.Array:
    # The target is never masked, so no row is all −∞.
    masked = jnp.where(mask, scores.astype(jnp.float32), -jnp.inf)
    return jax.nn.softmax(masked).astype(scores.dtype)
