"""How the parts of a composite certificate make its figures."""

from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

from pbjax.certificates._record import Record, is_bounded

Parts = Mapping[str, Record]

# What is counted at a later stage of a recursion, of the losses of that stage and the one before.
NO_BETTER, ERRS, WORSE = "no better", "errs", "worse"
INNER, OUTER = "inner", "outer"


class Figures(NamedTuple):
    """The exact bound, and what is reported beside it."""

    bound: Fraction
    empirical_risk: float
    kl: float
    side: str
    loss_range: tuple[float, float]
    n: int | None = None  # by default the largest of any part


def stage_name(stage: int, event: str) -> str:
    return f"stage {stage}, {event}"


def _sum(parts: Parts) -> Figures:
    """The sum of the parts' quantities, all bounded on one side."""
    (side, *others), every = {part.side for part in parts.values()}, parts.values()
    if others:
        raise ValueError("the parts of a sum must bound the same side")
    low, high = (sum(part.loss_range[end] for part in every) for end in (0, 1))
    risk, kl = sum(part.empirical_risk for part in every), sum(part.kl for part in every)
    return Figures(sum((Fraction(p.bound) for p in every), Fraction()), risk, kl, side, (low, high))


def _difference(parts: Parts) -> Figures:
    """The part that is bounded from below less the part that is bounded from above."""
    if sorted(part.side for part in parts.values()) != ["lower", "upper"]:
        raise ValueError("a difference needs one lower bound and one upper bound")
    a, b = sorted(parts.values(), key=lambda part: part.side)
    ends = a.loss_range[0] - b.loss_range[1], a.loss_range[1] - b.loss_range[0]
    bound = Fraction(a.bound) - Fraction(b.bound)
    return Figures(bound, a.empirical_risk - b.empirical_risk, a.kl + b.kl, "lower", ends)


def _recursive(parts: Parts) -> Figures:
    """Recursive PAC-Bayes: each stage's own bound, or the last one plus the excess loss."""
    later, events = range(2, 2 + len(parts) // 3), (NO_BETTER, ERRS, WORSE)
    names = {stage_name(1, ERRS), *(stage_name(t, event) for t in later for event in events)}
    if set(parts) != names or any(
        (p.side, p.loss_range) != ("upper", (0, 1)) for p in parts.values()
    ):
        raise ValueError(f"a recursion needs upper bounds on the frequencies {sorted(names)}")
    last = parts[stage_name(1, ERRS)]
    bound, kl = Fraction(last.bound), last.kl
    for stage in later:
        no_better, last, worse = (parts[stage_name(stage, event)] for event in events)
        excess = Fraction(no_better.bound) + Fraction(worse.bound) - 1
        bound, kl = min(Fraction(last.bound), bound + excess), kl + last.kl
    return Figures(bound, last.empirical_risk, kl, "upper", (0.0, 1.0))


def _nested(parts: Parts) -> Figures:
    """The outer part's bound, whose empirical risk is what the inner part bounds."""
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


RULES: dict[str, Callable[[Parts], Figures]] = {
    "difference": _difference,
    "nested": _nested,
    "recursive": _recursive,
    "sum": _sum,
}


def summary(rule: str, parts: Parts) -> dict[str, Any]:
    """The fields of a composite certificate that follow from its parts."""
    if rule not in RULES or not parts:
        raise ValueError(f"there is no rule {rule!r} for {len(parts)} parts")
    if not all(is_bounded(part.loss_range) for part in parts.values()):
        raise ValueError("every part needs a finite range")
    figures = RULES[rule](parts)
    return figures._asdict() | {
        "n": figures.n or max(part.n for part in parts.values()),
        "draws": max(part.draws or 0 for part in parts.values()) or None,
    }
