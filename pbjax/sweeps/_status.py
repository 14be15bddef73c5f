"""How a cell ended."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax.optimize import _result

# From best to worst. A cell that trains nothing is "ok" or "nan". Files hold these positions.
NAMES = ("ok", "converged", "step limit", "stalled", "saturated", "nan")
FAILED = NAMES.index("nan")
_OF_RUN = np.array([NAMES.index(name) for name in _result.NAMES], np.int8)


def of_cell(value: Array, codes: Sequence[Array]) -> Array:
    """The worst end among a cell's runs of `minimize`, or failure if its value is NaN."""
    own = jnp.where(jnp.isnan(value), FAILED, 0).astype(jnp.int8)
    ends = (jnp.asarray(_OF_RUN)[code].reshape(*value.shape, -1).max(axis=-1) for code in codes)
    return functools.reduce(jnp.maximum, ends, own)
