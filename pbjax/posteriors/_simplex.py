"""Distributions over a finite set of hypotheses, and over the weights of such a set."""

import dataclasses
from typing import Any, Self

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import gammaln, xlogy
from jax.typing import ArrayLike

from pbjax._numerics.arrays import check_arguments, floats, one_key, poison
from pbjax._numerics.checks import FINITE, NON_NEGATIVE, WHOLE, Domain, count, require
from pbjax.divergences._families import categorical_kl, dirichlet_kl
from pbjax.posteriors._coordinates import checked_log
from pbjax.posteriors._mixture import Mixture, mixture_kl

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
        (weights,), valid = check_arguments(weights=(weights, NON_NEGATIVE))
        require("weights", weights.sum(axis=-1), _SOME_MASS)
        present = weights > 0
        logits = jnp.where(present, jnp.log(jnp.where(present, weights, 1)), -jnp.inf)
        return cls(poison(logits, valid))

    @classmethod
    def gibbs(
        cls, risks: ArrayLike, gamma: ArrayLike, *, base: "Categorical | None" = None
    ) -> Self:
        """The distribution proportional to base·exp(−γ·risk). The base is uniform by default."""
        (risks, gamma), valid = check_arguments(risks=(risks, FINITE), gamma=(gamma, FINITE))
        tilt = poison(-gamma * (risks - risks.min(axis=-1, keepdims=True)), valid)
        return cls(tilt if base is None else tilt + base.logits)

    @property
    def weights(self) -> Array:
        """The probabilities, which sum to 1 along the last axis."""
        return jax.nn.softmax(floats(self.logits)[0])

    def sample(self, key: Array) -> Array:
        """Draw the index of one outcome for each independent factor."""
        return jax.random.categorical(one_key(key), floats(self.logits)[0])

    def log_prob(self, value: ArrayLike) -> Array:
        """The log probability of one index for each factor. It is −∞ for an index out of range."""
        logits, value = floats(self.logits)[0], jnp.asarray(value)
        if logits.ndim > 1:
            wanted = "value must hold one index for each factor"
            chex.assert_shape(
                value, logits.shape[:-1], custom_message=wanted, exception_type=ValueError
            )
        is_chosen = value[..., None] == jnp.arange(logits.shape[-1])
        total = jnp.where(is_chosen, jax.nn.log_softmax(logits), 0).sum()
        return jnp.where(is_chosen.any(axis=-1).all(), total, -jnp.inf)

    def kl(self, prior: "Categorical | Mixture") -> Array:
        """KL(self‖prior), summed over the factors. It is infinite outside the prior's support."""
        if isinstance(prior, Mixture):
            return mixture_kl(self, prior)
        if not isinstance(prior, Categorical):
            raise TypeError(f"the prior must be a Categorical, got {type(prior).__name__}")
        return categorical_kl(*_matched("logits", self.logits, prior.logits)).sum()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dirichlet:
    """A distribution over weights that sum to 1, such as those of a vote.

    Attributes:
        log_concentration: ln α, with one entry for each weight along its last axis. Leading axes
            are independent factors.

    Example:
        >>> print(f"{Dirichlet.from_concentration([6, 3, 2]).kl(Dirichlet.uniform(3)):.4f}")
        0.9155
    """

    log_concentration: ArrayLike

    @classmethod
    def uniform(cls, size: int) -> Self:
        """The flat distribution over `size` weights, whose concentrations are all 1."""
        return cls(jnp.zeros(count("size", size)))

    @classmethod
    def from_concentration(cls, concentration: ArrayLike) -> Self:
        """The distribution with these positive concentrations α."""
        return cls(checked_log("concentration", concentration))

    @property
    def concentration(self) -> Array:
        """The concentrations α."""
        return jnp.exp(self._log_alpha())

    @property
    def mean(self) -> Array:
        """The expected weights, α/Σα."""
        return jax.nn.softmax(self._log_alpha())

    def sample(self, key: Array) -> Array:
        """Draw one weight vector per independent factor, differentiably in the concentrations."""
        return _dirichlet_draw(one_key(key), self._log_alpha())

    def log_prob(self, value: ArrayLike) -> Array:
        """The log density of one set of weights for each factor. It is −∞ off the simplex."""
        alpha, weights = floats(self.concentration, value)
        wanted = "value must hold one weight for each concentration"
        shape = alpha.shape if alpha.ndim > 1 else (..., *alpha.shape)
        chex.assert_shape(weights, shape, custom_message=wanted, exception_type=ValueError)
        terms = xlogy(alpha - 1, weights) - gammaln(alpha)
        total = jnp.sum(terms.sum(axis=-1) + gammaln(alpha.sum(axis=-1)))
        is_inside = (weights >= 0).all() & WHOLE.contains(weights.sum(axis=-1)).all()
        return jnp.where(is_inside | jnp.isnan(weights).any(), total, -jnp.inf)

    def kl(self, prior: "Dirichlet | Mixture") -> Array:
        """KL(self‖prior), summed over the factors."""
        if isinstance(prior, Mixture):
            return mixture_kl(self, prior)
        if not isinstance(prior, Dirichlet):
            raise TypeError(f"the prior must be a Dirichlet, got {type(prior).__name__}")
        both = _matched("concentrations", self._log_alpha(), prior._log_alpha())
        return jnp.vectorize(dirichlet_kl, signature="(k),(k)->()")(*both).sum()

    def _log_alpha(self) -> Array:
        (log_alpha,) = floats(self.log_concentration)
        if not log_alpha.ndim:
            raise ValueError("a Dirichlet needs a concentration for each weight, got one number")
        return log_alpha


