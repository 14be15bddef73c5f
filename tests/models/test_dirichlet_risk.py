"""The closed forms of a Dirichlet vote, against mpmath, SciPy and drawn weights."""

from functools import partial

import exact
import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from scipy import special, stats

import pbjax as pb
from pbjax._numerics.special import beta_cdf
from pbjax.models.vote import dirichlet_risk
from pbjax.posteriors import Dirichlet

pytestmark = pytest.mark.usefixtures("x64")


def shapes(size, largest):
    """Half of the means lie within a few deviations of x, where the series is slowest."""
    rng = np.random.default_rng(0)
    x, total = rng.choice([0.5, 0.52, 0.9, 0.99], size), 10 ** rng.uniform(-6, largest, size)
    near = x + 3 * rng.normal(size=size) * np.sqrt(x * (1 - x) / total)
    share = np.where(rng.random(size) < 0.5, near, rng.random(size)).clip(1e-4, 1 - 1e-4)
    return x, total * share, total * (1 - share)


def test_the_beta_function_is_as_exact_as_it_says():
    x, a, b = shapes(3000, 5.99)
    np.testing.assert_allclose(beta_cdf(x, a, b), special.betainc(a, b, x), rtol=1e-10, atol=1e-13)


def test_its_slopes_are_those_of_mpmath():
    def reference(x, a, b):
        return mpmath.betainc(a, b, 0, x, regularized=True)

    points = shapes(24, 3)
    found = jax.jit(jax.grad(lambda *x: beta_cdf(*x).sum(), (0, 1, 2)))(*points)
    for point, slopes in zip(np.transpose(points), np.transpose(found), strict=True):
        expected = [float(mpmath.diff(reference, point, order)) for order in np.eye(3, dtype=int)]
        np.testing.assert_allclose(slopes * point, expected * point, rtol=1e-8, atol=1e-12)


def test_beyond_its_range_it_is_an_upper_bound_with_a_finite_slope():
    a = np.array([0, 0, 3, 1e-200, 1e-200, 6e5, 5.01e7, 4.99e7, 1e12, 1e9])
    b = np.array([0, 3, 0, 1e-200, 2, 5.99e5, 4.99e7, 5.01e7, 1e-3, 1e9])
    found = beta_cdf(0.5, a, b)
    assert found[:3].tolist() == [1, 1, 0] and found[8] < 1e-100
    assert (found[3:] >= special.betainc(a[3:], b[3:], 0.5)).all()
    assert np.isfinite(jax.grad(lambda *x: beta_cdf(0.5, *x).sum(), (0, 1))(a, b)).all()


RNG = np.random.default_rng(1)
ALPHA = RNG.uniform(0.05, 3, 7)
POSTERIOR = Dirichlet(np.log(ALPHA))
WEIGHTS = RNG.dirichlet(ALPHA, 40_000)
NOISE = 0.01  # four standard errors of a frequency among those


def rows(classes):
    """The first row's voters are all right, and the second's all wrong."""
    rng = np.random.default_rng(classes)
    y, votes = rng.integers(classes, size=30), rng.integers(classes, size=(30, 7))
    votes = np.where(rng.random(votes.shape) < 0.35, y[:, None], votes)
    votes[0], votes[1] = y[0], (y[1] + 1) % classes
    return votes, y


def drawn_misses(votes, y, margin):
    tallies = np.einsum("dv,rvk->drk", WEIGHTS, np.eye(votes.max() + 1)[votes])
    right = tallies[:, range(len(y)), y].copy()
    tallies[:, range(len(y)), y] = 0
    return np.mean(right <= (0.5 + margin) * (right + tallies.max(axis=2)), axis=0)


@pytest.mark.parametrize("margin", [0, 0.15])
def test_for_two_classes_the_risk_is_that_of_drawn_weights(margin):
    risks = dirichlet_risk(POSTERIOR, *rows(2), margin=margin)
    np.testing.assert_allclose(risks, drawn_misses(*rows(2), margin), atol=NOISE)
    assert risks[:2].tolist() == [0, 1]


@pytest.mark.parametrize("margin", [0, 0.15])
def test_for_more_classes_it_is_an_upper_bound_that_single_rivals_tighten(margin):
    pooled = dirichlet_risk(POSTERIOR, *rows(4), margin=margin)
    singly = dirichlet_risk(POSTERIOR, *rows(4), margin=margin, n_classes=4)
    assert (singly >= drawn_misses(*rows(4), margin) - NOISE).all()
    assert (singly <= pooled + 1e-12).all() and (singly < pooled - 0.05).any()


