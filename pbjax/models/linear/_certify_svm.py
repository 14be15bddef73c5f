"""`certify_svm`: a certificate for a classifier that scikit-learn has already trained.

First the classifier is found inside searches and pipelines, which may cost δ or forbid a
certificate. Then its scores and the norm of its weights are computed, in float64.
"""

import math
import numbers
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse
from sklearn import linear_model, preprocessing, svm
from sklearn.base import BaseEstimator, clone
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing, check_array
from sklearn.utils.extmath import row_norms
from sklearn.utils.validation import check_is_fitted, validate_data

from pbjax import bounds
from pbjax._numerics.checks import one_of
from pbjax._rows import Rows, column, in_order
from pbjax._rows.fitted import as_new_to, as_numbers, read_internal
from pbjax.certificates import PRODUCTS, Certificate, Claim, Ledger, beside_constant, error_rate
from pbjax.models._kernels import Kernel
from pbjax.models.linear._expansion import SEMIDEFINITE, Expansion, users_kernel
from pbjax.models.linear._losses import MARGINS, margin_risk, predictor_at, row_losses
from pbjax.models.linear._predictors import MUS, ListSearch

_LINEAR = (
    linear_model.LogisticRegression,
    linear_model.LogisticRegressionCV,
    linear_model.Perceptron,
    linear_model.SGDClassifier,
    svm.LinearSVC,
)
# Parameters that change the solution but not the features. Any other is charged.
_OBJECTIVE = {"C", "class_weight", "intercept_scaling", "l1_ratio", "loss", "nu", "penalty"}
_SOLVER = {"cache_size", "dual", "max_iter", "random_state", "shrinking", "solver", "tol"}
_FREE = {*_OBJECTIVE, *_SOLVER, "multi_class"}
_HALVES = 16
# The scale of the features may not be read from the rows, so unless it is known the list is wide.
_INTERCEPTS, _RBF_INTERCEPTS = 2.0 ** np.arange(-4, 11, 2), 2.0 ** np.arange(-3, 1)
_OTHER_ROWS = "Fit that step on other rows and wrap it in sklearn.frozen.FrozenEstimator"
_SEARCHES = (GridSearchCV, RandomizedSearchCV)
_BLIND = (preprocessing.Binarizer, preprocessing.Normalizer, preprocessing.PolynomialFeatures)
_SEARCH_SCORES = 8192
_BY_HAND = (
    "No scaling, imputation, selection of columns or other preprocessing that came before the "
    "model was fitted on these rows, not even on their inputs alone.",
    "The kernel, its parameters and the list of classes were fixed without these rows, but for the "
    "choices charged. Tuning them by hand is a choice. C is free.",
)


