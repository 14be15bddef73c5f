"""Every method of the SVM table, on one split of one data set."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.preprocessing import StandardScaler

from benchmarks import baselines
from benchmarks.datasets import DELTA, split
from pbjax.estimators import PACBayesClassifier
from pbjax.models.linear import SVMGrid, svm_grid

Figures = dict[str, float]

_FOR_SPEED = {"eta-prior-svm": {"intercept": 0.5}, "probit": {"landmarks": 1024}}


class Trial:
    """A random 80% of the rows to train and certify on, and the rest to test on."""

    def __init__(self, X: np.ndarray, y: np.ndarray, seed: int) -> None:
        self.X, self.y, self.seed = X, y, seed
        self.train, self.test = split(len(y), seed)
        # Statistics of the test rows' inputs are independent of the rows that the bound is on.
        self.scaled = StandardScaler().fit(X[self.test]).transform(X)
        self.grid = functools.cache(self._grid)

    def _grid(self, learner: str) -> SVMGrid:
        options = _FOR_SPEED.get(learner, {})
        rows = self.scaled[self.train], self.y[self.train]
        return svm_grid(
            *rows, learner=learner, groups="independent", random_state=self.seed, **options
        )

    def cross_validated(self, folds: int) -> Figures:
        X = StandardScaler().fit(self.X[self.train]).transform(self.X)
        svm = baselines.tuned_svm(X[self.train], self.y[self.train], folds)
        return {"error": self._error(svm.predict(X[self.test]))}

    def holdout(self) -> Figures:
        bound, svm = baselines.holdout(self.X[self.train], self.y[self.train])
        return {"bound": bound, "error": self._error(svm.predict(self.X[self.test]))}

    def selected(self, learner: str, **options: Any) -> Figures:
        """The error is that of the posterior's mean, as in the tutorial."""
        model = self.grid(learner).select(delta=DELTA, predictor="gibbs", **options)
        return {
            "bound": model.certificate.bound,
            "error": self._error(
                np.where(model.decision_function(self.scaled[self.test]) > 0, 1, -1)
            ),
            "KL": model.certificate.kl,
            "at prior": model.untrained_bound or np.nan,
        }

    def classifier(self, prior: str) -> Figures:
        """The error is that of the Gibbs predictor, averaged over ten draws."""
        model = PACBayesClassifier(
            delta=DELTA, prior=prior, predictor="gibbs", random_state=self.seed
        )
        model.fit(self.X[self.train], self.y[self.train], groups="independent")
        return {
            "bound": model.certificate_.bound,
            "error": np.mean([self._error(model.predict(self.X[self.test])) for _ in range(10)]),
            "KL": model.certificate_.kl,
            "at prior": np.nan if prior == "origin" else model.untrained_bound_,
        }

    def _error(self, predictions: np.ndarray) -> float:
        return float(np.mean(predictions != self.y[self.test]))


_STRETCHED = {"eta": 1, "tau": 50}
METHODS: dict[str, Callable[[Trial], Figures]] = {
    "2FCV": lambda t: t.cross_validated(2),
    "10FCV": lambda t: t.cross_validated(10),
    "PAC": lambda t: t.selected("svm"),
    "PrPAC": lambda t: t.selected("svm", prior="learned"),
    "τ-PrPAC": lambda t: t.selected("svm", prior="learned", **_STRETCHED),
    "η-SVM PrPAC": lambda t: t.selected("eta-prior-svm", prior="learned"),
    "η-SVM τ-PrPAC": lambda t: t.selected("eta-prior-svm", prior="learned", **_STRETCHED),
    "E-PrPAC": lambda t: t.selected("svm", prior="expectation"),
    "τ-E-PrPAC": lambda t: t.selected("svm", prior="expectation", tau=50),
    "probit": lambda t: t.selected("probit"),
    "kl descent": lambda t: t.selected("kl"),
    "learned": lambda t: t.classifier("learned"),
    "sequential": lambda t: t.classifier("sequential"),
    "hold-out": Trial.holdout,
}