def test_a_worked_example_of_three_classes():
    risk = partial(dirichlet_risk, Dirichlet.from_concentration([6, 3, 2]), [[0, 1, 2]], [0])
    # For whole shapes, I_½(a, b) is the chance of at least a heads in a + b − 1 tosses.
    assert risk()[0] == pytest.approx(386 / 1024, rel=1e-12)
    assert risk(n_classes=3)[0] == pytest.approx(37 / 256 + 8 / 128, rel=1e-12)


def test_the_gradient_is_that_of_scipy_by_differences():
    votes, y = rows(2)

    def reference(point):
        alpha, is_right = np.exp(point[1:]), votes[2:] == y[2:, None]
        return special.betainc(is_right @ alpha, ~is_right @ alpha, 0.5 + point[0]).sum()

    def total(point):
        return dirichlet_risk(Dirichlet(point[1:]), votes, y, margin=point[0]).sum()

    point = np.r_[0.1, np.log(ALPHA)]
    slopes = [(reference(point + h) - reference(point - h)) / 2e-6 for h in 1e-6 * np.eye(8)]
    np.testing.assert_allclose(jax.jit(jax.grad(total))(point), slopes, rtol=1e-6)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"votes": np.zeros((30, 6))}, "rows × voters"),
        ({"votes": np.full((30, 7), 0.5)}, "votes must be a whole number"),
        ({"y": np.full(30, -1), "n_classes": 3}, "y must be a whole number from 0 to 2"),
        ({"margin": 0.5}, "margin must be"),
        ({"posterior": ALPHA}, "must be a Dirichlet"),
    ],
)
def test_bad_arguments_are_named(change, cause):
    arguments = {"posterior": POSTERIOR, "votes": rows(2)[0], "y": rows(2)[1]}
    with pytest.raises((ValueError, TypeError), match=cause):
        dirichlet_risk(**arguments | change)


def test_a_traced_class_out_of_range_gives_nan():
    votes, y = rows(4)
    assert jnp.isnan(jax.jit(partial(dirichlet_risk, n_classes=3))(POSTERIOR, votes, y)).all()


@pytest.mark.parametrize(("total", "margin", "classes"), [(200, 0.1, 2), (30, 0.2, 5), (9, 0, 2)])
def test_the_margin_bound_is_its_formula(total, margin, classes):
    each = mpmath.mpf(total) / classes
    divisor = mpmath.betainc(each, each, 0, 0.5 + margin, regularized=True)
    expected = exact.kl_inverse(0.1, (5 + mpmath.log(exact.xi(1000) / 0.05)) / 1000) / divisor
    bound = partial(pb.bounds.dirichlet_margin, margin=margin, classes=classes)
    certificate = pb.certify(0.1, 5, 1000, 0.05, bound=bound, statistics={"concentration": total})
    assert expected <= certificate.bound <= expected * (1 + 1e-5)
    assert certificate.verify().status == "verified"


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_divisor_is_rounded_down(dtype):
    rng = np.random.default_rng(0)
    total = (10 ** rng.uniform(-12, 8, 1000)).astype(dtype)
    margin = np.minimum(0.49, rng.uniform(0, 2, 1000) / np.sqrt(total)).astype(dtype) * dtype(0.99)
    found = pb.bounds.dirichlet_margin(dtype(0.1), total, 5, 1000, 0.05, margin=margin)
    each = total.astype(float) / 2
    chance = stats.beta.cdf(0.5 + margin.astype(float), each, each)
    assert found.dtype == dtype and (found >= pb.bounds.seeger(0.1, 5, 1000, 0.05) / chance).all()


@pytest.mark.parametrize("classes", [2, 3])
def test_where_the_mean_vote_errs_a_draw_misses_as_often_as_the_divisor_says(classes):
    """Every way for six equal voters to vote. With two classes, a tie attains the divisor."""
    tallies = np.array(
        [t for t in np.ndindex((7,) * classes) if sum(t) == 6 and t[0] <= max(t[1:])]
    )
    weights = np.random.default_rng(0).gamma(4.0 * tallies, size=(40_000, *tallies.shape))
    misses = np.mean(0.4 * weights[..., 0] <= 0.6 * weights[..., 1:].max(axis=2), axis=0)
    rest = 5, 1000, 0.05
    bound = pb.bounds.dirichlet_margin(0.1, 24, *rest, margin=0.1, classes=classes)
    divisor = pb.bounds.seeger(0.1, *rest) / bound
    assert divisor - NOISE <= misses.min() <= divisor + (NOISE if classes == 2 else 0.15)
