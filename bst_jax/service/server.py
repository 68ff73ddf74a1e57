"""This module runs the service as a process: it owns the socket, the signals and Uvicorn."""

import gc
import logging
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path
from threading import Thread

import uvicorn
from prometheus_client import disable_created_metrics

from bst_jax.core.errors import UserError
from bst_jax.service.app import create_app
from bst_jax.service.guards import check_access
from bst_jax.service.live import LiveModel, StateError
from bst_jax.service.metrics import Metrics

logger = logging.getLogger(__name__)

# A ranking gives up Python's lock in each call of NumPy or JAX. While another thread is busy, it
# waits this long each time to get it back. Python's default is 5 ms.
_SWITCH_SECONDS = 0.0002
# Load balancers keep an idle connection for a minute, and fail a call if the service closes first.
_KEEP_ALIVE_SECONDS = 75
_SHUTDOWN_SECONDS = 20  # Calls under way get this long to finish.


def serve(
    workdir: Path,
    state: Path,
    *,
    host: str,
    port: int,
    token: str | None,
    learn_every: float | None,
    max_events: int | None,
) -> None:
    """Serves a run until SIGTERM or SIGINT. The arguments are the flags of `bst_jax.serve`."""
    check_access(host, token)
    disable_created_metrics()
    metrics = Metrics()
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # It would end the process during the warm-up.
    with (
        _bound_socket(host, port) as port_socket,
        LiveModel(workdir, state, learn_every, max_events, metrics) as live,
    ):
        config = uvicorn.Config(
            create_app(live, metrics, host, token),
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            ws="none",
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
        )
        signal.signal(signal.SIGHUP, lambda *_: Thread(target=_reload, args=[live]).start())
        sys.setswitchinterval(_SWITCH_SECONDS)
        gc.collect()
        gc.freeze()  # A collection stops all threads, and need not visit what compiling has left.

        port_socket.listen()
        logger.info("Serving %s on %s", workdir, _url(port_socket))
        with suppress(KeyboardInterrupt):  # Uvicorn raises the signal again once it has stopped.
            uvicorn.Server(config).run([port_socket])
    logger.info("Stopped.")


def _bound_socket(host: str, port: int) -> socket.socket:
    """Binds a socket, which refuses connections until it listens.

    So a port in use is reported before the warm-up, and no caller waits for the warm-up's end.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    # asyncio turns off Nagle's delay only for a socket that names its protocol.
    port_socket = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    port_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        port_socket.bind((host, port))
    except OSError as error:
        port_socket.close()
        raise UserError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Change --port or --host."
        ) from None
    return port_socket


def _url(port_socket: socket.socket) -> str:
    address, port, *_ = port_socket.getsockname()
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


def _reload(live: LiveModel) -> None:
    """Does what /reload does. A signal has no caller to answer, so a failure is logged."""
    try:
        live.reload()
    except (UserError, StateError, OSError) as error:
        logger.error("Error: the earlier run is still served. %s", error)
