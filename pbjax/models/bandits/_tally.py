"""Sums in 64-bit fixed point, as pairs of 32-bit words, which work whether or not float64 is on.

A float32 stops counting at 2²⁴. These add without rounding up to ±2³⁹, in steps of 2⁻²⁴.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

RESOLUTION = 2.0**-24
_WORD = 2.0**32
_HIGH = RESOLUTION * _WORD


def zeros(*shape: int) -> Array:
    """Tallies of 0. The last axis holds the low word and then the high one."""
    return jnp.zeros((*shape, 2), jnp.uint32)


def plus(tally: Array, x: Array) -> Array:
    """The tally with a float32 added, which is first rounded towards 0 to whole steps."""
    size = abs(x) / _HIGH
    whole = jnp.floor(size)
    low, high = ((size - whole) * _WORD).astype(jnp.uint32), whole.astype(jnp.uint32)
    low, high = jnp.where(x < 0, -low, low), jnp.where(x < 0, -high - (low > 0), high)
    total = tally[..., 0] + low
    return jnp.stack([total, tally[..., 1] + high + (total < low)], axis=-1)


def roughly(tally: Array) -> Array:
    """The value in float32."""
    low, high = tally[..., 0].astype(jnp.float32), tally[..., 1].astype(jnp.int32)
    return high.astype(jnp.float32) * _HIGH + low * RESOLUTION


def exactly(tally: Array | np.ndarray) -> np.ndarray:
    """The value in float64, on the host. Whole numbers are exact, and others correctly rounded."""
    words = np.asarray(tally)
    return words[..., 1].astype(np.int32) * _HIGH + words[..., 0] * RESOLUTION
