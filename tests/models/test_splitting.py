"""No order of the rows can bias a split, and the same call still repeats."""

import jax
import numpy as np
import pytest
from scipy import stats

from pbjax._rows.splitting import (
    BY_CONTENT,
    BY_POSITION,
    _least_chance,
    looks_ordered,
    shuffle_by_content,
)
from pbjax.estimators import (
    CoClustering,
    KLBoostClassifier,
    PACBayesClassifier,
    PACBayesRegressor,
    SampleCompressionClassifier,
)
from pbjax.models import neural
from pbjax.models.linear import svm_grid
from pbjax.models.neural import _split

KEY, N, RNG = jax.random.key(0), 120, np.random.default_rng(0)
Y = RNG.integers(2, size=N)
X = RNG.normal(size=(N, 2)) + Y[:, None]
BY_LABEL, BY_COLUMN = np.argsort(Y, kind="stable"), np.argsort(X[:, 1])


@pytest.fixture(autouse=True)
def no_split_is_handed_out(monkeypatch):
    monkeypatch.setattr(_split, "_handed_out", {})


def shuffle(*arrays, groups=None, seed=0):
    return shuffle_by_content(arrays, groups, np.random.default_rng(seed))


def test_sorted_samples_are_split_as_if_at_random():
    """Given the labels, a random half holds a hypergeometric number of ones."""
    y, rng = 1 * (np.arange(N) >= 80), np.random.default_rng(1)
    ones = [y[shuffle(rng.normal(size=N), y)[:60]].sum() for _ in range(400)]
    law, edges = stats.hypergeom(N, 40, 60), np.array([-1, 16, 18, 19, 20, 21, 23, 40])
    counts = np.histogram(ones, edges + 0.5)[0]
    assert stats.chisquare(counts, 400 * np.diff(law.cdf(edges))).pvalue > 1e-3


