"""Checking a certificate's ledger and arithmetic, and those of its parts."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import numpy as np

from pbjax.certificates import _second_route
from pbjax.certificates._display import printable
from pbjax.certificates._record import (
    BOUND,
    MONTE_CARLO,
    PRIOR,
    Ledger,
    Record,
    has_worst_loss,
    is_bounded,
    unit_ends,
)
from pbjax.certificates._theorems import THEOREMS, theorem_named

Parts = Mapping[str, Record]

# What is counted at a later stage of a recursion, of the losses of that stage and the one before.
NO_BETTER, ERRS, WORSE = "no better", "errs", "worse"
INNER, OUTER = "inner", "outer"
REFERENCE, DISAGREEMENT, OVERLAP = "reference", "disagreement", "overlap"
_TOLERANCE = 1e-9


class Figures(NamedTuple):
    """A composite certificate's bound as an exact fraction, with its risk, KL, side and range."""

    bound: Fraction
    empirical_risk: float
    kl: float
    side: str
    loss_range: tuple[float, float]
    n: int | None = None  # by default the largest of any part


def stage_name(stage: int, event: str) -> str:
    return f"stage {stage}, {event}"


def _require_frequencies(
    rule: str, parts: Parts, names: Iterable[str], side: str = "upper"
) -> None:
    """Raise unless the parts have these names, and each bounds this side of a mean in [0, 1]."""
    kinds = {(part.side, part.loss_range) for part in parts.values()}
    if set(parts) != set(names) or kinds != {(side, (0, 1))}:
        raise ValueError(f"{rule} needs {side} bounds on the frequencies {sorted(names)}")


def _sum(parts: Parts) -> Figures:
    """Add the bounds of several certificates, which must all be upper or all be lower bounds."""
    (side, *others), every = {part.side for part in parts.values()}, parts.values()
    if others:
        raise ValueError("the parts of a sum must bound the same side")
    low, high = (sum(part.loss_range[end] for part in every) for end in (0, 1))
    risk, kl = sum(part.empirical_risk for part in every), sum(part.kl for part in every)
    return Figures(sum((Fraction(p.bound) for p in every), Fraction()), risk, kl, side, (low, high))


def _difference(parts: Parts) -> Figures:
    """Bound a difference from below: one part's lower bound minus the other's upper bound."""
    if sorted(part.side for part in parts.values()) != ["lower", "upper"]:
        raise ValueError("a difference needs one lower bound and one upper bound")
    a, b = sorted(parts.values(), key=lambda part: part.side)
    ends = a.loss_range[0] - b.loss_range[1], a.loss_range[1] - b.loss_range[0]
    bound = Fraction(a.bound) - Fraction(b.bound)
    return Figures(bound, a.empirical_risk - b.empirical_risk, a.kl + b.kl, "lower", ends)


