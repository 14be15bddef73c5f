"""What a practitioner would do instead: tune an RBF SVM by cross-validation."""

from collections import Counter

import numpy as np
from sklearn import config_context
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import KFold
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import pbjax as pb
from benchmarks.datasets import DELTA

CS = np.logspace(-2, 4, 7)


def gammas(features: int) -> np.ndarray:
    """1/2σ² for σ = ¼, ½, 1, 2 and 4 times √d, which suits standardised columns."""
    return 1 / (2 * features * np.array([0.25, 0.5, 1, 2, 4]) ** 2)


def tuned_svm(X: np.ndarray, y: np.ndarray, folds: int) -> SVC:
    """The winner of a grid search over 7 C × 5 widths. A Gram matrix serves every C and fold."""
    errors: Counter[tuple[float, float]] = Counter()
    for gamma in gammas(X.shape[1])[::-1]:
        gram = rbf_kernel(X, gamma=gamma)
        for train, test in KFold(folds).split(X):
            within, across = gram[np.ix_(train, train)], gram[np.ix_(test, train)]
            with config_context(assume_finite=True):
                for C in CS:
                    svm = SVC(C=C, kernel="precomputed").fit(within, y[train])
                    errors[C, gamma] += np.sum(svm.predict(across) != y[test])
    C, gamma = min(errors, key=errors.get)
    return SVC(C=C, gamma=gamma).fit(X, y)


def holdout(X: np.ndarray, y: np.ndarray) -> tuple[float, Pipeline]:
    """Scale and tune on the first half of rows in random order, and bound by the second."""
    half = len(y) // 2
    scaler = StandardScaler().fit(X[:half])
    model = make_pipeline(scaler, tuned_svm(scaler.transform(X[:half]), y[:half], folds=10))
    return pb.certify_holdout(
        model, X[half:], y[half:], delta=DELTA, groups="independent"
    ).bound, model
