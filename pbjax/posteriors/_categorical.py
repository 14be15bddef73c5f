"""Distributions over a finite set of hypotheses."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pbjax._numerics.checks import (
    FINITE,
    NON_NEGATIVE,
    Domain,
    checked,
    count,
    floats,
    one_key,
    poison,
    require,
)
from pbjax.divergences._families import categorical_kl

_SOME_MASS = Domain("positive and finite in total", lambda x: (x > 0) & (x < jnp.inf))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Categorical:
    """A distribution over the last axis of `logits`. Leading axes are independent factors.

    Attributes:
        logits: Log weights, up to a constant. −∞ rules an outcome out.

    Example:
        >>> print(f"{Categorical.from_weights([0, 0.4, 0.6]).kl(Categorical.uniform(3)):.4f}")
        0.4256
    """

    logits: ArrayLike

    @classmethod
    def uniform(cls, size: int) -> Self:
        """Equal weights on `size` outcomes."""
        return cls(jnp.zeros(count("size", size)))

    @classmethod
    def from_weights(cls, weights: ArrayLike) -> Self:
        """The distribution proportional to `weights`. A weight of 0 has gradient 0."""
        (weights,), valid = checked(weights=(weights, NON_NEGATIVE))
        require("weights", weights.sum(axis=-1), _SOME_MASS)
        present = weights > 0
        logits = jnp.where(present, jnp.log(jnp.where(present, weights, 1)), -jnp.inf)
        return cls(poison(logits, valid))

    @classmethod
    def gibbs(
        cls, risks: ArrayLike, gamma: ArrayLike, *, base: "Categorical | None" = None
    ) -> Self:
        """The distribution proportional to base·exp(−γ·risk). The base is uniform by default."""
        (risks, gamma), valid = checked(risks=(risks, FINITE), gamma=(gamma, FINITE))
        tilt = poison(-gamma * (risks - risks.min(axis=-1, keepdims=True)), valid)
        return cls(tilt if base is None else tilt + base.logits)

    @property
    def weights(self) -> Array:
        """The probabilities, which sum to 1 along the last axis."""
        return jax.nn.softmax(floats(self.logits)[0])

    def sample(self, key: Array) -> Array:
        """The index of one outcome for each factor."""
        return jax.random.categorical(one_key(key), floats(self.logits)[0])

    def kl(self, prior: "Categorical") -> Array:
        """KL(self‖prior), summed over the factors. It is infinite outside the prior's support."""
        if not isinstance(prior, Categorical):
            raise TypeError(f"the prior must be a Categorical, got {type(prior).__name__}")
        logits, prior_logits = floats(self.logits, prior.logits)
        if prior_logits.shape not in (logits.shape, logits.shape[-1:]):
            raise ValueError(
                f"the prior's logits have shape {prior_logits.shape}, "
                f"but the posterior's have shape {logits.shape}"
            )
        return categorical_kl(logits, prior_logits).sum()
