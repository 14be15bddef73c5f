"""Corrections for Monte Carlo error, which make a sampled risk and statistics safe for a bound."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp

from pbjax._numerics.arrays import floats
from pbjax._numerics.rounding import pad, pad_signed
from pbjax._numerics.special import at_most
from pbjax.bounds._variance_sensitive import stake_bound, two_point_bound
from pbjax.certificates._theorems import PIVOT, STAKE, Named, curvature_of
from pbjax.divergences import kl_inverse

Corrected = tuple[Any, dict[str, Any]]


class Sampled(NamedTuple):
    """A risk and statistics from `draws` independent draws, with the options of their bound.

    `surprise` is −ln of the probability that the correction may fail.
    """

    risk: Any
    statistics: Named
    options: Named
    draws: Any
    surprise: Any

    def raised(self, mean: Any) -> Any:
        """Raise a mean in [0, 1] past its error. The risk and each statistic may do so once."""
        radius = (jnp.log(1.0 + len(self.statistics)) + self.surprise) / self.draws
        return kl_inverse(jnp.clip(pad(mean), 0, 1), radius)


def _each(s: Sampled) -> Corrected:
    """Raise the risk and each statistic, which are all means in [0, 1]."""
    return s.raised(s.risk), {name: s.raised(value) for name, value in s.statistics.items()}


def _variance(s: Sampled) -> Corrected:
    """Raise the risk, and a variance that is a mean of terms in [0, ½]."""
    return s.raised(s.risk), {"variance": s.raised(2 * s.statistics["variance"]) / 2}


def _ratio(s: Sampled) -> Corrected:
    """Correct the inputs of `confusion_ratio`: the risk up, and the hits down."""
    return s.raised(s.risk), {"hits": (1 - s.raised(1 - s.statistics["hits"]) - 2.0**-52).clip(0)}


def _split(s: Sampled) -> Corrected:
    """Raise the parts of the loss below and above the pivot."""
    pivot, excess = s.options.get("pivot", PIVOT), s.statistics["excess"]
    below, above = pivot * s.raised((s.risk - excess) / pivot), s.raised(excess / (1 - pivot))
    excess = (1 - pivot) * above
    return pad(below + excess), {"excess": excess}


def _two_points(s: Sampled) -> Corrected:
    """Return the moments of the worst two-point law, once its mass at 1 is raised past its error.

    The odds of that mass are first rounded up past a point of the grid (rᵏ − 1)/draws, where r is
    1 + 1/√draws. The grid is charged. Each point fixes the one bet on the draws that would refute a
    false bound, as the bound is linear in the distance between the law's two points.
    """
    risk, variance, draws = floats(s.risk, s.statistics["variance"], s.draws)
    step, room = 1 / jnp.sqrt(draws), 1 - risk
    points = 2 + 2 * jnp.log1p(draws) / jnp.log1p(step)
    variance = pad(variance + step * (variance + room**2 / draws))
    raised = two_point_bound(risk, variance, pad(jnp.log(points) + s.surprise) / draws)
    above_low = raised - risk + variance / jnp.where(room > 0, room, 1)
    return raised, {"variance": pad((1 - raised) * above_low)}


def _bet(s: Sampled) -> Corrected:
    """Bound the mean of the bet's `tilted` loss by a second bet, on the draws.

    Return the figures of the constant loss that has this mean.
    """
    if set(s.statistics) != {"curvature", "draws_curvature", "draws_lam"}:
        raise ValueError(
            "a sampled bet needs the pilot draws of Problem.certify: elsewhere, use kl_variance"
        )
    named = (s.statistics[name] for name in ("curvature", "draws_curvature", "draws_lam"))
    risk, lam, curvature, again, stake = floats(s.risk, s.options.get("lam", STAKE), *named)
    scale = -jnp.log1p(-lam)
    mean = (pad_signed(lam * risk) + (pad(scale, 4) - lam) * curvature) / scale
    mean = at_most(stake_bound(mean, pad(again), s.surprise / s.draws, stake), 1)
    constant = at_most(stake_bound(mean * scale / lam, 0 * mean, 0 * mean, lam), 1)
    return constant, {"curvature": curvature_of(constant, lam)}


CORRECTIONS: dict[str, Callable[[Sampled], Corrected]] = {
    "bet": _bet,
    "each": _each,
    "ratio": _ratio,
    "split": _split,
    "two points": _two_points,
    "variance": _variance,
}
