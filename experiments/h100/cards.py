"""This module pretends that the machine has eight H100s, which XLA can compile for but not run on.

It is the only module here that uses JAX's private names.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import jax
from jax._src import xla_bridge
from jax.sharding import Mesh

from bst_jax.training import devices

COUNT = 8
MEMORY_BYTES = 80 * 10**9  # of each card
# This is XLA's GpuTargetConfigProto, with NVIDIA's published figures of the SXM5 card.
_SPECIFICATION = f"""
gpu_device_info {{
  cuda_compute_capability {{ major: 9 minor: 0 }}
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: {MEMORY_BYTES} memory_bandwidth: 3350000000000 l2_cache_size: {50 * 2**20}
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: {48 * 1024} shared_memory_per_block_optin: {227 * 1024}
  shared_memory_per_core: {228 * 1024}
  block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
}}
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
"""


@contextmanager
def pretend_devices() -> Iterator[Mesh]:
    """Yields the cards' mesh. During the block, `bst_jax.training` takes them for its devices."""
    jax.devices()  # This makes JAX load its CUDA plugin.
    if "cuda" not in xla_bridge._topology_factories:
        raise SystemExit('This check needs the CUDA compiler: pip install ".[h100]"')
    make_topology: Any = xla_bridge._topology_factories["cuda"]
    topology = make_topology("h100", target_config=_SPECIFICATION, topology=f"1x1x{COUNT}")
    mesh = Mesh(topology._make_compile_only_devices(), (devices.AXIS,))
    with (
        mock.patch.multiple(jax, device_count=lambda: COUNT, default_backend=lambda: "gpu"),
        mock.patch.object(devices, "_mesh", lambda: mesh),
    ):
        yield mesh
