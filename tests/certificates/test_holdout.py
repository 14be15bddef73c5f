import dataclasses

import exact
import mpmath
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import ensemble
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.gaussian_process import GaussianProcessClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from pbjax import Certificate, certify_holdout
from pbjax.estimators import PACBayesClassifier
from pbjax.models import compression, linear

RNG = np.random.default_rng(0)
POINTS, COINS = RNG.normal(size=(600, 6)), RNG.integers(2, size=600)
OLD, NEW = slice(300), slice(300, None)
FOREST = ensemble.RandomForestClassifier(10, random_state=0)


def test_matches_the_clopper_pearson_limit():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(900, 2)), columns=["a", "b"])
    y = pd.Series(np.where(X.a + rng.normal(size=900) > 0, "yes", "no"))
    model = DecisionTreeClassifier(max_depth=2).fit(X[:300], y[:300])
    certificate = certify_holdout(model, X[300:], y[300:], delta=0.01, choices={"model": 2})
    errors = int((model.predict(X[300:]) != y[300:]).sum())
    limit = stats.binomtest(errors, 600, alternative="less").proportion_ci(0.995).high
    assert certificate.bound == pytest.approx(limit, rel=1e-9)
    assert (certificate.n, certificate.predictor, certificate.kl) == (600, "deterministic", 0)
    assert certificate.verify()


def test_a_group_counts_once_with_its_mean_loss():
    groups = ["big"] * 100 + [f"small {i}" for i in range(19)]
    y = np.array([1] * 50 + [0] * 69)
    certificate = certify_holdout(np.zeros_like, y, y, groups=groups)
    assert certificate.n == 20
    assert certificate.bound == pytest.approx(float(exact.kl_inverse(0.025, mpmath.log(20) / 20)))
    assert certificate.verify()


@pytest.mark.parametrize(
    ("predictions", "y", "message"),
    [
        ([0, 1], [0, 1, 1], "each of the 3 rows"),
        ([[0.2, 0.8]] * 2, [0, 1], "got shape"),
        ([0.2, 0.8], [0, 1], "fractions"),
        ([0, 1], ["0", "1"], "labels like"),
        ([0, 1], [0, np.nan], "y is missing"),
        (["a", "b"], ["a", np.nan], "y is missing"),
        (["a", "b"], pd.array(["a", None], "string"), "y is missing"),
        ([], [], "empty"),
    ],
)
def test_bad_labels(predictions, y, message):
    with pytest.raises(ValueError, match=message):
        certify_holdout(lambda _: np.array(predictions), None, y)


def test_subgroups_are_not_taken_for_groups():
    with pytest.raises(ValueError, match=r"would count as n = 2.*For a subgroup"):
        certify_holdout(lambda _: COINS, POINTS, COINS, groups=np.where(POINTS[:, 0] > 0, "f", "m"))


@pytest.mark.parametrize(
    "model",
    [
        DecisionTreeClassifier(random_state=0),
        FOREST,
        ensemble.RandomForestClassifier(10, max_depth=2, random_state=0),
        ensemble.BaggingClassifier(GaussianNB(), 3, max_features=0.5, random_state=0),
        ensemble.GradientBoostingClassifier(n_estimators=10, random_state=0),
        ensemble.HistGradientBoostingClassifier(max_iter=3),
        ensemble.AdaBoostClassifier(random_state=0),
        ensemble.StackingClassifier([("near", KNeighborsClassifier())], cv=2),
        ensemble.VotingClassifier([("line", LogisticRegression()), ("bayes", GaussianNB())]),
        CalibratedClassifierCV(SVC(), cv=2),
        GridSearchCV(make_pipeline(StandardScaler(), LogisticRegression()), {}, cv=2),
        make_pipeline(make_column_transformer((StandardScaler(), [1, 2, 4])), LogisticRegression()),
        GaussianProcessClassifier(optimizer=None),
        LinearDiscriminantAnalysis(),
    ],
    ids=lambda model: type(model).__name__,
)
def test_training_rows_are_refused_and_as_many_new_ones_are_not(model):
    model.fit(POINTS[OLD], COINS[OLD])
    with pytest.raises(ValueError, match="trained on these rows"):
        certify_holdout(model, POINTS[OLD], COINS[OLD])
    assert certify_holdout(model, POINTS[NEW], COINS[NEW]).n == 300


@pytest.mark.parametrize("model", [FOREST, DecisionTreeClassifier(random_state=0), SVC()], ids=str)
def test_training_rows_are_found_in_any_order_and_among_others(model):
    with pytest.raises(ValueError, match="trained on these rows"):
        certify_holdout(model.fit(POINTS[OLD], COINS[OLD]), POINTS[350::-1], COINS[350::-1])


