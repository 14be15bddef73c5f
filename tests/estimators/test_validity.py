"""A certificate is about what `predict` does, and its prior has seen none of its rows."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics.pairwise import rbf_kernel

from pbjax.estimators import PACBayesClassifier
from pbjax.models._encoding import Inputs
from pbjax.models.linear import _classifier, _ridge

SETTINGS = [
    {},
    {"predictor": "gibbs"},
    {"kernel": "linear"},
    {"prior": "origin"},
    {"prior": "origin", "predictor": "gibbs", "kernel": "poly"},
    {"prior": "sequential", "predictor": "gibbs"},
]


def blobs(rows, seed, classes=2):
    rng = np.random.default_rng(seed)
    y = rng.integers(classes, size=rows)
    return 2 * np.eye(classes, 4)[y] + rng.normal(size=(rows, 4)), y


@pytest.fixture
def shuffles(monkeypatch):
    """The shuffled rows of the fits so far."""
    made, shuffled = [], PACBayesClassifier._shuffled_rows
    monkeypatch.setattr(
        PACBayesClassifier, "_shuffled_rows", lambda *a: made.append(shuffled(*a)) or made[-1]
    )
    return made


@pytest.mark.slow
@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_the_bound_covers_the_error_of_predict_and_says_something(settings, classes):
    model = PACBayesClassifier(random_state=0, **settings).fit(*blobs(300, 0, classes))
    certificate = model.certificate_
    assert 1 - model.score(*blobs(50_000, 1, classes)) < certificate.bound < 1 - 1 / classes
    assert certificate.bound <= model.untrained_bound_
    assert certificate.verify()
    assert certificate.predictor == settings.get("predictor", "deterministic")


@pytest.mark.parametrize("prior", ["origin", "sequential"])
def test_gibbs_predictions_err_at_the_recorded_rate(prior, shuffles):
    model = PACBayesClassifier(prior=prior, predictor="gibbs", random_state=0).fit(*blobs(300, 0))
    rows, stages = shuffles[0].examples(300 - model.certificate_.n), model._trained.components
    inputs, labels = rows.data
    signs = 2 * labels - 1
    margins = [
        signs * (s.mean.scores(inputs, standard=True) @ [-1, 1]) / np.sqrt(2) for s in stages
    ]
    losses = stats.norm.sf(margins)
    shares = np.array([stage.share for stage in stages])
    own_stage = np.repeat(np.arange(len(stages)), np.round(shares * rows.n).astype(int))
    assert model.certificate_.empirical_risk == pytest.approx(
        losses[own_stage, range(rows.n)].mean()
    )
    error = 1 - model.score(np.tile(inputs.numbers, (400, 1)), np.tile(labels, 400))
    assert error == pytest.approx(shares @ losses.mean(axis=1), abs=0.005)


def test_gibbs_draws_afresh_for_each_row_and_call():
    model = PACBayesClassifier(prior="origin", predictor="gibbs", random_state=0)
    X, y = blobs(300, 0)
    scores = model.fit(X, y)._trained.components[0].mean.scores(Inputs(X, X[:, :0]))
    boundary = np.tile(X[abs(scores[:, 0]).argmin()], (500, 1))
    first = model.predict(boundary)
    assert 0.1 < first.mean() < 0.9 and (first != model.predict(boundary)).any()
    assert not hasattr(model, "decision_function")


@pytest.mark.filterwarnings("ignore:Column '.' is (far|empty)")
@pytest.mark.parametrize("prior", ["learned", "sequential"])
def test_a_prior_is_unmoved_by_anything_in_later_rows(prior, shuffles, fixed_split, monkeypatch):
    priors, improved = [], _classifier._train_block
    monkeypatch.setattr(_classifier, "_train_block", lambda *a: priors.append(a) or improved(*a))
    X, y = blobs(200, 0)
    frame = pd.DataFrame(X).assign(kind=np.where(X[:, 0] > 1, "a", "b")).rename(columns=str)
    model = PACBayesClassifier(prior=prior, predictor="gibbs", random_state=3)
    model.fit(frame, y + 1)
    stages = len(priors)
    last_block = np.isin(X[:, 0], priors[-1][1].data[0].numbers[:, 0])
    frame.loc[last_block, ["0", "1", "kind"]] = [1e4, np.nan, "new"]
    model.fit(frame, np.where(last_block, 0, y + 1))

    probe = shuffles[0].data[0]
    for (before, _, *terms), (after, _, *terms_after) in zip(priors, priors[stages:], strict=False):
        assert np.array_equal(before.mean.scores(probe), after.mean.scores(probe))
        assert terms == terms_after
    assert list(model.classes_) == [0, 1, 2] and 0 not in model.predict(frame.assign(kind="a"))
    assert model.certificate_.empirical_risk >= last_block.sum() / model.certificate_.n


def test_a_prior_that_is_kept_has_the_exact_tail_of_its_predictions(shuffles):
    model = PACBayesClassifier(random_state=0).fit(*blobs(300, 0))
    found = model.certificate_
    inputs, labels = shuffles[0].examples(300 - found.n).data
    errors = np.sum(model.predict(inputs.numbers) != labels)
    assert stats.binom.cdf(errors, found.n, found.bound) == pytest.approx(0.95 * 0.05, rel=1e-6)
    assert "keeping the prior" in str(found) and found.bound < 1.02 * model.holdout_.bound


def test_a_gibbs_prior_is_counted_by_one_draw_for_each_row(monkeypatch):
    monkeypatch.setitem(_classifier._LENGTH_AND_MARGIN, "gibbs", (0.5, 0.0))
    monkeypatch.setattr(_ridge, "best_shift", lambda prior, *_: prior.times(0))
    model = PACBayesClassifier(predictor="gibbs", random_state=0).fit(*blobs(2000, 0))
    found, error = model.certificate_, 1 - model.score(*blobs(50_000, 1))
    assert found.theorem == "test_set" and error > 2 * model.holdout_.empirical_risk
    assert found.empirical_risk == pytest.approx(error, abs=0.05)


def test_a_prior_gets_more_rows_where_its_errors_still_fall(shuffles, fixed_split):
    rng = np.random.default_rng(0)
    kinds = rng.integers(300, size=1200)  # each must have been seen to be known
    X, y = rng.normal(size=(300, 20))[kinds] + 0.01 * rng.normal(size=(1200, 20)), kinds % 2
    model = PACBayesClassifier(random_state=0)
    n = model.fit(X, y).certificate_.n
    assert 240 <= n < 600 and model.fit(*blobs(1200, 0)).certificate_.n == 600
    is_later = np.isin(X[:, 0], shuffles[0].data[0].numbers[600:, 0])
    assert model.fit(X, np.where(is_later, 0, y)).certificate_.n == n


def test_a_learned_posterior_pays_for_its_distance_from_the_prior(monkeypatch):
    priors, improved = [], _classifier._train_block
    monkeypatch.setattr(_classifier, "_train_block", lambda *a: priors.append(a[0]) or improved(*a))
    monkeypatch.setitem(_classifier._LENGTH_AND_MARGIN, "gibbs", (0.3, 0.0))
    model = PACBayesClassifier(predictor="gibbs", random_state=0).fit(*blobs(400, 0))
    assert model.certificate_.ledger.choices == {"keeping the trained posterior": 20}
    prior, posterior = priors[0].mean, model._trained.components[0].mean
    points = np.vstack([posterior.landmarks, prior.landmarks])
    difference = np.vstack([posterior.coefficients, -prior.coefficients])
    gram = rbf_kernel(points, gamma=prior.kernel.gamma) + 1
    assert model.certificate_.kl == pytest.approx(np.vdot(difference, gram @ difference) / 2, 1e-3)
    assert model.certificate_.kl > 0.1 and model.certificate_.bound < model.untrained_bound_


def test_n_counts_only_rows_that_the_prior_never_saw():
    X, y = blobs(300, 0)
    model = PACBayesClassifier(random_state=0).fit(X, y)
    assert model.certificate_.n == model.holdout_.n == 150
    assert model.holdout_.verify() and "prior" in model.holdout_.predictor
    told = PACBayesClassifier(prior="origin", scales=(-4, 6), classes=[0, 1], random_state=0)
    assert told.fit(X, y).certificate_.n == 300 and told.holdout_ is None
    assert told.set_params(classes=None).fit(X, y).certificate_.n == 272


def test_many_copies_certify_nothing_unless_they_are_grouped():
    rng = np.random.default_rng(0)
    subjects = np.repeat(np.arange(60), 8)
    X, y = rng.normal(size=(60, 8))[subjects], rng.integers(2, size=60)[subjects]
    model = PACBayesClassifier(random_state=0)
    found = model.fit(X, y).certificate_  # the prior has seen a copy of every row
    assert found.bound == 1 and found.verify() and 'groups="independent"' in found.assumptions[0]
    assert model.score(X, y) > 0.9
    certificate = model.fit(X, y, groups=subjects.astype(str)).certificate_
    assert certificate.bound > 0.5 and certificate.n == 30
    assert certificate.quantity == "error rate per group"
