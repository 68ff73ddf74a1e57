"""The training and scoring steps, as pure functions of one device's share."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from bst_jax.batch import Batch
from bst_jax.model.click_model import ClickModel, Network, cross_entropy, last_attention
from bst_jax.model.embedding import Lookups, table_ids
from bst_jax.model.hashing import dropout_key
from bst_jax.model.spec import ModelSpec
from bst_jax.training import tables
from bst_jax.training.devices import AXIS
from bst_jax.training.optimizer import Optimizer, Weights

Params = dict[str, Any]  # ClickModel's: {"network": ..., "tables": {name: rows}}


class State(NamedTuple):
    step: jax.Array
    network: Weights
    tables: dict[str, Weights]

    def params(self) -> Params:
        """The parameters that score: the average of the weights, where there is one."""
        rows = {name: table.for_scoring() for name, table in self.tables.items()}
        return {"network": self.network.for_scoring(), "tables": rows}


class Order(NamedTuple):
    """What a host asks of one dispatch. Its wish rides along, so hosts agree without a sync."""

    count: Any
    seed: Any
    wish: Any


class Outcome(NamedTuple):
    loss: Any  # the mean over the dispatch
    wish: Any  # the highest of all hosts'


class Scored(NamedTuple):
    logits_B: Any
    attention_BHT: Any  # from the target in the last block; None for an encoder without attention
    mean_squares: Any  # [B] for each input of the MLP, by name


@dataclass(frozen=True)
class Steps:
    spec: ModelSpec
    optimizer: Optimizer
    touched_only: bool
    large_tables: frozenset[str]

    def init(self, seed: jax.Array, batch: Batch) -> State:
        params = ClickModel(self.spec).init(jax.random.key(seed), batch)["params"]
        rows = {name: self.optimizer.init(table) for name, table in params["tables"].items()}
        return State(jnp.int32(0), self.optimizer.init(params["network"]), rows)

    def train(
        self, state: State, batch: Batch, labels: jax.Array, seed: jax.Array
    ) -> tuple[State, jax.Array]:
        key = jax.random.fold_in(dropout_key(seed), state.step)
        key = jax.random.fold_in(key, lax.axis_index(AXIS))
        ids = table_ids(self.spec, batch)
        rows = self._read({name: table.value for name, table in state.tables.items()}, ids)

        def loss_share(params: Any, rows: Lookups) -> jax.Array:
            logits: Any = Network(self.spec).apply(
                {"params": params}, rows, batch, train=True, rngs={"dropout": key}
            )
            return cross_entropy(logits, labels) / lax.axis_size(AXIS)

        # Gradients are taken for the gathered rows, not for whole tables.
        loss, (gradient, row_gradients) = jax.value_and_grad(loss_share, (0, 1))(
            state.network.value, rows
        )
        network = self.optimizer.update(state.network, lax.psum(gradient, AXIS), state.step)
        update = partial(self.optimizer.update_rows, step=state.step)
        new_tables = {
            name: tables.update_table(
                table,
                ids[name],
                row_gradients[name],
                update,
                large=name in self.large_tables,
                touched_only=self.touched_only,
            )
            for name, table in state.tables.items()
        }
        return State(state.step + 1, network, new_tables), lax.psum(loss, AXIS)

    def train_many(
        self, state: State, batches: Batch, labels: jax.Array, order: Order
    ) -> tuple[State, Outcome]:
        """Trains on the first `order.count` of the stacked batches."""

        def one(i: jax.Array, carry: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
            batch = jax.tree.map(lambda x: x[i], batches)
            state, loss = self.train(carry[0], batch, labels[i], order.seed)
            return state, carry[1] + loss.astype(jnp.float32)

        state, total = lax.fori_loop(0, order.count, one, (state, jnp.float32(0)))
        return state, Outcome(total / order.count, lax.pmax(order.wish, AXIS))

    def score(self, params: Params, batch: Batch) -> Scored:
        """Returns the rows of all devices."""
        rows = self._read(params["tables"], table_ids(self.spec, batch))
        logits, sown = Network(self.spec.for_scoring()).apply(
            {"params": params["network"]}, rows, batch, mutable=["intermediates"]
        )
        (inputs,) = sown["intermediates"]["mlp_inputs"]
        attention_BHT = None
        if self.spec.name == "bst":
            attention_BHT = last_attention(self.spec, sown["intermediates"])
        squares = {name: jnp.square(input_BF).mean(1) for name, input_BF in inputs.items()}
        return lax.all_gather(Scored(logits, attention_BHT, squares), AXIS, tiled=True)

    def _read(self, values: dict[str, jax.Array], ids: Lookups) -> Lookups:
        large = self.large_tables
        return {name: tables.read_rows(values[name], at, name in large) for name, at in ids.items()}
