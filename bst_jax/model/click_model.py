"""The whole model: embeddings, an encoder of the history and the target, and the MLP."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from bst_jax.batch import Batch
from bst_jax.model import baselines, embedding
from bst_jax.model.layers import MLP
from bst_jax.model.spec import ModelSpec
from bst_jax.model.transformer import Transformer

# An encoder maps (history_BLD, target_BD, mask_BL, train) to one vector an example.
ENCODERS = {
    "bst": Transformer,
    "wdl": baselines.TargetOnly,
    "wdl_seq": baselines.MeanPooling,
    "din": baselines.InterestPooling,
}


class Network(nn.Module):
    """From the tables' rows to logits."""

    spec: ModelSpec

    @nn.compact
    def __call__(self, rows: embedding.Lookups, batch: Batch, train: bool = False) -> jax.Array:
        spec = self.spec
        history_BLD, target_BD = (x.astype(spec.dtype) for x in embedding.tokens(spec, rows))
        encoder = ENCODERS[spec.name](spec, name="encoder")
        encoded_BF = encoder(history_BLD, target_BD, batch.mask, train)

        others = embedding.pooled(spec.other_tables, rows, batch)
        features_BF = jnp.concatenate([encoded_BF, *others], -1).astype(spec.dtype)
        mlp = MLP(spec.mlp_dims, spec.dropout_rate if spec.mlp_dropout else 0.0, name="mlp")
        wide = sum(weight_B1[:, 0] for weight_B1 in embedding.pooled(spec.wide_tables, rows, batch))
        return mlp(features_BF, train) + wide


class ClickModel(nn.Module):
    """From a batch to logits."""

    spec: ModelSpec

    @nn.compact
    def __call__(self, batch: Batch, train: bool = False) -> jax.Array:
        ids = embedding.table_ids(self.spec, batch)
        rows = embedding.Embeddings(self.spec.tables, name="tables")(ids)
        return Network(self.spec, name="network")(rows, batch, train)


def cross_entropy(logits_B: jax.Array, labels_B: jax.Array) -> jax.Array:
    return optax.sigmoid_binary_cross_entropy(logits_B, labels_B).mean()
