"""The training state is what one step hands to the next, and what a checkpoint stores."""

from typing import Any, NamedTuple

import jax

from bst_jax.training.optimizer import Weights

# A tree of Flax parameters. A whole model's is {"network": ..., "tables": {name: embeddings}}.
Params = dict[str, Any]
# A step's "loss", and the encoder's auxiliary losses and metrics under "encoder/NAME".
Metrics = dict[str, Any]


class State(NamedTuple):
    """A `State` holds everything that training changes. Its field names are keys in checkpoints."""

    step: jax.Array  # the number of steps taken so far
    network: Weights  # all parameters but the embedding tables, with their optimizer's state
    tables: dict[str, Weights]  # the same for each embedding table, by its name

    def params(self) -> Params:
        """Returns the parameters to score with: the weights, or their moving average if kept."""
        tables = {name: table.for_scoring() for name, table in self.tables.items()}
        return {"network": self.network.for_scoring(), "tables": tables}
