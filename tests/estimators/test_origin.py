"""The origin prior sees no row of its bound, and its certificate is about the stored posterior."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.linalg import block_diag, helmert
from scipy.spatial.distance import cdist
from sklearn.datasets import load_iris

import pbjax as pb
from pbjax.estimators import PACBayesClassifier
from pbjax.models._encoding import Inputs
from pbjax.models.linear import _origin
from pbjax.models.linear._losses import row_losses

N = 300
DECLARED = {"scales": (-4, 6), "classes": [0, 1]}


def blobs(rows, seed, classes=2):
    rng = np.random.default_rng(seed)
    y = rng.integers(classes, size=rows)
    return 2 * np.eye(classes, 4)[y] + rng.normal(size=(rows, 4)), y


def fit(X, y, unlabelled=None, groups=None, **options):
    model = PACBayesClassifier(prior="origin", **options)
    return model.fit(X, y, unlabelled=unlabelled, groups=groups)


def machine_of(model):
    return model._trained.components[0].mean


def features_of(machine, inputs):
    features, remainder = machine.spectrum(machine.encoder(inputs))
    return features * machine.units, remainder


def factor_of(weights):
    """The Cholesky factor of one column's covariance, written out in full."""
    first = len(weights.mixing)
    mixing = block_diag(np.tril(weights.mixing, -1), np.diag(0 * weights.log_scale[first:]))
    return np.exp(weights.log_scale)[:, None] * (np.eye(len(mixing)) + mixing)


@pytest.fixture
def plans(monkeypatch):
    made, honest = [], _origin._plan
    monkeypatch.setattr(_origin, "_plan", lambda *a: made.append(honest(*a)) or made[-1])
    return made


@pytest.mark.slow
@pytest.mark.parametrize("classes", [2, 3])
def test_the_recorded_risk_and_kl_are_those_of_drawn_weights(classes, plans):
    model = fit(*blobs(N, 0, classes), predictor="gibbs")
    certificate, machine, rows = model.certificate_, machine_of(model), plans[0].rows
    mean, factor = machine.weights.mean, factor_of(machine.weights)
    covariance = factor @ factor.T
    spread = np.trace(covariance) - len(mean) - np.linalg.slogdet(covariance)[1]
    kl = (np.sum(mean**2) + (classes - 1) * spread) / 2
    assert kl <= certificate.kl == pytest.approx(kl, rel=1e-6) and spread > 0.5

    (features, _), labels = features_of(machine, rows.data[0]), rows.data[1]
    weights = mean + factor @ np.random.default_rng(0).normal(size=(20_000, *mean.shape))
    scores = features @ weights @ helmert(classes)
    is_own = labels[:, None] == np.arange(classes)
    leads = (scores * is_own).sum(axis=2) - np.where(is_own, -np.inf, scores).max(axis=2)
    risks = np.mean(leads <= 0, axis=1)
    assert certificate.empirical_risk == pytest.approx(risks.mean(), abs=4 * stats.sem(risks))
    assert certificate.n == len(rows) == N - 28


@pytest.mark.slow
@pytest.mark.parametrize("classes", [2, 3])
def test_the_annealed_risk_is_that_of_predict_and_only_the_kernel_is_charged(classes, plans):
    X, y = blobs(N, 0, classes)
    model = fit(X, y)
    certificate, rows = model.certificate_, np.isin(X[:, 0], plans[0].rows.data[0].numbers[:, 0])
    assert certificate.empirical_risk == pytest.approx(1 - model.score(X[rows], y[rows]), abs=1e-9)
    assert (certificate.theorem, certificate.n) == ("weighted_draws", N - 28)
    assert [*certificate.ledger.choices.values()] == [1, 3, 7, 8]  # reserve, scaling, width, form
    assert 1 - model.score(*blobs(5000, 1, classes)) < certificate.bound < model.untrained_bound_


@pytest.mark.slow
def test_a_gaussians_prior_comes_from_the_charged_lists():
    model = fit(*blobs(N, 0), predictor="gibbs")
    choices, machine = model.certificate_.ledger.choices, machine_of(model)
    log_units, intercepts = np.log(machine.units[:20]), np.linspace(-5, -1, choices["intercept"])
    assert np.isclose(log_units[0], intercepts, rtol=1e-12).any()
    decays = np.exp(np.linspace(-0.5, 3.5, choices["decay"]))
    priors = decays[:, None] * machine.spectrum.levels[:19]
    assert np.isclose(log_units[1:], priors, rtol=1e-12).all(axis=1).any()


def test_the_bounds_rows_move_nothing_that_shapes_the_prior(plans, fixed_split):
    X, y = blobs(N, 0)
    fit(X, y, predictor="gibbs")
    is_counted = np.isin(X[:, 0], plans[0].rows.data[0].numbers[:, 0])
    fit(np.where(is_counted[:, None], X**3, X), np.where(is_counted, 1 - y, y), predictor="gibbs")
    before, after = plans
    assert np.array_equal(before.seen, after.seen) and len(before.seen) == np.sum(~is_counted)
    assert np.array_equal(before.encoder.gain, after.encoder.gain)
    assert before.ledger == after.ledger


def test_more_rows_are_reserved_for_a_class_that_they_lack_and_that_is_charged(plans, fixed_split):
    X, y = blobs(N, 0)
    usual = fit(X, y, predictor="gibbs").certificate_
    assert usual.ledger.delta() == pytest.approx(0.05 * 0.9 / (3 * 7 * 5 * 3))
    y[plans[0].rows.index[-20:]] = 2
    found = fit(X, y, predictor="gibbs").certificate_
    assert (N - found.n, found.ledger.weights) == (143, {"reserve": 0.1 / 2**4})
    declared = fit(X, y, predictor="gibbs", classes=[0, 1, 2]).certificate_
    assert (N - declared.n, declared.ledger.weights) == (28, {})


