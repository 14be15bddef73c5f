"""Every bound again, in plain floats and SciPy, sharing no code with the JAX versions.

Read these files to see what a certificate claims. They are simple on purpose: roots are bisected,
and grids are searched point by point. `surprise` is ln(1/δ) for one candidate.
"""

import functools
from collections.abc import Mapping
from math import isclose, log

from scipy import special

from pbjax.certificates._record import Record, unit_ends
from pbjax.certificates._second_route import (
    composite,
    densities,
    martingales,
    mean,
    other_losses,
    spread,
    votes,
)
from pbjax.certificates._second_route.tools import kl_inverse, require

_THEOREMS = martingales.THEOREMS | mean.THEOREMS | spread.THEOREMS | votes.THEOREMS
_THEOREMS |= densities.THEOREMS | other_losses.THEOREMS
_SAMPLED = spread.SAMPLED | {"confusion_ratio": other_losses.sampled_ratio}
_SIGNED = ("log_ratio", "threshold")


def bound(c: Record) -> float:
    """The bound that follows from a certificate's statistics and ledger, in its units."""
    if c.parts:
        parts = {name: (bound(part), part.side) for name, part in c.parts.items()}
        return min(max(composite.RULES[c.theorem](parts), c.loss_range[0]), c.loss_range[1])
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
    """The risk in [0, 1] and the statistics, each moved past the error of its sampling."""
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
