"""Copies, row numbers, missing ranges and rare classes, in the estimators and kernel machines."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics.pairwise import rbf_kernel

import pbjax as pb
from pbjax.estimators import KLBoostClassifier, PACBayesClassifier, PACBayesRegressor
from pbjax.models import linear


def noise(n=200, columns=8, copies=1):
    """Labels are coin tosses, so any classifier errs on half of new rows."""
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(n, columns)), rng.integers(2, size=n)
    order = rng.permutation(n * copies) % n
    return X[order], y[order]


def estimator(kind, **settings):
    return lambda X, y, **more: kind(**settings).fit(X, y, **more).certificate_


def svm(**options):
    def certify(X, y, **more):
        return linear.svm_grid(X, y, sigma=0.5, C=100, **more).select(**options).certificate

    return certify


# Each with the least true risk of any predictor on coin tosses.
FITS = {
    "learned": (estimator(PACBayesClassifier), 0.5),
    "sequential": (estimator(PACBayesClassifier, prior="sequential", predictor="gibbs"), 0.5),
    "regressor": (estimator(PACBayesRegressor, target_range=(0, 1)), 0.5),
    "regressor, seeger": (estimator(PACBayesRegressor, target_range=(0, 1), bound="seeger"), 0.5),
    "svm, learned prior": (svm(prior="learned", predictor="gibbs"), 0.5),
}


@pytest.mark.parametrize("name", FITS)
def test_copies_fool_only_a_fit_that_was_told_there_are_none(name):
    (fit, truth), rows = FITS[name], noise(copies=4)
    found = fit(*rows)
    assert found.bound >= truth > fit(*rows, groups="independent").bound
    assert found.verify() and found.n < 100 and "looser of the bounds" in found.assumptions[0]


def ridge(X, y, **more):
    return linear.kernel_ridge(X, y, target_range=(0, 1), sigma=1, **more).certificate


def ranker(X, y, **more):
    return linear.kernel_ranker(X, y, sigma=1, predictor="gibbs", **more).certificate


@pytest.mark.slow
@pytest.mark.parametrize(
    "fit",
    [
        estimator(PACBayesClassifier, prior="origin", predictor="gibbs", kernel="linear"),
        svm(predictor="gibbs"),
        svm(prior="expectation", predictor="gibbs"),
        ridge,
        ranker,
    ],
)
def test_without_a_learned_prior_a_copy_is_no_further_draw(fit):
    X, _ = noise(100, 2, copies=4)
    found, vouched = (fit(X, 1 * (X[:, 0] > 0), groups=x) for x in (None, "independent"))
    assert found.verify() and found.n <= vouched.n / 4 and found.bound > vouched.bound


def test_the_second_bound_counts_distinct_rows_that_the_prior_never_saw():
    X, y = noise(copies=2)
    model = PACBayesClassifier().fit(X, y)
    encoded = model._trained.components[0].mean
    seen = {row.tobytes() for row in encoded.landmarks}
    distinct, first = np.unique(encoded.encoder(model._inputs(X)), axis=0, return_index=True)
    new = first[[row.tobytes() not in seen for row in distinct]]
    errors = np.sum(model.predict(X[new]) != y[new])
    assert model.holdout_.n == len(new)
    assert model.holdout_.bound == pytest.approx(
        stats.beta.ppf(0.95, errors + 1, len(new) - errors)
    )


def test_a_kernel_machine_has_no_groups():
    with pytest.raises(ValueError, match="use PACBayesClassifier"):
        linear.svm_grid(*noise(), groups=np.arange(200) // 2)


def sorted_table(numbers):
    X, y = noise(300, 3)
    return pd.DataFrame(X, columns=[*"abc"]).assign(id=numbers), np.sort(y)


NUMBERS = {
    "from 0": np.arange(300),
    "in tens, downward": 10.0 * np.arange(300)[::-1],
    "with gaps": np.sort(np.random.default_rng(0).choice(10**9, 300, replace=False)),
    "times": pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(300) ** 2, "s"),
}


@pytest.mark.parametrize("numbers", NUMBERS)
def test_a_column_that_numbers_the_rows_is_left_out(numbers, tmp_path):
    X, y = sorted_table(NUMBERS[numbers])
    with pytest.warns(UserWarning, match="'id' numbers the rows"):
        model = PACBayesClassifier().fit(X, y)
    assert model.certificate_.bound > 0.5
    model.save(tmp_path / "model")
    others = X.assign(id=X["id"].to_numpy()[::-1])
    scores = pb.load(tmp_path / "model").decision_function(others)
    np.testing.assert_array_equal(scores, model.decision_function(X))


@pytest.mark.parametrize("copies", [1, 2])
def test_a_row_number_shows_after_shuffling_and_copying(copies):
    (X, y), order = sorted_table(np.arange(300)), np.random.default_rng(0).permutation(300 * copies)
    with pytest.warns(UserWarning, match="'id' numbers the rows"):
        model = PACBayesClassifier().fit(X.iloc[order % 300], y[order % 300])
    assert model.certificate_.bound > 0.5


def test_a_row_number_stays_out_although_its_scale_is_declared(tmp_path):
    X, y = sorted_table(np.arange(300))
    with pytest.warns(UserWarning, match="'id' numbers the rows"):
        PACBayesClassifier(scales=(-300, 300)).fit(X, y).save(tmp_path / "model")
    model = pb.load(tmp_path / "model")
    np.testing.assert_array_equal(*(model.decision_function(x) for x in (X, X.assign(id=7))))


def test_a_measurement_by_which_the_file_is_sorted_is_used():
    X, _ = noise(300, 3)
    X = X[np.argsort(X[:, 0])]
    with pytest.warns(UserWarning, match="used as a measurement"):
        assert PACBayesClassifier().fit(X, X[:, 0] > X[:, 1] / 2).certificate_.bound < 0.15


def test_whole_numbers_that_were_drawn_are_used():
    prices = np.random.default_rng(0).integers(10**5, size=(300, 2))
    assert PACBayesClassifier().fit(prices, prices[:, 0] > 50_000).certificate_.bound < 0.1


def test_every_age_may_occur():
    ages = np.random.default_rng(0).integers(80, size=600)
    model = PACBayesClassifier().fit(np.c_[ages, ages**2], ages > 40, groups="independent")
    assert model.certificate_.bound < 0.1


def test_a_regressor_without_a_range_predicts_and_bounds_nothing(tmp_path):
    X, _ = noise(columns=1)
    PACBayesRegressor().fit(X, np.sin(X[:, 0])).save(tmp_path / "model")
    model = pb.load(tmp_path / "model")
    assert (model.certificate_, model.holdout_, model.untrained_bound_) == (None, None, None)
    assert abs(model.predict(X) - np.sin(X[:, 0])).mean() < 0.02


def test_a_certificate_says_when_a_constant_does_as_well():
    X, _ = noise(400, 2)
    rare, easy = (PACBayesClassifier().fit(X, y) for y in (np.arange(400) % 40 == 0, X[:, 0] > 0))
    for text in (str(rare.certificate_), rare.certificate_._repr_html_()):
        assert "a constant does as well" in text and "errs on 2.50%" in " ".join(text.split())
    assert "constant" not in str(easy.certificate_)


@pytest.mark.parametrize(
    "fit",
    [
        lambda X, y: linear.svm_grid(X, y, sigma=1, C=1).select(mu=5),
        lambda X, y: linear.kernel_ridge(X, y, target_range=(0, 1), sigma=1),
        pytest.param(lambda X, y: linear.kernel_ranker(X, y, sigma=1), marks=pytest.mark.slow),
    ],
)
def test_a_kernel_machine_matches_columns_by_name(fit, tmp_path):
    X = pd.DataFrame(noise(columns=2)[0], columns=["a", "b"])
    fit(X, 1 * (X["a"] > 0)).save(tmp_path / "model")
    model = pb.load(tmp_path / "model")
    np.testing.assert_array_equal(model.predict(X[["b", "a"]]), model.predict(X.to_numpy()))
    with pytest.raises(ValueError, match="lacks the column 'a'"):
        model.predict(X.rename(columns={"a": "c"}))


def test_a_precomputed_kernel_shows_copies_despite_its_rounding():
    X, y = noise(45, copies=3)
    grid = linear.svm_grid(rbf_kernel(X), y, kernel="precomputed", C=100)
    assert grid.select(predictor="gibbs").certificate.n == 45


def test_copied_real_votes_count_once():
    X, y = noise(20, 50, copies=200)
    found = KLBoostClassifier(voters="precomputed").fit(np.tanh(X), y).certificate_
    assert found.bound > 0.5 and "on the 20 distinct" in " ".join(found.assumptions)


def test_copies_cost_a_sequential_prior_little():
    X, _ = noise(600, 2, copies=2)
    found = PACBayesClassifier(prior="sequential", predictor="gibbs").fit(X, X[:, 0] > 0)
    assert found.certificate_.bound < 0.1 and found.certificate_.verify()


@pytest.mark.parametrize(
    "columns", [{"id": NUMBERS["with gaps"]}, {"id": np.arange(300) // 3}, {"k": [0, *range(299)]}]
)
def test_a_row_number_shows_by_its_name_or_despite_a_tie(columns):
    (X, y), order = sorted_table(0), np.random.default_rng(0).permutation(300)
    with pytest.warns(UserWarning, match="numbers the rows"):
        model = PACBayesClassifier().fit(X.assign(**columns).iloc[order], y[order])
    assert model.certificate_.bound > 0.5


def test_an_estimator_matches_columns_by_name():
    X = pd.DataFrame(noise(columns=2)[0], columns=["a", "b"])
    model = PACBayesClassifier().fit(X, X["a"] > 0)
    np.testing.assert_array_equal(model.predict(X[["b", "a"]]), model.predict(X))
