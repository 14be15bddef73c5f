"""A bound whose prior depends on the distribution of the data, and so is never computed."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pbjax._numerics.checks import NON_NEGATIVE
from pbjax._numerics.rounding import pad
from pbjax.bounds._pac_bayes_kl import log_moment, seeger
from pbjax.bounds._statistics import statistics


def lever(risk: ArrayLike, gamma: ArrayLike, n: ArrayLike, delta: ArrayLike) -> Array:
    """The localised bound of Lever, Laviolette and Shawe-Taylor, for a Gibbs posterior only.

    The posterior must be exactly proportional to base·exp(−γ·empirical risk), as from
    `Categorical.gibbs`. The prior is proportional to base·exp(−γ·true risk), and is never computed.
    Their KL is below γ√(2Λ/n) + γ²/2n for Λ = ln(ξ(n)/δ), however many hypotheses there are.

    Args:
        risk: The posterior's empirical Gibbs risk, in [0, 1].
        gamma: γ ≥ 0, chosen without the data or from a list that is charged.
        n: The number of examples that the base distribution never saw.
        delta: The probability of failure.

    Example:
        >>> print(f"{lever(0.1, 100, 1000, 0.05):.4f}")
        0.1767
    """
    return seeger(risk, lever_kl(gamma, n, delta), n, delta)


def lever_kl(gamma: ArrayLike, n: ArrayLike, delta: ArrayLike) -> Array:
    """`lever`'s bound on the KL, γ√(2Λ/n) + γ²/2n with Λ = ln(ξ(n)/δ). It costs no further δ."""
    s = statistics(0, 0, n, delta, gamma=(gamma, NON_NEGATIVE))
    gamma = s.options["gamma"]
    step = jnp.where(gamma < 1e18, gamma, 1e18) / jnp.sqrt(2 * s.n)
    kl = pad(step * (2 * jnp.sqrt(s.cost(log_moment(s.n, "xi"))) + step))
    return s.finish(jnp.where(gamma < 1e18, kl, jnp.inf))
