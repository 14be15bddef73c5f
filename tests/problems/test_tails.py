"""Problems whose loss has no limit, and certificates of the largest losses."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import pbjax as pb
from pbjax.posteriors import Gaussian

KEY, PRIOR = jax.random.key(0), Gaussian(0.0)
POINTS = np.random.default_rng(0).normal(size=4000)


def test_a_quantile_needs_no_limit_on_the_loss():
    """The sum of a draw and a point is normal, with variance 2."""
    problem = pb.Problem(lambda h, x: 10 * (h + x), POINTS, PRIOR, quantity="delay", units="ms")
    found = problem.certify_quantile(PRIOR, np.arange(-20, 60), tail=0.1, key=KEY, draws=40_000)
    truth = stats.norm.isf(0.1, scale=10 * np.sqrt(2))
    assert truth < found.bound < truth + 4 and found.ledger.choices == {"threshold": 80}
    assert "90% quantile of the delay" in repr(found) and "lies in" not in repr(found)
    assert pb.Certificate.from_json(found.to_json()).verify()
    low = problem.certify_quantile(PRIOR, [-5, 0], tail=0.1, key=KEY, draws=40_000)
    assert low.vacuous and low.parameters["threshold"] == 0 and low.verify()


def test_cvar_is_just_above_the_mean_of_the_worst_losses():
    """The loss is uniform on [2, 6], so its worst fifth has the mean 5.6."""

    def loss(h, x):
        return 2 + 4 * jax.scipy.special.ndtr((h + x) / np.sqrt(2))

    problem = pb.Problem(loss, POINTS, PRIOR, loss_range=(2, 6), bound="empirical_bernstein")
    found = problem.certify_cvar(PRIOR, np.linspace(2, 5.8, 20), tail=0.2, key=KEY, draws=40_000)
    assert 5.6 < found.bound < 5.75 and found.verify()
    assert 2 + 4 * found.parameters["threshold"] == pytest.approx(5.3, abs=0.25)
    assert "mean excess      0.0" in repr(found)
    with pytest.raises(ValueError, match=r"thresholds must be at least 2\.0 and below 6"):
        problem.certify_cvar(PRIOR, [6], tail=0.2, key=KEY)


@pytest.mark.parametrize(
    ("problem", "method", "cause"),
    [
        (pb.Problem(lambda h, x: h + x, POINTS, PRIOR), "certify_cvar", "outside loss_range"),
        (pb.Problem(lambda h, x: jnp.log(x), POINTS, PRIOR), "certify_quantile", "NaN in row 1"),
        (pb.Problem(lambda h, x: 0 * h, POINTS, PRIOR, side="lower"), "certify_cvar", "negate"),
        (pb.Problem.exact(lambda q, x: 0 * x, POINTS, PRIOR), "certify_quantile", "drawn"),
        (
            pb.Problem(lambda h, x: x, POINTS, PRIOR, bound="martingale_kl"),
            "certify_quantile",
            "independent",
        ),
        (
            pb.Problem(lambda h, x: x, POINTS, PRIOR, bound="sample_compression"),
            "certify_cvar",
            "default",
        ),
        (
            pb.Problem(lambda h, x: x, POINTS, PRIOR, bound=lambda risk, kl, n, delta: 1.0),
            "certify_cvar",
            "cannot use 'custom: <lambda>'",
        ),
    ],
)
def test_a_tail_that_cannot_be_certified_is_refused(problem, method, cause):
    with pytest.raises(ValueError, match=cause):
        getattr(problem, method)(PRIOR, [0.5], tail=0.1, key=KEY, draws=1)


def test_an_exact_problem_trains_on_a_loss_without_a_limit():
    """The loss (h − 3)² − 20 + 5x has Gaussian noise of variance 25, whatever h is."""

    def losses(q, x):
        return (q.mean - 3) ** 2 + jnp.exp(2 * q.log_scale) - 20 + 5 * x

    bound = partial(pb.bounds.sub_gamma, variance=25)
    problem = pb.Problem.exact(losses, POINTS, PRIOR, bound=bound)
    posterior = problem.train(PRIOR).params
    found, truth = problem.certify(posterior), float(losses(posterior, 0))
    assert -20 < truth < found.bound < -19.3 and found.verify()
    assert float(problem.measure(posterior).risk) == pytest.approx(found.empirical_risk, 1e-5)
    assert found.empirical_risk == pytest.approx(truth + 5 * POINTS.mean(), 1e-5)
    with pytest.raises(ValueError, match=r"needs Problem\.exact"):
        pb.Problem(lambda h, x: h, POINTS, PRIOR, bound=bound).certify(PRIOR, key=KEY)


def test_float32_losses_without_a_limit_round_upward():
    bound, rows = partial(pb.bounds.sub_gamma, variance=1), np.full(100, 50 + 1e-6)
    problem = pb.Problem.exact(lambda q, x: x.astype("float32"), rows, PRIOR, bound=bound)
    assert rows[0] < problem.certify(PRIOR).empirical_risk < 50.001


@pytest.mark.parametrize(
    "bound",
    [
        partial(pb.bounds.quantile, threshold=0.01, tail=0.1),
        partial(pb.bounds.cvar, threshold=0.01, tail=0.1),
        partial(pb.bounds.log_smoothing, lam=0.5),
        pb.bounds.u_statistic,
    ],
)
def test_a_bound_that_takes_something_else_than_the_mean_over_rows_is_refused(bound):
    with pytest.raises(ValueError, match="from_statistics"):
        pb.Problem.exact(lambda q, x: 0.03 + 0 * x, POINTS, PRIOR, bound=bound)


def test_a_series_counts_its_pairs_of_blocks():
    steps, bound = np.arange(len(POINTS)), partial(pb.bounds.beta_mixing, beta=1e-6)
    series = partial(pb.Problem.exact, lambda q, x: 0.1 + 0 * x, POINTS, PRIOR, bound=bound)
    found = series(groups=steps // 100).certify(PRIOR)
    assert found.bound == pytest.approx(float(pb.bounds.seeger(0.1, 0, 40, 0.05 - 78e-6)), 1e-5)
    for groups in (None, steps % 40, steps // 300):
        with pytest.raises(ValueError, match="pairs of neighbouring blocks"):
            series(groups=groups)
