"""Warnings that say why a run went wrong: where a NaN arose, or why nothing moved."""

import traceback
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import jax
import numpy as np
import optax
from jax import Array

from pbjax.optimize._objective import Leaves
from pbjax.optimize._result import Fit

# An objective for one step, and a point at which it may have failed.
Suspect = tuple[Callable[[Leaves], Array], Leaves]

_LIBRARIES = [Path(jax.__file__).parent, Path(optax.__file__).parent, Path(__file__).parents[1]]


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
    except Exception as error:  # given concrete arguments, a bound names the bad one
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
    """A sentence on the first operation that gives NaN, if JAX can tell."""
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
    """The innermost line of the user's own code. For a gradient, JAX gives it as the cause."""
    frames = [
        frame
        for source in (error, error.__cause__)
        for frame in traceback.extract_tb(source.__traceback__ if source else None)
        if not any(map(Path(frame.filename).is_relative_to, _LIBRARIES))
    ]
    return f" at {Path(frames[-1].filename).name}, line {frames[-1].lineno}" if frames else ""
