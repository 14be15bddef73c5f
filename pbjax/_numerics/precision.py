"""Floating-point precision: the float64 scope, narrow types, and the devices that support them."""

import contextlib
import contextvars
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_widening = contextvars.ContextVar("widening", default=False)


def local_devices() -> list[Any]:
    """The default devices that belong to this process."""
    return [x for x in named_devices(None) if x.process_index == jax.process_index()]


def first_local(devices: Sequence[Any]) -> Any:
    """The first of these devices that belongs to this process."""
    return next(device for device in devices if device.process_index == jax.process_index())


def on_accelerator() -> bool:
    """Whether the default device is something other than a CPU."""
    return _platform() != "cpu"


def _platform() -> str:
    return local_devices()[0].platform


def named_devices(devices: str | Sequence[Any] | None) -> list[Any]:
    """List the devices that an argument stands for: a list, a name such as "gpu", or None.

    None is the device of `jax.default_device` if one is set, and otherwise those of all processes.
    """
    if devices is None:
        if isinstance(chosen := jax.default_device.value, str):
            return jax.local_devices(backend=chosen)[:1]
        return jax.devices() if chosen is None else [chosen]
    if isinstance(devices, str):
        try:
            return jax.devices(devices)
        except RuntimeError:
            remedy = _gpu_remedy() if devices in ("gpu", "cuda") else ""
            raise ValueError(f"JAX finds no device of the kind {devices!r}{remedy}") from None
    listed: list[Any] = list(devices) if isinstance(devices, Sequence) else []
    if not listed or not all(isinstance(device, jax.Device) for device in listed):
        raise TypeError(f'devices must be "cpu", "gpu" or a list of JAX devices, got {devices!r}')
    if len(set(listed)) < len(listed) or len({device.platform for device in listed}) > 1:
        raise ValueError(f"devices must be distinct and of one kind, got {listed}")
    if all(device.process_index != jax.process_index() for device in listed):
        raise ValueError("devices holds none that belongs to this process")
    return listed


def _gpu_remedy() -> str:
    if sys.platform != "linux":
        return ": JAX's builds for CUDA are for Linux only"
    if any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)):
        return ": its CUDA plugin is installed, so check the driver (nvidia-smi) and JAX_PLATFORMS"
    return ": install pbjax's cuda extra"


@contextlib.contextmanager
def float64() -> Iterator[None]:
    """Enable float64 and full-precision matrix products for the length of the block.

    Enter it outside any transformation, and let only NumPy arrays and Python floats leave it.
    On a TPU or Metal, which lack float64, the block runs on the CPU.
    """
    is_lacking = _platform().lower() in ("tpu", "metal")
    device = jax.default_device("cpu" if is_lacking else jax.default_device.value)
    with device, jax.enable_x64(True), jax.default_matmul_precision("highest"):
        yield


@contextlib.contextmanager
def widening() -> Iterator[None]:
    """Run float32 code in float64 within the block, where `minimize` upcasts its parameters too."""
    token = _widening.set(True)
    try:
        with float64():
            yield
    finally:
        _widening.reset(token)


def is_widening() -> bool:
    """Whether the caller is inside a `with widening():` block."""
    return _widening.get()


def is_narrow(x: Any, *, than: type = np.float64) -> bool:
    """Whether an array or a dtype is floating-point, with fewer bits than the type `than`."""
    dtype = getattr(x, "dtype", x)
    if not isinstance(dtype, np.dtype):  # random keys and pandas have types of their own
        return False
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < np.dtype(than).itemsize


def is_subnormal(x: Array) -> Array:
    """Whether `x` is a positive subnormal number, which XLA's arithmetic treats as 0."""
    info = jnp.finfo(x.dtype)
    bits = lax.bitcast_convert_type(x, f"int{info.bits}")
    return (bits > 0) & (bits < 1 << info.nmant)
