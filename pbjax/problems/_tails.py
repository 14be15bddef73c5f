"""The quantile and the CVaR of a problem's loss, from one set of draws and a list of thresholds."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from pbjax import bounds
from pbjax._numerics.checks import FINITE, OPEN_UNIT, Domain, check_list, scalar
from pbjax._numerics.precision import float64
from pbjax._numerics.rounding import confidence
from pbjax.certificates import Certificate, Ledger
from pbjax.certificates._claim import Claim, Evidence, Quantity
from pbjax.certificates._record import MONTE_CARLO, REAL_LINE
from pbjax.problems._losses import OVERFLOW, require_within


@dataclasses.dataclass(frozen=True)
class Tail:
    """A quantile or CVaR of the loss to certify, with its candidate thresholds.

    Attributes:
        claim: What to certify. Its bound is set to evaluate all the thresholds at once.
        terms: `terms(losses, row_numbers)` gives a losses × thresholds array. Each column's mean is
            the empirical risk that the bound takes at that threshold.
    """

    claim: Claim
    thresholds: np.ndarray
    terms: Callable[[np.ndarray, np.ndarray], np.ndarray]

    @classmethod
    def quantile(cls, of_mean: Claim, thresholds: Any, tail: float) -> Self:
        """Set up a bound on the loss's 1 − `tail` quantile, from a claim about its mean."""
        tail, listed = scalar("tail", tail, OPEN_UNIT), check_list("thresholds", thresholds, FINITE)

        def exceeds(losses: np.ndarray, numbers: np.ndarray) -> np.ndarray:
            if (missing := np.isnan(losses)).any():
                raise ValueError(f"the loss is NaN in row {numbers[missing.argmax()]}: {OVERFLOW}")
            return losses[:, None] > listed

        name = f"{confidence(tail)} quantile of the {_noun(of_mean)}"
        quantity = Quantity(name, of_mean.quantity.units, REAL_LINE)
        bound = functools.partial(bounds.quantile, threshold=listed, tail=tail)
        return cls(of_mean.but(bound=bound, quantity=quantity), listed, exceeds)

    @classmethod
    def cvar(cls, of_mean: Claim, thresholds: Any, tail: float) -> Self:
        """Set up a bound on the CVaR, the mean of the worst fraction `tail` of the losses."""
        tail, (low, high) = scalar("tail", tail, OPEN_UNIT), of_mean.quantity.range
        below_top = Domain(f"at least {low} and below {high}", lambda x: (x >= low) & (x < high))
        listed = (check_list("thresholds", thresholds, below_top) - low) / (high - low)

        def excess(losses: np.ndarray, numbers: np.ndarray) -> np.ndarray:
            require_within(losses, numbers, of_mean)
            return (((losses[:, None] - low) / (high - low)).clip(0, 1) - listed).clip(0)

        name = f"mean of the worst {100 * tail:.10g}% (CVaR) of the {_noun(of_mean)}"
        quantity = Quantity(name, of_mean.quantity.units, (low, high))
        bound = functools.partial(bounds.cvar, threshold=listed, tail=tail)
        return cls(of_mean.but(bound=bound, quantity=quantity), listed, excess)

    def sums(self, losses: np.ndarray, numbers: np.ndarray) -> dict[str, np.ndarray]:
        """Per threshold, sum a batch's losses above it: their count (quantile) or excess (CVaR)."""
        return {"risk": self.terms(losses, numbers).sum(axis=0)}

    def certify(self, claim: Claim, evidence: Evidence, ledger: Ledger) -> Certificate:
        """Certify `claim` at the threshold with the least bound, with a union bound over all."""
        ledger = ledger.charging({"threshold": len(self.thresholds)})
        with float64():
            values = np.asarray(claim.value(evidence, ledger.delta(), ledger.delta(MONTE_CARLO)))
        # If all are vacuous, the highest threshold shows how far the sample is from a bound.
        best = np.flatnonzero(values == values.min())[-1]
        claim = claim.but(bound=functools.partial(claim.bound, threshold=self.thresholds[best]))
        return claim.certify(dataclasses.replace(evidence, risk=evidence.risk[best]), ledger)


def _noun(of_mean: Claim) -> str:
    return "loss" if of_mean.quantity.name == Quantity().name else of_mean.quantity.name
