"""Every family's draws, density and KL describe one distribution, which is the one SciPy knows.

A new family needs an entry in `FAMILIES`. Each is then paired with every other of its space.
"""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy import special, stats

from pbjax import posteriors
from pbjax.posteriors import (
    Adapter,
    Categorical,
    Dirichlet,
    ElongatedGaussian,
    FullGaussian,
    Gaussian,
    Laplace,
    LowRankGaussian,
    Mixture,
    Posterior,
    Product,
)
from pbjax.posteriors._protocol import assumptions_of_trust

pytestmark = pytest.mark.usefixtures("x64")
DRAWS = 20_000


class Example(NamedTuple):
    ours: object
    log_density: object  # by SciPy, of draws that are flattened into rows
    covariance: object = None


def tree(vector):
    return {"b": vector[0], "w": vector[1:].reshape(2, 2)}


def normal(ours, mean, covariance):
    return Example(ours, stats.multivariate_normal(mean, covariance).logpdf, covariance)


def diagonal(rng):
    mean, scale = rng.normal(0, 0.3, 5), rng.uniform(0.7, 1.4, 5)
    return normal(Gaussian.diagonal(tree(mean), scale=tree(scale)), mean, np.diag(scale**2))


def elongated(rng):
    mean, u = rng.normal(0, 0.3, 5), rng.normal(size=5)
    ours = ElongatedGaussian.along(tree(mean), tree(u), tau=2.0)
    return normal(ours, mean, np.eye(5) + 3 * np.outer(u, u) / (u @ u))


def full(rng):
    """From raw fields, with numbers in the part of the matrix that must not be read."""
    mean, log_scale, lower = (
        rng.normal(0, 0.3, 5),
        rng.normal(0, 0.2, 5),
        rng.normal(0, 0.4, (5, 5)),
    )
    root = np.diag(np.exp(log_scale)) @ (np.eye(5) + np.tril(lower, -1))
    return normal(FullGaussian(tree(mean), tree(log_scale), lower), mean, root @ root.T)


def low_rank(rng):
    """Directions that are neither orthogonal nor of length 1, and one that is zero."""
    mean, log_scale = rng.normal(0, 0.3, 5), rng.normal(0, 0.2, 5)
    directions, log_tau = rng.normal(1, 1, (4, 5)), np.array([0.6, -0.5, 0.3, 3.0])
    directions[3] = 0
    root = np.diag(np.exp(log_scale))
    for u, t in zip(directions[:3], log_tau, strict=False):
        root = root @ (np.eye(5) + np.expm1(t) * np.outer(u, u) / (u @ u))
    ours = LowRankGaussian(tree(mean), tree(log_scale), directions, log_tau)
    return normal(ours, mean, root @ root.T)


def laplace(rng):
    mean, scale = rng.normal(0, 0.5, 5), rng.uniform(0.5, 2, 5)
    ours = Laplace.diagonal(tree(mean), scale=tree(scale))
    return Example(ours, lambda x: stats.laplace(mean, scale).logpdf(x).sum(axis=1))


def categorical(rng):
    weights = rng.dirichlet(np.ones(4), 2)
    ours = Categorical(np.log(weights) + 3)
    return Example(ours, lambda x: np.log(weights[[0, 1], x.astype(int)]).sum(axis=1))


def dirichlet(rng):
    alpha = rng.uniform(0.6, 4, (2, 3))
    first, second = map(stats.dirichlet, alpha)
    ours = Dirichlet.from_concentration(alpha)
    return Example(ours, lambda x: first.logpdf(x.T[:3]) + second.logpdf(x.T[3:]))


def product(rng):
    first, second = diagonal(rng), laplace(rng)
    ours = Product({"a": first.ours, "b": second.ours})
    return Example(ours, lambda x: first.log_density(x[:, :5]) + second.log_density(x[:, 5:]))


def adapter(library, rng):
    """A pytree of two distributions, of which one has a batch and shares its scale over it."""
    d = pytest.importorskip(library, exc_type=ImportError)

    def build(p):
        return {"b": d.Normal(p[0], jnp.exp(p[1])), "w": d.Normal(p[2:], jnp.exp(p[1]))}

    params = rng.normal(0, 0.4, 5)
    law = stats.norm(np.delete(params, 1), np.exp(params[1]))
    return Example(Adapter(params, build=build), lambda x: law.logpdf(x).sum(axis=1))


FAMILIES = {
    "diagonal": ("gaussian", diagonal),
    "elongated": ("gaussian", elongated),
    "full": ("gaussian", full),
    "low rank": ("gaussian", low_rank),
    "laplace": ("laplace", laplace),
    "categorical": ("categorical", categorical),
    "dirichlet": ("dirichlet", dirichlet),
    "product": ("product", product),
    "distrax": ("distrax", functools.partial(adapter, "distrax")),
    "numpyro": ("numpyro", functools.partial(adapter, "numpyro.distributions")),
}
PAIRS = [
    (a, b) for a, b in itertools.product(FAMILIES, repeat=2) if FAMILIES[a][0] == FAMILIES[b][0]
]


