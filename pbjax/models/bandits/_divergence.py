"""What a table of action probabilities costs, as a posterior over deterministic policies."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from pbjax._numerics.rounding import pad
from pbjax.divergences._clustering import clustering_kl

LISTED = "The states and the actions were listed before any round was seen."


@jax.jit
def uniform_kl(policy: Array) -> Array:
    """The KL from equal weights on all deterministic policies, rounded up."""
    n_states, n_actions = policy.shape[-2:]
    terms = policy * jnp.log(jnp.where(policy > 0, policy * n_actions, 1))
    rounding = 8 * n_states * n_actions * float(jnp.finfo(policy.dtype).eps)
    return pad(terms.sum(axis=(-2, -1)) + rounding, 64 + n_states)


@jax.jit
def policy_kl(policy: Array) -> Array:
    """A bound on the KL from an even mixture of that prior and the one that favours few actions.

    The second charges the mutual information between state and action. The mixture costs at most
    ln 2 more than the cheaper of the two.
    """
    return pad(math.log(2) - jnp.logaddexp(-clustering_kl(policy), -uniform_kl(policy)), 64)
