"""No order of the rows can bias a split, and the same call still repeats."""

import numpy as np
import pytest
from scipy import stats

from pbjax._rows.splitting import BY_CONTENT, shuffle_by_content
from pbjax.estimators import (
    CoClustering,
    KLBoostClassifier,
    PACBayesClassifier,
    PACBayesRegressor,
    SampleCompressionClassifier,
)
from pbjax.models.linear import svm_grid

N, RNG = 120, np.random.default_rng(0)
Y = RNG.integers(2, size=N)
X = RNG.normal(size=(N, 2)) + Y[:, None]
BY_LABEL = np.argsort(Y, kind="stable")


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
    "regressor": lambda X, y: PACBayesRegressor(target_range=(0, 1)).fit(X, y).certificate_,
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
