"""Checks of a log's columns, and of what is declared about its propensities."""

import math
import warnings
from typing import Any

import numpy as np

from pbjax._numerics.checks import Domain, listed, require, scalar
from pbjax._numerics.precision import float64
from pbjax.certificates._groups import column
from pbjax.divergences import kl_inverse

_LEVEL = Domain("between 1e-12 and 1", lambda p: (p >= 1e-12) & (p <= 1))
# A floor of 1/3 may have been logged as 0.3333. Such a round is clipped, which is always safe.
_SLACK = 1e-3


def allowed(floor: float, n_actions: int, option: str) -> Domain:
    """The propensities that are possible if every action has a declared floor."""
    low, others = floor * (1 - _SLACK), n_actions - 1
    words = (
        f"at least {option}, {floor:g}, and at most the {max(floor, 1 - others * floor):g} that "
        "the other actions leave (without it, small ones are clipped)"
    )
    return Domain(words, lambda p: (p >= low) & (p <= 1 - others * low + _SLACK))


def indices(name: str, values: Any, length: int, rows: int | None = None) -> np.ndarray:
    """A column of whole numbers below `length`."""
    words = f"whole numbers from 0 to {length - 1}"
    domain = Domain(words, lambda x: (x >= 0) & (x < length) & (x == np.floor(x)))
    return numbers(name, values, rows, domain).astype(np.int64)


def checked_states(states: Any, n_states: int, rows: int) -> np.ndarray:
    if np.ndim(states) == 2 and np.shape(states)[1] > 1:
        raise ValueError(
            "states must be one number for each round: learn_softmax_policy takes features"
        )
    return indices("states", states, n_states, rows)


def numbers(name: str, values: Any, rows: int | None, domain: Domain) -> np.ndarray:
    array = column(name, values, rows)
    array = np.array(array.tolist()) if array.dtype == object else array
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"{name} must be numbers, got values like {array[0].item()!r:.40}: number names by "
            "their place in a list, as pandas.Categorical(values, names).codes does"
        )
    require(name, array, domain)
    return array.astype(np.float64)


def check_frequencies(actions: np.ndarray, propensities: np.ndarray, n_actions: int) -> None:
    """Warn if an action occurs more often than its propensities allow.

    With true ones, 1[action]·min(1, level/propensity) has an expectation of at most the level.
    """
    level, n = 1 / (2 * n_actions), len(actions)
    means = np.bincount(actions, np.minimum(1, level / propensities)) / n
    with float64():
        limit = float(kl_inverse(1.1 * level, math.log(1e9 * n_actions) / n))
    if means.max() > limit + 1e-9:
        warnings.warn(
            f"action number {means.argmax()} occurs about {means.max() / level:.2g} times as often "
            "as its propensities say. Unless they are the true ones, the certificate is void.",
            stacklevel=4,
        )


def levels_of(floor: Any, clip: Any, n_actions: int, propensities: np.ndarray) -> np.ndarray:
    """The smallest propensities to divide by."""
    if floor is not None and clip is not None:
        raise ValueError("give floor, which no propensity is below, or clip, but not both")
    if floor is not None:
        floor = scalar("floor", floor, _LEVEL)
        if floor * n_actions > 1 + _SLACK:
            raise ValueError(f"floor is {floor:g}, but {n_actions} actions cannot all have that")
        require("propensities", propensities, allowed(floor, n_actions, "floor"))
        return np.array([floor])
    if clip is None:
        return 2.0 ** np.arange(-4, math.floor(math.log2(n_actions)) + 1) / n_actions
    return listed("clip", clip, _LEVEL)
