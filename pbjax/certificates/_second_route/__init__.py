"""An independent computation of every certificate's bound, in plain floats and SciPy.

It shares no code with the JAX versions. Read it to see what a certificate claims. It is simple on
purpose: roots are bisected, and grids are searched point by point.
"""

import functools
from collections.abc import Callable, Mapping
from math import fsum, isclose, log

from scipy import special

from pbjax.certificates._record import Record, unit_ends
from pbjax.certificates._second_route import theorems
from pbjax.certificates._second_route.tools import kl_inverse, require

Bounds = Mapping[str, tuple[float, str]]  # the value and the side of each part of a certificate
Corrected = tuple[float, dict[str, float]]  # a risk and statistics, past their sampling error

_THEOREMS: dict[str, Callable[..., float]] = {
    name: function
    for name, function in vars(theorems).items()
    if not name.startswith("_") and getattr(function, "__module__", None) == theorems.__name__
}
_SIGNED = ("log_ratio", "threshold")  # the only numbers that may be negative


def bound(c: Record) -> float:
    """The bound that follows from a certificate's statistics and ledger, in its units."""
    if c.parts:
        parts = {name: (bound(part), part.side) for name, part in c.parts.items()}
        return min(max(_RULES[c.theorem](parts), c.loss_range[0]), c.loss_range[1])
    require(c.theorem in _THEOREMS, f"there is no theorem {c.theorem!r}")
    require("end" not in {*c.parameters, *c.statistics}, "there is no parameter 'end'")
    for name, x in [*c.parameters.items(), *c.statistics.items()]:
        require(isinstance(x, str) or x >= 0 or name in _SIGNED, f"{name} is negative")
    choices, weights, (low, high) = c.ledger.choices, c.ledger.weights, unit_ends(c.loss_range)
    risk, statistics = correct_for_sampling(c)
    log_union = sum(-log(weights[k]) if k in weights else log(choices[k]) for k in choices)
    surprise = log_union - log(c.ledger.shares["bound"])
    options = {**c.parameters, **statistics}
    require(len(options) == len(c.parameters) + len(statistics), "a parameter is given twice")
    theorem = _THEOREMS[c.theorem]
    if options.pop("reflected", False):
        require(c.side == "lower", "only a lower bound is reflected")
        value = max(0.0, 1 - theorem(1 - risk, c.kl, c.n, surprise, **options))
    else:
        side = {} if c.side == "upper" else {"end": 0.0}
        value = theorem(risk, c.kl, c.n, surprise, **side, **options)
    if c.margin is not None:
        require(isclose(c.factor * special.ndtr(c.margin), 1), "factor must be 1/Φ(margin)")
    return min(c.loss_range[1], low + (high - low) * c.factor * value)


def correct_for_sampling(c: Record) -> tuple[float, Mapping[str, float]]:
    """The risk in [0, 1] and the statistics, each corrected for its Monte Carlo error."""
    low, high = unit_ends(c.loss_range)
    risk = (c.empirical_risk - low) / (high - low)
    if c.draws is None:
        return risk, c.statistics
    lengths = [*c.ledger.choices.values(), *c.ledger.compared.values(), 1 + len(c.statistics)]
    radius = (sum(map(log, lengths)) - log(c.ledger.shares["monte_carlo"])) / c.draws
    if not c.statistics:
        return kl_inverse(risk, radius, end=float(c.side == "upper")), {}
    require(c.theorem in _SAMPLED, "only the risk may be sampled")
    correct = functools.partial(_SAMPLED[c.theorem], radius, c.parameters, **c.statistics)
    if c.side == "upper":
        return correct(risk)
    shortfall, statistics = correct(1 - risk)
    return 1 - shortfall, statistics


def _sampled_variance(c: float, _: Mapping, risk: float, *, variance: float) -> Corrected:
    return kl_inverse(risk, c), {"variance": kl_inverse(min(1, 2 * variance), c) / 2}


def _sampled_moment(c: float, _: Mapping, risk: float, **moment: float) -> Corrected:
    return kl_inverse(risk, c), {name: kl_inverse(min(1, x), c) for name, x in moment.items()}


def _sampled_split(c: float, parameters: Mapping, risk: float, *, excess: float) -> Corrected:
    pivot = parameters.get("pivot", 0.5)
    parts = (pivot, risk - excess), (1 - pivot, excess)
    below, above = (width * kl_inverse(min(1, max(0, x / width)), c) for width, x in parts)
    return below + above, {"excess": above}


def _sampled_ratio(c: float, _: Mapping, risk: float, *, hits: float) -> Corrected:
    """Correct a confusion ratio for sampling: raise the mistakes, and lower the hits."""
    return kl_inverse(risk, c), {"hits": kl_inverse(hits, c, end=0.0)}


# Each takes the radius of the sampling error, the parameters, and the sampled risk and statistic.
_SAMPLED: dict[str, Callable[..., Corrected]] = {
    "confusion_ratio": _sampled_ratio,
    "empirical_bernstein": _sampled_variance,
    "fixed_stake": _sampled_moment,
    "split_kl": _sampled_split,
    "unexpected_bernstein": _sampled_moment,
}


def _sum(parts: Bounds) -> float:
    return fsum(value for value, _ in parts.values())


def _difference(parts: Bounds) -> float:
    return fsum(value if side == "lower" else -value for value, side in parts.values())


def _recursive(parts: Bounds) -> float:
    bound, stage = parts["stage 1, errs"][0], 2
    while f"stage {stage}, errs" in parts:
        u1, u2, u3 = (parts[f"stage {stage}, {e}"][0] for e in ("no better", "errs", "worse"))
        bound = min((1 - gamma) * u2 + gamma * (u1 + u3 - 1 + bound) for gamma in (0, 1))
        stage += 1
    return bound


_RULES: dict[str, Callable[[Bounds], float]] = {
    "difference": _difference,
    "disagreement": _sum,
    "f1": lambda parts: 2 - 2 / (1 + parts["overlap"][0]),
    "nested": lambda parts: parts["outer"][0],
    "recursive": _recursive,
    "sum": _sum,
    "worst": lambda parts: max(value for value, _ in parts.values()),
}
