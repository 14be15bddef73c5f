"""What `minimize` returns, and the warnings that say why a run went wrong."""

import dataclasses
import enum
import traceback
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from jax import Array

from pbjax._numerics.checks import is_traced
from pbjax.optimize._objective import Leaves

# An objective for one step, and a point at which it may have failed.
Suspect = tuple[Callable[[Leaves], Array], Leaves]

_LIBRARIES = [Path(jax.__file__).parent, Path(optax.__file__).parent, Path(__file__).parents[1]]


class Code(enum.IntEnum):
    """How a run ended. A run that is still going has the code `STEP_LIMIT`."""

    STEP_LIMIT = 0
    CONVERGED = 1
    STALLED = 2
    SATURATED = 3
    NAN = 4


NAMES = np.array(["step limit", "converged", "stalled", "saturated", "nan"])
# The lengths of the steps aside from a run's end that tell a minimum from a plateau.
ASIDE = [sign * length for length in (1, 10, 0.1, 100, 0.01) for sign in (1, -1)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Fit:
    """The end of a run of `minimize`. It is a pytree, so `vmap` stacks every field.

    Attributes:
        params: The best point found, or the last one if the objective is noisy.
        value: The objective at `params`. A noisy one is averaged over whole passes of the data.
        steps: The number of updates made.
        trace: The objective at the start and after each update. Under `jit` or `vmap` it is padded
            with NaN to the step limit.
        aux: With `has_aux`, the aux at `params`. In a noisy run its scalars are averaged as `value`
            is, and its other leaves come from the first `batch_size` rows.
        traces: With `has_aux`, the aux with each scalar replaced by its value at every step, in
            floating point, and with None for the other leaves.
        state: With `state`, the model's state that belongs to `params`.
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
        - "stalled": no step lowers the objective although its gradient is not 0, as at a kink.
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
    """A fixed pseudo-random step from `x`, on the scale of its entries. `xp` is NumPy or JAX."""
    bits = (xp.arange(1, x.size + 1, dtype=np.uint32) * np.uint32(0x9E3779B9)).astype(np.int32)
    return bits.reshape(x.shape).astype(x.dtype) * 2.0**-31 * xp.maximum(1, abs(x))


def has_risen(value: Any, lowest: Any) -> Any:
    """Whether `value` is clearly above `lowest`, as a step aside from a true minimum is."""
    return value > lowest + 1e-4 * abs(lowest)


def warn_of_nan(fit: Fit, suspects: Iterable[Suspect], names: Sequence[str]) -> None:
    """Warn of a run that met NaN. The failing step is repeated uncompiled, to find the cause."""
    causes = filter(None, (_cause(f, point, names) for f, point in suspects))
    cause = next(causes, "The objective is finite there, so suspect the optimiser's update.")
    warnings.warn(
        f"minimize met NaN or infinity by step {fit.steps} and kept the best point before. {cause}",
        RuntimeWarning,
        stacklevel=3,
    )


def warn_if_unmoved(fit: Fit, start: Leaves, end: Leaves) -> None:
    if fit.status == "step limit" and all(map(np.array_equal, start, end)):
        warnings.warn(
            "minimize returns its start. The optimiser's steps are too small to change these "
            "floating-point numbers, or so large that none improved, or every leaf is frozen.",
            RuntimeWarning,
            stacklevel=3,
        )


def _cause(f: Callable[[Leaves], Array], point: Leaves, names: Sequence[str]) -> str | None:
    if leaf := _first_not_finite(point, names):
        return f"The leaf {leaf!r} is not finite, from the start or after the optimiser's update."
    try:
        value = f(point)
    except Exception as error:  # on concrete arguments, a bound raises and names the bad one
        origin = _origin(f, point) if "got nan" in str(error) else ""
        return f"There the objective fails{_place(error)}: {error}.{origin}"
    if not np.isfinite(value):
        hint = " A bound is infinite at an infinite KL, and seeger_objective at a risk of 1."
        return f"The objective is {value}.{hint if np.isinf(value) else _origin(f, point)}"
    if leaf := _first_not_finite(jax.grad(f)(point), names):
        origin = _origin(jax.grad(f), point)
        return f"The objective is finite, but not its gradient in {leaf!r}.{origin}"
    return None


def _first_not_finite(leaves: Leaves, names: Sequence[str]) -> str | None:
    pairs = zip(names, leaves, strict=True)
    return next((name for name, leaf in pairs if not np.isfinite(leaf).all()), None)


def _origin(f: Callable[[Leaves], object], point: Leaves) -> str:
    """A sentence that names the first operation in `f` to give NaN, or "" if JAX cannot tell."""
    try:
        with jax.debug_nans(True):
            f(point)
    except FloatingPointError as error:
        words = str(error).splitlines()[0].rstrip(".")
        return f" The first NaN arose{_place(error)}: {words}."
    except Exception:  # the caller has already said what is wrong
        pass
    return ""


def _place(error: BaseException) -> str:
    """The words " at file, line n" for the innermost frame of the user's code in a traceback."""
    frames = [
        frame
        for source in (error, error.__cause__)
        for frame in traceback.extract_tb(source.__traceback__ if source else None)
        if not any(map(Path(frame.filename).is_relative_to, _LIBRARIES))
    ]
    return f" at {Path(frames[-1].filename).name}, line {frames[-1].lineno}" if frames else ""
