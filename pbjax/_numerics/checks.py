"""Checks of concrete arguments. They need no JAX, and neither does reading a certificate."""

import math
import numbers
import sys
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np


class Domain(NamedTuple):
    """The values that an argument may take.

    Attributes:
        ends: The true range, if `contains` also admits values that rounding took just outside it.
            Such values are clipped to this range.
        description: The words that complete "x must be" in an error.
        contains: An elementwise test, which works on NumPy and JAX arrays alike.
    """

    description: str
    contains: Callable[[Any], Any]
    ends: tuple[float, float] | None = None


def rounded_range(description: str, low: float, high: float, slack: float) -> Domain:
    """The domain [low, high] of a computed statistic, which rounding may exceed by `slack`."""
    return Domain(description, lambda x: (x >= low - slack) & (x <= high + slack), (low, high))


UNIT = Domain("in [0, 1]", lambda x: (x >= 0) & (x <= 1))
OPEN_UNIT = Domain("strictly between 0 and 1", lambda x: (x > 0) & (x < 1))
POSITIVE_UNIT = Domain("above 0 and at most 1", lambda x: (x > 0) & (x <= 1))
NON_NEGATIVE = Domain("at least 0", lambda x: x >= 0)
POSITIVE = Domain("positive and finite", lambda x: (x > 0) & (x < math.inf))
AT_LEAST_ONE = Domain("finite and at least 1", lambda x: (x >= 1) & (x < math.inf))
FINITE = Domain("finite", lambda x: abs(x) < math.inf)
FINITE_NON_NEGATIVE = Domain("finite and at least 0", lambda x: (x >= 0) & (x < math.inf))
WHOLE = Domain("1 in total", lambda total: abs(total - 1) < 1e-4)
# A computed KL can be slightly negative, since it sums many float32 terms that nearly cancel.
# Rounding can also take a risk, or another mean of numbers in [0, 1], just out of its range.
KL = rounded_range("at least 0", 0, math.inf, 1e-3)
RISK = rounded_range("in [0, 1]", 0, 1, 1e-6)


def within(name: str, low: float, high: float) -> Domain:
    """Return the `Domain` [low, high], whose error says that the range comes from `name`."""
    return Domain(f"in {name}, [{low}, {high}]", lambda x: (x >= low) & (x <= high))


def is_traced(tree: Any) -> bool:
    """Whether any leaf is a tracer, as inside `jit`, `vmap` or `grad`."""
    if (jax := sys.modules.get("jax")) is None:  # nothing is traced before JAX is loaded
        return False
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def array_without_mask(name: str, value: Any) -> np.ndarray:
    """Convert `value` to an array. Raise if an entry is masked, which `np.asarray` would expose."""
    if np.ma.is_masked(value):
        place = ", ".join(map(str, np.argwhere(np.ma.getmaskarray(value))[0]))
        raise ValueError(f"{name} is missing (masked){f' at index {place}' if place else ''}")
    return np.asarray(value)


def require(name: str, value: Any, domain: Domain) -> None:
    """Raise unless every entry of a concrete `value` lies in `domain`. Traced values pass."""
    if is_traced(value):
        return
    array = array_without_mask(name, value)
    if array.dtype.kind in "OSUcMm":
        raise TypeError(f"{name} must be a real number or an array of them, got {value!r}")
    array = array.astype(np.float64, copy=False)
    outside = ~np.asarray(domain.contains(array))
    if outside.any():
        index = np.unravel_index(outside.argmax(), outside.shape)
        place = f" at index {', '.join(map(str, index))}" if index else ""
        raise ValueError(f"{name} must be {domain.description}, got {array[index]}{place}")


def scalar(name: str, value: Any, domain: Domain) -> float:
    """Check that `value` is one concrete number in `domain`, and return it as a float."""
    if is_traced(value):
        raise TypeError(f"{name} must be a concrete number here: call this outside jit and vmap")
    require(name, value, domain)
    if np.ndim(value):
        raise ValueError(f"{name} must be one number, got an array of shape {np.shape(value)}")
    return float(np.clip(float(value), *domain.ends) if domain.ends else value)


def count(name: str, value: Any) -> int:
    """Check that `value` is one concrete whole number, at least 1, and return it as an int."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 1:
        return int(value)
    number = scalar(name, value, AT_LEAST_ONE)
    if isinstance(value, bool) or not number.is_integer():
        raise ValueError(f"{name} must be a whole number, got {value}")
    return int(number)


def check_list(name: str, values: Any, domain: Domain = POSITIVE) -> np.ndarray:
    """Check one number or a list against `domain`, and return them sorted, without repeats."""
    require(name, values, domain)
    if np.ndim(values) > 1 or not np.size(values):
        raise ValueError(f"{name} must be one number or a list, got shape {np.shape(values)}")
    return np.unique(np.asarray(values, np.float64))


def interval(name: str, ends: Any) -> tuple[float, float]:
    """Check a pair (low, high), whose length must be positive and possible to square."""
    require(name, ends, FINITE)
    if np.shape(ends) != (2,) or not ends[0] < ends[1]:
        raise ValueError(f"{name} must be (low, high) with low < high, got {ends}")
    if not 1e-150 < float(ends[1]) - float(ends[0]) < 1e150:
        raise ValueError(f"the length of {name} cannot be squared in float64: rescale {ends}")
    return float(ends[0]), float(ends[1])


def one_of(name: str, value: Any, options: Collection[str]) -> None:
    """Raise unless `value` is one of the named options."""
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")
