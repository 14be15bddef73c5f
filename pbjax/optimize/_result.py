"""What `minimize` returns, and the test that tells a minimum from a ceiling."""

import dataclasses
import enum
from typing import Any

import jax
import numpy as np
from jax import Array

from pbjax._numerics.checks import is_traced


class Code(enum.IntEnum):
    """How a run ended. One that is still going has not met any other end yet."""

    STEP_LIMIT = 0
    CONVERGED = 1
    STALLED = 2
    SATURATED = 3
    NAN = 4


NAMES = np.array(["step limit", "converged", "stalled", "saturated", "nan"])
ASIDE = [sign * length for length in (1, 10, 0.1, 100, 0.01) for sign in (1, -1)]  # to probe by


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Fit:
    """The end of a run of `minimize`. It is a pytree, so `vmap` stacks every field.

    Attributes:
        params: The best point found, or the last one if the objective is noisy.
        value: The objective there. A noisy one is averaged over whole passes through the data.
        steps: The number of updates made.
        trace: The objective at the start and after each update. Under `jit` or `vmap` it is padded
            with NaN to the step limit.
        aux: With `has_aux`, the aux at `params`. In a noisy run its scalars are averaged as `value`
            is, and its other leaves come from the first `batch_size` rows.
        traces: With `has_aux`, the aux with each scalar traced as `trace` is, in floating point,
            and with None for the other leaves.
        state: With `state`, the one that belongs to `params`.
    """

    params: Any
    value: Array
    steps: Array
    trace: Array
    _code: Array
    aux: Any = None
    traces: Any = None
    state: Any = None

    @property
    def converged(self) -> Array:
        """Whether the run ended at a minimum."""
        return self._code == int(Code.CONVERGED)

    @property
    def status(self) -> Any:
        """How the run ended, as a string or an array of them. Read it outside `jit` and `vmap`.

        - "converged": the gradient has vanished, or a noisy run has nothing left to gain.
        - "step limit": allow more `steps`, or the run is too noisy to tell.
        - "stalled": no step lowers the objective although it has a slope, as at a kink.
        - "saturated": the objective is flat, as a bound is at 1. Train on `seeger_objective`.
        - "nan": the objective or its gradient stopped being finite.
        """
        names = NAMES[np.asarray(self._code)]
        return names if names.ndim else str(names)

    def __repr__(self) -> str:
        # A transformation may put tracers, shapes or axes in place of the arrays.
        is_known = isinstance(self._code, np.ndarray | Array) and not is_traced(self._code)
        status = f"status={self.status!r}, " if is_known else ""
        return f"Fit({status}value={self.value}, steps={self.steps})"


def scattered(xp: Any, x: Any) -> Any:
    """A step aside from `x` that favours no coordinate, in NumPy or in JAX."""
    bits = (xp.arange(1, x.size + 1, dtype=np.uint32) * np.uint32(0x9E3779B9)).astype(np.int32)
    return bits.reshape(x.shape).astype(x.dtype) * 2.0**-31 * xp.maximum(1, abs(x))


def has_risen(value: Any, lowest: Any) -> Any:
    """Whether a probe is clearly higher. If none is, the objective is at its ceiling."""
    return value > lowest + 1e-4 * abs(lowest)
