"""This module builds the whole click model around an encoder, such as BST's.

The paper's own steps are in bst.py, and `ClickNetwork` calls them in order: `make_tokens`, the
encoder, and `click_logits`. What it adds to them is optional:

- *Additions* are further inputs of the MLP (additions.py, counts.py and quantiles.py).
- Wide & Deep's linear part is added to the logit.
- A model that is trained to compare the rows of a *request* (the items that a user was shown
  together) has two more parameters.
- A position discount accounts for where an item was shown (position_bias.py).
"""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from bst_jax.core.batch import LABEL, Batch, LengthGroup
from bst_jax.core.errors import UserError
from bst_jax.model import bst
from bst_jax.model.additions import pair_with_target
from bst_jax.model.base import Model, Network, unbound
from bst_jax.model.embedding import (
    Lookups,
    pool_features,
    pool_token_lists,
    split_history_and_target,
    token_embeddings,
)
from bst_jax.model.fast.attention import tokens_sharing_history
from bst_jax.model.fast.length_groups import join_encoded, unflatten_groups
from bst_jax.model.fast.target_only import is_tested_file
from bst_jax.model.interfaces import Encoded, Outputs, Tokens, Traits
from bst_jax.model.layers import for_each_target

LEVEL = "level"  # The parameter that calibration adds to the main logit. Training leaves it alone.
SHARPNESS_GAIN = 8.0  # Scaling the sharpness's parameter raises its effective learning rate.

# These are the names of the network's parts, which are their keys in checkpoints.
_ENCODER = "encoder"
_HEAD = "mlp"
_DISCOUNT = "position_discount"


class ClickModel(Model):
    """A `ClickModel` gives each row of a batch a logit for each label.

    Its first two fields are `tables` and `encoder`, which is called as `encoder(tokens, train)`.
    """

    head: nn.Module  # called as head(x_BF, train); returns logits by label
    additions: tuple[tuple[str, nn.Module], ...] = ()  # further inputs of the head, with names
    dtype: str = "float32"  # of the computation in training; scoring and parameters use float32
    matmul_precision: str = ""  # in training, if not JAX's default; scoring uses the highest
    compares_requests: bool = False  # whether training adds a softmax over each request
    discount: nn.Module | None = None  # gives the terms that the targets' positions add to logits

    @property
    def labels(self) -> tuple[str, ...]:
        return _head_labels(self.head)

    @property
    def ignores_padding(self) -> bool:
        encoder = self.encoder
        if type(encoder) is bst.BST:
            # An edit of bst.py, or a custom block, might read a token's index from the left.
            is_papers = encoder.block is None and is_tested_file(bst.__name__)
            return is_papers and encoder.readout != "flatten"
        return Traits.of(encoder).ignores_padding

    @nn.nowrap
    def network(self, fast_gradients: bool = True) -> "ClickNetwork":
        return ClickNetwork(**self.network_fields(fast_gradients))

    @nn.nowrap
    def network_fields(self, fast_gradients: bool) -> dict[str, Any]:
        """Returns the keyword arguments of this model's `ClickNetwork`."""
        parts = {_ENCODER: self.encoder, _HEAD: self.head, **dict(self.additions)}
        if self.discount is not None:
            parts[_DISCOUNT] = self.discount
        return {
            "tables": self.tables,
            "dtype": self.dtype,
            "matmul_precision": self.matmul_precision,
            "fast_gradients": fast_gradients,
            "parts": {name: unbound(part) for name, part in parts.items()},
            "compares_requests": self.compares_requests,
            "name": "network",
        }


