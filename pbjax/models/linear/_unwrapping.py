"""Finding the classifier inside searches and pipelines, and what those cost or forbid."""

import dataclasses
import numbers
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import preprocessing
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing
from sklearn.utils.validation import check_is_fitted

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
_ROW_COUNTS = ("n_samples_seen_", "n_samples_")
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
        X, assumptions = self.X, self.assumptions
        for name, step in self.model.steps[:-1]:
            if step is None or isinstance(step, str):
                continue
            is_opaque = type(step) in (FrozenEstimator, preprocessing.FunctionTransformer)
            if is_opaque and not _has_seen(step, X):
                assumptions += (f"The step {name!r} treats each row alone, and never saw these.",)
            elif type(step) not in _BLIND:
                raise refusal(
                    f"the pipeline's step {name!r}, a {type(step).__name__}, learns from the "
                    "same rows, so the features depend on the sample",
                    "Fit that step on other rows and wrap it in sklearn.frozen.FrozenEstimator",
                )
            X = step.transform(X)
        return Unwrapped(self.model.steps[-1][1], X, self.grid, assumptions)


def _has_seen(step: Any, X: Any) -> bool:
    """Whether a step plainly treats rows together, or was fitted on these very ones."""
    rows, some = np.shape(X)[0], _safe_indexing(X, slice(2))
    output = _safe_indexing(step.transform(X), slice(2))
    if not _same(output, step.transform(some)):
        return True
    if type(step) is not FrozenEstimator or not hasattr(step.estimator, "get_params"):
        return False
    parts = [step.estimator, *step.estimator.get_params().values()]  # a pipeline lists its steps
    counts = [getattr(x, k) for x in parts for k in _ROW_COUNTS if hasattr(x, k)]
    if counts:
        is_as_many = any(np.max(count) == rows for count in counts)
        return is_as_many and _refits_alike(step, X, some, output)
    if not all(_is_quick_to_refit(x) for x in parts):
        return False
    # With no count to go by, a step that these rows reproduce may still be one that learns little.
    fewer = _safe_indexing(X, slice(rows - max(1, rows // 10)))
    if _refits_alike(step, X, some, output) and not _refits_alike(step, fewer, some, output):
        warnings.warn(
            f"the frozen {type(step.estimator).__name__} seems to have been fitted on these very "
            "rows, which voids the certificate: fit it on other rows",
            stacklevel=2,
        )
    return False


def _is_quick_to_refit(part: Any) -> bool:
    """Another library's step may be a whole pretrained network."""
    return not hasattr(part, "fit") or type(part).__module__.startswith("sklearn.")


def _refits_alike(step: Any, X: Any, some: Any, output: Any) -> bool:
    """Whether a frozen step, fitted again on `X`, gives `output` for `some` rows."""
    try:
        return _same(output, clone(step.estimator).fit(X).transform(some))
    except (TypeError, ValueError):  # it needs labels, or other rows: these did not make it
        return False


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
