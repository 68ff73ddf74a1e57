"""This module connects the processes of a run on several hosts, and keeps them in step.

A "host" is one process with its devices. All hosts run the same program. The first one, the lead,
also writes the results. In a run of one process, that process is the lead and waits for nobody.
"""

import os
import signal
import sys
from typing import Any, NoReturn

import jax
import numpy as np
from jax._src import distributed
from jax.experimental import multihost_utils

from bst_jax.core.errors import UserError
from bst_jax.training import gpus
from bst_jax.training.signals import SIGNALS

HEARTBEAT_SECONDS = 30  # If a host is silent for this long, the others exit.
_EXCHANGE_MILLISECONDS = 300_000  # This is as long as JAX waits for the hosts to connect.


def join(coordinator: str, count: int | None, index: int | None) -> None:
    """Connects this host to the others, and takes its share of the GPUs.

    Args:
        coordinator: The first host's HOST:PORT, or "auto" to let JAX detect a cluster.
        count: The number of hosts. "auto" needs neither this nor `index`.
        index: This host's number, from 0.
    """
    jax.config.update("jax_enable_preemption_service", False)  # It would take over SIGTERM.
    # Python's signal handlers cannot run while JAX waits, and there is nothing to save yet. So
    # for the time being, a signal simply ends the process.
    handlers = {number: signal.signal(number, signal.SIG_DFL) for number in SIGNALS}
    try:
        _connect(coordinator, count, index)
        gpus.take_share(_exchange)
        jax.devices()  # Opening the devices waits only two minutes for all hosts, so do it early.
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _connect(coordinator: str, count: int | None, index: int | None) -> None:
    """Starts JAX's distributed runtime, which waits until all hosts have connected."""
    if coordinator == "auto":
        try:
            jax.distributed.initialize(heartbeat_timeout_seconds=HEARTBEAT_SECONDS)
        except ValueError as error:
            raise UserError(f"Found no cluster ({error}). Give --coordinator=HOST:PORT.") from None
        return
    if count is None or index is None or not 0 <= index < count:
        raise UserError("--coordinator needs --num_processes=N, and a --process_id from 0 to N-1.")
    # A coordinator on the loopback address listens only there, and not on every interface.
    on_loopback = coordinator.startswith(("127.", "localhost:"))
    jax.distributed.initialize(
        coordinator,
        count,
        index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator if on_loopback else None,
        heartbeat_timeout_seconds=HEARTBEAT_SECONDS,
    )


def _exchange(message: str) -> tuple[list[str], int]:
    """Returns the messages of all processes, and the index of this one's among them.

    JAX's public ways to communicate would open the devices, so this uses the key-value store
    of the coordinator, which is a service in the first process.
    """
    state = distributed.global_state
    client: Any = state.client
    keys = [f"bst_jax/joining/{index}" for index in range(state.num_processes)]
    client.key_value_set(keys[state.process_id], message)
    messages = [client.blocking_key_value_get(key, _EXCHANGE_MILLISECONDS) for key in keys]
    # The first process may exit with an error after reading these, and its store would end with it.
    # So it waits until all the others have read them too.
    client.wait_at_barrier("bst_jax/joined", _EXCHANGE_MILLISECONDS)
    return messages, state.process_id


def make_deterministic() -> None:
    """Makes GPUs add in a fixed order, so runs repeat exactly. Call it before JAX computes."""
    flags = os.environ.get("XLA_FLAGS", "")
    os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_exclude_nondeterministic_ops=true".strip()


def is_lead() -> bool:
    """Returns whether this is the first host, which writes the results."""
    return jax.process_index() == 0


def from_lead(answer: bool) -> bool:
    """Returns the first host's `answer` on every host. The others wait until it is given."""
    if jax.process_count() == 1:
        return answer
    return bool(multihost_utils.broadcast_one_to_all(np.int32(answer)))


def highest(number: int) -> int:
    """Returns the highest of all hosts' numbers, on every host."""
    if jax.process_count() == 1:
        return number
    return int(multihost_utils.process_allgather(np.int32(number)).max())


def wait_for_all(name: str) -> None:
    """Blocks until every host has called this with the same `name`."""
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)


def exit_at_once(status: int) -> NoReturn:
    """Ends a failed process at once, with this exit status.

    It skips JAX's usual shutdown, which would wait for hosts that are waiting for this one.
    """
    if jax.distributed.is_initialized():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    sys.exit(status)
