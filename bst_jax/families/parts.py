"""This module builds the encoder, the block and the head that a config names.

These three are a model's *parts*. Each is a Flax module, either shipped or custom, which a user
names as `module:Class`. A part's field gets its value from the first of these that has one:

1. the option `model.options.FIELD`, which goes to every part that has such a field;
2. the key `model.FIELD`, if the part lists it in its `config_keys`;
3. the field's default.
"""

import dataclasses
from typing import Any

import flax.linen as nn
from ml_collections import ConfigDict

from bst_jax.core.errors import UserError
from bst_jax.core.imports import import_reference
from bst_jax.model.block_positions import refuse_block_that_reads_indexes
from bst_jax.model.custom_parts import refuse_leaky_block
from bst_jax.model.encoders import ENCODERS
from bst_jax.model.interfaces import Traits

# These are the `model.` keys that name a custom part inside or on top of the encoder. Each maps to
# the keys that only the shipped part reads, which then have no effect.
_KEYS_REPLACED_BY = {
    "block": {"num_heads", "ffn_dim", "qk_norm", "even_attention"},
    "head": {"mlp_dims"},
}
_RESERVED_FIELDS = {"parent", "name", "outputs"}  # Flax or the model sets these; options cannot.


class Parts:
    """`Parts` import the classes that a config's `model` section names, and build them.

    Attributes:
        classes: Each part's class, by the key that names it: "name" for the encoder, and "block"
            and "head" if they are set.
        traits: What the encoder declares about itself.
        block: The custom block, or None.
    """

    def __init__(self, model: ConfigDict) -> None:
        self._model = model
        encoder_class = ENCODERS.get(model.name) or import_reference(
            model.name, "model.name", nn.Module
        )
        self.traits = Traits.of(encoder_class)
        self.classes = {"name": encoder_class}
        for key in _KEYS_REPLACED_BY:
            if model[key]:
                self.classes[key] = import_reference(model[key], f"model.{key}", nn.Module)

        if model.block and "block" not in _field_names(encoder_class):
            raise UserError(f"model.block is set, but the model {model.name} has no blocks.")
        if model.head and "outputs" not in _field_names(self.classes["head"]):
            raise UserError(f"model.head is {model.head}, which lacks the field `outputs: int`.")
        unknown_options = sorted(set(model.options) - set(self._option_names()))
        if unknown_options:
            raise self._options_error(f"no part has the field {unknown_options[0]!r}")
        self.block = self._build("block") if model.block else None

    def encoder(self, **fields: Any) -> Any:
        """Returns the encoder, with any custom block. The given fields win over the config."""
        if self.block is not None:
            fields["block"] = self.block
        return self._build("name", **fields)

    def head(self, outputs: int) -> nn.Module | None:
        """Returns the custom head with this many outputs, or None if the config names none."""
        return self._build("head", outputs=outputs) if self._model.head else None

    def keys_read(self) -> set[str]:
        """Returns the `model.` keys whose values reach a part."""
        custom_parts = [key for key in _KEYS_REPLACED_BY if key in self.classes]
        keys = {*self.traits.config_keys, "mlp_dims"}
        for key in custom_parts:
            keys -= _KEYS_REPLACED_BY[key]
        for key in custom_parts:
            keys.update(Traits.of(self.classes[key]).config_keys)
        return keys

    def check_block(self, encoder: Any, width: int, width_key: str, breakdown: str = "") -> None:
        """Raises if the heads do not divide the tokens' width, or if a custom block leaks.

        Args:
            encoder: The encoder whose blocks are checked.
            width: The width of a token.
            width_key: The config key that the error suggests for changing that width.
            breakdown: A text that follows the width in the error, and says what it is made of.
        """
        if "num_heads" in self.keys_read():
            heads = getattr(self.block, "num_heads", None) or encoder.num_heads
            if width % heads:
                section = "model.options" if "num_heads" in self._model.options else "model"
                divisors = ", ".join(str(count) for count in range(1, 17) if width % count == 0)
                raise UserError(
                    f"{section}.num_heads is {heads}, which does not divide the token's width of "
                    f"{width}{breakdown}. Use {divisors} heads, or change {width_key}."
                )
        if self.block is not None:
            refuse_leaky_block(self.block, width)

    def check_block_positions(self, timed: bool) -> None:
        """Raises if a custom block uses array indexes as positions, in a model where they are not.

        Only training calls this, so that a stored run with such a block still opens.

        Args:
            timed: Whether the log's events have times.
        """
        # In the click family, an event has the same index in training and in ranking.
        if self.block is None or self.traits.family == "click":
            return
        position = self._model.position
        distances = 0  # how many arrays the block gets in `relations.distances`
        if position != "none":
            distances += 1  # the events back
        if position == "gap" and timed:
            distances += 1  # the seconds back
        refuse_block_that_reads_indexes(self.block, self.encoder().hidden_dim, distances)

    def _build(self, key: str, **fields: Any) -> Any:
        """Returns the part that `model.<key>` names, with the config's values and these fields."""
        part_class = self.classes[key]
        values = {name: self._model[name] for name in Traits.of(part_class).config_keys}
        for name, option in self._model.options.to_dict().items():
            if name in _field_names(part_class):
                values[name] = option

        # On the command line, an option that is not a Python literal is read as text.
        for field in dataclasses.fields(part_class):
            value = values.get(field.name)
            if field.type in (int, float, bool) and isinstance(value, str):
                type_name = field.type.__name__
                raise self._options_error(
                    f"{field.name} is the text {value!r}, but must be of type {type_name}"
                )
        try:
            return part_class(**(values | fields))
        except TypeError as error:
            raise self._options_error(str(error)) from None

    def _option_names(self) -> list[str]:
        """Returns the fields that an option may set, in the order in which they are declared."""
        reserved = set(_RESERVED_FIELDS)
        if self._model.name in ENCODERS:  # A shipped encoder gets these fields from their keys.
            reserved.update(_KEYS_REPLACED_BY)
        names = []
        for part_class in self.classes.values():
            for name in _field_names(part_class):
                if name not in reserved and name not in names:
                    names.append(name)
        return names

    def _options_error(self, cause: str) -> UserError:
        part_names = " and ".join(self._model[key] for key in self.classes)
        options = ", ".join(self._option_names()) or "none"
        return UserError(
            f"model.options do not fit {part_names}: {cause}. The options are: {options}."
        )


def _field_names(part_class: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(part_class)]
