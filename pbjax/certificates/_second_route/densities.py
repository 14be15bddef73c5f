"""Bounds on a whole distribution."""

from collections.abc import Callable
from math import exp, expm1, lgamma, log, log1p, sqrt

from scipy import special

from pbjax.certificates._second_route import mean
from pbjax.certificates._second_route.tools import LONGEST_GRID, require


def _log_shtarkov(symbols: int, n: int) -> float:
    """S₁ = 1, S₂ is 1 plus Ramanujan's Q(n), and S_{j+2} = S_{j+1} + (n/j)·S_j."""
    q = exp(lgamma(n + 1) - n * log(n) + n) * special.gammaincc(n, n)
    before, current = 0.0, log1p(q)
    for j in range(1, symbols):
        before, current = current, current + log1p(n / j * exp(before - current))
    return before


def _finite_alphabet(
    risk: float, kl: float, n: int, surprise: float, *, centre: float, stake: float, symbols: float
) -> float:
    require(1 <= symbols <= LONGEST_GRID and symbols % 1 == 0, "symbols must be a count")
    require(centre >= risk - 1e-12 and centre + stake >= 1, "these come from no frequencies")
    return centre - stake * expm1(-(kl + _log_shtarkov(int(symbols), n) + surprise) / n)


def _discrepancy(risk: float, kl: float, n: int, surprise: float) -> float:
    return mean.THEOREMS["mcallester"](risk, kl, n, surprise)


def _mmd(risk: float, kl: float, n: int, surprise: float) -> float:
    return risk + (1 + sqrt(kl + surprise)) / sqrt(2 * n)


THEOREMS: dict[str, Callable[..., float]] = {
    "discrepancy": _discrepancy,
    "finite_alphabet": _finite_alphabet,
    "mmd": _mmd,
}
