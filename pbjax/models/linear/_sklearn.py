"""Reading a fitted scikit-learn classifier, for `certify_svm`.

First the classifier is found inside searches and pipelines, which may cost δ or forbid a
certificate. Then its scores and the norm of its weights are computed, in float64.
"""

import dataclasses
import numbers
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import linear_model, preprocessing, svm
from sklearn.base import BaseEstimator, clone
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, check_array
from sklearn.utils.extmath import row_norms
from sklearn.utils.validation import check_is_fitted, validate_data

from pbjax._rows import Rows
from pbjax.certificates._fitted import as_numbers, read_internal
from pbjax.certificates._leaks import as_new_to
from pbjax.models.linear._expansion import Expansion
from pbjax.models.linear._kernels import SEMIDEFINITE, Kernel, users_kernel

_LINEAR = (
    linear_model.LogisticRegression,
    linear_model.LogisticRegressionCV,
    linear_model.Perceptron,
    linear_model.SGDClassifier,
    svm.LinearSVC,
)
# Parameters that change the solution but not the features. Any other is charged.
_FREE = {
    "C",
    "cache_size",
    "class_weight",
    "dual",
    "intercept_scaling",
    "l1_ratio",
    "loss",
    "max_iter",
    "multi_class",
    "nu",
    "penalty",
    "random_state",
    "shrinking",
    "solver",
    "tol",
}
_HALVES = 16
_OTHER_ROWS = "Fit that step on other rows and wrap it in sklearn.frozen.FrozenEstimator"
_SEARCHES = (GridSearchCV, RandomizedSearchCV)
_BLIND = (preprocessing.Binarizer, preprocessing.Normalizer, preprocessing.PolynomialFeatures)


def refusal(reason: str, remedy: str) -> ValueError:
    """The error for a model that no PAC-Bayes bound here covers."""
    return ValueError(
        f"this model cannot be certified on its training rows: {reason}. {remedy}, or use "
        "pbjax.certify_holdout on rows that the model has never seen."
    )


@dataclasses.dataclass(frozen=True)
class Unwrapped:
    """A bare classifier, the rows as it sees them, and what it took to get there."""

    model: Any
    X: Any
    y: np.ndarray
    rows: Rows
    grid: int = 1
    assumptions: tuple[str, ...] = ()

    def bare(self) -> "Unwrapped":
        """Peel off every search and pipeline."""
        kind = type(self.model)
        if kind in _SEARCHES:
            return self._winner().bare()
        if kind is Pipeline:
            return self._last_step().bare()
        return self

    def _winner(self) -> "Unwrapped":
        search = self.model
        check_is_fitted(search)
        if not hasattr(search, "best_estimator_"):
            raise refusal("the search kept no model", "Search again with refit=True")
        prefix, inner = "", search.estimator
        while type(inner) is Pipeline:
            name, inner = inner.steps[-1]
            prefix += f"{name}__"
        if type(inner) in _SEARCHES:  # its own settings, such as its seed, choose kernels
            prefix += "estimator__"
        kinds = {_feature_map(settings, prefix) for settings in search.cv_results_["params"]}
        return dataclasses.replace(self, model=search.best_estimator_, grid=self.grid * len(kinds))

    def _last_step(self) -> "Unwrapped":
        X, rows, assumptions = self.X, self.rows, self.assumptions
        for name, step in self.model.steps[:-1]:
            if step is None or isinstance(step, str):
                continue
            is_opaque = type(step) in (FrozenEstimator, preprocessing.FunctionTransformer)
            if is_opaque and not (_joins_rows(step, X) or _is_fitted_on(step, X, self.y)):
                rows = as_new_to([step], X, self.y, rows, _OTHER_ROWS)
                assumptions += (f"The step {name!r} treats each row alone, and never saw these.",)
            elif type(step) not in _BLIND:
                raise refusal(
                    f"the pipeline's step {name!r}, a {type(step).__name__}, learns from the "
                    "same rows, so the features depend on the sample",
                    _OTHER_ROWS,
                )
            X = step.transform(X)
        return Unwrapped(self.model.steps[-1][1], X, self.y, rows, self.grid, assumptions)


def _joins_rows(step: Any, X: Any) -> bool:
    """Whether a step's output for a row plainly depends on the other rows."""
    first = slice(2)
    return not _same(
        _safe_indexing(step.transform(X), first), step.transform(_safe_indexing(X, first))
    )


