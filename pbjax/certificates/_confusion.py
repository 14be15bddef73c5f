"""Each class's error rate, recall, precision and F1, from one confusion matrix."""

import functools
import math
from collections.abc import Collection, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from pbjax import bounds
from pbjax._numerics.arrays import past_rounding
from pbjax._numerics.checks import FINITE_NON_NEGATIVE, KL, count, one_of, require, scalar
from pbjax._numerics.precision import is_narrow
from pbjax._rows import ROWS_ASSUMPTION
from pbjax.certificates._certificate import Certificate, ClassCertificates
from pbjax.certificates._certify import users_claim
from pbjax.certificates._claim import EXACT, SUMS, Claim, Evidence, Quantity, Side, error_rate
from pbjax.certificates._composite import combine
from pbjax.certificates._holdout import UNSEEN
from pbjax.certificates._record import MC_FRACTION, Ledger
from pbjax.certificates._verification import OVERLAP
from pbjax.predictors import Predictor

_TOGETHER = "The same δ covers every rate of every class that was certified with this one."
_NO_ROW = "No row counts towards this rate, so it is recorded as one mistake in one."
# Whether a class's misses, and its false alarms, count against each rate.
_RATES = {"recall": (1, 0), "precision": (0, 1), "f1": (1, 1)}


def certify_confusion(
    matrix: Any,
    kl: Any = None,
    n: Any = None,
    delta: float = 0.05,
    *,
    held_out: bool = False,
    rates: Collection[str] = ("recall", "precision", "f1"),
    sampled: bool = False,
    mc_fraction: float = MC_FRACTION,
    choices: Mapping[str, int] | None = None,
) -> ClassCertificates:
    """Certify each class's error rate, recall, precision and F1 at once, from a confusion matrix.

    Args:
        matrix: Counts, with a row for each true class and a column for each predicted one, as in
            scikit-learn. For a Gibbs predictor they are averaged over the posterior, so they need
            not be whole. The classes must be known beforehand.
        kl: KL(posterior‖prior).
        n: The number of independent examples. The counts total n, or 1 if they are shares.
        delta: The total probability of failure.
        held_out: Whether these are one classifier's counts on rows that it never saw. Each rate
            then gets the exact binomial tail, which is far tighter. `kl` and `n` are not needed.
        rates: Which to certify, picked without looking at the matrix. "recall" gives the error rate
            too. With `held_out` they share δ, so fewer are tighter.
        sampled: Whether the counts come from whole passes over the examples, with a new hypothesis
            drawn for each. They then total a multiple of n.
        mc_fraction: The part of `delta` that pays for those draws.
        choices: As in `certify`.

    Example:
        >>> certify_confusion([[450, 50], [50, 450]], 5.0, 1000, 0.05)
        With probability at least 95%, all of these hold:
          class      error ≤     recall ≥  precision ≥         F1 ≥
              0       19.88%       0.8012       0.8012       0.8284
              1       19.88%       0.8012       0.8012       0.8284
        >>> certify_confusion([[920, 12], [9, 59]], held_out=True, rates=["recall"])
        With probability at least 95%, all of these hold:
          class      error ≤     recall ≥
              0       2.239%       0.9776
              1       23.65%       0.7635
    """
    rates = {*([rates] if isinstance(rates, str) else rates)}
    for rate in rates or [None]:
        one_of("rates", rate, _RATES)
    require("matrix", matrix, FINITE_NON_NEGATIVE)
    counts, ledger = np.asarray(matrix, np.float64), Ledger.of(delta, choices=choices)
    if counts.ndim != 2 or not 2 <= len(counts) == counts.shape[1]:
        raise ValueError(f"matrix must be square, for 2 classes or more, got shape {counts.shape}")
    # A share of a narrow matrix is off by the rounding of its entries, and of their total.
    slack, classes = 2 * float(jnp.finfo(matrix.dtype).eps) if is_narrow(matrix) else 0, len(counts)
    if held_out:
        _require_held_out(counts, kl, n, is_sampled=sampled, slack=slack)
        ledger = ledger.charging({"class": classes, "rate": len(rates)})
        certify = functools.partial(_by_exact_tail, ledger)
    else:
        if kl is None or n is None:
            raise TypeError("give kl and n, or held_out=True for one classifier on new rows")
        _require_total(counts, n := count("n", n), is_sampled=sampled)
        # Each class has a 2 × 2 matrix against the rest, but two classes have the same one.
        ledger = ledger.charging({"class": classes if classes > 2 else 1})
        if sampled:
            ledger = ledger.sampling(mc_fraction, compared={"ratio": 3 if classes > 2 else 6})
        draws, counts = round(counts.sum()) if sampled else None, counts / counts.sum()
        certify = functools.partial(_by_ratio, ledger, past_rounding(kl, up=True), n, draws, slack)
    hits, wrong = np.diag(counts), counts * (1 - np.eye(classes))
    found: dict[str, list[Certificate]] = {}
    for k, kinds in enumerate(zip(wrong.sum(axis=1), wrong.sum(axis=0), strict=True)):
        for rate in rates:
            own = functools.partial(certify, np.dot(_RATES[rate], kinds), hits[k], rate == "f1")
            name = "F1" if rate == "f1" else rate
            found.setdefault(rate, []).append(own(Quantity(f"{name} in class {k}"), "lower"))
            if rate == "recall":
                found.setdefault("error", []).append(own(error_rate(f"in class {k}"), "upper"))
    return ClassCertificates(**{rate: tuple(each) for rate, each in found.items()})


