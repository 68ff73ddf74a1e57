"""The timeline's blocks, read from a user's latest event."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from bst_jax.model.interfaces import Encoded
from bst_jax.model.layers import Dropout
from bst_jax.model.own_parts import call_head
from bst_jax.model.timeline.encoder import TimelineEncoder, attention_of, recency
from bst_jax.model.timeline.inputs import Timeline


class NextItemEncoder(TimelineEncoder):
    """Timeline → a state [W·Q, D] for each past. Its candidates are the pasts' latest events."""

    mlp_dims: tuple[int, ...] = (128,)
    logit_scale: float = 12.0
    head: nn.Module | None = None  # of the user's own, in place of the MLP

    config_keys = (*TimelineEncoder.config_keys, "mlp_dims", "logit_scale")  # type: ignore[assignment]
    family = "next_item"

    @nn.compact
    def __call__(self, line: Timeline, train: bool = False) -> Encoded:
        dtype, dropout = line.events_WPF.dtype, Dropout(self.dropout_rate)
        blocks = self._blocks(line)
        events_WPD, x_WQD = (
            dropout(x / self.encoder_scale, train) for x in (line.events_WPF, line.candidates_WQF)
        )
        memories = self._memories(blocks, events_WPD, line, train)
        for block, memory in zip(blocks, memories, strict=True):
            read = block(x_WQD, memory, line.relations, train)
            x_WQD = read.output_WQD
        x_BD, count_B1 = (jax.lax.collapse(x, 0, 2) for x in (x_WQD, recency(line)[..., :1]))
        hidden = jnp.concatenate([nn.RMSNorm(dtype=dtype, name="norm")(x_BD), count_B1], 1)
        change = self._mlp(hidden) if self.head is None else call_head(self.head, hidden, train)
        return Encoded(x_BD + dropout(change, train), None if train else attention_of(read, line))

    @nn.nowrap
    def _mlp(self, x_BF: jax.Array) -> jax.Array:
        for layer, width in enumerate(self.mlp_dims):
            x_BF = nn.silu(nn.Dense(width, dtype=x_BF.dtype, name=f"hidden_{layer}")(x_BF))
        return nn.Dense(self.hidden_dim, dtype=x_BF.dtype, name="output")(x_BF)
