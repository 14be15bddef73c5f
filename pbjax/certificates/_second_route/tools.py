"""The binary kl and its inverse."""

from collections.abc import Callable
from math import exp, isnan, log, pi, sqrt

from scipy import special

LONGEST_GRID = 10**7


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
    return min(2 * sqrt(n), sqrt(pi * n / 2) * exp(1 / (12 * n)) + 2 / 3)


def radius(kl: float, n: float, surprise: float, moment: str) -> float:
    factors = {"xi": xi(n), "2sqrt(n)": 2 * sqrt(n), "n+1": n + 1}
    if moment not in factors:
        raise ValueError(f"there is no moment {moment!r}")
    return (kl + log(factors[moment]) + surprise) / n


def require(condition: bool, reason: str) -> None:
    if not condition:
        raise ValueError(reason)