def _is_fitted_on(step: Any, X: Any, y: np.ndarray) -> bool:
    """Whether fitting a frozen step on these rows gives it again, as other rows hardly would.

    A step that learns little, such as a list of categories, comes out alike on any rows. So it must
    come out differently on every half of them, or hold a value from a column without ties.
    """
    if type(step) is not FrozenEstimator or not hasattr(step.estimator, "get_params"):
        return False
    parts = [step.estimator, *step.estimator.get_params().values()]  # a pipeline lists its steps
    # Another library's step may be a whole pretrained network.
    if any(hasattr(x, "fit") and not type(x).__module__.startswith("sklearn.") for x in parts):
        return False

    def refitted(rows: Any) -> np.ndarray:
        try:
            with warnings.catch_warnings(action="ignore"):
                return _learned(clone(step.estimator).fit(_safe_indexing(X, rows), y[rows]))
        except (TypeError, ValueError):  # these rows did not make it
            return np.empty(0)

    if not _same(learned := _learned(step.estimator), refitted(slice(None))):
        return False
    if isinstance(table := as_numbers(X), np.ndarray):
        fine = [values for values in table.T if len(np.unique(values)) == len(values) > 20]
        if np.isin(learned[learned % 1 != 0], fine).any():
            return True
    rng = np.random.default_rng(0)
    halves = (rng.permutation(len(y))[: len(y) // 2] for _ in range(_HALVES))
    return len({refitted(np.sort(half)).tobytes() for half in halves}) == _HALVES


def _learned(step: Any) -> np.ndarray:
    """All the floats in the arrays of a fitted step and of the steps within it."""
    if isinstance(step, list | tuple):
        return np.concatenate([[], *map(_learned, step)])
    if isinstance(step, np.ndarray) and step.dtype.kind == "f":
        return step.ravel()
    return _learned([*vars(step).values()] if isinstance(step, BaseEstimator) else [])


def _same(a: Any, b: Any) -> bool:
    a, b = (np.asarray(x.toarray() if sparse.issparse(x) else x) for x in (a, b))
    if a.dtype.kind == b.dtype.kind == "f" and a.shape == b.shape:
        return np.allclose(a, b, rtol=1e-5, atol=1e-7, equal_nan=True)
    return np.array_equal(a.astype(str), b.astype(str))


def _feature_map(settings: Mapping[str, Any], prefix: str) -> frozenset[tuple[str, Any]]:
    """What tells one candidate's features from another's. Objects go by identity."""
    return frozenset(
        (name, value if value is None or isinstance(value, str | numbers.Number) else (id(value),))
        for name, value in settings.items()
        if not (name.startswith(prefix) and name.removeprefix(prefix) in _FREE)
    )


@dataclasses.dataclass(frozen=True)
class ModelFigures:
    """What a bound needs of a model's weight vectors: one for two classes, or one for each of more.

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


def figures_of(model: Any, X: Any) -> ModelFigures:
    """Refuses a model whose features depend on its training rows, or are not a kernel's."""
    if type(model) not in (*_LINEAR, svm.SVC, svm.NuSVC):
        raise refusal(
            f"a {type(model).__name__} is not one of scikit-learn's linear classifiers or SVMs",
            "Train an SVC, LinearSVC or LogisticRegression",
        )
    check_is_fitted(model)
    validate_data(model, X, reset=False, skip_check_array=True)
    rows = check_array(X, accept_sparse="csr", dtype=np.float64, input_name="X")
    return _of_linear_model(model, rows) if type(model) in _LINEAR else _of_svm(model, rows)


def _of_linear_model(model: Any, X: Any) -> ModelFigures:
    coefficients = _dense(model.coef_).astype(np.float64)
    bias = np.zeros(len(coefficients)) + model.intercept_
    if len(coefficients) > 1:  # a vector shared by all classes changes nothing but the norm
        coefficients, bias = coefficients - coefficients.mean(axis=0), bias - bias.mean()
    if bias.any() and not model.fit_intercept:
        raise refusal("it has an intercept although fit_intercept is False", "Set it to True")
    bias_square = float(bias @ bias) if model.fit_intercept else None
    square = float(np.sum(coefficients**2))
    return ModelFigures(X @ coefficients.T + bias, square, bias_square, row_norms(X, squared=True))


def _of_svm(model: Any, X: Any) -> ModelFigures:
    if len(model.classes_) > 2:
        raise refusal(
            "with more than two classes it is a vote of one-against-one machines",
            "Train a LinearSVC, a LogisticRegression or a pbjax PACBayesClassifier",
        )
    alpha, bias = _dense(model.dual_coef_)[0], float(model.intercept_[0])
    if callable(model.kernel) or model.kernel == "precomputed":
        return _of_svm_with_own_kernel(model, _dense(X), alpha, bias)
    kernel, vectors = _named_kernel(model), model.support_vectors_
    X = X if sparse.issparse(vectors) else _dense(X)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of missing column names
        scores, sums = model.decision_function(X), model.decision_function(vectors) - bias
    square = float(Expansion(kernel, vectors, alpha).squared_norms(sums))
    return ModelFigures(scores[:, None], square, bias**2, kernel.diagonal(X), kernel.name == "rbf")


def _of_svm_with_own_kernel(
    model: Any, X: np.ndarray, alpha: np.ndarray, bias: float
) -> ModelFigures:
    """This model keeps only the numbers of its support vectors, so X must be its own rows."""
    try:
        if len(X) != model.shape_fit_[0]:
            raise ValueError(f"it was trained on {model.shape_fit_[0]} rows, not {len(X)}")
        points, kernel = users_kernel(X, model.kernel)
        unbiased = Expansion(kernel, points[model.support_], alpha)
        sums = unbiased.scores(points)
        if not np.allclose(model.decision_function(X[:100]), sums[:100] + bias, 1e-4, 1e-6):
            raise ValueError("these are not the rows that it was trained on, in that order")
    except ValueError as error:
        raise refusal(str(error), "Give the training rows, and a valid kernel") from None
    return ModelFigures(
        scores=sums[:, None] + bias,
        square=float(unbiased.squared_norms(sums[model.support_])),
        bias_square=bias**2,
        diagonal=kernel.diagonal(points),
        assumptions=(SEMIDEFINITE, "X is what the model was trained on, in that order."),
    )


def _named_kernel(model: Any) -> Kernel:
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
    if gamma != read_internal(model, "_gamma"):
        raise refusal("its gamma was changed after it was fitted", "Fit it again")
    return Kernel(model.kernel, gamma, 0.0, model.degree, model.coef0)


def _dense(array: Any) -> np.ndarray:
    return array.toarray() if sparse.issparse(array) else np.asarray(array)
