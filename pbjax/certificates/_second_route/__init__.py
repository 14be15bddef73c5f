"""Every bound again, in plain floats and SciPy, sharing no code with the JAX versions.

Read these files to see what a certificate claims. They are simple on purpose: roots are bisected,
and grids are searched point by point. `surprise` is ln(1/δ) for one candidate.
"""

from math import isclose, log
from typing import TYPE_CHECKING

from scipy import special

from pbjax.certificates._second_route import composite, densities, martingales, mean, spread, votes
from pbjax.certificates._second_route.tools import kl_inverse, require

if TYPE_CHECKING:
    from pbjax.certificates._certificate import Certificate

_THEOREMS = martingales.THEOREMS | mean.THEOREMS | spread.THEOREMS | votes.THEOREMS
_THEOREMS |= densities.THEOREMS


def bound(c: "Certificate") -> float:
    """The bound that follows from a certificate's statistics and ledger, in its units."""
    if c.parts:
        parts = {name: (bound(part), part.side) for name, part in c.parts.items()}
        return min(max(composite.RULES[c.theorem](parts), c.loss_range[0]), c.loss_range[1])
    require(c.theorem in _THEOREMS, f"there is no theorem {c.theorem!r}")
    require("end" not in {*c.parameters, *c.statistics}, "there is no parameter 'end'")
    for name, x in [*c.parameters.items(), *c.statistics.items()]:
        require(isinstance(x, str) or x >= 0 or name == "log_ratio", f"{name} is negative")
    end = 1.0 if c.side == "upper" else 0.0
    choices, weights, (low, high) = c.ledger.choices, c.ledger.weights, c.loss_range
    risk = (c.empirical_risk - low) / (high - low)
    if c.draws is not None:
        require(not c.statistics, "only the risk may be sampled")
        lengths = [*choices.values(), *c.ledger.compared.values()]
        surprise = sum(map(log, lengths)) - log(c.ledger.shares["monte_carlo"])
        risk = kl_inverse(risk, surprise / c.draws, end)
    log_union = sum(-log(weights[k]) if k in weights else log(choices[k]) for k in choices)
    surprise = log_union - log(c.ledger.shares["bound"])
    side = {} if c.side == "upper" else {"end": end}
    value = _THEOREMS[c.theorem](risk, c.kl, c.n, surprise, **side, **c.parameters, **c.statistics)
    if c.margin is not None:
        require(isclose(c.factor * special.ndtr(c.margin), 1), "factor must be 1/Φ(margin)")
    return low + (high - low) * min(1.0, c.factor * value)
