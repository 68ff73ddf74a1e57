"""The kinds of model. Each is one object, and the layers around them know only its interface."""

from ml_collections import ConfigDict

from bst_jax.families.click import ClickFamily
from bst_jax.families.family import Family
from bst_jax.families.next_item import NextItemFamily
from bst_jax.families.parts import Parts
from bst_jax.families.timeline import TimelineFamily

_FAMILIES = {"click": ClickFamily, "timeline": TimelineFamily, "next_item": NextItemFamily}


def family_of(config: ConfigDict) -> Family:
    """Of a resolved config. It refuses parts that cannot be built, and reads no data."""
    parts = Parts(config.model)
    return _FAMILIES[parts.traits.family](config, parts)  # type: ignore[abstract]
