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
            pb.Problem(lambda h, x: x, POINTS, PRIOR, bound=partial(pb.bounds.beta_mixing, beta=0)),
            "certify_quantile",
            "independent",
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


def test_an_exact_problem_maximises_a_smoothed_reward():
    def smoothed(q, x):
        return jax.scipy.special.ndtr(q.mean) * jnp.log1p(0.01 * 9 * x**2) / 0.01

    bound = partial(pb.bounds.log_smoothing, lam=0.01)
    problem = pb.Problem.exact(smoothed, POINTS, PRIOR, bound=bound)
    found = problem.certify(problem.train(PRIOR).params)
    assert found.side == "lower" and 7.5 < found.bound < 9 and found.verify()
    with pytest.raises(ValueError, match="outside loss_range"):
        pb.Problem.exact(lambda q, x: x, POINTS, PRIOR, bound=bound).certify(PRIOR)
