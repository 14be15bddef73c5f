"""Three ways to turn a round into a term in [0, 1], whose mean bounds a policy's value from below.

Rewards are in [0, 1] here. Each estimator gives its `terms`, the `bound` on their mean, and the
`span` that maps that bound to a value: start + length × bound. It is a pytree, so that a training
compiles once for a whole list.
"""

import dataclasses
import functools
import math
from fractions import Fraction
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax import bounds
from pbjax._numerics.special import at_most
from pbjax.certificates._claim import Evidence, Side
from pbjax.certificates._theorems import Bound

_CLIP_FIXED = "The floor, or the list of levels at which to clip, was fixed without the log."
_FLOOR = "Every action, logged or not, had at least the floor as its probability in every round."
_SMOOTHED = (
    "The estimate averages ln(1 + λ·reward/propensity)/λ, for a λ from a list that was fixed "
    "without the log. The lam shown is λ times the largest such term in this log, or 1."
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Smoothing:
    """Logarithmic smoothing: ln(1 + λ·reward/propensity)/λ. It needs no limit on that ratio.

    Attributes:
        unit: The largest term in the log, and at least 1. The bound is the same in any unit, and
            this one lets a sampled mean of the terms be corrected.
    """

    lam: float
    unit: float

    name = "smoothing"
    assumptions = (_SMOOTHED,)

    @property
    def span(self) -> tuple[Fraction, Fraction]:
        return Fraction(0), Fraction(self.unit)

    def for_fixed_policy(self, largest_chance: float) -> "Smoothing":
        return self

    def terms(self, rewards: np.ndarray, propensities: np.ndarray, chances: Any) -> np.ndarray:
        weighted = chances * _weighted(rewards, propensities)
        return np.log1p(self.lam * weighted) / (self.lam * self.unit)

    def bound(self, *, anytime: bool) -> Bound:
        return functools.partial(bounds.log_smoothing, lam=self.lam * self.unit)

    def objective(self, evidence: Evidence, n: Array, delta: Array) -> Array:
        """The bound rises with this exponent, which keeps its slope where the bound is 0."""
        return (evidence.kl - jnp.log(delta)) / (self.lam * n) - self.unit * evidence.risk


@dataclasses.dataclass(frozen=True)
class _Capped:
    """An estimator whose weights are at most 1/`level`, so that the kl bound applies."""

    level: float

    name = "clip"

    def for_fixed_policy(self, largest_chance: float) -> Self:
        """Its weights are smaller, but a cap below 1 would only throw rewards away."""
        return dataclasses.replace(self, level=min(1.0, self.level / largest_chance))

    def bound(self, *, anytime: bool) -> Bound:
        return drifting_kl("lower", anytime=anytime)

    def objective(self, evidence: Evidence, n: Array, delta: Array) -> Array:
        """−ln of the lower bound without drift.

        The certificate's own bound is the best of a grid, so it has kinks, and is 0 on a poor log.
        """
        # Without any reward the kl bound is 0, whatever the policy. A little keeps its log finite.
        mean = at_most(evidence.risk + 0.1 / n, 1)
        lower = bounds.martingale_kl(mean, evidence.kl, n, delta, side="lower")
        return 1 - jnp.log(lower + 1e-300)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Clipping(_Capped):
    """No propensity counts as less than `level`, so the weights are capped at 1/level.

    A term's expectation given the past is at most the value times the level, with equality if no
    weight reaches past the cap.
    """

    assumptions = (_CLIP_FIXED,)

    @property
    def span(self) -> tuple[Fraction, Fraction]:
        return Fraction(0), 1 / Fraction(self.level)

    def terms(self, rewards: np.ndarray, propensities: np.ndarray, chances: Any) -> np.ndarray:
        return rewards * np.minimum(1, self.level * chances / propensities)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Costs(_Capped):
    """1 less the weighted cost, which is 1 − reward. No propensity may be below `level`.

    That is unbiased too, and far less noisy where rewards are high.
    """

    assumptions = (_CLIP_FIXED, _FLOOR)

    @property
    def span(self) -> tuple[Fraction, Fraction]:
        return 1 - 1 / Fraction(self.level), 1 / Fraction(self.level)

    def terms(self, rewards: np.ndarray, propensities: np.ndarray, chances: Any) -> np.ndarray:
        return 1 - self.level * chances * (1 - rewards) / propensities


Estimator = Smoothing | Clipping | Costs


def smoothings(
    rewards: np.ndarray, propensities: np.ndarray, *, anytime: bool
) -> tuple[Smoothing, ...]:
    """The list of λ. The best is near √(2(kl + ln(1/δ))/(n·E Z²)), for the weighted reward Z."""
    n, largest = len(rewards), _weighted(rewards, propensities).max()
    lams = 2.0 ** np.arange(-14, 2) if anytime else 2.0 ** np.arange(-1, 7) / math.sqrt(n)
    return tuple(Smoothing(lam, max(1.0, math.log1p(lam * largest) / lam)) for lam in lams.tolist())


def _weighted(rewards: np.ndarray, propensities: np.ndarray) -> np.ndarray:
    return rewards / np.maximum(propensities, 1e-100)  # which cannot overflow, and is never more


def drifting_kl(side: Side, *, anytime: bool) -> Bound:
    """The bound for terms in [0, 1] whose expectations may change from round to round."""
    options: dict[str, Any] = {"anytime": True} if anytime else {}
    return functools.partial(bounds.martingale_kl, drift=True, side=side, **options)
