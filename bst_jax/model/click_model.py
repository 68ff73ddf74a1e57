"""The whole model: embeddings, an encoder of the history and the target, and the MLP."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from bst_jax.core.batch import LABEL, Batch
from bst_jax.core.errors import UserError
from bst_jax.model import embedding
from bst_jax.model.additions import pair_up
from bst_jax.model.embedding import InputTables, Lookups
from bst_jax.model.interfaces import Encoded, Outputs, Tokens, Traits
from bst_jax.model.precision import products_in

LEVEL = "level"  # The parameter that calibration adds to the main logit. Training leaves it alone.
SHARPNESS_GAIN = 8.0  # Multiplies its parameter, which has far to go.


class ClickModel(nn.Module):
    """Batch → Outputs. Its parameters are {"tables": ..., "network": ...}."""

    tables: InputTables
    encoder: nn.Module  # called as encoder(tokens, train)
    head: nn.Module  # called as head(x_BF, train); returns logits by label
    additions: tuple[tuple[str, nn.Module], ...] = ()  # further inputs of the head, with names
    dtype: str = "float32"  # of the computation in training; scoring and parameters use float32
    matmul_precision: str = ""  # in training, if not JAX's default; scoring uses the highest
    compares_requests: bool = False  # whether training adds a softmax over each request
    discount: nn.Module | None = None  # gives the terms that the targets' positions add to logits

    @nn.compact
    def __call__(self, batch: Batch, train: bool = False) -> Outputs:
        rows = embedding.Embeddings(self.tables.all, name="tables")(self.tables.ids(batch))
        return self.network()(rows, batch, train)

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of the logits, the main one first."""
        return getattr(self.head, "labels", (LABEL,))

    @nn.nowrap
    def stacked_logits(self, outputs: Any) -> jax.Array:
        return jnp.stack([outputs.logits[label] for label in self.labels], 1)

    @nn.nowrap
    def initial_params(self, key: jax.Array, batch: Batch) -> Any:
        """The parameters for training, with those of any layer that only training calls."""
        variables = self.init({"params": key, "dropout": key}, batch, train=True)
        if others := sorted(set(variables) - {"params"}):
            raise UserError(
                f"The model keeps the Flax collection {others[0]!r}, but only parameters are "
                "saved. Use layers without state, such as nn.LayerNorm for nn.BatchNorm."
            )
        return variables["params"]

    @nn.nowrap
    def network(self) -> "Network":
        """All but the tables, so that training can take gradients for the looked-up rows alone."""
        options = (self.dtype, self.matmul_precision, self.compares_requests)
        return Network(self.tables, self._parts(), *options, name="network")

    @nn.nowrap
    def _parts(self) -> dict[str, nn.Module]:
        parts = {"encoder": self.encoder, "mlp": self.head, **dict(self.additions)}
        if self.discount is not None:
            parts["position_discount"] = self.discount
        return {name: part.copy(parent=None, name=None) for name, part in parts.items()}


