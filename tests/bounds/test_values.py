from functools import partial

import exact
import jax
import mpmath
import numpy as np
import pytest
from scipy import optimize, stats

from pbjax import bounds
from pbjax.bounds._pac_bayes_kl import log_moment

pytestmark = pytest.mark.usefixtures("x64")
POINT = (0.1, 5, 1000, 0.05)


@pytest.mark.parametrize(
    ("bound", "expected"),
    [
        (bounds.seeger, 0.15200120),
        (partial(bounds.seeger, side="lower"), 0.06036048),
        (partial(bounds.seeger, moment="2sqrt(n)"), 0.15310963),
        (partial(bounds.seeger, moment="n+1"), 0.15957619),
        (bounds.quadratic, 0.16144294),
        (bounds.pac_bayes_lambda, 0.16144294),
        (bounds.relaxed_kl, 0.17174167),
        (bounds.mcallester, 0.17645967),
        (partial(bounds.catoni, c=0.5), 0.14320309),
        (bounds.hoeffding, 0.17310570),
    ],
)
def test_reference_values(bound, expected):
    assert float(bound(*POINT)) == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize(("n", "slack"), [(1, 1e-14), (2, 0.01), (10, 1e-3), (1000, 1e-6)])
def test_the_moment_is_just_above_its_defining_sum(n, slack):
    excess = float(log_moment(np.float64(n), "xi")) - mpmath.log(exact.xi(n))
    assert -1e-16 <= excess <= slack


def test_a_free_catoni_parameter_is_charged():
    """The best C of all costs ln ξ(n), and then gives the kl bound."""
    risk, kl, n, delta = POINT
    charged = delta / float(exact.xi(n))
    best = optimize.minimize_scalar(
        lambda c: float(bounds.catoni(risk, kl, n, charged, c=c)), bounds=(0.01, 5)
    )
    assert float(bounds.catoni(*POINT)) == pytest.approx(best.fun, rel=1e-7)


def test_the_default_lambda_is_the_best():
    values = bounds.pac_bayes_lambda(*POINT, lam=np.linspace(0.01, 1.99, 20_000))
    assert float(values.min()) == pytest.approx(float(bounds.pac_bayes_lambda(*POINT)), rel=1e-8)


def test_occam_has_no_moment_term():
    expected = exact.kl_inverse(0.1, mpmath.log(20 / mpmath.mpf(0.05)) / 1000)
    assert float(bounds.occam(0.1, np.log(20), 1000, 0.05)) == pytest.approx(float(expected), 1e-12)


@pytest.mark.parametrize("kl", [0.0, 5.0, 12_000.0, 50_000.0])
def test_the_objective_is_minus_log_of_one_minus_the_bound(kl):
    p = exact.kl_inverse(0.1, (kl + mpmath.log(1001 / mpmath.mpf(0.05))) / 1000)
    value, slope = jax.value_and_grad(bounds.seeger_objective, 1)(0.1, kl, 1000, 0.05, moment="n+1")
    assert float(value) == pytest.approx(float(-mpmath.log(1 - p)), rel=1e-12)
    assert float(slope) == pytest.approx(float(p / (p - 0.1) / 1000), rel=1e-12)


@pytest.mark.parametrize(
    ("errors", "n", "delta"), [(100, 1000, 0.05), (0, 10**7, 0.01), (3, 4, 0.5), (7, 900, 1e-30)]
)
def test_the_test_set_bound_inverts_the_binomial_tail(errors, n, delta):
    def tail(p):
        p = mpmath.mpf(p)
        return sum(mpmath.binomial(n, k) * p**k * (1 - p) ** (n - k) for k in range(errors + 1))

    p = float(bounds.test_set(errors, n, delta))
    assert tail(p) <= delta <= tail(p * (1 - 1e-9))


def test_the_test_set_bound_has_the_slopes_of_the_beta_quantile():
    by_errors, by_delta = jax.grad(bounds.test_set, (0, 2))(100.0, 1000, 0.05)
    secant = (stats.beta.isf(0.05, 102, 899) - stats.beta.isf(0.05, 100, 901)) / 2
    assert by_errors == pytest.approx(secant, rel=1e-5)
    assert by_delta == pytest.approx(-1 / stats.beta.pdf(0.11699153, 101, 900), rel=1e-5)


def test_the_test_set_bound_refuses_rates_and_excess_errors():
    assert bounds.test_set(10, 10, 0.05) == 1
    with pytest.raises(ValueError, match="not a rate"):
        bounds.test_set(0.1, 1000, 0.05)
    with pytest.raises(ValueError, match="n − errors"):
        bounds.test_set(11, 10, 0.05)
    assert np.isnan(jax.jit(bounds.test_set)(11, 10, 0.05))


@pytest.mark.parametrize(
    ("bound", "option"),
    [
        (bounds.catoni, {"c": 0}),
        (bounds.hoeffding, {"lam": -1}),
        (bounds.hoeffding, {"ratio": 1}),
        (bounds.pac_bayes_lambda, {"lam": 2}),
        (bounds.seeger, {"moment": "n"}),
        (bounds.seeger, {"side": "both"}),
    ],
)
def test_bad_options_are_named(bound, option):
    with pytest.raises(ValueError, match=f"^{next(iter(option))} must be"):
        bound(*POINT, **option)


def test_a_delta_that_float32_cannot_hold_is_refused():
    with jax.enable_x64(False), pytest.raises(ValueError, match="enable_x64"):
        bounds.seeger(0.1, 5, 1000, 1e-50)
