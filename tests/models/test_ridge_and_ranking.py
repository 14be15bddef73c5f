import numpy as np
import pytest
from scipy import integrate, stats
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import roc_auc_score
from sklearn.metrics.pairwise import rbf_kernel

from pbjax.models.linear import kernel_ranker, kernel_ridge
from pbjax.models.linear._ridge_and_ranker import _LEAST_LOSS_AT_THE_CLIP, clipped_square


def curve(rows, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 2))
    return X, 50 + 8 * np.tanh(X[:, 0]) + rng.uniform(-2, 2, rows)


@pytest.mark.parametrize("residual", [0.0, -0.3, 1.0, 1.7])
@pytest.mark.parametrize("spread", [0.003, 0.2, 4.0])
def test_the_clipped_loss_matches_quadrature(x64, residual, spread):
    kinks = [z for z in (np.array([-1, 1]) - residual) / spread if abs(z) < 12]
    expected, _ = integrate.quad(
        lambda z: min(1, (residual + spread * z) ** 2) * stats.norm.pdf(z), -12, 12, points=kinks
    )
    assert float(clipped_square(residual, spread)) == pytest.approx(expected, rel=1e-8)


def test_the_gibbs_loss_covers_that_of_the_mean(x64):
    residuals, spreads = np.ix_(np.linspace(-3, 3, 601), np.geomspace(1e-3, 100, 2000))
    at_clip = clipped_square(1.0, spreads)
    floor = at_clip * np.minimum(1, residuals**2)
    assert (clipped_square(residuals, spreads) >= floor - 1e-10).all()
    assert _LEAST_LOSS_AT_THE_CLIP < at_clip.min() < _LEAST_LOSS_AT_THE_CLIP + 0.02


@pytest.mark.parametrize("options", [{}, {"predictor": "gibbs"}, {"kernel": "linear"}], ids=str)
@pytest.mark.slow
def test_ridge_covers_its_true_error_and_beats_the_variance(options):
    model = kernel_ridge(*curve(5000, 0), target_range=(40, 60), landmarks=80, **options)
    X, y = curve(20_000, 1)
    assert np.mean((model.predict(X) - y) ** 2) < model.certificate.bound < y.var()
    assert model.certificate.verify() and model.certificate.ledger.choices["noise"] == 9


def test_the_posterior_mean_is_kernel_ridge_and_its_statistics_are_right():
    X, y = curve(200, 0)
    model = kernel_ridge(X, y, target_range=(40, 60), sigma=1, predictor="gibbs")
    gram, noise = rbf_kernel(X, gamma=0.5) + 1, model.settings["noise"]
    ridge = KernelRidge(alpha=model.settings["penalty"], kernel="precomputed").fit(gram, y - 50)
    np.testing.assert_allclose(model.decision_function(X), 50 + ridge.predict(gram), atol=1e-3)
    kl = ridge.dual_coef_ @ gram @ ridge.dual_coef_ / (2 * noise**2)
    assert model.certificate.kl == pytest.approx(kl, rel=1e-3)
    draws = np.random.default_rng(0).normal(size=(2000, 200)) * noise * np.sqrt(2)
    risk = np.minimum(1, ((model.decision_function(X) + draws - y) / 20) ** 2).mean()
    assert model.certificate.empirical_risk == pytest.approx(20**2 * risk, rel=0.01)


def test_a_target_outside_its_range_is_refused():
    with pytest.raises(ValueError, match="y must be in target_range"):
        kernel_ridge(*curve(50, 0), target_range=(45, 60))


def ranked(rows, seed):
    rng = np.random.default_rng(seed)
    y = rng.random(rows) < 0.25
    return rng.normal(size=(rows, 2)) + 1.5 * y[:, None], y


@pytest.mark.slow
def test_a_ranker_covers_its_true_auc_and_counts_the_smaller_class():
    X, y = ranked(800, 0)
    model = kernel_ranker(X, y, sigma=[1, 3], landmarks=60)
    fresh, labels = ranked(20_000, 1)
    assert 1 - roc_auc_score(labels, model.predict(fresh)) < model.certificate.bound < 0.45
    assert model.certificate.n == y.sum() and model.certificate.verify()
    assert model.certificate.ledger.choices == {"sigma": 2, "margin": 8}


def test_a_gibbs_ranker_misranks_at_the_recorded_rate_with_ties():
    X, y = ranked(120, 0)
    model = kernel_ranker(X.round(), y, kernel="linear", sigma=1, predictor="gibbs")
    w = model.decision_function(np.eye(2))
    assert model.certificate.kl == pytest.approx(w @ w / 2, rel=1e-6)
    misranked = [1 - roc_auc_score(y, model.predict(X.round()).round(6)) for _ in range(400)]
    assert np.mean(misranked) == pytest.approx(
        model.certificate.empirical_risk, abs=5 * stats.sem(misranked)
    )


@pytest.mark.parametrize("spread", [99.0, 101.0, 1e4, 1e8, 1e15])
def test_the_clipped_loss_survives_a_wide_spread(x64, spread):
    for residual in (0.0, 0.6, 3 * spread):
        saved, _ = integrate.quad(
            lambda t, r=residual: (1 - t**2) * stats.norm.pdf(t, r, spread), -1, 1
        )
        assert -1e-10 < clipped_square(residual, spread) - (1 - saved) < 1e-5


@pytest.mark.parametrize("kernel", ["linear", "poly"])
def test_unscaled_inputs_cannot_certify_a_coin_below_its_variance(kernel):
    rng = np.random.default_rng(0)
    X, y = rng.uniform(1e8, 9e8, (190, 2)), rng.integers(2, size=190)
    assert kernel_ridge(X, y, target_range=(0, 1), kernel=kernel).certificate.bound > 0.25
