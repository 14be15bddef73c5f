"""Bounds that need only the mean loss."""

from collections.abc import Callable
from math import ceil, exp, expm1, inf, log, log1p, sqrt

import numpy as np
from scipy import special

from pbjax.certificates._second_route.tools import (
    LONGEST_GRID,
    binary_kl,
    bisect,
    kl_inverse,
    radius,
    require,
)


def _seeger(
    risk: float, kl: float, n: int, surprise: float, *, moment: str = "xi", end: float = 1.0
) -> float:
    return kl_inverse(risk, radius(kl, n, surprise, moment), end)


def _mcallester(risk: float, kl: float, n: int, surprise: float, *, moment: str = "xi") -> float:
    return risk + sqrt(radius(kl, n, surprise, moment) / 2)


def _relaxed_kl(risk: float, kl: float, n: int, surprise: float, *, moment: str = "xi") -> float:
    c = radius(kl, n, surprise, moment)
    return risk + sqrt(2 * risk * c) + 2 * c if c < inf else inf


def _quadratic(risk: float, kl: float, n: int, surprise: float, *, moment: str = "xi") -> float:
    c = radius(kl, n, surprise, moment)
    return (sqrt(risk + c / 2) + sqrt(c / 2)) ** 2


def _pac_bayes_lambda(
    risk: float, kl: float, n: int, surprise: float, *, lam: float | None = None, moment: str = "xi"
) -> float:
    c = radius(kl, n, surprise, moment)
    lam = 2 / (1 + sqrt(1 + 2 * risk / c)) if lam is None else lam
    require(0 < lam < 2, "lam must lie between 0 and 2")
    return (risk + c / lam) / (1 - lam / 2)


def _hoeffding(
    risk: float, kl: float, n: int, surprise: float, *, lam: float | None = None, ratio: float = 1.5
) -> float:
    if lam is not None:
        require(lam > 0, "lam must be positive")
        return risk + (kl + surprise) / lam + lam / (8 * n)
    require(ratio > 1, "ratio must exceed 1")
    size = 1 + max(0, ceil(log(2 * n / surprise) / (2 * log(ratio))))
    require(size <= LONGEST_GRID, "the grid is too long to search")
    grid = float(ratio) ** np.arange(size) * sqrt(8 * n * surprise)
    return risk + float(np.min((kl + log(size) + surprise) / grid + grid / (8 * n)))


def _catoni(risk: float, kl: float, n: int, surprise: float, *, c: float | None = None) -> float:
    if c is None:
        return _seeger(risk, kl, n, surprise)
    require(c > 0, "c must be positive")
    return expm1(-c * risk - (kl + surprise) / n) / expm1(-c)


def _occam(risk: float, kl: float, n: int, surprise: float) -> float:
    return kl_inverse(risk, (kl + surprise) / n)


def _disintegrated(risk: float, kl: float, n: int, surprise: float, *, log_ratio: float) -> float:
    return kl_inverse(risk, max(0, radius(log_ratio, n, surprise, "xi")))


def _test_set(risk: float, kl: float, n: int, surprise: float) -> float:
    errors = round(risk * n)
    require(abs(risk * n - errors) < 1e-3, "it needs a count of errors")
    if errors == n:
        return 1.0
    if kl + surprise < 700:
        # This incomplete beta function is P(Binomial(n, p) ≤ errors).
        tail = exp(-kl - surprise)
        return bisect(lambda p: special.betaincc(errors + 1, n - errors, p) >= tail, 0, 1.0)
    # So far out, the terms fall by a factor of e^37 or more within one standard deviation.
    require(errors <= LONGEST_GRID**1.5, "the tail is too long to sum")
    k = np.arange(max(0, errors - 100 - 2 * ceil(sqrt(errors))), errors + 1)
    ways = -log(n + 1) - special.betaln(k + 1, n - k + 1)

    def holds(p: float) -> bool:
        return special.logsumexp(ways + k * log(p) + (n - k) * log1p(-p)) >= -kl - surprise

    return bisect(holds, risk, 1.0)


