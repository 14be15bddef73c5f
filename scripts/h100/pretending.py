"""Making pbjax trace its code for an accelerator, and describing one to the compiler."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
from jax.experimental import topologies

from pbjax._jaxpr import compilation

# NVIDIA's figures for the H100 SXM, in the form of XLA's GpuTargetConfigProto.
_DEVICE = {
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 84_942_979_072,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
}


def h100s(count: int) -> list[Any]:
    """Devices that can be compiled for, and run nothing."""
    device = " ".join(f"{name}: {value}" for name, value in _DEVICE.items())
    target = (
        f'gpu_device_info {{ {device} }} platform_name: "CUDA" '
        'dnn_version_info { major: 9 minor: 10 } device_description_str: "NVIDIA H100 80GB HBM3"'
    )
    return topologies.get_topology_desc(
        platform="cuda", target_config=target, topology=f"1x1x{count}"
    ).devices


@contextlib.contextmanager
def traced_for(platform: str) -> Iterator[None]:
    """pbjax takes the path of this platform, whatever runs it. No trace is shared with outside."""

    def forget() -> None:
        jax.clear_caches()
        compilation._slot.cache_clear()

    forget()
    try:
        with mock.patch("pbjax._numerics.precision._platform", lambda: platform):
            yield
    finally:
        forget()