class Network(nn.Module):
    """From the looked-up embeddings to logits."""

    tables: InputTables
    parts: dict[str, nn.Module]  # "encoder", "mlp", the additions and perhaps "position_discount"
    dtype: str
    matmul_precision: str
    compares_requests: bool

    @nn.compact
    def __call__(self, rows: Lookups, batch: Batch, train: bool = False) -> Outputs:
        # With less than full float32, a score would depend on the shape of its batch.
        with products_in(self.matmul_precision if train else "highest"):
            rows = {table.name: rows[table.name] * table.scale for table in self.tables.all}
            return self._outputs(*embedding.with_vectors_projected(self.tables, rows, batch), train)

    @nn.nowrap
    def _outputs(self, rows: Lookups, batch: Batch, train: bool) -> Outputs:
        tables, dtype = self.tables, self.dtype if train else "float32"
        # A copy takes the part's own name, which is its key in checkpoints.
        parts = {name: part.copy(name=name) for name, part in self.parts.items()}
        if taken := [table.name for table in tables.other if table.name in parts]:
            raise UserError(f"A part of the model is named {taken[0]!r}. Rename that field.")
        encoder, head = parts.pop("encoder"), parts.pop("mlp")
        discount = parts.pop("position_discount", None)
        rows, single = embedding.with_lists_pooled(tables, rows, batch)
        encoded, for_additions = self._encode(encoder, rows, single, dtype, train)

        others = embedding.pooled(tables.other, rows, batch)
        inputs = {"encoder": encoded.features_BF}
        inputs |= {table.name: x for table, x in zip(tables.other, others, strict=True)}
        linear_terms = embedding.pooled(tables.wide, rows, batch)
        for name, addition in parts.items():
            field = getattr(addition, "field", None)
            inputs[name] = addition(batch.target[field] if field else for_additions)
            if getattr(addition, "adds_to_logit", False):
                linear_terms.append(inputs[name])

        deep = head(jnp.concatenate([*inputs.values()], -1).astype(dtype), train)
        linear_B = sum(term_BF.sum(1) for term_BF in linear_terms)
        logits = {label: deep_B + linear_B for label, deep_B in deep.items()}
        main = getattr(head, "labels", (LABEL,))[0]
        outputs = Outputs(logits, encoded, inputs)
        if self.compares_requests:
            # A request's rows compete, so they differ more surely than their chances of a click
            # do. With one scale for both, the softmax would make the scores overconfident.
            exponent = self.param("sharpness", nn.initializers.zeros, (), jnp.float32)
            level = self.param(LEVEL, nn.initializers.zeros, (), jnp.float32)
            logits[main] += jax.lax.stop_gradient(level)
            outputs = outputs._replace(sharpness=jnp.exp(SHARPNESS_GAIN * exponent))
        if discount is None:
            return outputs
        labels = [label for label in logits if label not in discount.exempt_labels]
        terms_BN = discount(jnp.stack([logits[label] for label in labels], 1), batch)
        terms = dict(zip(labels, terms_BN.T, strict=True))
        discounted = logits | {label: logits[label] + terms[label] for label in labels}
        return outputs._replace(logits=discounted, position_terms=terms[main])

    @nn.nowrap
    def _encode(
        self, encoder: Any, rows: Lookups, batch: Batch, dtype: str, train: bool
    ) -> tuple[Encoded, Any]:
        """The encoder's result, and what the additions take."""
        tokens_BTD = embedding.token_values(self.tables, rows, batch.mask.shape[1]).astype(dtype)
        parts = {table.field: rows[table.name] for table in self.tables.token}
        return _encode(encoder, tokens_BTD, batch, train), pair_up(tokens_BTD, parts, batch)


def _encode(encoder: Any, tokens_BTD: jax.Array, batch: Batch, train: bool) -> Encoded:
    """A shared history comes as one row of tokens: the history, and then every target."""
    mask_BT = jnp.pad(batch.mask, ((0, 0), (0, 1)), constant_values=True)
    history = batch.history
    if tokens_BTD.shape[1] != mask_BT.shape[1]:
        history_1LD, target_BD = embedding.history_and_target(tokens_BTD, batch.mask.shape[1])
        if not train and Traits.of(encoder).can_share_history:
            return Encoded(encoder.shared_history(history_1LD[0], target_BD, mask_BT[0]))
        history_BLD, history, mask_BT = jax.tree.map(
            lambda row: jnp.repeat(row, len(target_BD), 0), (history_1LD, history, mask_BT)
        )
        tokens_BTD = jnp.concatenate([history_BLD, target_BD[:, None]], 1)
    codes = {field: jnp.hstack([past, batch.target[field]]) for field, past in history.items()}
    result = encoder(Tokens(tokens_BTD, mask_BT, codes), train)
    encoded = result if isinstance(result, Encoded) else Encoded(result)
    shape = getattr(encoded.features_BF, "shape", None)
    if shape is None or len(shape) != 2 or shape[0] != mask_BT.shape[0]:
        raise UserError(
            f"{type(encoder).__name__} returned {shape or type(result).__name__} for tokens of "
            f"shape {tokens_BTD.shape}. An encoder returns a [B, F] array, or Encoded of one."
        )
    return encoded