def _by_ratio(
    ledger: Ledger,
    kl: Any,
    n: int,
    draws: int | None,
    slack: float,
    mistakes: float,
    hits: float,
    is_f1: bool,
    quantity: Quantity,
    side: Side,
) -> Certificate:
    """Certify one rate of a Gibbs predictor, from the shares of all rows that are wrong and hit."""
    bound = functools.partial(bounds.confusion_ratio, **{"weight": 0.5} if is_f1 else {})
    claim = users_claim(bound, n, side=side, quantity=quantity, is_sampled=draws is not None)
    claim = claim.but(assumptions=[*claim.assumptions, _TOGETHER], rounding=SUMS)
    mistakes = min(1, mistakes * (1 + slack))
    hits = min(1 - mistakes, hits * (1 - slack)) if slack else hits
    risk = mistakes if side == "upper" else 1 - mistakes
    return claim.certify(Evidence(risk, kl, {"hits": hits}, draws), ledger)


def _by_exact_tail(
    ledger: Ledger, mistakes: float, hits: float, is_f1: bool, quantity: Quantity, side: Side
) -> Certificate:
    """Certify one rate from held-out counts. Given mistakes + hits, the mistakes are binomial."""
    n = round(mistakes + hits)
    claim = Claim(
        n=max(1, n),
        bound=bounds.test_set,
        predictor=Predictor("deterministic"),
        quantity=Quantity("share of hits among hits and mistakes") if is_f1 else quantity,
        assumptions=[ROWS_ASSUMPTION, UNSEEN, _TOGETHER, *[_NO_ROW] * (not n)],
        side=side,
        rounding=EXACT,
    )
    found = claim.certify(Evidence((hits if side == "lower" else claim.n - hits) / claim.n), ledger)
    if not is_f1:
        return found
    words = found.predictor, quantity.name, found.assumptions
    return combine("f1", {OVERLAP: found}, Ledger(ledger.shares), *words)


def _require_held_out(
    counts: np.ndarray, kl: Any, n: Any, *, is_sampled: bool, slack: float
) -> None:
    """Raise unless these can be the exact counts of one classifier, which pays no KL."""
    if is_sampled or (kl is not None and scalar("kl", kl, KL)):
        raise ValueError("held_out is for one classifier on new rows, with no kl and no draws")
    if np.any(counts % 1) or not counts.any() or slack * counts.max() > 2:
        raise ValueError("with held_out, matrix must hold whole counts of rows, best as integers")
    if n is not None and count("n", n) != counts.sum():
        raise ValueError(f"matrix totals {counts.sum():g}, but n is {n}")


def _require_total(counts: np.ndarray, n: int, *, is_sampled: bool) -> None:
    """Raise unless the counts fit n. A matrix normalised by row or column would void the bounds."""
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
