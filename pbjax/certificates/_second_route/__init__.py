"""An independent computation of every certificate's bound, in plain floats and SciPy.

It shares no code with the JAX versions. Read it to see what a certificate claims. It is simple on
purpose: roots are bisected, and grids are searched point by point.
"""

from collections.abc import Callable, Mapping
from math import expm1, fsum, isclose, log, log1p

from scipy import special

from pbjax.certificates._record import Record, unit_ends
from pbjax.certificates._second_route import theorems
from pbjax.certificates._second_route.tools import Given, kl_inverse, require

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
        value = max(0.0, 1 - theorem(Given(1 - risk, c.kl, c.n, surprise), **options))
    else:
        side = {} if c.side == "upper" else {"end": 0.0}
        value = theorem(Given(risk, c.kl, c.n, surprise), **side, **options)
    if c.margin is not None:
        require(isclose(c.factor * special.ndtr(c.margin), 1), "factor must be 1/Φ(margin)")
    return min(c.loss_range[1], low + (high - low) * c.factor * value)


def correct_for_sampling(c: Record) -> tuple[float, Mapping[str, float]]:
    """The risk in [0, 1] and the statistics, each corrected for its Monte Carlo error."""
    low, high = unit_ends(c.loss_range)
    risk = (c.empirical_risk - low) / (high - low)
    if c.draws is None:
        return risk, c.statistics
    lengths = [*c.ledger.choices.values(), *c.ledger.compared.values()]
    surprise = sum(map(log, lengths)) - log(c.ledger.shares["monte_carlo"])
    if not c.statistics:
        return kl_inverse(risk, surprise / c.draws, end=float(c.side == "upper")), {}
    require(c.theorem in _SAMPLED, "only the risk may be sampled")
    correct = _SAMPLED[c.theorem]
    if c.side == "upper":
        return correct(Given(risk, 0, c.draws, surprise), c.parameters, **c.statistics)
    risk, statistics = correct(Given(1 - risk, 0, c.draws, surprise), c.parameters, **c.statistics)
    return 1 - risk, statistics


def _past_error(g: Given, mean: float, end: float = 1.0) -> float:
    """Move one of two sampled means towards `end`, past its error, with half of the draws' δ."""
    return kl_inverse(mean, g.halved.surprise / g.n, end)


def _sampled_variance(g: Given, _: Mapping, *, variance: float) -> Corrected:
    return _past_error(g, g.risk), {"variance": _past_error(g, min(1, 2 * variance)) / 2}


def _sampled_moment(g: Given, _: Mapping, **moment: float) -> Corrected:
    require(len(moment) == 1, "only one statistic may be sampled")
    return _past_error(g, g.risk), {name: _past_error(g, min(1, x)) for name, x in moment.items()}


def _sampled_split(g: Given, parameters: Mapping, *, excess: float) -> Corrected:
    pivot = parameters.get("pivot", 0.5)
    parts = (pivot, g.risk - excess), (1 - pivot, excess)
    below, above = (width * _past_error(g, min(1, max(0, x / width))) for width, x in parts)
    return below + above, {"excess": above}


def _sampled_ratio(g: Given, _: Mapping, *, hits: float) -> Corrected:
    """Correct a confusion ratio for sampling: raise the mistakes, and lower the hits."""
    return _past_error(g, g.risk), {"hits": _past_error(g, hits, end=0.0)}


def _sampled_two_points(g: Given, _: Mapping, *, variance: float) -> Corrected:
    risk, m = g.risk, g.n
    if risk >= 1:
        return 1.0, {"variance": 0.0}
    odds, ratio = variance / (1 - risk) ** 2, 1 + m**-0.5
    odds, points = ratio * odds + m**-1.5, 2 + 2 * log(m + 1) / log1p(m**-0.5)
    height = (1 - risk) * (1 + odds)
    w = kl_inverse(odds / (1 + odds), (log(points) + g.surprise) / m)
    return risk - (1 - risk) * odds + height * w, {"variance": height**2 * w * (1 - w)}


def _sampled_bet(
    g: Given, parameters: Mapping, *, curvature: float, draws_curvature: float, draws_lam: float
) -> Corrected:
    lam = parameters.get("lam", 0.5)
    mean = curvature - lam * (g.risk - curvature) / log1p(-lam)
    mean = theorems.fixed_stake(g._replace(risk=mean), curvature=draws_curvature, lam=draws_lam)
    growth = min(1, mean) * log1p(-lam)
    return -expm1(growth) / lam, {"curvature": (growth - expm1(growth)) / (log1p(-lam) + lam)}


# Each takes the figures of the draws, with their number as n, the parameters and the statistics.
_SAMPLED: dict[str, Callable[..., Corrected]] = {
    "bet": _sampled_bet,
    "confusion_ratio": _sampled_ratio,
    "empirical_bernstein": _sampled_variance,
    "fixed_stake": _sampled_moment,
    "kl_variance": _sampled_two_points,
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