def certify_svm(
    model: Any,
    X: Any,
    y: Any,
    *,
    delta: float = 0.05,
    predictor: str = "deterministic",
    groups: Any = None,
    choices: Mapping[str, int] | None = None,
) -> Certificate:
    """Bound the true error of a fitted SVM or linear classifier, from its own training rows.

    The posterior is a Gaussian along the model's weights, and the prior is N(0, I). No rows are
    held out, and for that the bound is usually well above that of `pbjax.certify_holdout`.

    Args:
        model: A fitted `SVC`, `NuSVC`, `LinearSVC`, `LogisticRegression`, `SGDClassifier` or
            `Perceptron`. It may end a `Pipeline` whose steps learn nothing from the rows, or have
            won a `GridSearchCV` or `RandomizedSearchCV`, whose kernels are then charged.
        X: The training rows. Other rows from the same distribution serve too.
        y: Their labels.
        delta: The probability of failure.
        predictor: "deterministic" for the model itself. "gibbs" is for the model with noise added
            to its scores; the certificate's assumptions say how much.
        groups: For each row, the subject that it belongs to. Each group then counts once.
            "independent" vouches instead that rows are equal only by chance.
        choices: The length of each list from which you picked a kernel or a preprocessing by hand.

    Raises:
        ValueError: The model cannot be certified on these rows. The message says what to do.

    Example:
        >>> from sklearn.svm import SVC
        >>> X = np.random.default_rng(0).normal(size=(1000, 2))
        >>> y = X[:, 0] > 0
        >>> print(f"{certify_svm(SVC(gamma=0.1).fit(X, y), X, y).bound:.1f}")
        0.4
    """
    outside = Ledger.of(delta, choices=choices)
    one_of("predictor", predictor, MARGINS)
    X = in_order(X, getattr(model, "feature_names_in_", None))
    y = column("y", y, np.shape(X)[0])
    rows = Rows.labelled(X, y, groups=groups)
    steps: list[str] = []
    while type(model) in (*_SEARCHES, Pipeline):
        if type(model) is Pipeline:
            X, rows, more = _transformed(model, X, y, rows)
            model, steps = model.steps[-1][1], steps + more
        else:
            outside = outside.charging({"grid": _feature_maps(model)})
            model = model.best_estimator_
    figures, labels = _figures_of(model, X), _class_numbers(y, model.classes_)

    # Any cell is valid, so the search may use a weighted subsample, which leaves out any copies.
    fewer = rows.countings[-1]
    few, n = fewer.rows, fewer.n
    if rows.groups is not None or len(few) * figures.scores.shape[1] > _SEARCH_SCORES:
        size = max(512, _SEARCH_SCORES // figures.scores.shape[1])
        few = few[np.searchsorted(np.cumsum(fewer.weights), (np.arange(size) + 0.5) / size)]

    def bound(intercept: Array, margin: Array, mu: Array, delta: Array) -> Array:
        risk = margin_risk(mu, figures.unit_scores(intercept, jnp)[0][few], labels[few], margin)
        return predictor_at(margin, predictor).multiplier * bounds.seeger(risk, mu**2 / 2, n, delta)

    charged = {"intercept": figures.intercepts, "margin": MARGINS[predictor]}
    search = ListSearch(bound, charged, {"mu": MUS})
    at = search.best(outside)
    scores, norm = figures.unit_scores(at["intercept"], np)
    if not (np.linalg.norm(scores, axis=1) <= 1 + 1e-6).all():  # by Cauchy-Schwarz
        raise _refusal("its scores are larger than its weights allow", "Fit it again")

    assumptions = [*rows.assumptions, *_BY_HAND, *steps, *figures.assumptions]
    if predictor == "gibbs":
        assumptions.append(
            "For each row, the Gibbs predictor adds to each column of the decision function "
            f"independent normal noise with standard deviation {float(norm) / at['mu']!r}·"
            f"√(κ(x, x) + {at['intercept'] ** 2!r}). It breaks a tie at random."
        )
    claim = Claim(
        n=rows.n,
        predictor=predictor_at(at["margin"], predictor),
        quantity=error_rate("" if rows.groups is None else "per group"),
        assumptions=assumptions,
        rounding=PRODUCTS,
    )
    losses = row_losses(at["mu"] * scores, labels, at["margin"])
    certificate = claim.certify_losses(losses, at["mu"] ** 2 / 2, rows, search.ledger(outside))
    return beside_constant(certificate, y, rows.weights)


def _class_numbers(y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Each label's position among the model's classes, or −1."""
    positions = {label: k for k, label in enumerate(classes.tolist())}
    labels = np.array([positions.get(label, -1) for label in y.tolist()])
    if (labels < 0).all():
        raise ValueError(f"y holds labels like {y[0]!r}, but the model knows {classes.tolist()}")
    return labels


def _refusal(reason: str, remedy: str) -> ValueError:
    """The error for a model that no PAC-Bayes bound here covers."""
    return ValueError(
        f"this model cannot be certified on its training rows: {reason}. {remedy}, or use "
        "pbjax.certify_holdout on rows that the model has never seen."
    )


def _feature_maps(search: Any) -> int:
    """The number of different kernels and preprocessings among a search's candidates."""
    check_is_fitted(search)
    if not hasattr(search, "best_estimator_"):
        raise _refusal("the search kept no model", "Search again with refit=True")
    prefix, inner = "", search.estimator
    while type(inner) is Pipeline:
        name, inner = inner.steps[-1]
        prefix += f"{name}__"
    if type(inner) in _SEARCHES:  # its own settings, such as its seed, choose kernels
        prefix += "estimator__"
    free = {prefix + name for name in _FREE}

    def identity(value: Any) -> Any:
        return value if value is None or isinstance(value, str | numbers.Number) else (id(value),)

    candidates = search.cv_results_["params"]
    return len({frozenset((k, identity(x[k])) for k in x.keys() - free) for x in candidates})


def _transformed(pipeline: Any, X: Any, y: np.ndarray, rows: Rows) -> tuple[Any, Rows, list[str]]:
    """Apply all but a pipeline's last step. Return the features, rows and assumptions made.

    Raises if a step learns from the rows.
    """
    assumptions = []
    for name, step in pipeline.steps[:-1]:
        if step is None or isinstance(step, str):
            continue
        is_opaque = type(step) in (FrozenEstimator, preprocessing.FunctionTransformer)
        if is_opaque and _treats_rows_alone(step, X) and not _is_fitted_on(step, X, y):
            rows = as_new_to([step], X, y, rows, _OTHER_ROWS)
            assumptions.append(f"The step {name!r} treats each row alone, and never saw these.")
        elif type(step) not in _BLIND:
            raise _refusal(
                f"the pipeline's step {name!r}, a {type(step).__name__}, learns from the same "
                "rows, so the features depend on the sample",
                _OTHER_ROWS,
            )
        X = step.transform(X)
    return X, rows, assumptions


def _treats_rows_alone(step: Any, X: Any) -> bool:
    """Whether a step gives the first rows the same output with and without the others."""
    alone = step.transform(_safe_indexing(X, slice(2)))
    return _same(_safe_indexing(step.transform(X), slice(2)), alone)


def _is_fitted_on(step: Any, X: Any, y: np.ndarray) -> bool:
    """Whether a frozen step was evidently fitted on these rows: refitting reproduces it.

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
    a, b = _dense(a), _dense(b)
    if a.dtype.kind == b.dtype.kind == "f" and a.shape == b.shape:
        return np.allclose(a, b, rtol=1e-5, atol=1e-7, equal_nan=True)
    return np.array_equal(a.astype(str), b.astype(str))


class _Figures(NamedTuple):
    """What a margin bound needs of a fitted model, with one weight vector or one per class.

    Attributes:
        scores: The decision function, with a column for each vector.
        square: The sum of the vectors' squared norms, without the biases.
        bias_square: The sum of the squared biases.
        diagonal: κ(x, x) for each row.
        intercepts: The candidates for the constant feature that carries the bias.
    """

    scores: np.ndarray
    square: float
    bias_square: float
    diagonal: np.ndarray
    intercepts: np.ndarray
    assumptions: tuple[str, ...] = ()

    def unit_scores(self, intercept: Any, xp: Any) -> tuple[Any, Any]:
        """Return class scores for unit-norm weights and features, and the weights' norm.

        `xp` is NumPy or JAX's NumPy.
        """
        square = self.square + (self.bias_square / intercept**2 if self.bias_square else 0)
        norm = xp.sqrt(xp.where(square > 0, square, 1))
        spread = xp.sqrt(xp.maximum(self.diagonal + intercept**2, 1e-300))
        scores = self.scores / (norm * spread[:, None])
        if scores.shape[1] == 1:  # half of the vector for each class, in opposite directions
            scores = xp.hstack([-scores, scores]) * math.sqrt(0.5)
        return scores, norm


def _figures_of(model: Any, X: Any) -> _Figures:
    """Extract a classifier's scores and weight norms.

    Raises if its features depend on its training rows, or are not those of a valid kernel.
    """
    if type(model) not in (*_LINEAR, svm.SVC, svm.NuSVC):
        raise _refusal(
            f"a {type(model).__name__} is not one of scikit-learn's linear classifiers or SVMs",
            "Train an SVC, LinearSVC or LogisticRegression",
        )
    check_is_fitted(model)
    validate_data(model, X, reset=False, skip_check_array=True)
    rows = check_array(X, accept_sparse="csr", dtype=np.float64, input_name="X")
    return _of_linear_model(model, rows) if type(model) in _LINEAR else _of_svm(model, rows)


def _of_linear_model(model: Any, X: Any) -> _Figures:
    coefficients = _dense(model.coef_).astype(np.float64)
    bias = np.zeros(len(coefficients)) + model.intercept_
    if len(coefficients) > 1:  # a vector shared by all classes changes nothing but the norm
        coefficients, bias = coefficients - coefficients.mean(axis=0), bias - bias.mean()
    if bias.any() and not model.fit_intercept:
        raise _refusal("it has an intercept although fit_intercept is False", "Set it to True")
    scores, square = X @ coefficients.T + bias, float(np.sum(coefficients**2))
    intercepts = _INTERCEPTS if model.fit_intercept else np.zeros(1)
    return _Figures(scores, square, float(bias @ bias), row_norms(X, squared=True), intercepts)


def _of_svm(model: Any, X: Any) -> _Figures:
    if len(model.classes_) > 2:
        raise _refusal(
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
    intercepts = _RBF_INTERCEPTS if kernel.name == "rbf" else _INTERCEPTS
    return _Figures(scores[:, None], square, bias**2, kernel.diagonal(X), intercepts)


def _of_svm_with_own_kernel(model: Any, X: np.ndarray, alpha: np.ndarray, bias: float) -> _Figures:
    """Extract scores and norms from a custom-kernel SVM. `X` must be its training rows."""
    try:
        if len(X) != model.shape_fit_[0]:
            raise ValueError(f"it was trained on {model.shape_fit_[0]} rows, not {len(X)}")
        points, kernel = users_kernel(X, model.kernel)
        unbiased = Expansion(kernel, points[model.support_], alpha)
        sums = unbiased.scores(points)
        if not np.allclose(model.decision_function(X[:100]), sums[:100] + bias, 1e-4, 1e-6):
            raise ValueError("these are not the rows that it was trained on, in that order")
    except ValueError as error:
        raise _refusal(str(error), "Give the training rows, and a valid kernel") from None
    square, diagonal = float(unbiased.squared_norms(sums[model.support_])), kernel.diagonal(points)
    assumptions = SEMIDEFINITE, "X is what the model was trained on, in that order."
    return _Figures(sums[:, None] + bias, square, bias**2, diagonal, _INTERCEPTS, assumptions)


def _named_kernel(model: Any) -> Kernel:
    """An SVM's kernel. Raises if it was computed from the rows, or is not semidefinite."""
    if model.kernel == "linear":
        return Kernel("linear", 1.0, 0.0)
    if model.kernel == "sigmoid" or (model.kernel == "poly" and model.coef0 < 0):
        raise _refusal(
            f"its {model.kernel} kernel with coef0={model.coef0} is not positive semidefinite",
            "Use the rbf kernel, or poly with coef0 ≥ 0",
        )
    if model.gamma == "scale":
        raise _refusal(
            "gamma='scale' is computed from the variance of those rows",
            "Fit again with gamma set to a number chosen beforehand, or search a fixed list",
        )
    gamma = 1 / model.n_features_in_ if model.gamma == "auto" else float(model.gamma)
    if gamma != read_internal(model, "_gamma"):
        raise _refusal("its gamma was changed after it was fitted", "Fit it again")
    return Kernel(model.kernel, gamma, 0.0, model.degree, model.coef0)


def _dense(array: Any) -> np.ndarray:
    return array.toarray() if sparse.issparse(array) else np.asarray(array)
