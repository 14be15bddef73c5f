"""The marginals, the KL and the losses of Gaussian processes, against other code."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from scipy import integrate, stats
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

import pbjax as pb
from pbjax.models.gp import Process, SparsePosterior
from pbjax.models.gp._losses import FACTORS, Loss
from pbjax.models.gp._process import squared_distances, warped

RNG = np.random.default_rng(0)
X, NEW = RNG.normal(size=(2, 12, 2))
Y = 5 + 3 * np.sin(X[:, 0]) + RNG.normal(0, 0.3, 12)
KERNELS = {
    "rbf": kernels.RBF(),
    "matern": kernels.Matern(nu=2.5),
    "linear": kernels.DotProduct(),
    "poly": kernels.DotProduct() ** 3,
}


def anywhere(prior, points, jitter):
    """A posterior that no training would find."""
    mean, log_scale, *lower = np.random.default_rng(1).normal(size=(2 + len(points), len(points)))
    return SparsePosterior(prior, points, mean, log_scale, np.array(lower), jitter)


@pytest.mark.parametrize("kernel", KERNELS)
def test_the_exact_posterior_is_scikit_learns(x64, kernel):
    prior = Process(kernel, length=(1.5, 4), amplitude=3, mean=5, warp=(-0.5, 1))
    posterior = SparsePosterior.at(prior, X, jitter=1e-6).conditioned(X, Y, noise=0.7)
    seen, new = (
        np.column_stack([stats.yeojohnson(Z[:, 0], 0.5) / 1.5, stats.yeojohnson(Z[:, 1], 2) / 4])
        for Z in (X, NEW)
    )
    other = GaussianProcessRegressor(9 * KERNELS[kernel], alpha=0.49, optimizer=None)
    mean, deviation = other.fit(seen, Y - 5).predict(new, return_std=True)
    np.testing.assert_allclose(posterior.marginals(NEW), [mean + 5, deviation], rtol=2e-3)

    gram = other.kernel_(seen) / 0.49
    inverse, targets = np.linalg.inv(gram + np.eye(12)), (Y - 5) / 0.7
    fit = targets @ inverse @ gram @ inverse @ targets
    kl = (-np.linalg.slogdet(inverse)[1] - np.trace(gram @ inverse) + fit) / 2
    assert float(posterior.kl(prior)) == pytest.approx(kl, rel=1e-4)


def test_the_kl_covers_that_of_the_values_at_any_points(x64):
    prior, Z, kernel = Process(amplitude=2, mean=1), X[:4], kernels.RBF()
    posterior = anywhere(prior, Z, 0.1)
    root = np.tril(posterior.lower, -1) + np.diag(np.exp(posterior.log_scale))
    points = np.vstack([Z, NEW[:5]])
    a = np.linalg.solve(np.linalg.cholesky(kernel(Z) + 0.1 * np.eye(4)), kernel(Z, points)).T
    mean, covariance = a @ posterior.mean, kernel(points) + a @ (root @ root.T - np.eye(4)) @ a.T
    expected = [1 + 2 * mean, 2 * np.sqrt(np.diag(covariance))]
    np.testing.assert_allclose(posterior.marginals(points), expected, rtol=1e-12)

    def divergence(mean, covariance, of_prior):
        ratio = np.linalg.solve(of_prior, covariance)
        shift = mean @ np.linalg.solve(of_prior, mean)
        return (np.trace(ratio) + shift - len(mean) - np.linalg.slogdet(ratio)[1]) / 2

    kl = float(posterior.kl(prior))
    assert kl == pytest.approx(divergence(posterior.mean, root @ root.T, np.eye(4)), rel=1e-12)
    assert kl / 2 < divergence(mean, covariance, kernel(points)) < kl
    assert posterior.kl(dataclasses.replace(prior, length=2)) == np.inf


def test_inducing_points_that_nearly_coincide_gain_nothing_from_rounding(x64):
    points = 1e4 + np.append(1e-5 * RNG.normal(size=19), 1)
    posterior = anywhere(Process(), points[:, None], 1e-6)
    root = np.tril(posterior.lower, -1) + np.diag(np.exp(posterior.log_scale))
    mean, deviation = (float(x[0]) for x in posterior.marginals([[1e4 + 0.001]]))
    with mpmath.workdps(40):
        gram = [[mpmath.exp(-((mpmath.mpf(x) - z) ** 2) / 2) for z in points] for x in points]
        cross = [mpmath.exp(-((mpmath.mpf(1e4 + 0.001) - z) ** 2) / 2) for z in points]
        factor = mpmath.cholesky(mpmath.matrix(gram) + 1e-6 * mpmath.eye(20))
        a = mpmath.lu_solve(factor, mpmath.matrix(cross))
        variance = 1 - mpmath.norm(a) ** 2 + mpmath.norm(mpmath.matrix(root).T * a) ** 2
        truth = float(mpmath.fdot(a, posterior.mean)), float(mpmath.sqrt(variance))
    np.testing.assert_allclose([mean, deviation], truth, rtol=0, atol=1e-8 * deviation)


@pytest.mark.parametrize("warp", [-3, -1, -1 + 1e-7, 0, 1, 2.5])
def test_a_warp_is_scipys_transform(x64, warp):
    x = np.array([-300, -2, -1e-9, 0, 1e-6, 0.5, 40])
    np.testing.assert_allclose(warped(x, warp), stats.yeojohnson(x, 1 + warp), rtol=1e-12)


def test_the_gradient_of_the_distances_is_that_of_their_formula(x64):
    def plain(A, B):
        return jnp.sum((A[:, None] - B) ** 2, axis=2)

    found, expected = (
        jax.jit(jax.jacobian(fn, (0, 1)))(X, NEW[:3]) for fn in (squared_distances, plain)
    )
    for own, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(own, other, atol=1e-13)


@pytest.mark.parametrize(
    ("loss", "of_draw"),
    [
        (Loss("band", 2.0), lambda f, y: abs(f - y) > 2),
        (Loss("inverted_gaussian", 2.0), lambda f, y: 1 - np.exp(-(((f - y) / 2) ** 2))),
        (Loss("absolute", 4.0, -1.0), lambda f, y: abs(np.clip(f, -1, 3) - y) / 4),
        (Loss("squared", 4.0, -1.0), lambda f, y: (np.clip(f, -1, 3) - y) ** 2 / 16),
        (Loss("sign"), lambda f, y: y * f <= 0),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_expected_losses_match_quadrature(x64, loss, of_draw):
    cases = np.array([*itertools.product([-7, 0.3, 2.9], [1e-3, 0.8, 4.1, 1e6], [-1, 1])])
    means, deviations, targets = cases.T
    found = jax.jit(loss.expected)(means, deviations, targets)

    def integrand(z, mean, deviation, y):
        return of_draw(mean + deviation * z, y) * np.exp(-z * z / 2) / np.sqrt(2 * np.pi)

    for value, (mean, deviation, y) in zip(found, cases, strict=True):
        kinks = np.array([-1, 3, y, y - 2, y + 2, 0, y - 20, y + 20])
        points = np.clip((kinks - mean) / deviation, -9, 9)
        truth = integrate.quad(integrand, -10, 10, (mean, deviation, y), points=points)[0]
        assert float(value) == pytest.approx(truth, abs=1e-10)


@pytest.mark.parametrize("name", ["band", "inverted_gaussian"])
def test_the_factor_for_the_mean_is_enough_and_no_more(x64, name):
    errors, deviations = np.meshgrid(np.geomspace(1.00001e-3, 1e3, 6001), np.logspace(-8, 4, 241))
    of_mean = errors > 1 if name == "band" else -np.expm1(-(errors**2))
    of_draws = np.asarray(jax.jit(Loss(name, 1.0).expected)(errors, deviations, 0.0))
    assert np.all(of_mean <= FACTORS[name] * of_draws)
    assert np.any(of_mean > 0.999 * FACTORS[name] * of_draws)


@pytest.mark.slow
def test_a_problem_trains_the_inducing_points_in_float32():
    x = np.random.default_rng(0).uniform(-1, 1, size=(300, 1))

    def errors(posterior, rows):
        mean, deviation = posterior.marginals(rows)
        return jax.scipy.special.ndtr(-jnp.sign(rows[:, 0]) * mean / deviation)

    problem = pb.Problem.exact(errors, x, Process())
    start = SparsePosterior.at(Process(), [[2.0], [3.0]])
    trained = problem.train(start, steps=60).params
    certificate = problem.certify(trained)
    assert trained.inducing.min() < 1 and trained.prior == Process()
    assert certificate.bound < 0.25 < problem.certify(start).bound and certificate.verify()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: Process("cosine"), "kernel"),
        (lambda: Process(length=(1, 0)), "length"),
        (lambda: Process(amplitude=-1), "amplitude"),
        (lambda: SparsePosterior.at(Process(length=(1, 2, 3)), X), "3 entries.* 2 columns"),
        (lambda: SparsePosterior.at(Process(), X[0]), "matrix of points"),
        (lambda: SparsePosterior.at(Process(), X, jitter=0), "jitter"),
        (lambda: SparsePosterior.at(Process(), X).marginals(X[:, :1]), "2 columns"),
        (lambda: SparsePosterior.at(Process(), X).conditioned(X, Y[1:], noise=1), "y must"),
        (lambda: SparsePosterior.at(Process(), X).conditioned(X, Y, noise=[1, 1]), "noise must"),
        # One entry that broadcast would move every point, and be charged once.
        (lambda: SparsePosterior(Process(), X, Y[:1], Y, np.eye(12)).kl(Process()), "do not fit"),
    ],
)
def test_bad_input_is_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


@pytest.mark.parametrize("is_compiled", [False, True])
def test_conditioning_bears_a_tiny_noise_in_float32(is_compiled):
    X, Z = np.random.default_rng(0).uniform(-2, 2, (400, 1)), np.linspace(-2, 2, 40)[:, None]

    def fit(noise):
        return SparsePosterior.at(Process(), Z).conditioned(X, np.sin(2 * X[:, 0]), noise=noise)

    posterior = jax.jit(fit)(1e-4) if is_compiled else fit(1e-9)
    np.testing.assert_allclose(posterior.marginals(X)[0], np.sin(2 * X[:, 0]), atol=0.02)


def test_each_row_may_have_its_own_noise_in_a_column():
    noise, gram = np.geomspace(0.2, 2, 12), kernels.RBF(0.4)(X)
    prior = SparsePosterior.at(Process(length=0.4), X, jitter=1e-6)
    means = prior.conditioned(X, Y, noise=noise[:, None]).marginals(X)[0]
    np.testing.assert_allclose(means, gram @ np.linalg.solve(gram + np.diag(noise**2), Y), 1e-3)
