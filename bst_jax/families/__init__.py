"""This package turns a config into a model, together with all that depends on the kind of model.

A *family* is one kind of model, with its batches, its loss and its scorer. The layers above ask a
`Family` for these, and never need to know which kind they have.

    family.py       the interface, `Family`
    row_family.py   what the click and timeline families share
    click.py        BST and its baselines
    timeline.py     the timeline model
    next_item.py    the next-item model
    parts.py        the encoder, block and head that a config names
    tables.py       the embedding tables
"""

from ml_collections import ConfigDict

from bst_jax.families.click import ClickFamily
from bst_jax.families.family import Family
from bst_jax.families.next_item import NextItemFamily
from bst_jax.families.parts import Parts
from bst_jax.families.timeline import TimelineFamily

_FAMILIES: dict[str, type[Family]] = {
    "click": ClickFamily,
    "timeline": TimelineFamily,
    "next_item": NextItemFamily,
}


def family_of(config: ConfigDict) -> Family:
    """Returns the family of a resolved config, which is the one that its encoder names.

    It reads no data, and raises a `UserError` if the config's parts cannot be built.
    """
    parts = Parts(config.model)
    return _FAMILIES[parts.traits.family](config, parts)
