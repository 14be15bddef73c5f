import re

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_selection import SelectKBest
from sklearn.frozen import FrozenEstimator
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import polynomial_kernel, rbf_kernel
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MinMaxScaler,
    Normalizer,
    RobustScaler,
    StandardScaler,
    scale,
)
from sklearn.svm import SVC, LinearSVC
from sklearn.tree import DecisionTreeClassifier

from pbjax.models.linear import certify_svm


def data(rows, seed=0, classes=2):
    rng = np.random.default_rng(seed)
    y = rng.integers(classes, size=rows)
    return 3 * np.eye(classes, 4)[y] + rng.normal(size=(rows, 4)), y


X, Y = data(400)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "classes"),
    [
        (SVC(gamma=0.1), 2),
        (SVC(kernel="poly", gamma="auto", coef0=1), 2),
        (LinearSVC(), 2),
        (LinearSVC(fit_intercept=False), 3),
        (LogisticRegression(), 3),
    ],
    ids=str,
)
def test_the_bound_covers_the_true_error(model, classes):
    rows = data(600, 0, classes)
    certificate = certify_svm(model.fit(*rows), *rows)
    assert 1 - model.score(*data(30_000, 1, classes)) < certificate.bound < 0.6
    assert certificate.predictor == "deterministic" and certificate.verify()
    assert ("intercept" in certificate.ledger.choices) == getattr(model, "fit_intercept", True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "kernel"),
    [
        (SVC(gamma=0.1), lambda A, B: rbf_kernel(A, B, gamma=0.1)),
        (SVC(kernel="poly", gamma=0.2, coef0=2), lambda A, B: polynomial_kernel(A, B, 3, 0.2, 2)),
        (SVC(kernel="linear"), lambda A, B: A @ B.T),
    ],
)
def test_the_gibbs_predictor_is_the_one_described(model, kernel):
    certificate = certify_svm(model.fit(X + 1, Y), X + 1, Y, predictor="gibbs")
    noise, constant = map(float, re.findall(r"\d+\.\d+", certificate.assumptions[-1]))
    spread = noise * np.sqrt(np.diag(kernel(X + 1, X + 1)) + constant)
    risk = stats.norm.sf((2 * Y - 1) * model.decision_function(X + 1) / spread).mean()
    alpha, vectors = model.dual_coef_[0], model.support_vectors_
    square = alpha @ kernel(vectors, vectors) @ alpha + model.intercept_[0] ** 2 / constant
    assert certificate.empirical_risk == pytest.approx(risk, rel=1e-6)
    assert certificate.kl == pytest.approx(square / noise**2 / 2, rel=1e-6)


def test_a_linear_model_pays_for_its_intercept():
    model = LogisticRegression().fit(X + 2, Y)
    certificate = certify_svm(model, X + 2, Y, predictor="gibbs")
    noise, constant = map(float, re.findall(r"\d+\.\d+", certificate.assumptions[-1]))
    square = np.sum(model.coef_**2) + model.intercept_[0] ** 2 / constant
    assert certificate.kl == pytest.approx(square / noise**2 / 2, rel=1e-6)


@pytest.mark.slow
def test_every_form_of_one_kernel_and_of_the_rows_agrees():
    def kernel(A, B):
        return A @ B.T

    frame, words = pd.DataFrame(X).add_prefix("x"), np.array(["no", "yes"])[Y]
    bounds = [
        certify_svm(SVC(kernel=name).fit(rows, y), rows, y).bound
        for name, rows, y in [
            ("linear", X, Y),
            ("linear", sparse.csr_matrix(X), Y),
            ("linear", frame, words),
            (kernel, X, Y),
            ("precomputed", kernel(X, X), Y),
        ]
    ]
    np.testing.assert_allclose(bounds, bounds[0], rtol=1e-3)


@pytest.mark.slow
def test_a_search_is_charged_for_its_kernels_and_not_for_c():
    pipeline = make_pipeline(
        FrozenEstimator(StandardScaler().fit(data(50, 1)[0])), Normalizer(), SVC()
    )
    grid = {"svc__C": [1, 10], "svc__gamma": [0.1, 0.3, 1], "normalizer__norm": ["l1", "l2"]}
    search = GridSearchCV(pipeline, grid, cv=2).fit(X, Y)
    certificate = certify_svm(search, X, Y)
    assert certificate.ledger.choices == {"grid": 6, "intercept": 4, "margin": 8}
    assert certificate.bound == certify_svm(search.best_estimator_, X, Y, choices={"mine": 6}).bound
    assert certificate.bound > certify_svm(search.best_estimator_, X, Y).bound
    assert "'frozenestimator'" in " ".join(certificate.assumptions)


