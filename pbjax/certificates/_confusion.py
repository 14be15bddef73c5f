"""Each class's error rate, precision and F1, from one confusion matrix."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from pbjax import bounds
from pbjax._numerics.arrays import past_rounding
from pbjax._numerics.checks import FINITE_NON_NEGATIVE, count, require
from pbjax._numerics.precision import is_narrow
from pbjax._numerics.rounding import confidence
from pbjax.certificates._certificate import Certificate
from pbjax.certificates._certify import users_claim
from pbjax.certificates._claim import SUMS, Evidence, Quantity, Side, error_rate
from pbjax.certificates._display import figure
from pbjax.certificates._record import MC_FRACTION, Ledger

_TOGETHER = "The same δ covers the error rate, the precision and the F1 of every class at once."


@dataclasses.dataclass(frozen=True, repr=False)
class ClassCertificates:
    """Certificates of each class's error rate, precision and F1, which hold jointly with one δ.

    Attributes:
        error: Upper bounds on how often an example of the class is missed, which is 1 − recall.
        precision: Lower bounds on how often a prediction of the class is right.
        f1: Lower bounds on the harmonic mean of precision and recall.
    """

    error: tuple[Certificate, ...]
    precision: tuple[Certificate, ...]
    f1: tuple[Certificate, ...]

    def __repr__(self) -> str:
        rows = [("class", "error ≤", "precision ≥", "F1 ≥")]
        found = zip(self.error, self.precision, self.f1, strict=True)
        rows += [(str(k), figure(a), figure(b), figure(c)) for k, (a, b, c) in enumerate(found)]
        heading = f"With probability at least {confidence(self.error[0].delta)}, all of these hold:"
        return "\n".join([heading, *("{:>7} {:>10} {:>12} {:>10}".format(*row) for row in rows)])


def certify_confusion(
    matrix: Any,
    kl: Any,
    n: Any,
    delta: float,
    *,
    sampled: bool = False,
    mc_fraction: float = MC_FRACTION,
    choices: Mapping[str, int] | None = None,
) -> ClassCertificates:
    """Certify each class's error rate, precision and F1 at once, for the Gibbs predictor.

    Args:
        matrix: Counts, with a row for each true class and a column for each predicted one, as in
            scikit-learn. They are averaged over the posterior, so they need not be whole. The
            classes must be known beforehand.
        kl: KL(posterior‖prior). It is 0 for one classifier that never saw these examples.
        n: The number of independent examples. The counts total n, or 1 if they are shares.
        delta: The total probability of failure.
        sampled: Whether the counts come from whole passes over the examples, with a new hypothesis
            drawn for each. They then total a multiple of n.
        mc_fraction: The part of `delta` that pays for those draws.
        choices: As in `certify`.

    Example:
        >>> certify_confusion([[450, 50], [50, 450]], 5.0, 1000, 0.05)
        With probability at least 95%, all of these hold:
          class    error ≤  precision ≥       F1 ≥
              0     19.88%       0.8012     0.8284
              1     19.88%       0.8012     0.8284
    """
    n = count("n", n)
    counts = _checked_counts(matrix, n, is_sampled=sampled)
    shares, classes = counts / counts.sum(), len(counts)
    # Each class has a 2 × 2 matrix against the rest, but two classes have the same one.
    ledger = Ledger.of(delta, choices=choices).charging({"class": classes if classes > 2 else 1})
    draws = round(counts.sum()) if sampled else None
    if sampled:
        ledger = ledger.sampling(mc_fraction, compared={"ratio": 3 if classes > 2 else 6})
    hits, wrong = np.diag(shares), shares * (1 - np.eye(classes))
    misses, alarms = wrong.sum(axis=1), wrong.sum(axis=0)
    # A share of a narrow matrix is off by the rounding of its entries, and of their total.
    slack = 2 * float(jnp.finfo(matrix.dtype).eps) if is_narrow(matrix) else 0
    kl = past_rounding(kl, up=True)

    def certified(k: int, quantity: Quantity, side: Side, mistakes: float, **options: float) -> Any:
        bound = functools.partial(bounds.confusion_ratio, **options)
        claim = users_claim(bound, n, side=side, quantity=quantity, is_sampled=sampled)
        claim = claim.but(assumptions=[*claim.assumptions, _TOGETHER], rounding=SUMS)
        mistakes = min(1, mistakes * (1 + slack))
        own = min(1 - mistakes, hits[k] * (1 - slack)) if slack else hits[k]
        risk = mistakes if side == "upper" else 1 - mistakes
        return claim.certify(Evidence(risk, kl, {"hits": own}, draws), ledger)

    each = range(classes)
    found = [
        [certified(k, error_rate(f"in class {k}"), "upper", misses[k]) for k in each],
        [certified(k, Quantity(f"precision in class {k}"), "lower", alarms[k]) for k in each],
        [
            certified(k, Quantity(f"F1 in class {k}"), "lower", misses[k] + alarms[k], weight=0.5)
            for k in each
        ],
    ]
    return ClassCertificates(*map(tuple, found))


def _checked_counts(matrix: Any, n: int, *, is_sampled: bool) -> np.ndarray:
    """Check a confusion matrix. One normalised by row or by column would void the bounds."""
    require("matrix", matrix, FINITE_NON_NEGATIVE)
    counts = np.asarray(matrix, np.float64)
    if counts.ndim != 2 or not 2 <= len(counts) == counts.shape[1]:
        raise ValueError(f"matrix must be square, for 2 classes or more, got shape {counts.shape}")
    total = counts.sum()
    if is_sampled and (np.any(counts % 1) or total % n or not total):
        raise ValueError(
            f"a sampled matrix holds whole counts from whole passes over the {n:,} examples, but "
            f"it totals {total:g}"
        )
    if not is_sampled and not any(math.isclose(total, x, rel_tol=1e-4) for x in (1, n)):
        raise ValueError(
            f"matrix totals {total:g}, but must total n = {n:,}, or 1. Do not normalise it by row "
            "or by column, and give sampled=True for several passes of draws"
        )
    return counts
