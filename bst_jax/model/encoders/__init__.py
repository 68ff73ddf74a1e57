"""The shipped encoders, by their value of `model.name`. Each gives one vector a row."""

import flax.linen as nn

from bst_jax.model.encoders import bst, din, recurrent, wdl
from bst_jax.model.next_item.encoder import NextItemEncoder
from bst_jax.model.timeline.encoder import TimelineEncoder

ENCODERS: dict[str, type[nn.Module]] = {
    "bst": bst.BST,
    "wdl": wdl.WDL,
    "wdl_seq": wdl.WDLSeq,
    "din": din.DIN,
    "gru": recurrent.GRU,
    "dien": recurrent.DIEN,
    "timeline": TimelineEncoder,
    "next_item": NextItemEncoder,
}
