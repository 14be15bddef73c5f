"""`kernel_ridge`: kernel ridge regression as the mean of a Gaussian posterior."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax import bounds
from pbjax._numerics.checks import count, interval, one_of, require, within
from pbjax._numerics.reduction import mean_loss
from pbjax._rows import Counted, column, column_names
from pbjax.certificates import Certificate, Ledger
from pbjax.certificates._claim import PRODUCTS, Claim, Evidence, Quantity
from pbjax.certificates._theorems import PREDICTORS
from pbjax.models.linear._expansion import Basis, Expansion
from pbjax.models.linear._kernels import AnyKernel, KernelFunction, KernelList
from pbjax.models.linear._losses import clipped_square
from pbjax.models.linear._predictors import KernelRegressor
from pbjax.models.linear._ridge import RidgePath
from pbjax.models.linear._selection import ROWS_PER_STEP, ListSearch, in_one_cell, position
from pbjax.predictors import Predictor

_NOISES = 2.0 ** np.arange(-9, 0)  # of the prior, as a share of the target's range
_PENALTIES = np.logspace(-3, 4, 29)
_INTERCEPT = 1.0
_LEAST_LOSS_AT_THE_CLIP = 0.67  # below `clipped_square(1, spread)` for every spread


def kernel_ridge(
    X: Any,
    y: Any,
    *,
    target_range: tuple[float, float],
    delta: float = 0.05,
    kernel: str | KernelFunction = "rbf",
    sigma: Any = None,
    degree: int = 3,
    predictor: str = "deterministic",
    landmarks: int = 2048,
    groups: str | None = None,
    choices: Mapping[str, int] | None = None,
) -> KernelRegressor:
    """Kernel ridge regression, with its width and penalty chosen by a bound on the squared error.

    Args:
        X: The inputs, scaled without looking at them, or the square matrix of a precomputed kernel.
        y: The targets.
        target_range: The lowest and highest value that the target can take, known beforehand.
            Predictions are clipped to it.
        delta: The probability of failure.
        kernel: As in `svm_grid`.
        sigma: As in `svm_grid`. The list is charged.
        degree: That of the "poly" kernel.
        predictor: "deterministic" or "gibbs".
        landmarks: The most rows whose features span the solution.
        groups: "independent" vouches that equal rows are no copies, as in `Rows`.
        choices: Anything else that was picked with these rows, such as `{"kernel": 2}`.

    Example:
        >>> X = np.random.default_rng(0).normal(size=(2000, 1))
        >>> model = kernel_ridge(X, np.sin(2 * X[:, 0]), target_range=(-1, 1))
        >>> print(f"{model.certificate.bound:.1f}")
        0.3
    """
    outside = Ledger.of(delta, choices=choices)
    one_of("predictor", predictor, PREDICTORS)
    kernels = KernelList.of(X, kernel, sigma, degree)
    points, widths, n = kernels.points, kernels.widths, len(kernels.points)
    low, high = interval("target_range", target_range)
    y = column("y", y, n)
    require("y", y, within("target_range", low, high))
    rows = kernels.rows(y, groups)
    targets = (y.astype(np.float64) - low) / (high - low) - 0.5
    chosen = np.random.default_rng(0).permutation(n)[: count("landmarks", landmarks)]
    paths = {width: _path(k, points, targets, chosen) for width, k in kernels.by_width.items()}
    residuals = np.array([targets - path.scores(points).T for path in paths.values()])
    squares = np.array([path.squared_norms() for path in paths.values()])
    spreads = np.sqrt([k.diagonal(points) + _INTERCEPT**2 for k in kernels])

    def measure(
        counted: np.ndarray, sigma: Any, noise: Any, penalty: Any
    ) -> tuple[Evidence, Array]:
        """The evidence in one cell, and the factor that takes its bound to the predictor."""
        width = position(widths, sigma)
        cell = width, position(_PENALTIES, penalty)
        own = jnp.asarray(residuals[..., counted])[cell], jnp.asarray(spreads[:, counted])[width]
        risk = mean_loss(
            lambda rows: clipped_square(rows[0], noise * rows[1]), own, batch_size=ROWS_PER_STEP
        )
        evidence = Evidence(jnp.minimum(risk, 1), jnp.asarray(squares)[cell] / (2 * noise**2))
        if predictor == "gibbs":
            return evidence, jnp.ones(())
        if kernels.is_rbf:  # every row has the same spread; the quotient is rounded up
            return evidence, (1 + PRODUCTS.relative) / clipped_square(1.0, noise * spreads[0, 0])
        return evidence, jnp.asarray(1 / _LEAST_LOSS_AT_THE_CLIP)

    def bound(delta: Array, **at: Array) -> Array:
        def on(counted: Counted) -> Array:
            evidence, factor = measure(counted.rows, **at)
            return factor * bounds.seeger(evidence.risk, evidence.kl, counted.n, delta)

        return functools.reduce(jnp.maximum, map(on, rows.countings))

    search = ListSearch(bound, {"sigma": widths, "noise": _NOISES}, {"penalty": _PENALTIES})
    at, length = search.best(outside), high - low
    mean = paths[at["sigma"]].pick(_PENALTIES.tolist().index(at["penalty"])).times(length)
    in_range = f"The target always lies in [{low}, {high}], a range that was known beforehand."
    claim = Claim(
        n=n,
        quantity=Quantity("mean squared error", "in the target's units squared", (0.0, length**2)),
        assumptions=[*rows.assumptions, in_range, *kernels.assumptions],
        rounding=PRODUCTS,
    )

    def certify(counted: Counted) -> Certificate:
        evidence, factor = in_one_cell(functools.partial(measure, counted.rows), at)
        own = claim.but(n=counted.n, predictor=Predictor(predictor, factor=float(factor)))
        return own.certify(evidence, search.ledger(outside))

    return KernelRegressor(
        certificate=rows.certified(certify),
        columns=column_names(X),
        settings=at | {"noise": at["noise"] * length, "intercept": _INTERCEPT},
        _mean=dataclasses.replace(mean, bias=low + length / 2 + mean.bias),
        target_range=(low, high),
    )


def _path(
    kernel: AnyKernel, points: np.ndarray, targets: np.ndarray, landmarks: np.ndarray
) -> Expansion:
    """The solution for every penalty, in the span of the rows numbered `landmarks`."""
    basis = Basis.spanning(kernel, points[landmarks])
    features = np.column_stack([basis.coordinates(points), np.full(len(points), _INTERCEPT)])
    weights = RidgePath.of(features.T @ features).solve(features.T @ targets, _PENALTIES)
    return basis.expansion(weights, _INTERCEPT)