@pytest.mark.parametrize("last", [SVC(), MultinomialNB()], ids=str)
def test_training_texts_are_refused(last):
    texts = [" ".join(f"w{k}" for k in row) for row in (POINTS * 40).astype(int)]
    model = make_pipeline(TfidfVectorizer(), last).fit(texts[OLD], COINS[OLD])
    with pytest.raises(ValueError, match="trained on these rows"):
        certify_holdout(model, texts[OLD], COINS[OLD])
    assert certify_holdout(model, texts[NEW], COINS[NEW]).n == 300


@pytest.mark.slow
@pytest.mark.parametrize(
    "fit",
    [
        PACBayesClassifier().fit,
        lambda X, y: linear.svm_grid(X, y, sigma=2, C=10, restarts=1).select(),
        lambda X, y: compression.pick_to_learn(compression.KernelLearner(), X, y),
    ],
)
def test_our_own_kernel_models_know_their_rows(fit):
    frame = pd.DataFrame(POINTS, columns=[*"abcdef"])
    y = (POINTS[:, 0] * POINTS[:, 1] > 0).astype(int)
    model = fit(frame[OLD], y[OLD])
    with pytest.raises(ValueError, match="trained on these rows"):
        certify_holdout(model, frame[OLD], y[OLD])
    assert certify_holdout(model, frame[NEW], y[NEW]).n == 300


@pytest.mark.parametrize("columns", [1, 3, 7, 12])
@pytest.mark.parametrize(
    "model", [FOREST, SVC(C=100), KNeighborsClassifier(), GaussianNB()], ids=str
)
def test_rows_that_are_equal_by_chance_all_count(model, columns):
    X = np.random.default_rng(columns).integers(2, size=(600, columns))
    assert certify_holdout(model.fit(X[OLD], X[OLD, 0]), X[NEW], X[NEW, 0]).n == 300


def test_copies_count_once_and_not_if_the_model_stores_them():
    draws = np.random.default_rng(0).permutation(np.arange(600) % 400)
    X, y = POINTS[draws], COINS[draws]
    model = KNeighborsClassifier(1).fit(X[OLD], y[OLD])
    fresh = np.setdiff1d(draws[NEW], draws[OLD])
    errors = int(np.sum(model.predict(POINTS[fresh]) != COINS[fresh]))
    limit = stats.binomtest(errors, len(fresh), alternative="less").proportion_ci(0.95).high
    certificate = certify_holdout(model, X[NEW], y[NEW])
    assert (certificate.n, certificate.bound) == (len(fresh), pytest.approx(limit))
    assert certify_holdout(model, X[NEW], y[NEW], groups="independent").bound < 0.5 < limit


def test_each_subgroup_gets_its_own_tail_and_share_of_delta():
    sites = pd.Series(np.select([POINTS[:, 0] > 1, POINTS[:, 0] > 0], ["c", "b"], "a"))
    y = POINTS[:, 1] > POINTS[:, 0].clip(0)
    found = certify_holdout(lambda X: X[:, 1] > 0, POINTS, y, by=sites, choices={"model": 2})
    assert [*found.parts] == ["a", "b", "c"] and (found.n, found.delta) == (600, 0.05)
    for name, part in found.parts.items():
        wrong = ((POINTS[:, 1] > 0) != y)[sites == name]
        test = stats.binomtest(int(wrong.sum()), len(wrong), alternative="less")
        assert part.bound == pytest.approx(test.proportion_ci(1 - 0.05 / 6).high, rel=1e-9)
    assert found.bound == found.parts["c"].bound
    assert Certificate.from_json(found.to_json()).verify()
    assert not dataclasses.replace(found, bound=found.parts["b"].bound).verify()


def test_subgroups_count_their_groups_and_no_row_that_the_model_stores():
    groups = np.arange(600) // 6
    found = certify_holdout(lambda _: COINS, POINTS, COINS, groups=groups, by=groups < 30)
    assert {name: part.n for name, part in found.parts.items()} == {"False": 70, "True": 30}
    model, rows = KNeighborsClassifier(1).fit(POINTS[OLD], COINS[OLD]), np.r_[:30, 300:600]
    found = certify_holdout(model, POINTS[rows], COINS[rows], by=rows % 2)
    assert [part.n for part in found.parts.values()] == [150, 150]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": POINTS[:, 0]}, "a few bins"),
        ({"by": COINS[:9]}, "by must hold one value for each of the 600"),
        ({"by": np.where(COINS, 1, np.nan)}, "by is missing"),
        ({"by": COINS, "groups": np.arange(600) // 6}, "several subgroups"),
    ],
)
def test_bad_subgroups(options, message):
    with pytest.raises(ValueError, match=message):
        certify_holdout(lambda _: COINS, POINTS, COINS, **options)
