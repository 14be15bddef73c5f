import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy import integrate, stats

from pbjax.posteriors import Categorical, ElongatedGaussian, Gaussian, Laplace

pytestmark = pytest.mark.usefixtures("x64")


def tree(vector):
    return {"b": vector[0], "w": vector[1:].reshape(2, 2)}


def gaussians(seed):
    """One of each kind, with its dense mean and covariance."""
    rng = np.random.default_rng(seed)
    mean, scales, direction = rng.normal(size=5), rng.uniform(0.5, 2, 5), rng.normal(size=5)
    u, tau = direction / np.linalg.norm(direction), rng.uniform(2, 4)
    stretched = np.eye(5) + (tau**2 - 1) * np.outer(u, u)
    return [
        (Gaussian.isotropic(tree(mean), scale=scales[0]), mean, scales[0] ** 2 * np.eye(5)),
        (Gaussian.diagonal(tree(mean), scale=tree(scales)), mean, np.diag(scales**2)),
        (ElongatedGaussian.along(tree(mean), tree(direction), tau=tau), mean, stretched),
    ]


@pytest.mark.parametrize("i", range(3))
@pytest.mark.parametrize("j", range(3))
def test_gaussian_kl_matches_dense_linear_algebra(i, j):
    (posterior, m1, s1), (prior, m0, s0) = gaussians(0)[i], gaussians(1)[j]
    ratio = np.linalg.solve(s0, s1)
    distance = (m1 - m0) @ np.linalg.solve(s0, m1 - m0)
    expected = (np.trace(ratio) - 5 - np.linalg.slogdet(ratio)[1] + distance) / 2
    assert posterior.kl(prior) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("i", range(3))
def test_gaussian_draws_have_the_right_moments(i):
    posterior, mean, covariance = gaussians(0)[i]
    keys = jax.random.split(jax.random.key(0), 100_000)
    draws = jax.vmap(lambda key: ravel_pytree(posterior.sample(key))[0])(keys)
    np.testing.assert_allclose(draws.mean(0), mean, atol=0.04)
    np.testing.assert_allclose(np.cov(draws.T), covariance, atol=0.1)


@pytest.mark.parametrize(("shift", "scale"), [(0.0, 0.3), (1.5, 0.3), (-0.2, 2.0)])
def test_laplace_kl_matches_quadrature(shift, scale):
    q, p = stats.laplace(shift, scale), stats.laplace(0, 0.7)
    expected, _ = integrate.quad(
        lambda x: q.pdf(x) * (q.logpdf(x) - p.logpdf(x)), -70, 70, points=[0, shift], limit=200
    )
    kl = Laplace.isotropic(shift, scale=scale).kl(Laplace.isotropic(0.0, scale=0.7))
    assert kl == pytest.approx(expected, rel=1e-7)


def test_laplace_draws_follow_their_law():
    draws = Laplace.isotropic(jnp.ones(5000), scale=0.5).sample(jax.random.key(0))
    assert stats.kstest(draws, stats.laplace(1, 0.5).cdf).pvalue > 0.01


@pytest.mark.parametrize(
    "family",
    [
        Gaussian(np.zeros(3)),
        Laplace(np.zeros(3)),
        ElongatedGaussian(np.zeros(3), np.ones(3), 1.0),
        ElongatedGaussian(np.zeros(3), np.zeros(3), 1.0),
        Categorical(np.array([-np.inf, 0.0, 1.0])),
    ],
)
def test_at_the_prior_kl_is_zero_and_flat(family):
    value, gradient = jax.value_and_grad(lambda posterior: posterior.kl(family))(family)
    assert 0 <= value < 1e-14
    np.testing.assert_allclose(ravel_pytree(gradient)[0], 0, atol=1e-14)


def test_kl_near_the_prior_is_not_negative_in_float32():
    log_scale = np.float32(1e-4) * np.ones(1000, np.float32)
    kl = Gaussian(np.zeros(1000, np.float32), log_scale).kl(Gaussian(np.float32(0), np.float32(0)))
    assert kl == pytest.approx(1000 * 1e-8, rel=1e-3)


def test_a_weight_of_zero_leaves_a_finite_kl_and_a_usable_gradient():
    def kl(weights):
        return Categorical.from_weights(weights).kl(Categorical.uniform(3))

    value, gradient = jax.value_and_grad(kl)(jnp.array([0, 0.4, 0.6]))
    assert value == pytest.approx(stats.entropy([0, 0.4, 0.6], [1, 1, 1]), rel=1e-12)
    assert np.isfinite(gradient).all() and gradient[1] < 0 < gradient[2]


def test_categorical_factors_add_and_mass_outside_the_prior_is_infinite():
    q, p = np.random.default_rng(0).dirichlet(np.ones(4), (2, 3))
    kl = Categorical.from_weights(q).kl(Categorical.from_weights(p))
    assert kl == pytest.approx(stats.entropy(q, p, axis=1).sum(), rel=1e-12)
    assert Categorical.uniform(2).kl(Categorical.from_weights([0, 1])) == np.inf
    unlikely = Categorical(np.array([-2000.0, 0.0]))
    assert unlikely.kl(Categorical.from_weights([0, 1])) == np.inf


def test_categorical_draws_follow_the_weights():
    draws = Categorical.from_weights(np.tile([0, 1, 3], (20_000, 1))).sample(jax.random.key(0))
    np.testing.assert_allclose(np.bincount(draws) / 20_000, [0, 0.25, 0.75], atol=0.01)


def test_mismatched_priors_are_refused():
    with pytest.raises(TypeError, match="must be a Gaussian, got Laplace"):
        Gaussian(0.0).kl(Laplace(0.0))
    with pytest.raises(ValueError, match="shapes"):
        Gaussian(jnp.zeros(3)).kl(Gaussian(jnp.zeros(4)))
    with pytest.raises(ValueError, match="match the posterior's mean"):
        Gaussian({"w": 0.0}).kl(Gaussian({"v": 0.0}))
    with pytest.raises(ValueError, match="scale must be positive"):
        Gaussian.isotropic(0.0, scale=0)
    with pytest.raises(ValueError, match="weights"):
        Categorical.from_weights([0, 0])
