"""A run's processes: joining them, agreeing among them, and stopping them without a loss."""

import os
import signal
import sys
import threading
from typing import Any, NoReturn

import jax
import numpy as np
from jax._src import distributed
from jax.experimental import multihost_utils

from bst_jax.core.errors import UserError
from bst_jax.training import gpus

HEARTBEAT_SECONDS = 30  # A host that is silent for this long ends the others.
_EXCHANGE_MILLISECONDS = 300_000  # This is as long as JAX waits for the hosts to connect.


def join(coordinator: str, count: int | None, index: int | None) -> None:
    """Connects this host to the others, through the first one's HOST:PORT or "auto"."""
    jax.config.update("jax_enable_preemption_service", False)  # It would take over SIGTERM.
    # Python's handlers cannot run while JAX waits, and there is nothing to save yet.
    handlers = {number: signal.signal(number, signal.SIG_DFL) for number in SIGNALS}
    try:
        _connect(coordinator, count, index)
        gpus.take_share(_exchange)
        jax.devices()  # Hosts wait for each other here for two minutes only, so it is done early.
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _connect(coordinator: str, count: int | None, index: int | None) -> None:
    if coordinator == "auto":
        try:
            jax.distributed.initialize(heartbeat_timeout_seconds=HEARTBEAT_SECONDS)
        except ValueError as error:
            raise UserError(f"Found no cluster ({error}). Give --coordinator=HOST:PORT.") from None
        return
    if count is None or index is None or not 0 <= index < count:
        raise UserError("--coordinator needs --num_processes=N, and a --process_id from 0 to N-1.")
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

    JAX's public ways to communicate would open the devices, so this uses the coordinator's store.
    """
    state = distributed.global_state
    client: Any = state.client
    keys = [f"bst_jax/joining/{index}" for index in range(state.num_processes)]
    client.key_value_set(keys[state.process_id], message)
    messages = [client.blocking_key_value_get(key, _EXCHANGE_MILLISECONDS) for key in keys]
    # The store ends with the first process, which may refuse to go on once it has read these.
    client.wait_at_barrier("bst_jax/joined", _EXCHANGE_MILLISECONDS)
    return messages, state.process_id


def make_deterministic() -> None:
    """Has GPUs add in a fixed order. Call it before JAX computes anything."""
    flags = os.environ.get("XLA_FLAGS", "")
    os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_exclude_nondeterministic_ops=true".strip()


def is_lead() -> bool:
    """Whether this is the first host, which writes the results."""
    return jax.process_index() == 0


def from_lead(answer: bool) -> bool:
    """Returns the first host's `answer` on every host. The others wait until it is given."""
    if jax.process_count() == 1:
        return answer
    return bool(multihost_utils.broadcast_one_to_all(np.int32(answer)))


def wait_for_all(name: str) -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)


def leave(status: int) -> NoReturn:
    """Ends a failed process. JAX's own shutdown would wait for hosts that wait for this one."""
    if jax.distributed.is_initialized():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    sys.exit(status)


SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupted(KeyboardInterrupt):
    def __init__(self, number: int = signal.SIGTERM) -> None:
        self.number = number


class DeferredSignals:
    """Notes the first signal in its block, and raises at the end. Ctrl-C then acts at once.

    SIGTERM may come twice, from a scheduler and from a parent process, and must not cost the save.
    """

    def __init__(self) -> None:
        self.received = 0
        self._before: dict[int, Any] = {}

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._before = {number: signal.signal(number, self._note) for number in SIGNALS}

    def __exit__(self, kind: type | None, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler or signal.SIG_DFL)
        if self.received and kind is None:
            raise Interrupted(self.received)

    def _note(self, number: int, _: object) -> None:
        self.received = self.received or number
        signal.signal(signal.SIGINT, self._before[signal.SIGINT] or signal.SIG_DFL)
