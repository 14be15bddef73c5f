"""`kernel_ranker`: a Gaussian over scorers, trained and certified on the area under the ROC curve.

A drawn scorer misranks a pair with probability Φ̄(⟨u, φ₊ − φ₋⟩/‖φ₊ − φ₋‖). Pairs share rows, so by
the chromatic bound they count only as many draws as the smaller class has rows.
"""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from pbjax._numerics.checks import count
from pbjax._numerics.precision import float64
from pbjax._numerics.reduction import blocks
from pbjax._rows import Counted, column_names
from pbjax.certificates import Certificate, Ledger
from pbjax.certificates._claim import PRODUCTS, Claim, Evidence, Quantity
from pbjax.models.linear._descent import descend
from pbjax.models.linear._expansion import Basis, Expansion
from pbjax.models.linear._kernels import AnyKernel, KernelFunction, KernelList, paired
from pbjax.models.linear._losses import margin_losses, row_losses
from pbjax.models.linear._predictors import KernelRanker, classes_and_signs
from pbjax.models.linear._selection import bound_on_predictor, claimed_margin, lengths, margins
from pbjax.predictors import Predictor

_TRAINING_PAIRS = 1 << 15
_INDISTINCT = 1e-9  # a squared distance this small, beside the squared norms, is rounding error
_RISK_ERROR = 1e-6  # distances just above that keep only some seven digits, and so does the risk
_PAIRING = "n is the size of the smaller class, and the guarantee holds given the labels."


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
    """A scorer that minimises a bound on 1 − AUC, in which a tie counts a half.

    Args:
        X: The inputs, scaled without looking at them, or the square matrix of a precomputed kernel.
        y: Two labels. The one that sorts last should score high.
        delta: The probability of failure.
        kernel: As in `svm_grid`.
        sigma: As in `svm_grid`. The list is charged.
        degree: That of the "poly" kernel.
        predictor: "deterministic" or "gibbs", which a precomputed kernel cannot draw from.
        landmarks: The most rows whose features span the solution.
        groups: "independent" vouches that equal rows are no copies, as in `Rows`.
        choices: Anything else that was picked with these rows, such as `{"kernel": 2}`.
    """
    kernels, thetas = KernelList.of(X, kernel, sigma, degree), margins(predictor)
    columns, X, points = column_names(X), kernels.X, kernels.points
    if predictor == "gibbs" and kernel == "precomputed":
        raise ValueError("a Gibbs ranker needs κ between new rows: give the kernel as a function")
    classes, signs = classes_and_signs(y, len(X))
    rows = kernels.rows(signs, groups)
    high, low = np.flatnonzero(signs > 0), np.flatnonzero(signs < 0)
    n, lists = min(len(high), len(low)), lengths({"sigma": kernels.widths, "margin": thetas})
    ledger = Ledger.of(delta, choices=choices).charging(lists)

    rng = np.random.default_rng(0)
    pairs = np.stack([rng.choice(side, _TRAINING_PAIRS) for side in (high, low)])
    chosen = rng.permutation(len(X))[: count("landmarks", landmarks)]
    means, estimates = {}, []
    for width, candidate in kernels.by_width.items():
        means[width], values = _train(candidate, points, chosen, pairs, thetas, n, ledger.delta())
        with float64():
            estimates.append(np.asarray(bound_on_predictor(values, thetas, predictor)))
    best_width, best_margin = divmod(int(np.argmin(estimates)), len(thetas))
    width, theta = list(means)[best_width], float(thetas[best_margin])
    mean = means[width].pick(best_margin)

    def certify(counted: Counted) -> Certificate:
        sides = [np.intersect1d(side, counted.rows) for side in (high, low)]
        risk = _risk(mean, kernels, sides[0], sides[1], theta)
        claim = Claim(
            n=min(map(len, sides)),
            predictor=Predictor(predictor, margin=claimed_margin(theta, predictor)),
            quantity=Quantity("rate of misranked pairs (1 − AUC)"),
            assumptions=[*rows.assumptions, _PAIRING, *kernels.assumptions],
            rounding=PRODUCTS._replace(absolute=_RISK_ERROR * risk),
        )
        return claim.certify(Evidence(risk, mean.kl()), ledger)

    settings = {"sigma": width, "margin": theta}
    return KernelRanker(rows.certified(certify), settings, mean, classes, columns=columns)


def _train(
    kernel: AnyKernel,
    points: np.ndarray,
    landmarks: np.ndarray,
    pairs: np.ndarray,
    thetas: np.ndarray,
    n: int,
    delta: float,
) -> tuple[Expansion, Any]:
    """A mean for each margin, and its Gibbs bound as estimated on the training pairs."""
    basis = Basis.spanning(kernel, points[landmarks])
    features = basis.padded_coordinates(points, len(landmarks))
    sums = kernel.diagonal(points)[pairs].sum(axis=0)
    products = [paired(kernel, *points[pairs[:, some]]) for some in blocks(pairs.shape[1], 1024)]
    squares = sums - 2 * np.concatenate(products)
    distances = np.sqrt(np.where(squares > _INDISTINCT * sums, squares, np.inf))
    with float64():
        means, objectives = descend(
            Partial(_objective, pairs, distances, n, delta),
            basis,
            features,
            np.zeros((len(thetas), features.shape[1])),
            steps=100,
            tol=1e-3,
            settings={"margin": thetas},
        )
    return means, -np.expm1(-objectives)


def _objective(
    pairs: Array, distances: Array, n: Any, delta: Array, scores: Array, kl: Array, margin: Array
) -> Array:
    high, low = scores[pairs]
    risk = margin_losses((high - low) / distances, jnp.ones(len(high)), margin).mean()
    return Claim(n=n).objective(Evidence(risk, kl), delta)


def _risk(
    mean: Expansion, given: KernelList, high: np.ndarray, low: np.ndarray, theta: float
) -> float:
    """The loss over all pairs. Equal rows tie; others that rounding cannot tell apart lose."""
    points, kinds = given.points, np.unique(given.X, axis=0, return_inverse=True)[1].ravel()
    scores, diagonal, total = mean.scores(points), mean.kernel.diagonal(points), 0.0
    for rows in (high[block] for block in blocks(len(high), max(1, 2**20 // len(low)))):
        sums = diagonal[rows, None] + diagonal[low]
        squares = sums - 2 * mean.kernel(points[rows], points[low])
        distinct = squares > _INDISTINCT * sums
        leads = (scores[rows, None] - scores[low]) / np.sqrt(np.where(distinct, squares, 1))
        leads[~distinct] = -np.inf
        leads[kinds[rows, None] == kinds[low]] = 0
        total += row_losses(leads.ravel(), np.ones(leads.size), theta).sum()
    return total / (len(high) * len(low))
