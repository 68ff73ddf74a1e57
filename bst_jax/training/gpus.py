"""This module divides the NVIDIA GPUs among a run's processes, before JAX opens any of them.

Left to itself, JAX gives a process that was started by hand every GPU of its host, and a process
that Slurm started exactly one. Here each process tells the others its "offer": the UUIDs of the
GPUs that it may use. From all the offers, every process works out the same division.
"""

import json
import logging
import os
import socket
import subprocess
from collections.abc import Callable
from importlib.util import find_spec

import jax

from bst_jax.core.errors import UserError

logger = logging.getLogger(__name__)

# An `Exchange` sends a message to all processes, and returns theirs with the index of this process.
Exchange = Callable[[str], tuple[list[str], int]]


def take_share(exchange: Exchange) -> None:
    """Limits this process to GPUs that no other one has. Every process must call it."""
    installed: list[str] = []
    offered: dict[str, int] = {}
    if _jax_may_use_gpus():
        installed = _installed_gpus()
        offered = _offered_gpus(installed)
    messages, index = exchange(json.dumps(list(offered)))
    shares = divide([json.loads(message) for message in messages])
    if not shares[index]:
        return
    ordinals = [str(offered[gpu]) for gpu in shares[index]]
    jax.config.update("jax_cuda_visible_devices", ",".join(ordinals))
    gpus_on_host = list(dict.fromkeys([*installed, *offered]))
    _warn_of_unused(gpus_on_host, shares, index)


def divide(offers: list[list[str]]) -> list[list[str]]:
    """Returns each process's GPUs, given those that it may use.

    Processes with the same offer split it. All get equally many, as JAX's gathers require. For
    example, two processes that both offer [a, b, c] get [a] and [b], and c stays unused.
    """
    processes_by_offer: dict[tuple[str, ...], list[int]] = {}
    for process, offer in enumerate(offers):
        if offer:
            processes_by_offer.setdefault(tuple(offer), []).append(process)
    _refuse_sharing(processes_by_offer)

    available = [len(gpus) // len(processes) for gpus, processes in processes_by_offer.items()]
    gpus_per_process = min(available, default=0)
    shares: list[list[str]] = [[] for _ in offers]
    for gpus, processes in processes_by_offer.items():
        for rank, process in enumerate(processes):
            start = rank * gpus_per_process
            shares[process] = list(gpus[start : start + gpus_per_process])
    return shares


def _refuse_sharing(processes_by_offer: dict[tuple[str, ...], list[int]]) -> None:
    """Raises a `UserError` if two processes would end up on one GPU."""
    holders: dict[str, int] = {}  # for each GPU, the first process that offered it
    for gpus, processes in processes_by_offer.items():
        if len(processes) > len(gpus):
            raise UserError(
                f"The processes {', '.join(map(str, processes))} each need a GPU, but together "
                f"they see only {len(gpus)}. Start at most one process for each GPU, or set "
                "JAX_PLATFORMS=cpu."
            )
        for gpu in gpus:
            holder = holders.setdefault(gpu, processes[0])
            if holder != processes[0]:
                raise UserError(
                    f"The processes {holder} and {processes[0]} were given different GPUs, "
                    f"but both have {gpu}. In CUDA_VISIBLE_DEVICES and JAX_LOCAL_DEVICE_IDS, give "
                    "a host's processes the same GPUs or none in common."
                )


def _warn_of_unused(on_host: list[str], shares: list[list[str]], index: int) -> None:
    """Warns of this host's GPUs that no process has. Only the host's first process does so."""
    holders = {gpu: process for process, share in enumerate(shares) for gpu in share}
    unused = [f"{number} ({gpu})" for number, gpu in enumerate(on_host) if gpu not in holders]
    first_on_host = min(holders[gpu] for gpu in on_host if gpu in holders)
    if unused and index == first_on_host:
        logger.warning(
            "Warning: this run leaves these GPUs of %s unused: %s. Every process takes the same "
            "number of GPUs, here %d, from those that it is allowed to see.",
            socket.gethostname(),
            ", ".join(unused),
            len(shares[index]),
        )


def _jax_may_use_gpus() -> bool:
    """Tells whether JAX has a plugin for accelerators, and has not been told to avoid GPUs."""
    platforms = (jax.config.values["jax_platforms"] or "cuda").split(",")
    return bool({"cuda", "gpu"} & set(platforms)) and find_spec("jax_plugins") is not None


def _installed_gpus() -> list[str]:
    """Returns the UUIDs of the host's GPUs, which are the same in every container and task."""
    command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, check=True, text=True).stdout.split()
    except (OSError, subprocess.CalledProcessError):
        return []


def _offered_gpus(installed: list[str]) -> dict[str, int]:
    """Returns the GPUs that this process may use, each with the number that CUDA gives it."""
    visible = installed
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is not None:
        visible = _visible_gpus(listed, installed)
    ordinals = list(range(len(visible)))
    chosen = os.environ.get("JAX_LOCAL_DEVICE_IDS")
    if chosen:
        ordinals = [number for number in map(int, chosen.split(",")) if number in ordinals]
    return {visible[ordinal]: ordinal for ordinal in ordinals}


def _visible_gpus(listed: str, installed: list[str]) -> list[str]:
    """Reads CUDA_VISIBLE_DEVICES as CUDA does, up to the first entry that names no GPU."""
    visible = []
    for entry in map(str.strip, listed.split(",")):
        if entry.startswith(("GPU-", "MIG-")):  # The start of a UUID is enough.
            visible.append(next((gpu for gpu in installed if gpu.startswith(entry)), entry))
        elif entry.isdecimal() and not installed:  # Without nvidia-smi, the UUIDs are unknown.
            visible.append(f"{socket.gethostname()}:{entry}")
        elif entry.isdecimal() and int(entry) < len(installed):
            visible.append(installed[int(entry)])
        else:
            break
    return visible
