"""The SVM, the prior-SVM and the η-prior SVM, all solved by libsvm.

libsvm's classifier asks every row for a margin of 1. Its regressor takes a target for each row, and
with a tube so wide that only one wall is ever touched, it asks each row for a margin of its own.
That covers both priors. Any solution gives a valid certificate, so the iterations are capped.
"""

import warnings
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import SVC, SVR

_TUBE = 1e7
_SMALLEST_SCORE = 1e-3


def svm(gram: np.ndarray, y: np.ndarray, C: float) -> tuple[np.ndarray, float]:
    """The coefficients αᵢyᵢ and the intercept of the usual SVM."""
    if abs(y.sum()) == len(y):
        return np.zeros(len(y)), float(y[0])
    return _solved(SVC(C=C), gram, y, None)


def prior_svm(
    gram: np.ndarray, y: np.ndarray, g: np.ndarray, eta: float, C: float, tol: float = 1e-3
) -> np.ndarray:
    """The αᵢyᵢ of u − ηw, where u minimises ½‖u − ηw‖² + C·Σ hinge and w scores the rows by `g`."""
    # Two rows at the origin, of opposite labels and too costly to get wrong, pin the bias to 0.
    signs, margins = np.append(y, [1, -1]), np.append(1 - eta * y * g, [0, 0])
    weights = np.append(np.ones(len(y)), [2 * len(y)] * 2)
    model = SVR(C=C, epsilon=_TUBE, tol=tol)
    return _solved(model, np.pad(gram, (0, 2)), signs * (margins + _TUBE), weights)[0][:-2]


def eta_prior_svm(
    gram: np.ndarray, y: np.ndarray, g: np.ndarray, C: float, tol: float = 1e-3
) -> tuple[np.ndarray, float]:
    """The αᵢyᵢ of v, and η, that minimise ½‖v‖² + C·Σ hinge of v + ηw."""
    # Divided by gᵢ, a row's score is ⟨v, φᵢ/gᵢ⟩ + η, so that η is an ordinary bias.
    unit = np.median(abs(g)) or 1.0
    g = np.copysign(np.maximum(abs(g) / unit, _SMALLEST_SCORE), g)
    signs = y * np.sign(g)
    if abs(signs.sum()) == len(y):  # w is never wrong, or never right: v is not needed
        return np.zeros(len(y)), signs[0] / (unit * abs(g).min())
    model = SVR(C=C, epsilon=_TUBE, tol=tol)
    coefficients, eta = _solved(model, gram / np.outer(g, g), signs * (1 / abs(g) + _TUBE), abs(g))
    return coefficients / g, eta / unit


def _solved(
    model: Any, gram: np.ndarray, targets: np.ndarray, weights: np.ndarray | None
) -> tuple[np.ndarray, float]:
    model.set_params(kernel="precomputed", max_iter=max(100_000, 20 * len(gram)))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model.fit(gram, targets, sample_weight=weights)
    coefficients = np.zeros(len(gram))
    coefficients[model.support_] = model.dual_coef_[0]
    return coefficients, float(model.intercept_[0])
