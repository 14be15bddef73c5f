"""Full and low-rank Gaussians: their constructors, their rounding, and how they train."""

import dataclasses

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

from pbjax import minimize
from pbjax.posteriors import FullGaussian, Gaussian, LowRankGaussian

RNG = np.random.default_rng(0)
MEAN, SCALE, FACTOR = RNG.normal(size=4), RNG.uniform(0.5, 2, 4), RNG.normal(size=(4, 3))
FACTOR[:, 1] = 0
COVARIANCE = np.diag(SCALE**2) + FACTOR @ FACTOR.T
STARTS = {
    "full": FullGaussian.from_gaussian,
    "low rank": lambda gaussian: LowRankGaussian.from_gaussian(gaussian, rank=2),
}


def test_constructors_give_the_covariance_that_they_name(x64):
    low_rank = LowRankGaussian.from_factor(MEAN, FACTOR, scale=SCALE)
    full = FullGaussian.from_covariance(MEAN, COVARIANCE)
    for found in (full, FullGaussian.from_gaussian(low_rank)):
        np.testing.assert_allclose(found.covariance, COVARIANCE, atol=1e-13)
    assert 0 <= low_rank.kl(full) < 1e-13 and 0 <= full.kl(low_rank) < 1e-13
    assert np.any(low_rank.directions, axis=1).all()  # the zero column can still train


@pytest.mark.parametrize("family", STARTS)
def test_a_start_is_at_its_prior_and_keeps_its_digits_near_it_in_float32(family):
    prior = Gaussian.isotropic({"w": jnp.ones((10, 10)), "mask": np.arange(3)}, scale=0.1)
    start = STARTS[family](prior)
    assert start.kl(prior) == prior.kl(start) == 0
    if family == "full":
        near, exact = dataclasses.replace(start, lower=start.lower + 1e-5), 4950e-10 / 2
    else:
        near = dataclasses.replace(start, directions=np.eye(2, 100), log_tau=jnp.full(2, 1e-3))
        exact = np.expm1(2e-3) - 2e-3
    assert near.kl(prior) == pytest.approx(exact, rel=0.01)


def exact_kl(posterior, prior):
    def root(gaussian):
        matrix = mpmath.diag([mpmath.exp(s) for s in gaussian.log_scale])
        for u, t in zip(map(mpmath.matrix, gaussian.directions), gaussian.log_tau, strict=True):
            matrix *= mpmath.eye(3) + mpmath.expm1(t) * u * u.T / (u.T * u)[0]
        return matrix

    with mpmath.workdps(120):
        ratio = root(prior) ** -1 * root(posterior)
        return float((mpmath.mnorm(ratio, "f") ** 2 - 3) / 2 - mpmath.log(mpmath.det(ratio)))


def test_stretches_that_cancel_cannot_make_the_kl_small(x64):
    rng, axis = np.random.default_rng(0), np.eye(3)[[0, 0]]

    def gaussian(directions, log_tau, log_scale=(0, 0, 0)):
        return LowRankGaussian(np.zeros(3), *map(np.float64, (log_scale, directions, log_tau)))

    unit, kl = gaussian(axis, [0, 0]), jax.jit(LowRankGaussian.kl)
    for size in (0.1, 3, 10, 20, 40):
        directions = rng.normal(size=(2, 3))
        for posterior, prior in [
            (gaussian(axis, [-size, 0], [size + 1, 0, 0]), unit),
            (gaussian(directions[[0, 0]], [size + 1, -size]), unit),
            (gaussian(directions[[0, 0]], [-size, size + 1]), unit),
            (unit, gaussian(directions[[0, 0]], [-size - 1, size])),
            (unit, gaussian(directions[[0, 0]], [size, -size - 1])),
            (gaussian(directions, [size, size + 1]), gaussian(directions, [size, size])),
            (gaussian(directions, [-size, 1 - size]), gaussian(directions, [-size, -size])),
        ]:
            found, exact = kl(posterior, prior), exact_kl(posterior, prior)
            assert found >= exact * (1 - 1e-9)
            assert size > 3 or found == pytest.approx(exact, rel=1e-9)


def test_low_rank_forms_no_square_matrix():
    def use(factor, key):
        posterior = LowRankGaussian.from_factor(jnp.zeros(1001), factor)
        prior = LowRankGaussian.from_gaussian(Gaussian(jnp.zeros(1001)), rank=2)
        return (
            posterior.kl(prior)
            + Gaussian(prior.mean).kl(posterior)
            + prior.log_prob(posterior.sample(key))
        )

    program = str(jax.make_jaxpr(jax.grad(use))(jnp.ones((1001, 3)), jax.random.key(0)))
    assert "[3,1001]" in program and "1001,1001" not in program


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [None, optax.adam(optax.cosine_decay_schedule(0.05, 1000))])
@pytest.mark.parametrize("family", STARTS)
def test_from_the_prior_a_training_finds_the_bayesian_posterior(family, optimizer):
    """The loss ½‖Bw‖² has the posterior covariance (I + BᵀB)⁻¹, which is I less a rank of 2."""
    rows = np.random.default_rng(0).normal(size=(2, 12)).astype(np.float32)
    prior = Gaussian(jnp.zeros(12))

    def objective(posterior):
        covariance = (posterior if family == "full" else dense(posterior)).covariance
        spread = jnp.trace(rows @ covariance @ rows.T) + jnp.sum((rows @ posterior.mean) ** 2)
        return spread / 2 + posterior.kl(prior)

    dense = FullGaussian.from_gaussian
    best = np.linalg.slogdet(np.eye(12) + rows.T @ rows)[1] / 2
    assert np.log1p((rows**2).sum(axis=0)).sum() / 2 > best + 2  # the best diagonal one
    assert minimize(objective, STARTS[family](prior), optimizer).value == pytest.approx(best, 0.01)


def test_draws_are_differentiable_in_every_field():
    start = LowRankGaussian.from_factor(MEAN, FACTOR[:, ::2], scale=SCALE)
    slope = jax.jit(jax.grad(lambda q: jnp.sum(q.sample(jax.random.key(0)) ** 2)))(start)
    assert np.isfinite(ravel_pytree(slope)[0]).all() and ravel_pytree(slope)[0].all()


def test_bad_arguments_are_named():
    for covariance in (-COVARIANCE, np.triu(COVARIANCE), np.ones((4, 4))):
        with pytest.raises(ValueError, match="symmetric and positive definite"):
            FullGaussian.from_covariance(MEAN, covariance)
    traced = jax.jit(lambda c: FullGaussian.from_covariance(MEAN, c).kl(Gaussian(0.0)))
    assert np.isnan(traced(np.triu(COVARIANCE)))
    for message, call in {
        "covariance must fit the 4": lambda: FullGaussian.from_covariance(MEAN, np.eye(3)),
        "lower must fit the 4": lambda: Gaussian(MEAN).kl(FullGaussian(0.0, 0.0, np.eye(3))),
        "factor must fit the 4": lambda: LowRankGaussian.from_factor(MEAN, FACTOR.T),
        "factor must be finite": lambda: LowRankGaussian.from_factor(MEAN, FACTOR + np.inf),
        "one number for each": lambda: LowRankGaussian(MEAN, 0.0, FACTOR.T, 1.0).kl(Gaussian(0.0)),
        "rank must be": lambda: LowRankGaussian.from_gaussian(Gaussian(MEAN), rank=0),
        "but the value has": lambda: Gaussian(MEAN).log_prob(np.zeros(3)),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
