"""The whole model: embeddings, an encoder of the history and the target, and the MLP."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from bst_jax.batch import Batch
from bst_jax.model import embedding
from bst_jax.model.additions import additions
from bst_jax.model.encoders import encoder_class
from bst_jax.model.layers import MLP
from bst_jax.model.shared_history import encode_targets
from bst_jax.model.spec import ModelSpec


class Network(nn.Module):
    """From the tables' rows to logits."""

    spec: ModelSpec

    @nn.compact
    def __call__(self, rows: embedding.Lookups, batch: Batch, train: bool = False) -> jax.Array:
        spec = self.spec
        rows = embedding.scaled(spec, rows)
        tokens_BTD = embedding.tokens(spec, rows, batch.mask.shape[1]).astype(spec.dtype)
        mask_BT = jnp.pad(batch.mask, ((0, 0), (0, 1)), constant_values=True)

        encoder = encoder_class(spec.name)(spec, name="encoder")
        if tokens_BTD.shape[1] == mask_BT.shape[1]:
            encoded_BF = encoder(tokens_BTD, mask_BT, train)
        else:
            encoded_BF = encode_targets(encoder, tokens_BTD[0], mask_BT[0])
        others = embedding.pooled(spec.other_tables, rows, batch)
        added, added_to_logit = additions(spec, rows, tokens_BTD, batch)
        names = [table.name for table in spec.other_tables]
        inputs = {"encoder": encoded_BF} | dict(zip(names, others, strict=True)) | added
        self.sow("intermediates", "mlp_inputs", inputs)

        mlp = MLP(spec.mlp_dims, spec.dropout_rate if spec.mlp_dropout else 0.0, name="mlp")
        deep_B = mlp(jnp.concatenate([*inputs.values()], -1).astype(spec.dtype), train)
        wide = embedding.pooled(spec.wide_tables, rows, batch)
        return deep_B + sum(term_BF.sum(1) for term_BF in (*wide, *added_to_logit))


class ClickModel(nn.Module):
    """From a batch to logits."""

    spec: ModelSpec

    @nn.compact
    def __call__(self, batch: Batch, train: bool = False) -> jax.Array:
        ids = embedding.table_ids(self.spec, batch)
        rows = embedding.Embeddings(self.spec.tables, name="tables")(ids)
        return Network(self.spec, name="network")(rows, batch, train)


def fields_read(spec: ModelSpec, batch: Batch) -> Batch:
    history = {table.field: batch.history[table.field] for table in spec.token_tables}
    return Batch(history, {t.field: batch.target[t.field] for t in spec.tables}, batch.mask)


def parameter_shapes(spec: ModelSpec, batch: Batch) -> Any:
    return jax.eval_shape(lambda: ClickModel(spec).init(jax.random.key(0), batch))["params"]


def last_attention(spec: ModelSpec, sown: Any) -> jax.Array:
    """BST's attention_BHT from the target, out of what `Network` has sown."""
    return sown["encoder"][f"block_{spec.num_blocks - 1}"]["attention"]["attention"][0]


def cross_entropy(logits_B: jax.Array, labels_B: jax.Array) -> jax.Array:
    return optax.sigmoid_binary_cross_entropy(logits_B, labels_B).mean()
