"""The encoder, the block and the head that a config names, each built from its own fields."""

import dataclasses
from typing import Any

import flax.linen as nn
from ml_collections import ConfigDict

from bst_jax.core.errors import UserError
from bst_jax.core.imports import imported
from bst_jax.model.block_positions import refuse_block_that_reads_indexes
from bst_jax.model.encoders import ENCODERS
from bst_jax.model.interfaces import Traits
from bst_jax.model.own_parts import refuse_leaky_block

_PARTS = ("block", "head")
_NO_OPTIONS = {"parent", "name", "outputs"}
# The encoders' keys that only their shipped block and head read.
_REPLACED = {
    "block": {"num_heads", "ffn_dim", "qk_norm", "even_attention"},
    "head": {"mlp_dims"},
}


class Parts:
    def __init__(self, model: ConfigDict) -> None:
        self._model = model
        encoder = ENCODERS.get(model.name) or imported(model.name, "model.name", nn.Module)
        self.classes, self.traits = {"name": encoder}, Traits.of(encoder)
        for key in (key for key in _PARTS if model[key]):
            self.classes[key] = imported(model[key], f"model.{key}", nn.Module)
        if model.block and "block" not in _fields(encoder):
            raise UserError(f"model.block is set, but the model {model.name} has no blocks.")
        if model.head and "outputs" not in _fields(self.classes["head"]):
            raise UserError(f"model.head is {model.head}, which lacks the field `outputs: int`.")
        if unknown := sorted(set(model.options) - set(self._options())):
            raise self._misfit(f"no part has the field {unknown[0]!r}")
        self.block = self._built("block") if model.block else None

    def encoder(self, **given: Any) -> Any:
        return self._built("name", **given, **({"block": self.block} if self._model.block else {}))

    def head(self, outputs: int) -> nn.Module | None:
        return self._built("head", outputs=outputs) if self._model.head else None

    def keys_read(self) -> set[str]:
        """The `model.` keys whose values reach a part."""
        keys = {*self.traits.config_keys, "mlp_dims"}
        own = [key for key in _PARTS if key in self.classes]
        keys = keys.difference(*(_REPLACED[key] for key in own))
        return keys.union(*(Traits.of(self.classes[key]).config_keys for key in own))

    def check_block(self, encoder: Any, width: int, widths: str, key: str) -> None:
        """For tokens of this width, which `widths` explains and `key` changes."""
        if "num_heads" in self.keys_read():
            heads = getattr(self.block, "num_heads", None) or encoder.num_heads
            if width % heads:
                name = "model.options" if "num_heads" in self._model.options else "model"
                fitting = ", ".join(str(h) for h in range(1, 17) if width % h == 0)
                raise UserError(
                    f"{name}.num_heads is {heads}, which does not divide the token's width of "
                    f"{width}{widths}. Use {fitting} heads, or change {key}."
                )
        if self.block is not None:
            refuse_leaky_block(self.block, width)

    def check_block_positions(self, timed: bool) -> None:
        """Refuses to train a block that reads indexes, in a model where they are no positions.

        Opening a run does not ask this, so that one which has such a block still opens. `timed`
        says whether the events have times.
        """
        if self.block is None or self.traits.family == "click":  # BST's tokens never move.
            return
        position = self._model.position
        has_order = position != "none"
        has_clock = position == "gap" and timed
        refuse_block_that_reads_indexes(
            self.block, self.encoder().hidden_dim, distances=has_order + has_clock
        )

    def _built(self, key: str, **given: Any) -> Any:
        """An option goes to every part that has a field of its name."""
        model, part = self._model, self.classes[key]
        values = {name: model[name] for name in Traits.of(part).config_keys}
        values |= {name: x for name, x in model.options.to_dict().items() if name in _fields(part)}
        for own in dataclasses.fields(part):
            if own.type in (int, float, bool) and isinstance(text := values.get(own.name), str):
                raise self._misfit(f"{own.name} is the text {text!r}, and no {own.type.__name__}")
        try:
            return part(**values | given)
        except TypeError as error:
            raise self._misfit(str(error)) from None

    def _options(self) -> list[str]:
        names = (name for part in self.classes.values() for name in _fields(part))
        taken = _NO_OPTIONS.union(_PARTS if self._model.name in ENCODERS else ())
        return [name for name in dict.fromkeys(names) if name not in taken]

    def _misfit(self, cause: str) -> UserError:
        return UserError(
            f"model.options do not fit {' and '.join(self._model[key] for key in self.classes)}: "
            f"{cause}. The options are: {', '.join(self._options()) or 'none'}."
        )


def _fields(part: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(part)]
