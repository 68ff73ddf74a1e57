"""BST and its baselines, as Flax modules that know no file and no config. docs/api.md lists them.

An array's name ends in its shape:
    B batch, L history events, T tokens (L + 1, the target last), Q queries,
    D token width, H heads, E head width, K values of a feature, F any other width.
"""

from bst_jax.core.batch import FIRST_CODE, LABEL, PADDING, UNKNOWN, Batch
from bst_jax.model.additions import HistorySummary, ItemProduct, Matches
from bst_jax.model.attention import SelfAttention
from bst_jax.model.click_model import ClickModel
from bst_jax.model.embedding import EmbeddingTable, InputTables, masked_mean
from bst_jax.model.encoders.bst import BST, Block
from bst_jax.model.encoders.din import DIN
from bst_jax.model.encoders.recurrent import DIEN, GRU
from bst_jax.model.encoders.wdl import WDL, WDLSeq
from bst_jax.model.interfaces import Encoded, Outputs, Relations, Tokens
from bst_jax.model.layers import MLP, ClickHead, Dropout

__all__ = [
    "BST",
    "DIEN",
    "DIN",
    "FIRST_CODE",
    "GRU",
    "LABEL",
    "MLP",
    "PADDING",
    "UNKNOWN",
    "WDL",
    "Batch",
    "Block",
    "ClickHead",
    "ClickModel",
    "Dropout",
    "EmbeddingTable",
    "Encoded",
    "HistorySummary",
    "InputTables",
    "ItemProduct",
    "Matches",
    "Outputs",
    "Relations",
    "SelfAttention",
    "Tokens",
    "WDLSeq",
    "masked_mean",
]
