"""This package has the baselines that can replace BST's encoder, and names all shipped encoders.

An encoder turns each row's history and target into one vector. `ENCODERS` maps each value of the
config's `model.name` to its class.
"""

import flax.linen as nn

from bst_jax.model.bst import BST
from bst_jax.model.encoders.din import DIN
from bst_jax.model.encoders.recurrent import DIEN, GRU
from bst_jax.model.encoders.wdl import WDL, WDLSeq
from bst_jax.model.next_item.encoder import NextItemEncoder
from bst_jax.model.timeline.encoder import TimelineEncoder

ENCODERS: dict[str, type[nn.Module]] = {
    "bst": BST,
    "wdl": WDL,
    "wdl_seq": WDLSeq,
    "din": DIN,
    "gru": GRU,
    "dien": DIEN,
    "timeline": TimelineEncoder,
    "next_item": NextItemEncoder,
}
