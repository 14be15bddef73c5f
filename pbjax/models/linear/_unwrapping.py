"""Finding the classifier inside searches and pipelines, and what those cost or forbid."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any

from sklearn import preprocessing
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.pipeline import Pipeline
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
        if kind in (GridSearchCV, RandomizedSearchCV):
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
        kinds = {_feature_map(settings, prefix) for settings in search.cv_results_["params"]}
        return dataclasses.replace(self, model=search.best_estimator_, grid=self.grid * len(kinds))

    def _last_step(self) -> "Unwrapped":
        X, assumptions = self.X, self.assumptions
        for name, step in self.model.steps[:-1]:
            if step is None or isinstance(step, str):
                continue
            if type(step) in (FrozenEstimator, preprocessing.FunctionTransformer):
                assumptions += (f"The step {name!r} treats each row alone, and never saw these.",)
            elif type(step) not in _BLIND:
                raise refusal(
                    f"the pipeline's step {name!r}, a {type(step).__name__}, was fitted on the "
                    "same rows, so the features depend on the sample",
                    "Fit that step on other rows and wrap it in sklearn.frozen.FrozenEstimator",
                )
            X = step.transform(X)
        return Unwrapped(self.model.steps[-1][1], X, self.grid, assumptions)


def _feature_map(settings: Mapping[str, Any], prefix: str) -> frozenset[tuple[str, Any]]:
    """What tells one candidate's features from another's. Objects go by identity."""
    return frozenset(
        (name, value if value is None or isinstance(value, str | numbers.Number) else (id(value),))
        for name, value in settings.items()
        if not (name.startswith(prefix) and name.removeprefix(prefix) in _FREE)
    )
