"""Bounds for losses without a limit, and on something other than a mean."""

from collections.abc import Callable, Mapping
from math import expm1, inf, log, sqrt

from pbjax.certificates._second_route.tools import kl_inverse, radius, require, xi


def _sub_gamma(
    risk: float, kl: float, n: int, surprise: float, *, variance: float, scale: float = 0.0
) -> float:
    require(variance > 0, "variance must be positive")
    if n < 2 or kl == inf:
        return inf
    b = (kl + log(n) + surprise) / (n - 1)
    return risk + sqrt(2 * variance * b) + scale * b


def _log_smoothing(
    risk: float, kl: float, n: int, surprise: float, *, lam: float, end: float = 1.0
) -> float:
    require(lam > 0 and end == 0, "it is a lower bound, for a positive lam")
    return max(0.0, expm1(lam * risk - (kl + surprise) / n) / lam)


def _quantile(
    risk: float, kl: float, n: int, surprise: float, *, threshold: float, tail: float
) -> float:
    require(0 <= risk <= 1 and 0 < tail < 1, "it needs a frequency, and a tail between 0 and 1")
    return threshold if kl_inverse(risk, radius(kl, n, surprise, "xi")) <= tail else inf


def _cvar(
    risk: float, kl: float, n: int, surprise: float, *, threshold: float, tail: float
) -> float:
    require(0 <= threshold < 1 and 0 < tail <= 1, "threshold or tail is out of range")
    room = 1 - threshold
    return threshold + room * kl_inverse(min(1, risk / room), radius(kl, n, surprise, "xi")) / tail


def _confusion_ratio(
    risk: float, kl: float, n: int, surprise: float, *, hits: float, weight: float = 1.0
) -> float:
    require(weight > 0 and risk + hits <= 1 + 1e-6, "these come from no confusion matrix")
    if (counted := risk + hits) <= 1e-18:
        return 1.0
    three = xi(n) + n  # Shtarkov sums obey S(k + 2) = S(k + 1) + n·S(k)/k
    four = three + n * xi(n) / 2
    ratio = kl_inverse(risk / counted, (kl + log(four) + surprise) / (n * counted))
    return weight * ratio / (weight * ratio + (1 - ratio))


def sampled_ratio(
    c: float, _: Mapping, risk: float, *, hits: float
) -> tuple[float, dict[str, float]]:
    """The mistakes are raised past the error of their sampling, and the hits are lowered."""
    return kl_inverse(risk, c), {"hits": kl_inverse(hits, c, end=0.0)}


THEOREMS: dict[str, Callable[..., float]] = {
    "confusion_ratio": _confusion_ratio,
    "cvar": _cvar,
    "log_smoothing": _log_smoothing,
    "quantile": _quantile,
    "sub_gamma": _sub_gamma,
}