def _recursive(parts: Parts) -> Figures:
    """Recursive PAC-Bayes: bound each stage by min(direct bound, previous bound + excess loss)."""
    later, events = range(2, 2 + len(parts) // 3), (NO_BETTER, ERRS, WORSE)
    names = {stage_name(1, ERRS), *(stage_name(t, event) for t in later for event in events)}
    _require_frequencies("a recursion", parts, names)
    last = parts[stage_name(1, ERRS)]
    bound, kl = Fraction(last.bound), last.kl
    for stage in later:
        no_better, last, worse = (parts[stage_name(stage, event)] for event in events)
        excess = Fraction(no_better.bound) + Fraction(worse.bound) - 1
        bound, kl = min(Fraction(last.bound), bound + excess), kl + last.kl
    return Figures(bound, last.empirical_risk, kl, "upper", (0.0, 1.0))


def _nested(parts: Parts) -> Figures:
    """Return the `Figures` of two chained certificates, whose bound is the outer one's.

    The inner one bounds the outer one's empirical risk. Raise if the outer assumed a better risk.
    """
    if set(parts) != {INNER, OUTER}:
        raise ValueError(f"a nested certificate has the parts {INNER!r} and {OUTER!r}")
    inner, outer = parts[INNER], parts[OUTER]
    if (inner.side, inner.loss_range) != (outer.side, outer.loss_range):
        raise ValueError("nested certificates must bound the same side, over the same range")
    room = outer.empirical_risk - inner.bound
    if (room if outer.side == "upper" else -room) < 0:
        raise ValueError("the outer part's risk does not cover the inner part's bound")
    bound = Fraction(outer.bound)
    return Figures(bound, inner.empirical_risk, outer.kl, outer.side, outer.loss_range, outer.n)


def _disagreement(parts: Parts) -> Figures:
    """Bound a classifier's error rate: where it errs, a reference errs or the two disagree."""
    _require_frequencies("a bound by disagreement", parts, {REFERENCE, DISAGREEMENT})
    total = _sum(parts)
    return total._replace(empirical_risk=min(1.0, total.empirical_risk), loss_range=(0.0, 1.0))


def _worst(parts: Parts) -> Figures:
    """Bound the error rates of disjoint subgroups at once, by the largest of their bounds."""
    _require_frequencies("a bound on subgroups", parts, parts)
    worst, n = max(parts.values(), key=lambda part: part.bound), sum(p.n for p in parts.values())
    return Figures(Fraction(worst.bound), worst.empirical_risk, worst.kl, "upper", (0.0, 1.0), n)


def _f1(parts: Parts) -> Figures:
    """Bound F1 = 2J/(1 + J) from below, by the overlap J = hits/(hits + misses + false alarms)."""
    _require_frequencies("F1", parts, {OVERLAP}, "lower")
    part = parts[OVERLAP]
    bound, seen = (2 * Fraction(x) / (1 + Fraction(x)) for x in (part.bound, part.empirical_risk))
    return Figures(bound, float(seen), part.kl, "lower", (0.0, 1.0))


RULES: dict[str, Callable[[Parts], Figures]] = {
    "difference": _difference,
    "disagreement": _disagreement,
    "f1": _f1,
    "nested": _nested,
    "recursive": _recursive,
    "sum": _sum,
    "worst": _worst,
}


def summary(rule: str, parts: Parts) -> dict[str, Any]:
    """Combine the certificates `parts` by `rule`, into a dict of the bound, risk, KL, n, etc."""
    if rule not in RULES or not parts:
        raise ValueError(f"there is no rule {rule!r} for {len(parts)} parts")
    if not all(is_bounded(part.loss_range) for part in parts.values()):
        raise ValueError("every part needs a finite range")
    figures = RULES[rule](parts)
    return figures._asdict() | {
        "n": figures.n or max(part.n for part in parts.values()),
        "draws": max(part.draws or 0 for part in parts.values()) or None,
    }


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
        return f"{self.status}: {printable(self.reason)}"


def is_vacuous(bound: float, side: str, theorem: str, loss_range: tuple[float, float]) -> bool:
    """Whether a bound is trivial, to the four digits that are printed."""
    low, high = loss_range
    if not is_bounded(loss_range):
        return bound == (high if side == "upper" else low)
    trivial = THEOREMS[theorem].trivial if theorem in THEOREMS else 1
    return (bound - low) / (high - low) > 0.9999 * trivial if side == "upper" else bound == low


def verify(c: Record) -> Verification:
    """Check that a certificate is self-consistent, then recompute its bound with separate code."""
    if flaw := _flaw(c):
        return Verification("failed", flaw)
    for name, part in c.parts.items():
        if not (outcome := verify(part)):
            return Verification(outcome.status, f"in the part {name!r}, {outcome.reason}")
    if not c.parts and theorem_named(c.theorem).is_custom:
        reason = f"the ledger adds up, but pbjax cannot recompute {c.theorem!r}"
        return Verification("no second route", reason)
    try:
        with np.errstate(all="ignore"):
            recomputed = _second_route.bound(c)
    except (ArithmeticError, TypeError, ValueError) as error:
        return Verification("failed", f"the bound cannot be recomputed: {error}")
    # Adding the low end of the range, or subtracting from 1 as a vote's bound does, costs digits.
    low, high = unit_ends(c.loss_range)
    slack = 1e-12 * (abs(low) + (c.predictor == "vote"))
    # So does a lower bound that is a small difference, and one that is 1 less an upper bound.
    slack += 1e-13 * abs(c.empirical_risk) * (c.side == "lower" or c.empirical_risk < low)
    slack += _TOLERANCE * (high - low) * ("reflected" in c.parameters)
    # With no lower limit, the risk and the gap can cancel.
    slack += 1e-11 * (1 + abs(c.empirical_risk - low)) * (c.loss_range[0] < low)
    slack += _TOLERANCE * sum(abs(part.bound) for part in c.parts.values())
    if math.isclose(c.bound, recomputed, rel_tol=_TOLERANCE, abs_tol=1e-300 + slack):
        return Verification("verified", "SciPy gives the same bound from these figures", recomputed)
    reason = f"the bound is recorded as {c.bound!r}, but its figures give {recomputed!r}"
    return Verification("failed", reason, recomputed)


def _flaw(c: Record) -> str | None:
    needed = {BOUND} if c.draws is None else {BOUND, MONTE_CARLO}
    if set(c.ledger.shares) - {PRIOR} != needed:
        return f"the ledger must hold the shares {sorted(needed)}, not {sorted(c.ledger.shares)}"
    if c.delta != c.ledger.total:
        return f"delta is recorded as {c.delta!r}, but the ledger totals {c.ledger.total!r}"
    if c.vacuous != is_vacuous(c.bound, c.side, c.theorem, c.loss_range):
        return f"vacuous is recorded as {c.vacuous}, but the bound is {c.bound!r}"
    if c.parts:
        return overspending(c.ledger, c.parts) or _misreport(c)
    try:
        theorem = theorem_named(c.theorem)
    except ValueError as error:
        return str(error)
    own = theorem.predictor
    if own == "vote" and c.predictor != own:
        return f"{c.theorem!r} bounds a vote, and not the {c.predictor} predictor"
    if c.averaged and c.is_error_rate:
        return "an error rate is not convex, so averaging does not cover it"
    is_drawn = c.predictor in ("gibbs", "prior's gibbs", "policy")  # afresh for every row or round
    is_covered = is_drawn or c.factor != 1 or c.averaged or theorem.is_custom
    if own == "gibbs" and not is_covered:
        return f"{c.theorem!r} bounds a Gibbs predictor, and the {c.predictor} one needs a factor"
    needs_no_more = theorem.one_limit and has_worst_loss(c.loss_range, c.side)
    if not (is_bounded(c.loss_range) or c.loss_range == theorem.range or needs_no_more):
        return f"{c.theorem!r} does not cover a loss in the range {list(c.loss_range)}"
    if (theorem.risk_name or not is_bounded(c.loss_range)) and (c.averaged or c.factor != 1):
        return f"{c.theorem!r} covers no predictor by averaging or by a factor"
    if c.draws is not None and not (theorem.bounded_risk or is_bounded(c.loss_range)):
        return "a risk without a limit cannot be sampled"
    has_lower = (
        theorem.can_be_reflected if "reflected" in c.parameters else theorem.gives_lower_bound
    )
    if c.side == "lower" and (not (has_lower or theorem.is_custom) or c.factor != 1 or c.averaged):
        return f"{c.theorem!r} gives no such lower bound"
    return None


def overspending(ledger: Ledger, parts: Parts) -> str | None:
    """Return an error message if the parts spend more δ than the ledger allows, and else None."""
    if ledger.choices or ledger.compared:
        return "choices are charged to the parts, and not to the whole"
    for name in sorted({name for part in parts.values() for name in part.ledger.shares}):
        spent = sum(Fraction(repr(part.ledger.shares.get(name, 0))) for part in parts.values())
        if spent > Fraction(repr(ledger.shares.get(name, 0))):
            return f"the parts spend {float(spent)!r} on {name!r}, which is more than its share"
    return None


def _misreport(c: Record) -> str | None:
    try:
        fields = summary(c.theorem, c.parts)
    except ValueError as error:
        return str(error)
    del fields["bound"]  # the second route has its own
    fields |= {"factor": 1, "margin": None, "averaged": False, "parameters": {}, "statistics": {}}
    for name, value in fields.items():
        if getattr(c, name) != value:
            return f"{name} is recorded as {getattr(c, name)!r}, but the parts give {value!r}"
    if c.predictor not in {part.predictor for part in c.parts.values()}:
        return f"no part is about the {c.predictor} predictor"
    return None