@pytest.mark.parametrize("groups", [None, np.arange(N) // 7], ids=["rows", "groups"])
def test_only_the_rows_and_the_seed_decide(groups):
    texts = np.where(X > 1, "high", None).astype(object)
    order, moved = shuffle(X, texts, Y, groups=groups), RNG.permutation(N)
    renamed = None if groups is None else groups.max() - groups[moved]
    same = shuffle(X[moved] * (1 + 1e-15), texts[moved], Y[moved], groups=renamed)
    np.testing.assert_array_equal(moved[same], order)
    assert sorted(order) == [*range(N)]
    for other in (
        shuffle(X, texts, Y, groups=groups, seed=1),
        shuffle(X, texts, 1 - Y, groups=groups),
    ):
        assert np.mean(other == order) < 0.3


def clustered(X, y):
    model = CoClustering((2, 2), labels=(0, 1), prior="learned", restarts=1, steps=5)
    return model.fit(np.int32(2 * X), y).certificate_


def precomputed(X, y):
    grid = svm_grid(X @ X.T, y, kernel="precomputed", C=1)
    return grid.select(prior="learned", predictor="gibbs").certificate


WAYS = {
    "learned": lambda X, y: PACBayesClassifier().fit(X, y).certificate_,
    "hold-out": lambda X, y: PACBayesClassifier().fit(X, y).holdout_,
    "origin": lambda X, y: (
        PACBayesClassifier(prior="origin", kernel="linear").fit(X, y).certificate_
    ),
    "regressor": lambda X, y: PACBayesRegressor().fit(X, y).certificate_,
    "boosting": lambda X, y: KLBoostClassifier().fit(X, y).certificate_,
    "compression": lambda X, y: SampleCompressionClassifier(gamma=1).fit(X, y).certificate_,
    "svm": lambda X, y: svm_grid(X, y, sigma=1, C=1).select(prior="learned").certificate,
    "precomputed": precomputed,
    "clustering": clustered,
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")  # of entries that repeat
@pytest.mark.parametrize("way", WAYS)
def test_sorting_the_rows_changes_no_certificate(way):
    drawn, ordered = WAYS[way](X, Y), WAYS[way](X[BY_LABEL], Y[BY_LABEL])
    assert ordered.empirical_risk == pytest.approx(drawn.empirical_risk, rel=1e-6)
    assert BY_CONTENT in ordered.assumptions


def test_an_order_is_seen_in_the_labels_or_in_a_column():
    drifting = X + np.outer(np.arange(N) > 60, [0, 2])
    cases = [
        (X[BY_LABEL], Y[BY_LABEL]),
        (X[BY_COLUMN], 0 * Y),
        (X, np.arange(N) % 3),
        (drifting, Y),
    ]
    assert all(looks_ordered([inputs], labels, None) for inputs, labels in cases)
    assert not looks_ordered([X, np.ones(N)], Y, None)
    groups = np.arange(N).repeat(5)
    assert looks_ordered([X[groups]], Y[groups], None)
    assert not looks_ordered([X[groups]], Y[groups], groups)


@pytest.mark.parametrize("ones", [1, 2, 6])
def test_the_chance_of_a_false_alarm_is_what_it_says(ones):
    every = (np.arange(2**12)[:, None] >> np.arange(12)) % 2 == 1
    orders = every[every.sum(axis=1) == ones]
    chances = np.array([_least_chance(order[:, None]) for order in orders])
    assert all(np.mean(chances <= level) <= level for level in (0.01, 0.05, 0.3))
    assert ones < 6 or _least_chance(np.arange(12)[:, None] < 6) == pytest.approx(4 / 924)


def network(rows, X=X, **options):
    effort = {"steps": 1, "prior_steps": 1, "draws": 1, "key": KEY}
    task = (lambda w, x: x @ w), np.zeros(2), X[rows], Y[rows]
    return neural.train_and_certify(*task, **effort, **options)


@pytest.mark.parametrize("options", [{}, {"prior": "recursive", "stages": 2}], ids=str)
@pytest.mark.slow
def test_a_network_splits_sorted_rows_by_their_content(options):
    first, second = network(BY_LABEL, **options), network(BY_COLUMN, **options)
    assert set(BY_LABEL[first.bound_rows]) == set(BY_COLUMN[second.bound_rows])
    assert BY_CONTENT in " ".join(first.certificate.assumptions)
    unseen = neural.split(N, key=KEY, X=X[BY_LABEL], y=Y[BY_LABEL])[1]
    assert set(unseen) == set(first.bound_rows) != set(neural.split(N, key=KEY)[1])


def test_a_network_splits_rows_in_a_random_order_by_position():
    unseen, found = neural.split(N, key=KEY)[1], network(np.arange(N))
    assert set(found.bound_rows) == set(unseen) and BY_POSITION in found.certificate.assumptions
    np.testing.assert_array_equal(neural.split(N, key=KEY, X=X, y=Y)[1], unseen)


def test_a_scaler_fitted_on_the_priors_rows_never_meets_the_bounds():
    own, unseen = neural.split(N, key=KEY, X=X[BY_LABEL], y=Y[BY_LABEL])
    assert set(network(BY_LABEL, X - X[BY_LABEL][own].mean(0)).bound_rows) == set(unseen)
    own, unseen = neural.split(N, key=KEY)
    with pytest.warns(UserWarning, match="fixes the split by position"):
        assert set(network(BY_LABEL, X - X[BY_LABEL][own].mean(0)).bound_rows) == set(unseen)


def test_a_split_key_keeps_its_rows_and_warns_if_they_are_sorted():
    with pytest.warns(UserWarning, match="fixes the split by position"):
        found = network(BY_LABEL, split_key=KEY)
    assert set(found.bound_rows) == set(neural.split(N, key=KEY)[1])
    remedy = np.concatenate(neural.split(N, key=KEY, X=X[BY_LABEL], y=Y[BY_LABEL]))
    network(BY_LABEL[remedy], split_key=KEY)


@pytest.mark.parametrize(
    ("given", "message"), [({"X": X}, "go together"), ({"X": X[1:], "y": Y}, "X has 119")]
)
def test_split_needs_all_of_the_rows_or_none(given, message):
    with pytest.raises(ValueError, match=message):
        neural.split(N, key=KEY, **given)