@functools.cache
def example(name, seed=0):
    return FAMILIES[name][1](np.random.default_rng([seed, len(name)]))


def draw(distribution):
    """Flattened draws, and the distribution's own log density at each."""

    def one(key):
        value = distribution.sample(key)
        return ravel_pytree(value)[0], distribution.log_prob(value)

    return jax.tree.map(
        np.asarray, jax.jit(jax.vmap(one))(jax.random.split(jax.random.key(0), DRAWS))
    )


@functools.cache
def draws_of(name):
    return draw(example(name).ours)


@jax.jit
def compiled_kl(posterior, prior):
    return posterior.kl(prior)


def mean_and_error(values):
    return values.mean(), 4 * values.std() / np.sqrt(len(values))


def test_every_exported_family_is_here():
    exported = {getattr(posteriors, name) for name in posteriors.__all__}
    own = {type(example(name).ours) for name in FAMILIES if name not in ("distrax", "numpyro")}
    tools = {posteriors.RandomCoordinates, posteriors.as_gaussian, posteriors.is_learnable}
    tools.add(posteriors.cosine_waves)
    assert exported == own | {Adapter, Mixture, Posterior} | tools
    assert all(
        assumptions_of_trust(family.ours, family.ours) == ()
        for family in map(example, [*FAMILIES][:-2])
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_the_density_is_scipys(name):
    rows, own = draws_of(name)
    assert isinstance(example(name).ours, Posterior)
    np.testing.assert_allclose(own, example(name).log_density(rows), rtol=1e-10, atol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "prior_name"), PAIRS)
def test_the_kl_is_the_mean_log_ratio_of_its_own_draws(name, prior_name):
    posterior, prior, (rows, own) = example(name), example(prior_name, 1), draws_of(name)
    estimate, error = mean_and_error(own - prior.log_density(rows))
    kl = compiled_kl(posterior.ours, prior.ours)
    assert error < estimate / 10 and kl == pytest.approx(estimate, abs=error)
    if posterior.covariance is not None:
        shift = ravel_pytree(posterior.ours.mean)[0] - ravel_pytree(prior.ours.mean)[0]
        ratio = np.linalg.solve(prior.covariance, posterior.covariance)
        distance = shift @ np.linalg.solve(prior.covariance, shift)
        exact = (np.trace(ratio) - 5 - np.linalg.slogdet(ratio)[1] + distance) / 2
        assert kl == pytest.approx(float(exact), rel=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_a_mixture_costs_the_soft_minimum_which_is_above_the_true_kl(name):
    posterior, (rows, own) = example(name).ours, draws_of(name)
    priors, log_weights = [example(name, 1), example(name, 2)], np.log([[0.25], [0.75]])
    mixture = Mixture([prior.ours for prior in priors], [1, 3])
    densities = np.array([prior.log_density(rows) for prior in priors])
    true, error = mean_and_error(own - special.logsumexp(densities + log_weights, axis=0))
    kls = np.array([[compiled_kl(posterior, prior.ours)] for prior in priors])
    bound = compiled_kl(posterior, mixture)
    assert bound == pytest.approx(-special.logsumexp(log_weights - kls), rel=1e-12)
    assert true - error < bound < (kls - log_weights).min()


def test_a_mixture_draws_from_its_density():
    first, second, third = example("diagonal"), example("full"), example("diagonal", 1)
    rows, own = draw(Mixture([Mixture([first.ours, second.ours]), third.ours], [1, 4]))
    parts = np.log([[0.1], [0.1], [0.8]]) + [
        each.log_density(rows) for each in (first, second, third)
    ]
    np.testing.assert_allclose(own, special.logsumexp(parts, axis=0), rtol=1e-10)
    # The chance that a draw came from each component averages to its weight.
    np.testing.assert_allclose(np.exp(parts - own).mean(axis=1), [0.1, 0.1, 0.8], atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_the_kl_and_the_density_have_the_right_slopes_under_jit_and_vmap(name):
    prior, (start, rebuild) = example(name, 1).ours, ravel_pytree(example(name).ours)
    value = jax.tree.map(np.asarray, jax.jit(prior.sample)(jax.random.key(0)))

    def figure(fields):
        return rebuild(fields).kl(prior) + np.pi * rebuild(fields).log_prob(value)

    # A zero direction is left alone: any other stretches by τ, so the KL jumps there.
    step = 1e-6 * np.random.default_rng(0).normal(size=len(start)) * (start != 0)
    points = np.asarray(start) + np.outer([-1, 0, 1], step)
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(figure)))(points)
    assert np.isfinite(slopes).all()
    assert slopes[1] @ step == pytest.approx(float(values[2] - values[0]) / 2, rel=1e-6)