def _pick_to_learn(risk: float, kl: float, n: int, surprise: float) -> float:
    k = round(risk * n)
    require(kl == 0 and abs(risk * n - k) < 1e-3, "it needs a count of rows, and kl = 0")

    def holds(e: float) -> bool:
        """Whether δ·P(Binomial(n, e) > k) ≤ e·n·P(Binomial(n, e) = k)."""
        exactly = special.betaincc(k + 1, n - k, e) - (k and special.betaincc(k, n - k + 1, e))
        return exp(-surprise) * special.betainc(k + 1, n - k, e) <= e * n * exactly

    return bisect(holds, risk, 1.0)


def _chromatic(risk: float, kl: float, n: int, surprise: float, *, chi: float = 1.0) -> float:
    require(1 <= chi <= n, "chi must lie between 1 and n")
    return kl_inverse(risk, radius(kl, n / chi, surprise, "xi"))


def _u_statistic(risk: float, kl: float, n: int, surprise: float, *, order: float = 2) -> float:
    require(order >= 1 and order % 1 == 0, "order must be a whole number, at least 1")
    return _seeger(risk, kl, n // int(order), surprise) if n >= order else 1.0


def _beta_mixing(risk: float, kl: float, n: int, surprise: float, *, beta: float) -> float:
    left = exp(-surprise) - 2 * (n - 1) * beta
    return _seeger(risk, kl, n, -log(left)) if left > 1e-4 * exp(-surprise) else 1.0


def _meta_learning(
    risk: float, kl: float, n: int, surprise: float, *, task_kl: float, rows: float
) -> float:
    require(rows >= 1, "rows must be at least 1")
    seen = kl_inverse(risk, radius(kl + n * task_kl, n * rows, surprise + log(2), "xi"))
    return _seeger(seen, kl, n, surprise + log(2))


def _transductive(risk: float, kl: float, n: int, surprise: float, *, unlabelled: float) -> float:
    u = unlabelled
    require(u >= 1 and u % 1 == 0, "unlabelled must be a whole number, at least 1")
    if n + u > 2**22:
        log_t: float = ceil(log(8 * min(n, u) * (n + u)) / 2 + 0.01)
    else:
        from scipy import signal, stats

        heads = [np.arange(tosses + 1) for tosses in (n, u, n + u)]
        a, b, pool = (stats.binom.pmf(k, k[-1], k / k[-1]) for k in heads)
        log_t = ceil((log(np.max(signal.convolve(a, b) / pool)) + 1e-6) * 2**16) / 2**16

    def holds(rest: float) -> bool:
        p = risk + u / (n + u) * (rest - risk)
        return p < 1 and n * binary_kl(risk, p) + u * binary_kl(rest, p) <= kl + log_t + surprise

    return bisect(holds, risk, 1.0)


def _aligned(risk: float, kl: float, n: int, surprise: float) -> float:
    return _seeger(risk, 0, n, surprise)


def _lever(risk: float, kl: float, n: int, surprise: float, *, gamma: float) -> float:
    require(gamma >= 0, "gamma must be at least 0")
    return kl_inverse(risk, (sqrt(radius(0, n, surprise, "xi")) + gamma / (n * sqrt(2))) ** 2)


def sample_compression(
    risk: float, kl: float, n: int, surprise: float, *, size: float = 1
) -> float:
    require(size >= 0 and size % 1 == 0, "size must be a whole number")
    if size >= n:
        return 1.0
    return kl_inverse(min(1, risk * n / (n - size)), radius(kl, n - size, surprise, "xi"))


THEOREMS: dict[str, Callable[..., float]] = {
    "aligned": _aligned,
    "beta_mixing": _beta_mixing,
    "catoni": _catoni,
    "chromatic": _chromatic,
    "disintegrated": _disintegrated,
    "hoeffding": _hoeffding,
    "lever": _lever,
    "mcallester": _mcallester,
    "meta_learning": _meta_learning,
    "occam": _occam,
    "pac_bayes_lambda": _pac_bayes_lambda,
    "pick_to_learn": _pick_to_learn,
    "quadratic": _quadratic,
    "relaxed_kl": _relaxed_kl,
    "sample_compression": sample_compression,
    "seeger": _seeger,
    "test_set": _test_set,
    "transductive": _transductive,
    "u_statistic": _u_statistic,
}
