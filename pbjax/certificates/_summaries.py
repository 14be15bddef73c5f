"""The few numbers that a certificate records, for bounds that take something else."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from pbjax import bounds
from pbjax._numerics.checks import FINITE, RISK, scalar
from pbjax.bounds._betting import anytime_radius, betting_statistics
from pbjax.bounds._densities import alphabet_statistics, radius_of
from pbjax.bounds._stakes import Radius, staked
from pbjax.certificates._theorems import Bound, unwrap

Summary = tuple[Bound, dict[str, float]]


def summarised(
    bound: Bound, risk: float, kl: float, n: int, delta: float, statistics: Mapping[str, Any]
) -> Summary:
    """The bound as a function of single numbers, and those that it needs beside the usual."""
    theorem, _, options = unwrap(bound)
    if theorem == "coin_betting":
        losses, weights = _arrays(theorem, statistics, "losses", "weights")
        found = betting_statistics(losses, weights, kl, delta)
        if len(losses) != n:
            raise ValueError(f"n is {n}, but the losses and weights give n = {len(losses)}")
        return _staked(risk, anytime_radius, *found)
    if theorem == "finite_alphabet":
        if set(options) != {"symbols"}:
            raise ValueError("finite_alphabet needs symbols set, with functools.partial")
        shares, losses = _arrays(theorem, statistics, "frequencies", "losses")
        found = alphabet_statistics(shares, losses, kl, n, delta, **options)
        return _staked(risk, radius_of(n, **options), *found)
    if theorem == "test_set":
        if kl != 0 or abs(risk * n - round(risk * n)) >= 1e-3:
            raise ValueError("test_set needs kl = 0 and a risk that is a count of errors over n")
        bound = _test_set
    return bound, _recorded(theorem, statistics)


def _arrays(theorem: str, statistics: Mapping[str, Any], *names: str) -> list[np.ndarray]:
    if set(statistics) != set(names):
        raise ValueError(f"{theorem} needs the statistics {list(names)}")
    return [np.asarray(statistics[name], np.float64) for name in names]


def _staked(risk: float, radius: Radius, own: Any, centre: Any, stake: Any) -> Summary:
    if not math.isclose(own, risk, rel_tol=1e-4):
        raise ValueError(f"risk is {risk}, but the statistics give risk = {own}")
    figures = {"centre": max(risk, centre), "stake": stake}
    return functools.partial(staked, radius=radius), _numbers(figures)


def _numbers(statistics: Mapping[str, Any]) -> dict[str, float]:
    return {name: scalar(name, x, FINITE) for name, x in statistics.items()}


def _recorded(theorem: str, statistics: Mapping[str, Any]) -> dict[str, float]:
    """Our bounds read a statistic that rounding took below 0 as 0, so that is what is recorded."""
    found, is_ours = _numbers(statistics), theorem in bounds.__all__
    return {name: max(0.0, x) if is_ours and RISK.contains(x) else x for name, x in found.items()}


def _test_set(risk: Any, kl: Any, n: Any, delta: Any) -> Any:
    return bounds.test_set(jnp.round(risk * n), n, delta)
