"""Bounds for dependent sequences. `end` is 1 for the upper side, and 0 for the lower."""

from collections.abc import Callable
from math import ceil, e, log, log1p, sqrt

import numpy as np

from pbjax.certificates._second_route.spread import bernstein_gap, geometric, regret
from pbjax.certificates._second_route.tools import LONGEST_GRID, kl_inverse, radius, require


def _grid(
    first: float, last: float, ratio: float, anytime: float, unit: float = 1.0
) -> tuple[np.ndarray, float]:
    """The values of λ·unit that are searched, and the log of the union bound over them."""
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


def _moved(risk: float, gap: float, end: float) -> float:
    return risk + gap if end else max(0.0, risk - gap)


def _bernstein(
    risk: float,
    kl: float,
    n: int,
    surprise: float,
    *,
    variance: float,
    increment: float = 1.0,
    max_variance: float | None = None,
    lam: float | None = None,
    ratio: float = 1.15,
    form: str = "exact",
    two_sided: float = 0,
    anytime: float = 0,
    end: float = 1.0,
) -> float:
    b, surprise = increment, surprise + log(2) * bool(two_sided)
    most = b * b if max_variance is None else max_variance
    require(b > 0 and most > 0 and variance >= 0, "increment and the variances must be positive")
    require(form == "exact" or not (anytime or lam), f"the form {form!r} needs the grid at one n")
    require(form != "closed" or variance <= most, "variance exceeds max_variance")
    if lam is None:
        points, price = _grid(b * sqrt(surprise / ((e - 2) * n * most)), 1, ratio, anytime, b)
        points = np.minimum(1, points)
    else:
        require(lam > 0, "lam must be positive")
        points, price = np.array([lam * b]), 0
    gap = bernstein_gap(points, variance / b**2, (kl + price + surprise) / n, ratio, form)
    return _moved(risk, b * gap, end)


def _fixed_stake(
    risk: float,
    kl: float,
    n: int,
    surprise: float,
    *,
    second_moment: float,
    lam: float,
    largest: float = 1.0,
) -> float:
    require(0 < (x := lam * largest) < 1, "lam × largest must lie between 0 and 1")
    require(second_moment >= risk**2 - 1e-6, "no mean square is below the square of the mean")
    psi = -x - log1p(-x) if x > 0.01 else sum(x**k / k for k in range(2, 10))
    return risk + psi * second_moment / (x * largest) + (kl + surprise) / (lam * n)


def _hoeffding(
    risk: float,
    kl: float,
    n: int,
    surprise: float,
    *,
    width: float = 1.0,
    lam: float | None = None,
    ratio: float = 1.5,
    two_sided: float = 0,
    anytime: float = 0,
    end: float = 1.0,
) -> float:
    require(width > 0 and (lam is None or lam > 0), "width and lam must be positive")
    surprise += log(2) * bool(two_sided)
    if lam is None:
        points, price = _grid(sqrt(8 * surprise / n), 4, ratio, anytime, width)
    else:
        points, price = np.array([lam * width]), 0
    gaps = points / 8 + (kl + price + surprise) / (n * points)
    return _moved(risk, width * float(np.min(gaps)), end)


def martingale_kl(
    risk: float,
    kl: float,
    n: int,
    surprise: float,
    *,
    drift: float = 0,
    two_sided: float = 0,
    anytime: float = 0,
    end: float = 1.0,
) -> float:
    if not drift:
        c = regret(kl, n, surprise) if anytime else radius(kl, n, surprise, "xi")
        return kl_inverse(risk, c, end)
    surprise += log(2) * bool(two_sided)
    points, price = _grid(sqrt(8 * surprise / n), 8, 1.5, anytime)
    tilts = -points if end else points
    ends = np.expm1(tilts * risk - (kl + price + surprise) / n) / np.expm1(tilts)
    return float(np.min(ends) if end else max(0.0, np.max(ends)))


THEOREMS: dict[str, Callable[..., float]] = {
    "martingale_bernstein": _bernstein,
    "martingale_fixed_stake": _fixed_stake,
    "martingale_hoeffding": _hoeffding,
    "martingale_kl": martingale_kl,
}
