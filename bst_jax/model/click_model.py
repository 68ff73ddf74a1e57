"""The whole model: embeddings, an encoder of the history and the target, and the MLP."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from bst_jax.batch import Batch
from bst_jax.model import embedding
from bst_jax.model.additions import HistorySummary, ItemProduct
from bst_jax.model.encoders import encoder_class
from bst_jax.model.hashing import random_key
from bst_jax.model.layers import MLP
from bst_jax.model.spec import ModelSpec


class Network(nn.Module):
    """From the tables' rows to logits."""

    spec: ModelSpec

    @nn.compact
    def __call__(self, rows: embedding.Lookups, batch: Batch, train: bool = False) -> jax.Array:
        spec, length = self.spec, batch.mask.shape[1]
        rows = embedding.scaled(spec, rows)
        tokens_BTD = embedding.tokens(spec, rows, length).astype(spec.dtype)
        features = [self._encode(tokens_BTD, batch.mask, train)]
        features += embedding.pooled(spec.other_tables, rows, batch)
        # Terms that go straight to the logit.
        direct = embedding.pooled(spec.wide_tables, rows, batch)

        history_BLD, target_BD = embedding.history_and_target(tokens_BTD, length)
        if spec.summary_dim:
            features.append(HistorySummary(spec, name="summary")(history_BLD, target_BD, batch))
        if spec.product_scale:
            items = embedding.history_and_target(rows["item"], length)
            product_BF = ItemProduct(spec, name="product")(history_BLD, *items, batch.mask)
            features.append(product_BF)
            direct.append(product_BF)

        mlp = MLP(spec.mlp_dims, spec.dropout_rate if spec.mlp_dropout else 0.0, name="mlp")
        deep_B = mlp(jnp.concatenate(features, -1).astype(spec.dtype), train)
        return deep_B + sum(term_BF.sum(1) for term_BF in direct)

    @nn.nowrap
    def _encode(self, tokens_BTD: jax.Array, mask_BL: jax.Array, train: bool) -> jax.Array:
        spec, length = self.spec, mask_BL.shape[1]
        encoder = encoder_class(spec.name)(spec, name="encoder")
        mask_BT = jnp.pad(mask_BL, ((0, 0), (0, 1)), constant_values=True)
        if tokens_BTD.shape[1] == length + 1:
            return encoder(tokens_BTD, mask_BT, train)

        # Many targets share one history.
        history_LD, target_BD = jnp.split(tokens_BTD[0], [length])
        if (spec.name, spec.num_blocks, spec.readout) == ("bst", 1, "target"):
            return encoder.shared_history(history_LD, target_BD, mask_BT[0])
        count = len(target_BD)
        tokens_BTD = jnp.concatenate([jnp.tile(history_LD, (count, 1, 1)), target_BD[:, None]], 1)
        return encoder(tokens_BTD, jnp.tile(mask_BT, (count, 1)), train)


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
    return jax.eval_shape(lambda: ClickModel(spec).init(random_key(0), batch))["params"]


def last_attention(spec: ModelSpec, sown: Any) -> jax.Array:
    """BST's attention_BHT from the target, out of what `Network` has sown."""
    return sown["encoder"][f"block_{spec.num_blocks - 1}"]["attention"]["attention"][0]


def cross_entropy(logits_B: jax.Array, labels_B: jax.Array) -> jax.Array:
    return optax.sigmoid_binary_cross_entropy(logits_B, labels_B).mean()