def test_unlabelled_rows_shape_the_prior_so_that_every_row_counts(plans):
    (X, y), (others, _) = blobs(N, 0), blobs(28, 1)
    model = fit(X, y, unlabelled=others)
    assert model.certificate_.n == N
    assert np.array_equal(
        *np.sort([plans[0].seen, plans[0].encoder(Inputs(others, others[:, :0]))], 1)
    )
    assert (
        sum("unlabelled" in line or "classes" in line for line in model.certificate_.assumptions)
        == 2
    )
    assert 1 - model.score(*blobs(20_000, 2)) < model.certificate_.bound < 0.35


@pytest.mark.parametrize(
    ("prior", "unlabelled", "message"),
    [
        ("learned", blobs(28, 1)[0], "unlabelled is for prior='origin'"),
        ("origin", blobs(28, 1)[0][:, :3], "the 4 columns of X"),
        ("origin", blobs(N, 0)[0], "repeats rows of X"),
        ("origin", np.vstack([blobs(N, 0)[0][:20], blobs(N, 1)[0]]), "repeats rows of X"),
    ],
)
def test_unfit_unlabelled_rows_are_refused(prior, unlabelled, message):
    with pytest.raises(ValueError, match=message):
        PACBayesClassifier(prior=prior).fit(*blobs(N, 0), unlabelled=unlabelled)


@pytest.mark.parametrize("levels", [2, 4, 8, 20])
def test_rows_that_agree_by_chance_are_not_refused(levels):
    for seed in range(20):
        tables = np.random.default_rng(seed).integers(levels, size=(2, 1000, 4)).astype(float)
        model, columns = PACBayesClassifier(), (pd.DataFrame(tables[1]), np.zeros(4, bool))
        rows = model._shuffled_rows(*columns, np.arange(1000) % 2, None)
        assert len(model._unlabelled(tables[0], *columns, rows)) == 1000


@pytest.mark.slow
@pytest.mark.parametrize("offset", [0.0, 1.7e9])
def test_the_round_prior_is_the_kernels_process_whatever_the_landmarks(offset):
    """What the features leave of the kernel must be a covariance, with the remainder's diagonal."""
    X, y = blobs(N, 0)
    X[:, 3] += offset
    model = fit(X, y, predictor="gibbs", **DECLARED)
    machine, rows = machine_of(model), Inputs(np.vstack([X, X + 0.3]), np.empty((2 * N, 0)))
    points = machine.spectrum.points(machine.encoder(rows))
    features, remainder = features_of(machine, rows)
    left = np.exp(-cdist(points, points, "sqeuclidean")) - features[:, 1:] @ features[:, 1:].T
    assert np.linalg.eigvalsh(left).min() > -1e-8
    assert remainder == pytest.approx(np.diag(left), abs=1e-10)
    assert model.certificate_.n == N


@pytest.mark.slow
def test_a_large_group_counts_once():
    X, y = blobs(N, 0)
    rows = np.r_[np.arange(N), np.zeros(20, int)]
    plain = fit(X, y, predictor="gibbs", **DECLARED).certificate_
    grouped = fit(X[rows], y[rows], groups=rows, predictor="gibbs", **DECLARED).certificate_
    assert grouped.n == N and grouped.bound == pytest.approx(plain.bound, abs=2e-3)


@pytest.mark.parametrize("margin", [0.0, 2.0])
@pytest.mark.parametrize("classes", [2, 3, 10, 20])
def test_the_loss_over_many_classes_is_exact_or_above(classes, margin):
    scores = np.random.default_rng(classes).normal(size=(6, classes))
    scores[:, 0] += 2 + 2 * margin

    def loss(row):
        ahead = row[0] - row[1:] - np.sqrt(2) * margin
        return 1 - stats.norm.expect(lambda z: stats.norm.cdf(ahead + z).prod(), epsabs=1e-13)

    truth = np.array([loss(row) for row in scores])
    found = row_losses(scores, np.zeros(6, int), margin, jointly=True)
    assert (found >= truth - 1e-13).all()
    assert found == pytest.approx(truth, abs=1e-10 if classes <= 16 else 0.05)
    assert row_losses(scores, np.full(6, -1), margin, jointly=True).tolist() == [1] * 6


@pytest.mark.parametrize("options", [{}, DECLARED], ids=["spectral", "round"])
def test_a_saved_model_scores_as_before(options, tmp_path):
    X, y = blobs(N, 0)
    (model := fit(X, y, **options)).save(tmp_path / "model.pbjax")
    loaded = pb.load(tmp_path / "model.pbjax")
    assert np.array_equal(loaded.decision_function(X), model.decision_function(X))
    assert loaded.certificate_ == model.certificate_


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{"delta": 1e-150}, {"scales": (0, 8), "classes": range(3)}])
def test_a_model_whose_bound_is_vacuous_still_predicts_what_it_learned(options):
    order = np.random.default_rng(0).permutation(150)
    X, y = (part[order] for part in load_iris(return_X_y=True))
    model = PACBayesClassifier(prior="origin", kernel="linear", **options).fit(X[:30], y[:30])
    assert model.certificate_.vacuous and model.score(X[30:], y[30:]) > 0.85
