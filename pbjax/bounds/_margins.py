"""Bounds on a convex loss of a vote's margin, which is never below the vote's error."""

import dataclasses

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pbjax._numerics.checks import NON_NEGATIVE, Domain
from pbjax._numerics.rounding import pad
from pbjax._numerics.special import at_most, one_minus_exp
from pbjax.bounds._dependent import SIZE, compressed_root
from pbjax.bounds._statistics import Statistics, statistics

GAMMA = Domain("finite and at least 0.02", lambda x: (x >= 0.02) & (x < jnp.inf))


def exponential_loss(
    risk: ArrayLike, kl: ArrayLike, n: ArrayLike, delta: ArrayLike, *, gamma: ArrayLike = 1.0
) -> Array:
    """A bound on E exp(−M/γ) for a vote's margin M, and so on the error of the vote.

    Args:
        risk: The sample's mean of that loss, which may exceed 1. For two classes and voters h in
            [−1, 1], the margin is M = y·E h(x).
        kl: KL(posterior‖prior).
        n: The number of examples that the voters never saw.
        delta: The probability of failure.
        gamma: γ, chosen without those examples or from a list that is charged.
    """
    s = statistics(risk, kl, n, delta, NON_NEGATIVE, gamma=(gamma, GAMMA))
    rate = 1 / s.options["gamma"]
    return _of_series(s, jnp.exp(rate) * one_minus_exp(rate), rate / one_minus_exp(rate), 0)


def quadratic_loss(
    risk: ArrayLike,
    kl: ArrayLike,
    n: ArrayLike,
    delta: ArrayLike,
    *,
    gamma: ArrayLike = 1.0,
    size: ArrayLike = 0,
) -> Array:
    """A bound on E (1 − M/γ)² for a vote's margin M, and so on the error of the vote.

    Args:
        risk: The sample's mean of that loss, which may exceed 1. For two classes and voters h in
            [−1, 1], the margin is M = y·E h(x).
        kl: KL(posterior‖prior), or 0 for a posterior that is `aligned`.
        n: The number of examples.
        delta: The probability of failure.
        gamma: γ, chosen without those examples or from a list that is charged.
        size: The most examples from which one voter is built, as in `sample_compression`.
    """
    s = statistics(risk, kl, n, delta, NON_NEGATIVE, gamma=(gamma, GAMMA), size=(size, SIZE))
    gamma, size = s.options["gamma"], s.options["size"]
    return _of_series(s, (2 + 1 / gamma) / gamma, (2 * gamma + 2) / (2 * gamma + 1), 2 * size)


def _of_series(s: Statistics, total: Array, degree: Array, size: ArrayLike) -> Array:
    """Bound the mean of a loss 1 + Σ aₖ(−M)ᵏ of the margin M, for two classes.

    That loss is an affine function of the Gibbs risk of a product of k voters, with k drawn in
    proportion to aₖ. The KL of the product is the mean k times the KL of one voter.

    Args:
        total: Σ aₖ.
        degree: The mean k.
        size: The most examples from which one product of voters is built.
    """
    gibbs = at_most(0.5 + (s.risk - 1) / (2 * total), 1)
    product = dataclasses.replace(s, risk=jnp.where(gibbs < 0, 0, gibbs), kl=degree * s.kl)
    gap = compressed_root(product, size) - gibbs + 16 * jnp.finfo(gibbs.dtype).eps
    return s.finish(pad(s.risk + 2 * total * gap, 4), trivial=1 + total)
