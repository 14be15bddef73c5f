"""A Gaussian posterior over scorers, trained and certified on the area under the ROC curve.

A drawn scorer misranks a pair with probability Φ̄(⟨u, φ₊ − φ₋⟩/‖φ₊ − φ₋‖). Pairs share rows, so by
the chromatic bound they count only as many draws as the smaller class has rows.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import ndtr

from pbjax import bounds
from pbjax._numerics.checks import count
from pbjax._numerics.precision import float64
from pbjax._numerics.reduction import blocks
from pbjax._numerics.special import normal_tail
from pbjax.certificates import Ledger
from pbjax.certificates._groups import ROWS_ASSUMPTION
from pbjax.certificates._issuing import issue
from pbjax.models.linear._gram import Function, Gram, grams
from pbjax.models.linear._kernels import Basis
from pbjax.models.linear._labels import signed
from pbjax.models.linear._predictors import KernelRanker
from pbjax.models.linear._selection import covered, lengths, margins
from pbjax.optimize import minimize

_TRAINING_PAIRS = 1 << 15
_INDISTINCT = 1e-9  # a squared distance this small, beside the squared norms, is rounding error


def kernel_ranker(
    X: Any,
    y: Any,
    *,
    delta: float = 0.05,
    kernel: str | Function = "rbf",
    sigma: Any = None,
    degree: int = 3,
    predictor: str = "deterministic",
    landmarks: int = 1024,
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
        choices: Anything else that was picked with these rows, such as `{"kernel": 2}`.
    """
    by_width, thetas = grams(X, kernel, sigma, degree), margins(predictor)
    first = next(iter(by_width.values()))
    if predictor == "gibbs" and first.kernel is None:
        raise ValueError("a Gibbs ranker needs κ between new rows: give the kernel as a function")
    classes, signs = signed(y, len(first))
    high, low = np.flatnonzero(signs > 0), np.flatnonzero(signs < 0)
    n, lists = min(len(high), len(low)), lengths({"sigma": by_width, "margin": thetas})
    ledger = Ledger.of(delta, choices=choices).charging(lists)

    rng = np.random.default_rng(0)
    pairs = np.stack([rng.choice(rows, _TRAINING_PAIRS) for rows in (high, low)])
    chosen = rng.permutation(len(first))[: count("landmarks", landmarks)]
    trained = {
        width: _trained(gram, chosen, pairs, thetas, n, ledger.delta(), predictor)
        for width, gram in by_width.items()
    }
    width = min(trained, key=lambda width: trained[width][0])
    (_, theta, coefficients), gram = trained[width], by_width[width]

    scores = gram.times(coefficients)
    risk, kl = _risk(gram, scores, high, low, theta), gram.squared_norms(coefficients, scores) / 2
    pairing = "n is the size of the smaller class, and the guarantee holds given the labels."
    words = (
        predictor,
        "rate of misranked pairs (1 − AUC)",
        [ROWS_ASSUMPTION, pairing, *gram.assumptions],
    )
    margin = theta if predictor == "deterministic" else None
    certificate = issue(bounds.seeger, risk, kl, n, ledger, *words, margin=margin)
    settings = {"sigma": width, "margin": theta}
    return KernelRanker(certificate, settings, gram, coefficients, 0.0, classes)


def _trained(
    gram: Gram,
    landmarks: np.ndarray,
    pairs: np.ndarray,
    thetas: np.ndarray,
    n: int,
    delta: float,
    predictor: str,
) -> tuple[float, float, np.ndarray]:
    """The best bound on the training pairs, with its margin and coefficients."""
    basis, squares = Basis.spanning(gram, landmarks), gram.squares()
    size = len(basis.landmarks)
    features = basis.padded_coordinates(np.arange(len(gram)), len(landmarks))
    products = np.concatenate([np.diag(gram(*pairs[:, b])) for b in blocks(pairs.shape[1], 128)])
    distances = np.sqrt(np.maximum(squares[pairs].sum(axis=0) - 2 * products, 0))
    distances[distances**2 <= _INDISTINCT * squares[pairs].sum(axis=0)] = np.inf
    with float64():
        weights, objectives = _descend(features, pairs, distances, thetas, n, delta)
        values = np.asarray(covered(-jnp.expm1(-objectives), jnp.asarray(thetas), predictor))
    best, coefficients = values.argmin(), np.zeros(len(gram))
    coefficients[basis.landmarks] = basis.coefficients(np.asarray(weights)[best, :size])
    return values[best], float(thetas[best]), coefficients


@jax.jit
def _descend(
    features: Array, pairs: Array, distances: Array, thetas: Array, n: Array, delta: Array
) -> tuple[Array, Array]:
    def trained(theta: Array) -> tuple[Array, Array]:
        def objective(w: Array) -> Array:
            high, low = (features @ w)[pairs]
            risk = normal_tail((high - low) / distances - theta).mean()
            return bounds.seeger_objective(jnp.minimum(risk, 1 - 1e-12), w @ w / 2, n, delta)

        fit = minimize(objective, jnp.zeros(features.shape[1]), steps=100, tol=1e-3)
        return fit.params, fit.value

    return jax.lax.map(trained, thetas)


def _risk(gram: Gram, scores: np.ndarray, high: np.ndarray, low: np.ndarray, theta: float) -> float:
    """The loss over all pairs. Equal rows tie; others that rounding cannot tell apart lose."""
    squares, total = gram.squares(), 0.0
    kinds = np.unique(gram.X, axis=0, return_inverse=True)[1].ravel()
    for rows in (high[block] for block in blocks(len(high), max(1, 2**20 // len(low)))):
        sums = squares[rows, None] + squares[low]
        distances = sums - 2 * gram(rows, low)
        distinct = distances > _INDISTINCT * sums
        leads = (scores[rows, None] - scores[low]) / np.sqrt(np.where(distinct, distances, 1))
        leads[~distinct] = -np.inf
        leads[kinds[rows, None] == kinds[low]] = 0
        total += ndtr(theta - leads).sum()
    return min(1.0, total / (len(high) * len(low)) * (1 + 1e-6))
