"""The scores and the norm of a scikit-learn classifier's weight vector, in float64."""

import dataclasses
import warnings
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import linear_model, svm
from sklearn.utils import check_array
from sklearn.utils.extmath import row_norms
from sklearn.utils.validation import check_is_fitted, validate_data

from pbjax.certificates._sklearn import internal
from pbjax.models.linear._gram import Gram
from pbjax.models.linear._kernels import Kernel
from pbjax.models.linear._unwrapping import refusal

_LINEAR = (
    linear_model.LogisticRegression,
    linear_model.LogisticRegressionCV,
    linear_model.Perceptron,
    linear_model.SGDClassifier,
    svm.LinearSVC,
)


@dataclasses.dataclass(frozen=True)
class Weights:
    """One weight vector for two classes, or one for each of more.

    Attributes:
        scores: The decision function, with a column for each vector.
        square: The sum of their squared norms, without the biases.
        bias_square: The sum of the squared biases, or None if the model has none.
        diagonal: κ(x, x) for each row.
        is_bounded: Whether κ(x, x) is 1 for every x.
    """

    scores: np.ndarray
    square: float
    bias_square: float | None
    diagonal: np.ndarray
    is_bounded: bool = False
    assumptions: tuple[str, ...] = ()


def weights_of(model: Any, X: Any) -> Weights:
    """Refuses a model whose features depend on its training rows, or are not a kernel's."""
    if type(model) not in (*_LINEAR, svm.SVC, svm.NuSVC):
        raise refusal(
            f"a {type(model).__name__} is not one of scikit-learn's linear classifiers or SVMs",
            "Train an SVC, LinearSVC or LogisticRegression",
        )
    check_is_fitted(model)
    validate_data(model, X, reset=False, skip_check_array=True)
    rows = check_array(X, accept_sparse="csr", dtype=np.float64, input_name="X")
    return _linear(model, rows) if type(model) in _LINEAR else _kernel(model, rows)


def _linear(model: Any, X: Any) -> Weights:
    coefficients = _dense(model.coef_).astype(np.float64)
    bias = np.zeros(len(coefficients)) + model.intercept_
    if len(coefficients) > 1:  # a vector shared by all classes changes nothing but the norm
        coefficients, bias = coefficients - coefficients.mean(axis=0), bias - bias.mean()
    if bias.any() and not model.fit_intercept:
        raise refusal("it has an intercept although fit_intercept is False", "Set it to True")
    bias_square = float(bias @ bias) if model.fit_intercept else None
    square = float(np.sum(coefficients**2))
    return Weights(X @ coefficients.T + bias, square, bias_square, row_norms(X, squared=True))


def _kernel(model: Any, X: Any) -> Weights:
    if len(model.classes_) > 2:
        raise refusal(
            "with more than two classes it is a vote of one-against-one machines",
            "Train a LinearSVC, a LogisticRegression or a pbjax PACBayesClassifier",
        )
    alpha, bias = _dense(model.dual_coef_)[0], float(model.intercept_[0])
    if callable(model.kernel) or model.kernel == "precomputed":
        return _own_kernel(model, _dense(X), alpha, bias)
    kernel, vectors = _named(model), model.support_vectors_
    X = X if sparse.issparse(vectors) else _dense(X)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of missing column names
        scores, products = model.decision_function(X), model.decision_function(vectors) - bias
    lengths, vector_lengths = (kernel.norms(row_norms(rows)[:, None]) for rows in (X, vectors))
    square = max(0, alpha @ products) + 1e-14 * (abs(alpha) @ vector_lengths) ** 2
    return Weights(scores[:, None], square, bias**2, lengths**2, model.kernel == "rbf")


def _own_kernel(model: Any, X: np.ndarray, alpha: np.ndarray, bias: float) -> Weights:
    """This model keeps only the numbers of its support vectors, so X must be its own rows."""
    gram = Gram(X, model.kernel if callable(model.kernel) else None)
    try:
        if len(X) != model.shape_fit_[0]:
            raise ValueError(f"it was trained on {model.shape_fit_[0]} rows, not {len(X)}")
        gram.check()
        coefficients = np.bincount(model.support_, alpha, len(X))
        products = gram.times(coefficients)
        if not np.allclose(model.decision_function(X[:100]), products[:100] + bias, 1e-4, 1e-6):
            raise ValueError("these are not the rows that it was trained on, in that order")
    except ValueError as error:
        raise refusal(str(error), "Give the training rows, and a valid kernel") from None
    square = float(gram.squared_norms(coefficients, products))
    assumptions = (*gram.assumptions[1:], "X is what the model was trained on, in that order.")
    return Weights(products[:, None] + bias, square, bias**2, gram.squares(), False, assumptions)


def _named(model: Any) -> Kernel:
    if model.kernel == "linear":
        return Kernel("linear", 1.0, 0.0)
    if model.kernel == "sigmoid" or (model.kernel == "poly" and model.coef0 < 0):
        raise refusal(
            f"its {model.kernel} kernel with coef0={model.coef0} is not positive semidefinite",
            "Use the rbf kernel, or poly with coef0 ≥ 0",
        )
    if model.gamma == "scale":
        raise refusal(
            "gamma='scale' is computed from the variance of those rows",
            "Fit again with gamma set to a number chosen beforehand, or search a fixed list",
        )
    gamma = 1 / model.n_features_in_ if model.gamma == "auto" else float(model.gamma)
    if gamma != internal(model, "_gamma"):
        raise refusal("its gamma was changed after it was fitted", "Fit it again")
    return Kernel(model.kernel, gamma, 0.0, model.degree, model.coef0)


def _dense(array: Any) -> np.ndarray:
    return array.toarray() if sparse.issparse(array) else np.asarray(array)
