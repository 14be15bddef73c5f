"""Choosing the devices on which work runs."""

import importlib.util
import sys
from collections.abc import Sequence
from typing import Any

import jax


def default_devices() -> list[Any]:
    """The device of `jax.default_device` if one is set, and otherwise those of all processes."""
    chosen = jax.default_device.value
    if chosen is None:
        return jax.devices()
    return jax.local_devices(backend=chosen)[:1] if isinstance(chosen, str) else [chosen]


def local_devices() -> list[Any]:
    """The default devices that belong to this process."""
    return [device for device in default_devices() if device.process_index == jax.process_index()]


def first_local(devices: Sequence[Any]) -> Any:
    """The first of these devices that belongs to this process."""
    return next(device for device in devices if device.process_index == jax.process_index())


def on_accelerator() -> bool:
    """Whether the default device is something other than a CPU."""
    return _platform() != "cpu"


def float64_device() -> Any:
    """The default device for float64 work: the CPU in place of a TPU or Metal, which lack it."""
    return "cpu" if _platform().lower() in ("tpu", "metal") else jax.default_device.value


def _platform() -> str:
    return local_devices()[0].platform


def named_devices(devices: str | Sequence[Any] | None) -> list[Any]:
    """List the devices that an argument stands for: a list, a name such as "gpu", or None."""
    if devices is None:
        return default_devices()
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
