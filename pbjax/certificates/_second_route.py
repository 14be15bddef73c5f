"""Every bound again, in plain floats and SciPy, sharing no code with the JAX versions.

Read this file to see what a certificate claims. It is simple on purpose: roots are bisected, and
grids are searched point by point.
"""

from collections.abc import Callable
from math import ceil, exp, expm1, inf, isclose, log, pi, sqrt
from typing import TYPE_CHECKING

import numpy as np
from scipy import special

if TYPE_CHECKING:
    from pbjax.certificates.certificate import Certificate

_LONGEST_GRID = 10**7


def bound(c: "Certificate") -> float:
    """The bound that follows from a certificate's statistics and ledger."""
    if c.theorem not in _THEOREMS:
        raise ValueError(f"there is no theorem {c.theorem!r}")
    end = 1.0 if c.side == "upper" else 0.0
    choices, weights = c.ledger.choices, c.ledger.weights
    risk = c.empirical_risk
    if c.draws is not None:
        lengths = [*choices.values(), *c.ledger.compared.values()]
        surprise = sum(map(log, lengths)) - log(c.ledger.shares["monte_carlo"])
        risk = _kl_inverse(risk, surprise / c.draws, end)
    log_union = sum(-log(weights[k]) if k in weights else log(choices[k]) for k in choices)
    surprise = log_union - log(c.ledger.shares["bound"])  # ln(1/δ) for one candidate
    side = {} if c.side == "upper" else {"end": end}
    if "end" in c.parameters:
        raise ValueError("there is no parameter 'end'")
    value = _THEOREMS[c.theorem](risk, c.kl, c.n, surprise, **side, **c.parameters)
    if c.margin is not None:
        _require(isclose(c.factor * special.ndtr(c.margin), 1), "factor must be 1/Φ(margin)")
    return min(1.0, c.factor * value)


def _bisect(holds: Callable[[float], bool], inside: float, outside: float) -> float:
    """The first float, on the way from `inside` to `outside`, at which `holds` fails."""
    while (middle := (inside + outside) / 2) not in (inside, outside):
        inside, outside = (middle, outside) if holds(middle) else (inside, middle)
    return outside


def _kl(q: float, p: float) -> float:
    # 1 − p forgets the digits of a small p, which log1p keeps.
    return float(special.rel_entr(q, p) + special.xlog1py(1 - q, (p - q) / (1 - p)))


def _kl_inverse(q: float, c: float, end: float = 1.0) -> float:
    return _bisect(lambda p: _kl(q, p) <= c, q, end)


def _radius(kl: float, n: float, surprise: float, moment: str) -> float:
    xi = min(2 * sqrt(n), sqrt(pi * n / 2) * exp(1 / (12 * n)) + 2 / 3)
    factors = {"xi": xi, "2sqrt(n)": 2 * sqrt(n), "n+1": n + 1}
    if moment not in factors:
        raise ValueError(f"there is no moment {moment!r}")
    return (kl + log(factors[moment]) + surprise) / n


def _seeger(
    risk: float, kl: float, n: int, surprise: float, *, moment: str = "xi", end: float = 1.0
) -> float:
    return _kl_inverse(risk, _radius(kl, n, surprise, moment), end)


def _mcallester(risk: float, kl: float, n: int, surprise: float, *, moment: str = "xi") -> float:
    return risk + sqrt(_radius(kl, n, surprise, moment) / 2)


def _relaxed_kl(risk: float, kl: float, n: int, surprise: float, *, moment: str = "xi") -> float:
    c = _radius(kl, n, surprise, moment)
    return risk + sqrt(2 * risk * c) + 2 * c if c < inf else inf


def _quadratic(risk: float, kl: float, n: int, surprise: float, *, moment: str = "xi") -> float:
    c = _radius(kl, n, surprise, moment)
    return (sqrt(risk + c / 2) + sqrt(c / 2)) ** 2


def _pac_bayes_lambda(
    risk: float, kl: float, n: int, surprise: float, *, lam: float | None = None, moment: str = "xi"
) -> float:
    c = _radius(kl, n, surprise, moment)
    lam = 2 / (1 + sqrt(1 + 2 * risk / c)) if lam is None else lam
    _require(0 < lam < 2, "lam must lie between 0 and 2")
    return (risk + c / lam) / (1 - lam / 2)


def _hoeffding(
    risk: float, kl: float, n: int, surprise: float, *, lam: float | None = None, ratio: float = 1.5
) -> float:
    if lam is not None:
        _require(lam > 0, "lam must be positive")
        return risk + (kl + surprise) / lam + lam / (8 * n)
    _require(ratio > 1, "ratio must exceed 1")
    size = 1 + max(0, ceil(log(2 * n / surprise) / (2 * log(ratio))))
    _require(size <= _LONGEST_GRID, "the grid is too long to search")
    grid = float(ratio) ** np.arange(size) * sqrt(8 * n * surprise)
    return risk + float(np.min((kl + log(size) + surprise) / grid + grid / (8 * n)))


def _catoni(risk: float, kl: float, n: int, surprise: float, *, c: float | None = None) -> float:
    if c is None:
        return _seeger(risk, kl, n, surprise)
    _require(c > 0, "c must be positive")
    return expm1(-c * risk - (kl + surprise) / n) / expm1(-c)


def _occam(risk: float, kl: float, n: int, surprise: float) -> float:
    return _kl_inverse(risk, (kl + surprise) / n)


def _test_set(risk: float, kl: float, n: int, surprise: float) -> float:
    errors = round(risk * n)
    _require(kl == 0 and abs(risk * n - errors) < 1e-3, "it needs a count of errors, and kl = 0")
    if errors == n:
        return 1.0
    # This incomplete beta function is P(Binomial(n, p) ≤ errors).
    return _bisect(lambda p: special.betaincc(errors + 1, n - errors, p) >= exp(-surprise), 0, 1.0)


def _chromatic(risk: float, kl: float, n: int, surprise: float, *, chi: float = 1.0) -> float:
    _require(1 <= chi <= n, "chi must lie between 1 and n")
    return _kl_inverse(risk, _radius(kl, n / chi, surprise, "xi"))


def _transductive(risk: float, kl: float, n: int, surprise: float, *, unlabelled: float) -> float:
    u = unlabelled
    _require(u >= 1 and u % 1 == 0, "unlabelled must be a whole number, at least 1")
    if n + u > 2**22:
        log_t: float = ceil(log(8 * min(n, u) * (n + u)) / 2 + 0.01)
    else:
        from scipy import signal, stats

        heads = [np.arange(tosses + 1) for tosses in (n, u, n + u)]
        a, b, pool = (stats.binom.pmf(k, k[-1], k / k[-1]) for k in heads)
        log_t = ceil((log(np.max(signal.convolve(a, b) / pool)) + 1e-6) * 2**16) / 2**16

    def holds(rest: float) -> bool:
        p = risk + u / (n + u) * (rest - risk)
        return p < 1 and n * _kl(risk, p) + u * _kl(rest, p) <= kl + log_t + surprise

    return _bisect(holds, risk, 1.0)


def _require(condition: bool, reason: str) -> None:
    if not condition:
        raise ValueError(reason)


_THEOREMS: dict[str, Callable[..., float]] = {
    "catoni": _catoni,
    "chromatic": _chromatic,
    "hoeffding": _hoeffding,
    "mcallester": _mcallester,
    "occam": _occam,
    "pac_bayes_lambda": _pac_bayes_lambda,
    "quadratic": _quadratic,
    "relaxed_kl": _relaxed_kl,
    "seeger": _seeger,
    "test_set": _test_set,
    "transductive": _transductive,
}
