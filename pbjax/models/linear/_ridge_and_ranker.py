"""`kernel_ridge` and `kernel_ranker`: Gaussian posteriors for regression and for ranking.

A drawn scorer misranks a pair with probability Φ̄(⟨u, φ₊ − φ₋⟩/‖φ₊ − φ₋‖). Pairs share rows, so by
the chromatic bound they count only as many draws as the smaller class has rows.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import ndtr

from pbjax import bounds
from pbjax._numerics.checks import count, interval, one_of, require, within
from pbjax._numerics.precision import float64
from pbjax._numerics.reduction import blocks, mean_loss
from pbjax._numerics.special import normal_tail
from pbjax._rows import Counted, column, column_names
from pbjax.certificates import PRODUCTS, Certificate, Claim, Evidence, Ledger, Quantity
from pbjax.models._kernels import classes_and_signs
from pbjax.models._regression import mean_error
from pbjax.models.linear._expansion import AnyKernel, Basis, Expansion, KernelFunction, KernelList
from pbjax.models.linear._losses import MARGINS, ROWS_PER_CELL, predictor_at
from pbjax.models.linear._predictors import KernelRanker, KernelRegressor, ListSearch, position
from pbjax.predictors import Predictor
from pbjax.problems import Listed, Problem, search_lists

_NOISES = 2.0 ** np.arange(-9, 0)  # of the prior, as a share of the target's range
_PENALTIES = np.logspace(-3, 4, 29)
_INTERCEPT = 1.0
_LEAST_LOSS_AT_THE_CLIP = 0.67  # below `clipped_square(1, spread)` for every spread

_TRAINING_PAIRS = 1 << 15
_INDISTINCT = 1e-9  # a squared distance this small, beside the squared norms, is rounding error
_RISK_ERROR = 1e-6  # distances just above that keep only some seven digits, and so does the risk
_PAIRING = "n is the size of the smaller class, and the guarantee holds given the labels."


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
        kernel: As in `svm_grid`, like `degree`, and `sigma`, whose list is charged.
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
    outside, kernels = Ledger.of(delta, choices=choices), KernelList.of(X, kernel, sigma, degree)
    one_of("predictor", predictor, MARGINS)
    points, (low, high) = kernels.points, interval("target_range", target_range)
    y = column("y", y, len(points))
    require("y", y, within("target_range", low, high))
    rows, length = kernels.rows(y, groups), high - low
    targets = (y.astype(np.float64) - low) / length - 0.5
    chosen = np.random.default_rng(0).permutation(points)[: count("landmarks", landmarks)]
    paths = [_ridge_path(k, chosen, points, targets) for k in kernels.by_width.values()]
    residuals = np.array([targets - path.scores(points).T for path in paths])
    squares = np.array([path.squared_norms() for path in paths])
    spreads = np.sqrt([path.kernel.diagonal(points) + _INTERCEPT**2 for path in paths])
    counted = rows.countings[-1]  # if rows may be copies, the bound on the originals is the looser

    def predictor_for(noise: Any) -> Predictor:
        if predictor == "gibbs":
            return Predictor()
        is_even = kernels.is_rbf  # every row then has the same spread
        at_clip = clipped_square(1.0, noise * spreads[0, 0]) if is_even else _LEAST_LOSS_AT_THE_CLIP
        return Predictor(predictor, factor=(1 + PRODUCTS.relative) / at_clip)

    def bound(sigma: Array, noise: Array, penalty: Array, delta: Array) -> Array:
        cell = position(kernels.widths, sigma), position(_PENALTIES, penalty)
        own = jnp.asarray(residuals[..., counted.rows])[cell]
        data = own, jnp.asarray(spreads[:, counted.rows])[cell[0]]
        risk = mean_loss(
            lambda x: clipped_square(x[0], noise * x[1]), data, batch_size=ROWS_PER_CELL
        )
        kl = jnp.asarray(squares)[cell] / (2 * noise**2)
        gibbs = bounds.seeger(jnp.minimum(risk, 1), kl, counted.n, delta)
        return predictor_for(noise).multiplier * gibbs

    search = ListSearch(bound, {"sigma": kernels.widths, "noise": _NOISES}, {"penalty": _PENALTIES})
    at = search.best(outside)
    i, j = kernels.widths.tolist().index(at["sigma"]), _PENALTIES.tolist().index(at["penalty"])
    in_range = f"The target always lies in [{low}, {high}], a range that was known beforehand."
    with float64():
        losses = np.asarray(clipped_square(residuals[i, j], at["noise"] * spreads[i]))
        claim = Claim(
            n=rows.n,
            predictor=predictor_for(at["noise"]),
            quantity=mean_error("squared", length),
            assumptions=[*rows.assumptions, in_range, *kernels.assumptions],
            rounding=PRODUCTS,
        )
    kl, mean = squares[i, j] / (2 * at["noise"] ** 2), paths[i].pick(j).times(length)
    return KernelRegressor(
        certificate=claim.certify_losses(losses, kl, rows, search.ledger(outside)),
        columns=column_names(X),
        settings=at | {"noise": at["noise"] * length, "intercept": _INTERCEPT},
        _mean=dataclasses.replace(mean, bias=low + length / 2 + mean.bias),
        target_range=(low, high),
    )


def _ridge_path(
    kernel: AnyKernel, landmarks: np.ndarray, points: np.ndarray, targets: np.ndarray
) -> Expansion:
    """The ridge regression for every penalty, in the span of the landmarks."""
    basis = Basis.spanning(kernel, landmarks)
    features = np.column_stack([basis.coordinates(points), np.full(len(points), _INTERCEPT)])
    values, vectors = np.linalg.eigh(features.T @ features)
    rotated = (targets @ features @ vectors)[:, None] / (values.clip(0)[:, None] + _PENALTIES)
    return basis.expansion(vectors @ rotated, _INTERCEPT)


@jax.jit
def clipped_square(residual: Any, spread: Any) -> Array:
    """E min(1, (residual + spread·z)²) for a standard normal z; past a spread of 100, just above.

    It is at least min(1, residual²) times its value at a residual of 1, as pairing z with −z shows.
    That turns a bound on the Gibbs loss into one on the loss of the mean.
    """
    r = abs(jnp.asarray(residual))
    a, b = (-1 - r) / spread, (1 - r) / spread
    density_a, density_b = (jnp.exp(-(x**2) / 2) / math.sqrt(2 * math.pi) for x in (a, b))
    outside, inside = normal_tail(b) + normal_tail(-a), normal_tail(-b) - normal_tail(-a)
    edges = spread * ((r - 1) * density_a - (r + 1) * density_b)
    exact = outside + (r**2 + spread**2) * inside + edges
    # That sum cancels for a wide spread. There, take the least density on [−1, 1] for all of it.
    return jnp.clip(jnp.where(spread > 100, 1 - 4 / 3 * density_a / spread, exact), 0, 1)


def kernel_ranker(
    X: Any,
    y: Any,
    *,
    delta: float = 0.05,
    kernel: str | KernelFunction = "rbf",
    sigma: Any = None,
    degree: int = 3,
    predictor: str = "deterministic",
    landmarks: int = 1024,
    groups: str | None = None,
    choices: Mapping[str, int] | None = None,
) -> KernelRanker:
    """Train a kernel ranker by minimising a bound on 1 − AUC, in which a tie counts a half.

    `y` holds two labels, of which the one that sorts last should score high. The other arguments
    are those of `kernel_ridge`, but a precomputed kernel cannot have the "gibbs" predictor.
    """
    outside, kernels = Ledger.of(delta, choices=choices), KernelList.of(X, kernel, sigma, degree)
    one_of("predictor", predictor, MARGINS)
    if predictor == "gibbs" and kernel == "precomputed":
        raise ValueError("a Gibbs ranker needs κ between new rows: give the kernel as a function")
    points, (classes, signs) = kernels.points, classes_and_signs(y, len(kernels.points))
    rows, rng = kernels.rows(signs, groups), np.random.default_rng(0)
    sides = np.flatnonzero(signs > 0), np.flatnonzero(signs < 0)
    pairs = np.stack([rng.choice(side, _TRAINING_PAIRS) for side in sides])
    chosen = rng.permutation(points)[: count("landmarks", landmarks)]
    bases = {width: Basis.spanning(k, chosen) for width, k in kernels.by_width.items()}

    @functools.lru_cache(1)
    def training_data(sigma: float) -> tuple[np.ndarray, np.ndarray]:
        features = bases[sigma].padded_coordinates(points, len(chosen))
        return features, _pair_distances(bases[sigma].kernel, points, pairs)

    def build(sigma: float, margin: Any) -> Problem:
        features, distances = training_data(sigma)
        return Problem.from_statistics(
            lambda w: _on_pairs(w, features, pairs, distances, margin),
            np.zeros(features.shape[1]),
            n=min(map(len, sides)),
            predictor=predictor_at(margin, predictor),
            delta=outside,
        )

    lists = {"sigma": Listed(kernels.widths, search="grid"), "margin": Listed(MARGINS[predictor])}
    with float64():
        found = search_lists(build, lists, lambda p: p.prior, steps=100, tol=1e-3, progress=False)
    margin = found.settings["margin"]
    mean = bases[found.settings["sigma"]].expansion(np.asarray(found.posterior))

    def certify(counted: Counted) -> Certificate:
        high, low = (np.intersect1d(side, counted.rows) for side in sides)
        risk = _risk_on_all_pairs(mean, kernels, high, low, margin)
        claim = Claim(
            n=min(len(high), len(low)),
            predictor=predictor_at(margin, predictor),
            quantity=Quantity("rate of misranked pairs (1 − AUC)"),
            assumptions=[*rows.assumptions, _PAIRING, *kernels.assumptions],
            rounding=PRODUCTS._replace(absolute=_RISK_ERROR * risk),
        )
        return claim.certify(Evidence(risk, mean.kl()), found.problem.ledger)

    certificate = rows.certified(certify)
    return KernelRanker(certificate, found.settings, mean, classes, columns=column_names(X))


@jax.jit
def _on_pairs(w: Array, features: Array, pairs: Array, distances: Array, margin: Array) -> Evidence:
    """The risk of N(w, I) on the training pairs, and its KL to N(0, I)."""
    high, low = (features @ w)[pairs]
    return Evidence(normal_tail((high - low) / distances - margin).mean(), w @ w / 2)


def _pair_distances(kernel: AnyKernel, points: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """The distance in feature space within each pair, or infinity where rounding hides it."""
    sums = kernel.diagonal(points)[pairs].sum(axis=0)
    products = [np.diag(kernel(*points[pairs[:, some]])) for some in blocks(len(sums), 128)]
    squares = sums - 2 * np.concatenate(products)
    return np.sqrt(np.where(squares > _INDISTINCT * sums, squares, np.inf))


def _risk_on_all_pairs(
    mean: Expansion, given: KernelList, high: np.ndarray, low: np.ndarray, margin: float
) -> float:
    """The Gibbs loss of ranking each `high` row above each `low` one.

    Equal rows tie. Other rows that rounding cannot tell apart count as misranked.
    """
    points, kinds = given.points, np.unique(given.X, axis=0, return_inverse=True)[1].ravel()
    scores, diagonal, total = mean.scores(points), mean.kernel.diagonal(points), 0.0
    for rows in (high[block] for block in blocks(len(high), max(1, 2**20 // len(low)))):
        sums = diagonal[rows, None] + diagonal[low]
        squares = sums - 2 * mean.kernel(points[rows], points[low])
        distinct = squares > _INDISTINCT * sums
        leads = (scores[rows, None] - scores[low]) / np.sqrt(np.where(distinct, squares, 1))
        leads[~distinct] = -np.inf
        leads[kinds[rows, None] == kinds[low]] = 0
        total += ndtr(margin - leads).sum()
    return total / (len(high) * len(low))