def _matched(name: str, own: ArrayLike, priors: ArrayLike) -> list[Array]:
    """Return a posterior's and a prior's parameter arrays in one float type, checking shapes.

    The prior must have the posterior's shape, or be one vector that all its distributions share.
    """
    own, priors = floats(own, priors)
    if priors.shape not in (own.shape, own.shape[-1:]):
        raise ValueError(
            f"the prior's {name} have shape {priors.shape}, "
            f"but the posterior's have shape {own.shape}"
        )
    return [own, priors]


@jax.jit
def _dirichlet_draw(key: Array, log_alpha: Array) -> Array:
    """Draw from a Dirichlet as Gamma(α) draws over their sum, computed in logarithms.

    ln Gamma(α) is drawn as ln Gamma(α + 1) − Exp(1)/α. The gradient of `jax.random.dirichlet` is
    biased where a Gamma draw underflows, as many do at a small α.
    """
    gamma_key, exponential_key = jax.random.split(key)
    log_fall = -jax.random.gumbel(exponential_key, log_alpha.shape, log_alpha.dtype) - log_alpha
    # If every Exp(1)/α is huge, the smallest takes all the weight. Shift them, to avoid overflow.
    log_fall -= lax.stop_gradient(jnp.maximum(log_fall.min(axis=-1, keepdims=True) - 40, 0))
    fall = jnp.exp(jnp.minimum(log_fall, 80))
    return jax.nn.softmax(_log_gamma_draw(gamma_key, jnp.exp(log_alpha) + 1) - fall)


@jax.custom_jvp
def _log_gamma_draw(key: Array, shape: Array) -> Array:
    return jax.random.loggamma(key, shape, dtype=shape.dtype)


@_log_gamma_draw.defjvp
def _log_gamma_draw_jvp(primals: tuple[Array, Array], tangents: Any) -> tuple[Array, Array]:
    """Differentiate a draw in its shape parameter. JAX's own rule sums about √shape terms.

    So for a large shape the draw is treated as d·(1 + z/√(9d))³, with d = shape − ⅓ and z normal.
    """
    key, shape = primals
    draw, is_large, d = _log_gamma_draw(key, shape), shape > 1000, shape - 1 / 3
    _, slope = jax.jvp(
        lambda small: jax.random.loggamma(key, small, dtype=small.dtype),
        (jnp.where(is_large, 1, shape),),
        (jnp.ones_like(shape),),
    )
    large_slope = (1 + 1.5 * jnp.expm1((jnp.log(d) - draw) / 3)) / d
    return draw, jnp.where(is_large, large_slope, slope) * tangents[1]
