"""Checking a certificate's ledger and arithmetic."""

import dataclasses
import math
from typing import TYPE_CHECKING, Literal

from pbjax.certificates import _second_route
from pbjax.certificates.ledger import BOUND, MONTE_CARLO, PRIOR

if TYPE_CHECKING:
    from pbjax.certificates.certificate import Certificate

CUSTOM = "custom: "
_TOLERANCE = 1e-9


@dataclasses.dataclass(frozen=True)
class Verification:
    """The outcome of `Certificate.verify`. It is true only if the bound was reproduced.

    Attributes:
        status: "verified", "failed", or "no second route" for a bound that pbjax does not know.
        reason: One sentence on why.
        recomputed: The bound by the second route, if there is one.
    """

    status: Literal["verified", "failed", "no second route"]
    reason: str
    recomputed: float | None = None

    def __bool__(self) -> bool:
        return self.status == "verified"

    def __str__(self) -> str:
        return f"{self.status}: {self.reason}"


def is_vacuous(bound: float, side: str) -> bool:
    """Whether a bound on a loss in [0, 1] is trivial, to the four digits that are printed."""
    return bound > 0.9999 if side == "upper" else bound == 0


def verify(c: "Certificate") -> Verification:
    """Compare a certificate with itself, and then with the second route."""
    if flaw := _flaw(c):
        return Verification("failed", flaw)
    if c.theorem.startswith(CUSTOM):
        reason = f"the ledger adds up, but pbjax cannot recompute {c.theorem!r}"
        return Verification("no second route", reason)
    try:
        recomputed = _second_route.bound(c)
    except (ArithmeticError, TypeError, ValueError) as error:
        return Verification("failed", f"the bound cannot be recomputed: {error}")
    if math.isclose(c.bound, recomputed, rel_tol=_TOLERANCE, abs_tol=1e-300):
        return Verification("verified", "SciPy gives the same bound from these figures", recomputed)
    reason = f"the bound is recorded as {c.bound!r}, but its figures give {recomputed!r}"
    return Verification("failed", reason, recomputed)


def _flaw(c: "Certificate") -> str | None:
    needed = {BOUND} if c.draws is None else {BOUND, MONTE_CARLO}
    if set(c.ledger.shares) - {PRIOR} != needed:
        return f"the ledger must hold the shares {sorted(needed)}, not {sorted(c.ledger.shares)}"
    if c.delta != c.ledger.total:
        return f"delta is recorded as {c.delta!r}, but the ledger totals {c.ledger.total!r}"
    if c.vacuous != is_vacuous(c.bound, c.side):
        return f"vacuous is recorded as {c.vacuous}, but the bound is {c.bound!r}"
    is_about_gibbs = c.theorem not in ("occam", "test_set") and not c.theorem.startswith(CUSTOM)
    if is_about_gibbs and c.factor == 1 and c.predictor != "gibbs":
        return f"{c.theorem!r} bounds a Gibbs predictor, and the {c.predictor} one needs a factor"
    if c.side == "lower" and (c.theorem != "seeger" or c.factor != 1):
        return f"{c.theorem!r} gives no such lower bound"
    return None
