"""What the parts of a model take and return, and what an encoder can declare."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import jax


class Tokens(NamedTuple):
    """A batch of embedded histories, oldest event first, each followed by its target."""

    values_BTD: jax.Array
    mask_BT: jax.Array  # False at padding, which lies on the left. The target is never masked.
    codes_BT: Mapping[str, jax.Array] = {}  # what was embedded, by field, such as "item" or "gap"


class Encoded(NamedTuple):
    """An encoder's result. One that has nothing but `features_BF` may return that array alone."""

    features_BF: jax.Array
    attention_BHT: jax.Array | None = None  # from the target; each head's weights sum to 1
    losses: Mapping[str, jax.Array] = {}  # scalars that training adds to the loss, and logs
    metrics: Mapping[str, jax.Array] = {}  # scalars that training only logs


class Relations(NamedTuple):
    """Between a block's Q queries and the P events that they read. Each array is [B, Q, P]."""

    visible: jax.Array
    distances: list[jax.Array]  # log(events back) / 2, and log(1 + seconds) / 4 with a clock
    same: list[jax.Array]  # whether the two share each of a token's ids


class Vectors(NamedTuple):
    """Of the next-item model. A query's product with an item that is new to it is their logit."""

    queries_BF: jax.Array  # one for each past
    targets_BF: jax.Array  # one for each logit
    shared_SF: jax.Array  # in training, the items that all the pasts share


class Outputs(NamedTuple):
    logits: Mapping[str, jax.Array]  # [B] for each label, by its name
    encoded: Encoded
    mlp_inputs: Mapping[str, jax.Array]  # [B, F] for each part of the MLP's input, by name
    vectors: Vectors | None = None
    sharpness: jax.Array | float = 1.0  # multiplies the logits in the softmax over a request
    position_terms: jax.Array | float = 0.0  # the part of the main logits that is not appeal


@dataclass(frozen=True)
class Traits:
    """What an encoder can declare as class attributes, without annotations, and their defaults."""

    # Fields of the encoder that take the value of the `model.` key with the same name.
    config_keys: tuple[str, ...] = ()
    # False leaves out all that describes the history: positions, actions and the additions.
    reads_history: bool = True
    # True adds Wide & Deep's linear part to the logit.
    has_wide_part: bool = False
    # True leaves the position out of its tokens where `model.baseline_position` is False.
    is_baseline: bool = False
    # True if `shared_history(history_LD, target_BD, mask_T)` encodes many targets of one history.
    can_share_history: bool = False
    # The name of the family that makes its batches and builds the model around it.
    family: str = "click"

    @classmethod
    def of(cls, encoder: Any) -> "Traits":
        declared = (key.name for key in fields(cls) if hasattr(encoder, key.name))
        return cls(**{name: getattr(encoder, name) for name in declared})