@pytest.mark.slow
def test_copies_in_a_group_count_once():
    model, rows = LinearSVC().fit(X, Y), np.r_[np.arange(400), np.zeros(300, int)]
    grouped = certify_svm(model, X[rows], Y[rows], groups=rows)
    assert grouped.n == 400
    assert grouped.bound == pytest.approx(certify_svm(model, X, Y).bound, rel=2e-3)


def test_copies_count_once_and_columns_go_by_name():
    frame, rows = pd.DataFrame(X, columns=[*"abcd"]), np.arange(1200) % 400
    model = LinearSVC().fit(frame, Y)
    copied = certify_svm(model, frame.iloc[rows, ::-1], Y[rows])
    assert (copied.n, copied.bound) == (400, pytest.approx(certify_svm(model, frame, Y).bound))


@pytest.mark.parametrize(
    "step",
    [
        LinearDiscriminantAnalysis(),
        SelectKBest(k=2),
        RobustScaler(),
        MinMaxScaler(),
        Nystroem(n_components=50),
        make_pipeline(StandardScaler(), PCA(2)),
    ],
    ids=lambda step: type(step).__name__,
)
def test_a_frozen_step_may_not_have_seen_the_rows(step):
    def behind(*rows):
        return make_pipeline(FrozenEstimator(step.fit(*rows)), LinearSVC()).fit(X, Y)

    with pytest.raises(ValueError, match="Fit that step on other rows"):
        certify_svm(behind(X, Y), X, Y)
    assert certify_svm(behind(*data(400, 1)), X, Y).n == 400


def test_a_frozen_step_that_any_rows_would_give_is_no_sign():
    old, new = np.random.default_rng(0).integers(5, size=(2, 400, 4))
    model = make_pipeline(FrozenEstimator(MinMaxScaler().fit(old)), LinearSVC()).fit(new, Y)
    assert certify_svm(model, new, Y).n == 400


def test_a_label_that_the_model_lacks_is_an_error():
    y = np.where(np.arange(400) < 100, 7, Y)
    assert certify_svm(LinearSVC().fit(X, Y), X, y).empirical_risk > 0.25


@pytest.mark.parametrize(
    ("model", "classes", "reason"),
    [
        (SVC(), 2, "gamma='scale'.*Fit again with gamma"),
        (make_pipeline(FunctionTransformer(scale), LinearSVC()), 2, "learns from the same rows"),
        (
            make_pipeline(FrozenEstimator(StandardScaler().fit(data(60)[0])), LinearSVC()),
            2,
            "same rows",
        ),
        (GridSearchCV(SVC(), {"C": [1, 2]}, cv=2), 2, "gamma='scale'"),
        (GridSearchCV(LinearSVC(), {"C": [1, 2]}, cv=2, refit=False), 2, "refit=True"),
        (make_pipeline(StandardScaler(), LinearSVC()), 2, "StandardScaler.*FrozenEstimator"),
        (SVC(gamma=1), 3, "one-against-one"),
        (SVC(kernel="sigmoid", gamma=1), 2, "not positive semidefinite"),
        (SVC(kernel="poly", gamma=1, coef0=-1), 2, "not positive semidefinite"),
        (SVC(kernel=lambda A, B: np.tanh(A @ B.T)), 2, "not positive semidefinite"),
        (DecisionTreeClassifier(), 2, "DecisionTreeClassifier is not"),
    ],
)
def test_refusals_give_the_reason_and_a_way_out(model, classes, reason):
    rows = data(60, 0, classes)
    with pytest.raises(ValueError, match=f"{reason}.*certify_holdout"):
        certify_svm(model.fit(*rows), *rows)


def test_a_callable_kernel_needs_its_own_training_rows():
    model = SVC(kernel=rbf_kernel).fit(X, Y)
    with pytest.raises(ValueError, match="not the rows that it was trained on"):
        certify_svm(model, X[::-1], Y[::-1])


def test_a_model_that_was_changed_after_its_fit_is_refused():
    shifted = LinearSVC(fit_intercept=False).fit(X, Y)
    shifted.intercept_ = np.array([3.0])
    for model in (SVC().fit(X, Y).set_params(gamma=0.1), shifted):
        with pytest.raises(ValueError, match=r"gamma was changed|has an intercept"):
            certify_svm(model, X, Y)


def test_the_seed_of_an_inner_search_is_a_choice():
    inner = RandomizedSearchCV(SVC(), {"gamma": stats.loguniform(0.01, 1)}, n_iter=2, cv=2)
    search = GridSearchCV(inner, {"random_state": range(3), "estimator__C": [1, 2]}, cv=2)
    assert certify_svm(search.fit(X, Y), X, Y).ledger.choices["grid"] == 6
