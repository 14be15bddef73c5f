"""Helpers for re-verifying bounds: their common figures, the binary kl and its inverse, grids."""

from collections.abc import Callable
from math import ceil, e, exp, isnan, lgamma, log, log1p, pi, sqrt
from typing import NamedTuple

import numpy as np
from scipy import special

LONGEST_GRID = 10**7


class Given(NamedTuple):
    """What every theorem takes. `surprise` is ln(1/δ), plus the charges for any choices."""

    risk: float
    kl: float
    n: float
    surprise: float

    @property
    def cost(self) -> float:
        return self.kl + self.surprise

    @property
    def halved(self) -> "Given":
        """The same figures at δ/2."""
        return self._replace(surprise=self.surprise + log(2))

    def radius(self, moment: str = "xi") -> float:
        """The right side of the PAC-Bayes-kl inequality, where `moment` picks the factor ξ."""
        factors = {"xi": xi(self.n), "2sqrt(n)": 2 * sqrt(self.n), "n+1": self.n + 1}
        require(moment in factors, f"there is no moment {moment!r}")
        return (self.cost + log(factors[moment])) / self.n

    def regret(self) -> float:
        """The right side of the anytime PAC-Bayes-kl inequality."""
        return (self.cost + log(sqrt(pi * (self.n + 1 / 4 + 1 / (32 * self.n + 8))))) / self.n


def bisect(holds: Callable[[float], bool], inside: float, outside: float) -> float:
    """The first float, on the way from `inside` to `outside`, at which `holds` fails."""
    require(not isnan(inside + outside), "a figure is out of range")
    while (middle := (inside + outside) / 2) not in (inside, outside):
        inside, outside = (middle, outside) if holds(middle) else (inside, middle)
    return outside


def binary_kl(q: float, p: float) -> float:
    # 1 − p forgets the digits of a small p, which log1p keeps.
    return float(special.rel_entr(q, p) + special.xlog1py(1 - q, (p - q) / (1 - p)))


def kl_inverse(q: float, c: float, end: float = 1.0) -> float:
    return bisect(lambda p: binary_kl(q, p) <= c, q, end)


def xi(n: float) -> float:
    """An upper bound on ξ(n) = E exp(n·kl) for n Bernoulli trials."""
    return min(2 * sqrt(n), sqrt(pi * n / 2) * exp(1 / (12 * n)) + 2 / 3)


def require(condition: bool, reason: str) -> None:
    if not condition:
        raise ValueError(reason)


def geometric(first: float, end: float, ratio: float, more: int) -> np.ndarray:
    """The grid first·ratio^j, up to the first point ≥ `end` if `more` is 1, or one fewer if 0."""
    require(ratio > 1, "ratio must exceed 1")
    size = max(1, more + ceil(log(end / first) / log(ratio)))
    require(size <= LONGEST_GRID, "the grid is too long to search")
    return first * float(ratio) ** np.arange(size)


def require_form(form: str) -> None:
    require(form in ("exact", "grid", "closed"), f"there is no form {form!r}")


def bernstein_gap(lam: np.ndarray, variance: float, b: float, ratio: float, form: str) -> float:
    require_form(form)
    if form == "closed":
        return (1 + ratio) * sqrt((e - 2) * variance * b) if b <= (e - 2) * variance else 2 * b
    g = (e - 2) * lam if form == "grid" else (np.expm1(lam) - lam) / lam
    return float(np.min(g * variance + b / lam))


def martingale_grid(
    first: float, last: float, ratio: float, anytime: float, unit: float = 1.0
) -> tuple[np.ndarray, float]:
    """The grid of λ·unit that a martingale bound searches, and its union-bound penalty in nats."""
    if not anytime:
        points = geometric(first, last, ratio, 1)
        return points, log(len(points))
    # λ is last/ratio^j for some j ≥ 0, which has the share 1/((j + 1)(j + 2)) of δ.
    require(ratio > 1, "ratio must exceed 1")
    top = max(0, ceil(log(unit) / log(ratio)))
    bottom = max(top, ceil(log(last * unit / first) / log(ratio)))
    require(bottom <= LONGEST_GRID, "the grid is too long to search")
    points = unit * last / float(ratio) ** np.arange(top, bottom + 1)
    return points, log((bottom + 1) * (bottom + 2))


def log_shtarkov(symbols: int, n: float) -> float:
    """The log Shtarkov sum: S₁ = 1, S₂ = 1 + Ramanujan's Q(n), and S_{j+2} = S_{j+1} + n·S_j/j."""
    q = exp(lgamma(n + 1) - n * log(n) + n) * special.gammaincc(n, n)
    before, current = 0.0, log1p(q)
    for j in range(1, symbols):
        before, current = current, current + log1p(n / j * exp(before - current))
    return before
