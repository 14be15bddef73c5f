"""The scope in which certified quantities are computed."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pbjax._numerics.devices import float64_device

_widening = contextvars.ContextVar("widening", default=False)


@contextlib.contextmanager
def float64() -> Iterator[None]:
    """Enable float64 and full-precision matrix products for the length of the block.

    Enter it outside any transformation, and let only NumPy arrays and Python floats leave it.
    Where the default device lacks float64, the block runs on the CPU.
    """
    device = jax.default_device(float64_device())
    with device, jax.enable_x64(True), jax.default_matmul_precision("highest"):
        yield


@contextlib.contextmanager
def widening() -> Iterator[None]:
    """Enable float64 for code that was written for float32: `minimize` casts its start up too."""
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
