"""Certificates for a Gaussian kernel density estimate. None of them bounds its log-loss."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from pbjax import bounds
from pbjax._numerics.checks import FINITE, NON_NEGATIVE, POSITIVE, require, scalar
from pbjax._numerics.precision import float64
from pbjax._numerics.reduction import blocks
from pbjax._rows import Counted, Rows, column_names, in_order
from pbjax.certificates import Certificate, Ledger
from pbjax.certificates._claim import PRODUCTS, Claim, Evidence, Quantity
from pbjax.models._counts import without_groups
from pbjax.posteriors import Categorical
from pbjax.predictors import Predictor

_BLOCK = 2**21  # distances held at once
_FIXED = "fixed without those rows, but for the choices charged."


def certify_kde(
    X: Any,
    bandwidth: float,
    *,
    width: float,
    centres: Any = None,
    weights: Any = None,
    delta: float = 0.05,
    groups: str | None = None,
    choices: Mapping[str, int] | None = None,
) -> Certificate:
    """Bound how far the mean of N(x, bandwidth²·I), over the rows x, is from the true distribution.

    Distance is measured with the bumps exp(−‖x − z‖²/(2·width²)). By default it is the maximum mean
    discrepancy in that kernel, which takes time in the square of the rows. With `centres` it is the
    largest error in the mean of a bump around any of them.

    Args:
        X: The sample, with a row for each point. Its columns must not be scaled by the sample.
        bandwidth: As in scikit-learn's `KernelDensity`. It may be chosen with the sample for free.
        width: The width of the bumps, fixed beforehand.
        centres: A row for each z, fixed beforehand. Named columns are matched with those of `X`.
        weights: A posterior over the centres, for the average error in place of the largest. It may
            depend on the sample, and costs its KL from the uniform prior.
        delta: The probability of failure.
        groups: Only "independent", which vouches that equal rows are chance. Otherwise a sample
            that seems to hold copies gets the looser of the bounds on all and on distinct rows.
        choices: Anything else that was picked with the sample, such as `{"width": 3}`.

    Example:
        >>> X = np.random.default_rng(0).normal(size=1000)
        >>> print(f"{certify_kde(X, 0.25, width=1).bound:.2f}")
        0.10
    """
    names, X, width = column_names(X), _points("X", X), scalar("width", width, POSITIVE)
    with float64():
        rows = Rows(X, groups=without_groups(groups, "row"))
    X, blur = X / width, (scalar("bandwidth", bandwidth, NON_NEGATIVE) / width) ** 2
    require("X over width", X, FINITE)
    ledger = Ledger.of(delta, choices=choices)

    # The estimate is that from all rows. Its distance is measured from the rows that are counted.
    if centres is None:
        if weights is not None:
            raise ValueError("weights are a posterior over centres, and there are none")
        own, mixed, smooth = _bump_means(X, X, (0, blur, 2 * blur))

        def measure(counted: Counted) -> Evidence:
            sample = X[counted.rows]
            among = own if counted.n == len(X) else _bump_means(sample, sample, (0,))
            # The means cancel, and a root would magnify their error. So it is added before that.
            square = among.mean() - 2 * counted.mean(mixed) + smooth.mean() + PRODUCTS.absolute
            return Evidence(min(1.0, math.sqrt(square / 2)))

        claim = Claim(
            n=len(X),
            bound=bounds.mmd,
            predictor=Predictor("density"),
            quantity=Quantity("maximum mean discrepancy", range=(0.0, math.sqrt(2))),
            assumptions=(*rows.assumptions, f"The kernel's width, {width:g}, was {_FIXED}"),
        )
    else:
        centres = _points("centres", in_order(centres, names), X.shape[1]) / width
        (estimated,), size = _bump_means(centres, X, (blur,)), len(centres)
        posterior = None if weights is None else _posterior(weights, size)

        def measure(counted: Counted) -> Evidence:
            errors = abs(_bump_means(centres, X[counted.rows], (0,))[0] - estimated)
            if posterior is None:
                # The bound holds for the posterior on the bump whose true error is largest.
                return Evidence(errors.max(), math.log(size))
            with float64():
                kl = float(Categorical.from_weights(posterior).kl(Categorical.uniform(size)))
            return Evidence(posterior @ errors, kl)

        fixed = f"The {size:,} centres and the width, {width:g}, were {_FIXED}"
        claim = Claim(
            n=len(X),
            bound=bounds.discrepancy,
            predictor=Predictor("density"),
            quantity=Quantity("largest bump error" if weights is None else "average bump error"),
            assumptions=(*rows.assumptions, fixed),
            rounding=PRODUCTS,
        )
    return rows.certified(lambda counted: claim.but(n=counted.n).certify(measure(counted), ledger))


def _bump_means(centres: np.ndarray, X: np.ndarray, blurs: tuple[float, ...]) -> np.ndarray:
    """Each unit bump's mean over the rows, under Gaussian noise of each of these variances."""
    found, size = np.empty((len(blurs), len(centres))), max(1, _BLOCK // len(X))
    for rows in blocks(len(centres), size):
        halves = cdist(centres[rows], X, "sqeuclidean") / 2
        for means, blur in zip(found, blurs, strict=True):
            height = (1 + blur) ** (-X.shape[1] / 2)
            means[rows] = height * np.exp(-halves / (1 + blur)).mean(axis=1)
    return found


def _points(name: str, given: Any, columns: int | None = None) -> np.ndarray:
    require(name, given, FINITE)
    points = np.asarray(given, np.float64)
    points = points[:, None] if points.ndim == 1 else points
    if points.ndim != 2 or not points.size or points.shape[1] != (columns or points.shape[1]):
        raise ValueError(f"{name} must have shape (points, {columns or 'd'}), got {points.shape}")
    return points


def _posterior(weights: Any, size: int) -> np.ndarray:
    require("weights", weights, NON_NEGATIVE)
    if np.shape(weights) != (size,):
        raise ValueError(f"weights needs one for each of {size} centres, got {np.shape(weights)}")
    weights = np.asarray(weights, np.float64)
    return weights / scalar("the sum of weights", weights.sum(), POSITIVE)
