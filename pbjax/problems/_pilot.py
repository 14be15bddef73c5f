"""Pilot draws, which settle the stakes of a bet and the number of draws for a tolerance.

They are independent of the draws that certify, so what they pick costs no δ.
"""

import bisect
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from jax import Array
from scipy.special import expit

from pbjax._numerics.arrays import key_for
from pbjax._numerics.precision import float64
from pbjax.certificates._claim import Claim, Evidence
from pbjax.certificates._record import MONTE_CARLO, Ledger
from pbjax.certificates._theorems import STAKE, curvature_of, tilted
from pbjax.problems._draws import Subsample, Tolerance, total_draws
from pbjax.problems._losses import require_within, sampled_evidence, terms_of

_STAKES = expit(np.arange(-8, 14.5, 0.5))
_SIZES = [round(2 ** (k / 4)) for k in range(24, 121)]  # 64 to 10⁹ draws
_LEAST_PILOT, _MOST_PILOT, _ENDLESS = 64, 1024, 10**15
_WORST_WEIGHT = 0.25  # of one draw, for a loss at the worst end that the pilot may have missed


def piloted(
    measure: Callable[..., Evidence],
    claim: Claim,
    kl: Any,
    ledger: Ledger,
    key: Array,
    draws: int | Subsample | Tolerance,
) -> tuple[Claim, Evidence]:
    """Sample the evidence for `claim`, after any pilot. Return it, and the claim with its stake.

    Args:
        measure: `DrawnLoss.measure_on_host`, as `measure(claim, key, draws, sums_of)`.
    """
    if not (picks_stakes(claim) or isinstance(draws, Tolerance)):
        return claim, measure(claim, key, draws, None)
    seen: list[np.ndarray] = []

    def sums(own: Claim, stake: Any, losses: np.ndarray, numbers: np.ndarray) -> dict[str, Any]:
        require_within(losses, numbers, own)
        return {name: x.sum() for name, x in _terms(losses, own, stake).items()}

    def kept(losses: np.ndarray, numbers: np.ndarray) -> dict[str, Any]:
        seen.append(losses)
        return sums(claim, STAKE, losses, numbers)

    # The pilot grows to an eighth of the draws that it calls for.
    size, total = 0, 0 if isinstance(draws, Tolerance) else total_draws(draws, claim.n)
    while (more := int(np.clip(total // 8, _LEAST_PILOT, _MOST_PILOT)) - size) > size // 2:
        measure(claim, key_for(f"pilot from {size}", key), Subsample(more), kept)
        size, expected = size + more, _forecast(np.concatenate(seen), claim, kl, ledger)
        total = _enough(expected, draws.gap) if isinstance(draws, Tolerance) else total
    if isinstance(draws, Tolerance):
        draws = Subsample(total) if total < claim.n else total
    if not picks_stakes(claim):
        return claim, measure(claim, key, draws, None)
    row, column = np.unravel_index((bounds := expected(total)).argmin(), bounds.shape)
    claim, stake = _staking(claim, claim.options.get("lam", _STAKES[row])), _STAKES[column]
    found = measure(claim, key, draws, functools.partial(sums, claim, stake))
    return claim, dataclasses.replace(found, statistics={**found.statistics, "draws_lam": stake})


def _forecast(
    losses: np.ndarray, claim: Claim, kl: Any, ledger: Ledger
) -> Callable[[int], np.ndarray]:
    """Return a function from a number of draws to the bound, if their losses are like these.

    A lower bound is negated. For a bet, the result is a table over its stake and that on the draws.
    """
    is_upper, weights = claim.side == "upper", np.append(np.ones(len(losses)), _WORST_WEIGHT)
    losses, stakes = np.insert(losses, len(losses), claim.quantity.range[is_upper], axis=0), {}
    if picks_stakes(claim):
        claim = _staking(claim, np.reshape(claim.options.get("lam", _STAKES), (-1, 1)))
        losses, stakes = losses[:, None, None], {"draws_lam": _STAKES}
    means = {k: np.average(x, 0, weights) for k, x in _terms(losses, claim, _STAKES).items()}

    def expected(draws: int) -> np.ndarray:
        evidence = dataclasses.replace(sampled_evidence(means | stakes, draws, claim), kl=kl)
        with float64():
            value = np.asarray(claim.value(evidence, ledger.delta(), ledger.delta(MONTE_CARLO)))
        return value if is_upper else -value

    return expected


def _enough(expected: Callable[[int], np.ndarray], gap: float) -> int:
    """The fewest draws with which the bound is expected within `gap` of that for endless draws."""
    most = expected(_ENDLESS).min() + gap
    place = bisect.bisect_left(_SIZES, True, key=lambda size: bool(expected(size).min() <= most))
    if place == len(_SIZES):
        raise ValueError(f"a tolerance of {gap} needs more than 10⁹ draws: widen it")
    return _SIZES[place]


def _staking(claim: Claim, lam: Any) -> Claim:
    return claim.but(bound=functools.partial(claim.bound, lam=lam))


def _terms(losses: np.ndarray, claim: Claim, stake: Any) -> dict[str, Any]:
    """Each draw's terms. A bet adds those of a second bet, at `stake`, on its own terms."""
    terms = terms_of(losses, claim)
    if picks_stakes(claim):
        own = terms["risk"] if claim.side == "upper" else 1 - terms["risk"]
        terms["draws_curvature"] = curvature_of(tilted(own, claim.options.get("lam", STAKE)), stake)
    return terms


def picks_stakes(claim: Claim) -> bool:
    """Whether the claim's bound is a bet whose stakes come from pilot draws."""
    return claim.theorem.correction == "bet"