class ClickNetwork(Network):
    """This is a `ClickModel` without its tables. It maps looked-up embeddings to logits."""

    parts: dict[str, nn.Module]  # the encoder, the head, the additions and any discount, by name
    compares_requests: bool

    @nn.nowrap
    def compute_outputs(
        self,
        embeddings: Lookups,
        batch: Batch,
        dtype: str,
        train: bool,
        length_groups: Sequence[LengthGroup],
    ) -> Outputs:
        additions = self._named_parts()
        encoder = additions.pop(_ENCODER)
        head = additions.pop(_HEAD)
        discount = additions.pop(_DISCOUNT, None)

        embeddings, token_batch = pool_token_lists(self.tables, embeddings, batch)
        tokens = {table.name: embeddings[table.name] for table in self.tables.token}
        by_group = [
            self.encode(encoder, group_tokens, group_batch, dtype, train)
            for group_tokens, group_batch in unflatten_groups(tokens, token_batch, length_groups)
        ]
        encoded = join_encoded([result for result, _ in by_group])

        mlp_inputs = {_ENCODER: encoded.features_BF}
        mlp_inputs |= pool_features(self.tables.other, embeddings, batch)
        linear_terms = list(pool_features(self.tables.wide, embeddings, batch).values())
        for name, addition in additions.items():
            if field := getattr(addition, "field", None):
                mlp_inputs[name] = addition(batch.target[field])
            else:
                mlp_inputs[name] = jnp.concatenate([addition(history) for _, history in by_group])
            if getattr(addition, "adds_to_logit", False):
                linear_terms.append(mlp_inputs[name])

        deep_logits = bst.click_logits(head, list(mlp_inputs.values()), dtype, train)
        linear_B = sum(term_BF.sum(1) for term_BF in linear_terms)
        logits = {label: deep_B + linear_B for label, deep_B in deep_logits.items()}

        outputs = Outputs(logits, encoded, mlp_inputs)
        main_label = _head_labels(head)[0]
        if self.compares_requests:
            outputs = self._add_level_and_sharpness(outputs, main_label)
        if discount is not None:
            outputs = _add_position_terms(outputs, discount, batch, main_label)
        return outputs

    @nn.nowrap
    def encode(
        self, encoder: Any, embeddings: Lookups, batch: Batch, dtype: str, train: bool
    ) -> tuple[Encoded, Any]:
        """Returns the encoder's result, and the input of the additions that read the history."""
        history_length = batch.mask.shape[1]
        token_parts = token_embeddings(self.tables, embeddings, history_length)
        tokens_BTD = bst.make_tokens(token_parts).astype(dtype)
        encoded = _call_encoder(encoder, tokens_BTD, batch, train)
        by_field = {table.field: embeddings[table.name] for table in self.tables.token}
        return encoded, pair_with_target(tokens_BTD, by_field, batch)

    @nn.nowrap
    def _named_parts(self) -> dict[str, nn.Module]:
        """Returns the parts as submodules, each of which has its key as its name."""
        for table in self.tables.other:
            if table.name in self.parts:
                raise UserError(f"A part of the model is named {table.name!r}. Rename that field.")
        return {name: part.copy(name=name) for name, part in self.parts.items()}

    @nn.nowrap
    def _add_level_and_sharpness(self, outputs: Outputs, main_label: str) -> Outputs:
        """Adds the two parameters of a model that is trained with a softmax over each request.

        The *sharpness* multiplies the logits inside that softmax. A request's rows compete for
        the click, so the softmax wants larger differences between logits than the click
        probabilities do. With one scale for both, it would make the probabilities overconfident.
        The *level* is a constant that is added to the main logit, and calibration sets it.
        """
        exponent = self.param("sharpness", nn.initializers.zeros, (), jnp.float32)
        level = self.param(LEVEL, nn.initializers.zeros, (), jnp.float32)
        logits = dict(outputs.logits)
        logits[main_label] += jax.lax.stop_gradient(level)
        return outputs._replace(logits=logits, sharpness=jnp.exp(SHARPNESS_GAIN * exponent))


def _head_labels(head: nn.Module) -> tuple[str, ...]:
    return getattr(head, "labels", (LABEL,))


def _add_position_terms(outputs: Outputs, discount: Any, batch: Batch, main_label: str) -> Outputs:
    """Lowers the logits of targets that were shown where users look less."""
    logits = dict(outputs.logits)
    labels = [label for label in logits if label not in discount.exempt_labels]
    appeal_BN = jnp.stack([logits[label] for label in labels], axis=1)
    terms = dict(zip(labels, discount(appeal_BN, batch).T, strict=True))
    for label in labels:
        logits[label] += terms[label]
    return outputs._replace(logits=logits, position_terms=terms[main_label])


def _call_encoder(encoder: Any, values_RTD: jax.Array, batch: Batch, train: bool) -> Encoded:
    """Calls an encoder on the tokens of a batch, and checks what it returns.

    Each row of `values_RTD` holds a history, and then all the targets that share it.
    """
    histories, length = batch.mask.shape
    mask_RT = jnp.pad(batch.mask, ((0, 0), (0, 1)), constant_values=True)
    if values_RTD.shape[1] == length + 1:
        tokens = Tokens(values_RTD, mask_RT, _token_codes(batch))
    else:
        history_RLD, target_BD = split_history_and_target(values_RTD, length)
        if histories == 1 and not train and Traits.of(encoder).can_share_history:
            return Encoded(encoder.shared_history(history_RLD[0], target_BD, mask_RT[0]))
        mask_BT = for_each_target(mask_RT, target_BD.shape[0])
        tokens = tokens_sharing_history(history_RLD, target_BD, mask_BT, _token_codes(batch))

    result = encoder(tokens, train)
    encoded = result if isinstance(result, Encoded) else Encoded(result)
    shape = getattr(encoded.features_BF, "shape", None)
    if shape is None or len(shape) != 2 or shape[0] != tokens.mask_BT.shape[0]:
        raise UserError(
            f"{type(encoder).__name__} returned {shape or type(result).__name__} for tokens of "
            f"shape {tokens.values_BTD.shape}. An encoder returns a [B, F] array, or Encoded of "
            "one."
        )
    return encoded


def _token_codes(batch: Batch) -> dict[str, jax.Array]:
    """Returns the codes [B, T] of each field: the history's, and then the target's."""
    codes = {}
    for field, history_codes in batch.history.items():
        target_B1 = batch.target[field]
        history_BL = for_each_target(history_codes, target_B1.shape[0])
        codes[field] = jnp.hstack([history_BL, target_B1])
    return codes
