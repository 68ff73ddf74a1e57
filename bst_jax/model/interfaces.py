"""This module says what the parts of a model take and return, and what an encoder can declare."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import jax


class Tokens(NamedTuple):
    """`Tokens` are an encoder's input: each row's embedded history, and then its target.

    The history is oldest first, and padded on the left.
    """

    values_BTD: jax.Array
    mask_BT: jax.Array  # False at padding. The target is never masked.
    codes_BT: Mapping[str, jax.Array] = {}  # embedding rows by field, such as "item" or "gap"


class Encoded(NamedTuple):
    """`Encoded` is an encoder's result. An encoder may also return `features_BF` alone."""

    features_BF: jax.Array
    attention_BHT: jax.Array | None = None  # from the target; each head's weights sum to 1
    losses: Mapping[str, jax.Array] = {}  # scalars that training adds to the loss, and logs
    metrics: Mapping[str, jax.Array] = {}  # scalars that training only logs


class Relations(NamedTuple):
    """`Relations` describe each pair of a block's Q queries and the P events that they read.

    Each array is [B, Q, P].
    """

    visible: jax.Array  # whether the query may read the event
    # log(events back) / 2 if the model reads the order, and then log(1 + seconds back) / 4 if it
    # reads times. In BST the list is empty, since the tokens hold the positions.
    distances: list[jax.Array]
    same: list[jax.Array]  # for each id in a token, such as the item, whether the two share it


class Vectors(NamedTuple):
    """These are the next-item model's vectors of histories and of items.

    The dot product of a history's query with an item that is new to it is their logit.
    """

    queries_BF: jax.Array  # one for each history
    targets_BF: jax.Array  # the item of each logit
    shared_SF: jax.Array  # in training, the sampled items that all histories are compared with


class Outputs(NamedTuple):
    """`Outputs` are what a whole model returns for a batch."""

    logits: Mapping[str, jax.Array]  # [B] for each label, by its name
    encoded: Encoded
    mlp_inputs: Mapping[str, jax.Array]  # [B, F] for each part of the MLP's input, by its name
    vectors: Vectors | None = None  # only from the next-item model
    # It multiplies the logits in training's softmax over a request (the items shown together).
    sharpness: jax.Array | float = 1.0
    # The part of the main logits that is due to where the item was shown, and not to the item.
    position_terms: jax.Array | float = 0.0


@dataclass(frozen=True)
class Traits:
    """`Traits` are what an encoder can declare about itself, with their defaults.

    An encoder declares one as a class attribute without a type annotation, as in
    `is_baseline = True`. With an annotation, it would be a field of the Flax module.
    """

    # These fields of the encoder take the value of the config's `model.` key of the same name.
    config_keys: tuple[str, ...] = ()
    # False leaves out all that describes the history: positions, actions, and the MLP's further
    # inputs that compare the history with the target (additions.py).
    reads_history: bool = True
    # True adds Wide & Deep's linear part to the logit.
    has_wide_part: bool = False
    # True leaves the position out of its tokens where `model.baseline_position` is False.
    is_baseline: bool = False
    # True makes ranking call its method `shared_history(history_LD, target_BD, mask_T)`, which
    # returns the features [B, F] of many targets that follow one history.
    can_share_history: bool = False
    # True says that a row's features depend neither on the amount of its padding nor on other rows.
    # Short histories are then encoded without most of theirs. A subclass does not inherit it.
    ignores_padding: bool = False
    # The kind of model, which decides its batches, loss and scorer; see bst_jax/families/.
    family: str = "click"

    @classmethod
    def of(cls, encoder: Any) -> "Traits":
        """Returns the traits of an encoder, or of its class."""
        declared = [trait.name for trait in fields(cls) if hasattr(encoder, trait.name)]
        encoder_class = encoder if isinstance(encoder, type) else type(encoder)
        if "ignores_padding" in declared and "ignores_padding" not in vars(encoder_class):
            declared.remove("ignores_padding")  # The subclass may have added positions by index.
        return cls(**{name: getattr(encoder, name) for name in declared})
