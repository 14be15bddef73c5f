"""Closed-form KL divergences, written so that few digits cancel and no result is negative.

A correlated Gaussian is a `Normal`: standard noise under a linear map T, then scaled and shifted. T
is a `Shear`, which can give any covariance, or a few `Stretches`, which need no d × d matrix.
Either is invertible for all finite parameters, with a determinant in closed form. Draws, densities
and the KL all come from that one description.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import block_diag, solve_triangular
from jax.typing import ArrayLike

from pbjax._numerics.special import exp_remainder, stirling_rest, unit_vector


def gaussian_kl(shift: Array, log_scale: Array, prior_log_scale: Array) -> Array:
    """KL between univariate Gaussians whose means differ by `shift`, elementwise."""
    spread = exp_remainder(2 * (log_scale - prior_log_scale))
    return (spread + (shift * jnp.exp(-prior_log_scale)) ** 2) / 2


def laplace_kl(shift: Array, log_scale: Array, prior_log_scale: Array) -> Array:
    """KL between univariate Laplace distributions whose centres differ by `shift`, elementwise."""
    log_ratio = log_scale - prior_log_scale
    distance = jnp.where(shift < 0, -shift, shift) * jnp.exp(-log_scale)
    return exp_remainder(log_ratio) + jnp.exp(log_ratio) * exp_remainder(-distance)


@jax.jit
def categorical_kl(logits: ArrayLike, prior_logits: ArrayLike) -> Array:
    """The KL divergence between categorical distributions along the last axis, in nats.

    It is never negative, and is infinite if the posterior has weight where the prior has none.

    Args:
        logits: The posterior's log weights, which need not be normalised. −∞ is a weight of 0.
        prior_logits: The prior's log weights, which are broadcast against `logits`.

    Example:
        >>> print(f"{categorical_kl(jnp.array([0.0, -jnp.inf]), jnp.zeros(2)):.4f}")
        0.6931
    """
    log_q, log_p = (jax.nn.log_softmax(jnp.asarray(x)) for x in (logits, prior_logits))
    absent, forbidden = log_q == -jnp.inf, log_p == -jnp.inf
    both = ~(absent | forbidden)
    q, p = jnp.exp(log_q), jnp.exp(log_p)
    log_ratio = jnp.where(both, log_p, 0) - jnp.where(both, log_q, 0)
    # Adding p − q to each term changes nothing in total, and makes every term non-negative.
    near = q * exp_remainder(jnp.where(log_ratio < 1, log_ratio, 0))
    term = jnp.where(log_ratio < 1, near, p - q - q * log_ratio)
    return jnp.sum(jnp.where(absent, p, jnp.where(forbidden, jnp.inf, term)), axis=-1)


@jax.jit
def dirichlet_kl(log_alpha: Array, log_beta: Array) -> Array:
    """KL(Dir(α)‖Dir(β)) for two vectors of log concentrations.

    The textbook formula subtracts terms of the size α·ln α, and loses its digits. Stirling's
    formula cancels those terms algebraically. What is left is Σβ times the KL from the prior's mean
    to the posterior's, and small remainders.
    """
    log_alpha_total, log_beta_total = jax.nn.logsumexp(log_alpha), jax.nn.logsumexp(log_beta)
    return cancelling_sum(
        jnp.exp(log_beta_total) * categorical_kl(log_beta, log_alpha),
        _gamma_kl(log_alpha, log_beta),
        -_gamma_kl(log_alpha_total, log_beta_total),
    )


def _gamma_kl(log_a: Array, log_b: Array) -> Array:
    """KL between Gamma distributions of the shapes a and b whose means are equal, elementwise."""
    (rest_a, slope_a), (rest_b, _) = stirling_rest(log_a), stirling_rest(log_b)
    log_ratio = log_b - log_a
    return exp_remainder(log_ratio) / 2 + (rest_b - rest_a) - jnp.expm1(log_ratio) * slope_a


def cancelling_sum(*terms: Array) -> Array:
    """Sum all entries of the terms of a KL, some of which are negative, and round up.

    The sum is raised by the rounding error of the part that cancels, so that lost digits cannot
    make a KL too small. It is never negative, and it is infinite if a term overflows.
    """
    total = jnp.stack([term.sum() for term in terms]).sum()
    size = lax.stop_gradient(jnp.stack([abs(term).sum() for term in terms]).sum())
    total += 4 * jnp.finfo(total.dtype).eps * size
    return jnp.where(size == jnp.inf, jnp.inf, jnp.where(total < 0, 0, total))


class Shear(NamedTuple):
    """The unit lower-triangular linear map I + `lower`, applied to a vector or a matrix's rows.

    Attributes:
        lower: A matrix of shape (d, d), which is zero on and above its diagonal.
    """

    lower: Array

    @staticmethod
    def of_root(root: Array) -> "Shear":
        """The map T with root·rootᵀ = DTTᵀD, for a lower-triangular root and D = |its diagonal|."""
        diagonal = jnp.diagonal(root)
        return Shear(jnp.tril(root * jnp.sign(diagonal) / abs(diagonal)[:, None], -1))

    def apply(self, x: Array) -> Array:
        return x + _product(x, self.lower.T)

    def undo(self, x: Array) -> Array:
        return solve_triangular(self.lower, x.T, lower=True, unit_diagonal=True).T

    def transposed(self) -> Array:
        return jnp.eye(len(self.lower), dtype=self.lower.dtype) + self.lower.T

    def log_determinant(self) -> Array:
        return jnp.zeros((), self.lower.dtype)


class Stretches(NamedTuple):
    """The linear map S₁S₂…S_r, where S_k multiplies lengths along one direction by τ_k.

    Attributes:
        directions: Unit vectors, of shape (r, d). They need not be orthogonal.
        log_tau: Of shape (r,).
    """

    directions: Array
    log_tau: Array

    @staticmethod
    def none(like: Array) -> "Stretches":
        """The identity map on vectors like this one."""
        return Stretches(jnp.zeros((0, like.size), like.dtype), jnp.zeros(0, like.dtype))

    @staticmethod
    @jax.jit
    def of_factor(factor: Array, signs: ArrayLike = 1) -> "Stretches":
        """A map T with TTᵀ = I + Σ ±wwᵀ, over the columns w of `factor`. Positive signs come first.

        I ± wwᵀ is the square of a map that scales lengths along w by τ. Applying its inverse to the
        other columns leaves the same problem with one column fewer.
        """
        signs = jnp.broadcast_to(signs, factor.shape[1:]).astype(factor.dtype)

        def step(rows: Array, k: Array) -> tuple[Array, Stretches]:
            direction, log_tau = unit_vector(rows[k]), jnp.log1p(signs[k] * _squares(rows[k])) / 2
            undone = Stretches(direction[None], log_tau[None]).undo(rows)
            return undone, Stretches(direction, log_tau)

        return lax.scan(step, factor.T, jnp.arange(len(signs)))[1]

    @staticmethod
    @jax.jit
    def of_product(u: Array, v: Array) -> "Stretches":
        """A map T with TTᵀ = MMᵀ, where M = I + u·vᵀ for two matrices of shape (d, r).

        With b = v + u·vᵀv/2, that is I + (u + b)(u + b)ᵀ/2 − (u − b)(u − b)ᵀ/2.
        """
        rank, b = u.shape[1], v + _product(u, _product(v.T, v)) / 2
        log_det = jnp.linalg.slogdet(jnp.eye(rank, dtype=u.dtype) + _product(v.T, u))[1]
        # The fewest digits cancel if the columns of u are as long as those of b.
        ratio = lax.stop_gradient(_squares(b.T) / _squares(u.T)) ** 0.25
        ratio = jnp.where(jnp.isfinite(jnp.log(ratio)), ratio, 1)
        u, b = u * ratio / math.sqrt(2), b / ratio / math.sqrt(2)
        signs = jnp.repeat(jnp.array([1, -1]), rank)
        directions, log_tau = Stretches.of_factor(jnp.hstack([u + b, u - b]), signs)
        # A tiny τ has lost its digits, and the determinant gives them back.
        return Stretches(directions, log_tau.at[log_tau.argmin()].add(log_det - log_tau.sum()))

    def carried_directions(self) -> Array:
        """Return rows a_k such that the map is I + Σ (τ_k − 1)·a_k·u_kᵀ, for directions u_k."""
        if len(self.directions) < 2:
            return self.directions
        coupling = _product(self.directions, self.directions.T) * jnp.expm1(self.log_tau)
        return solve_triangular(-coupling, self.directions, lower=True, unit_diagonal=True)

    def apply(self, x: Array) -> Array:
        along = _product(x, self.directions.T)
        return x + _product(along * jnp.expm1(self.log_tau), self.carried_directions())

    def inverse(self) -> "Stretches":
        return Stretches(self.directions[::-1], -self.log_tau[::-1])

    def undo(self, x: Array) -> Array:
        return self.inverse().apply(x)

    def transposed(self) -> Array:
        return self.apply(jnp.eye(self.directions.shape[1], dtype=self.directions.dtype))

    def log_determinant(self) -> Array:
        return self.log_tau.sum()

    def gain(self) -> Array:
        """How much the map or its transpose can magnify a rounding error. It is at least 1."""
        change = jnp.expm1(self.log_tau)
        coupling = abs(_product(self.directions, self.directions.T)) * jnp.maximum(change, 0)
        ones = jnp.ones_like(change)
        forward, backward = (
            solve_triangular(-coupling, ones, lower=lower, unit_diagonal=True)
            for lower in (True, False)
        )
        return 1 + jnp.sum(abs(change) * forward * backward)


class Normal(NamedTuple):
    """The multivariate Gaussian mean + e^log_scale · (correlation·z), for standard normal z."""

    mean: Array
    log_scale: Array
    correlation: Shear | Stretches

    def from_noise(self, noise: Array) -> Array:
        return self.mean + jnp.exp(self.log_scale) * self.correlation.apply(noise)

    def to_noise(self, x: Array) -> Array:
        return self.correlation.undo((x - self.mean) * jnp.exp(-self.log_scale))

    def covariance(self) -> Array:
        root = self.correlation.transposed() * jnp.exp(self.log_scale)
        return _product(root.T, root)

    def sheared(self) -> "Normal":
        """The same distribution, with a `Shear` as its map."""
        if isinstance(self.correlation, Shear):
            return self
        root = self.correlation.transposed().T
        root = triangular_root(root) if _rank(self.correlation) else root
        log_scale = self.log_scale + jnp.log(abs(jnp.diagonal(root)))
        return Normal(self.mean, log_scale, Shear.of_root(root))


def triangular_root(root: Array) -> Array:
    """A lower-triangular L with LLᵀ = root·rootᵀ, found without forming that product."""
    return jnp.linalg.qr(root.mT, mode="r").mT


@jax.jit
def joined(batches: list[Normal]) -> Normal:
    """The joint distribution of independent `Normal`s, given as batches along a first axis."""

    def blocks(stack: Array) -> Array:
        (count, height, width), each = stack.shape, jnp.arange(len(stack))
        spread = jnp.zeros((count, height, count, width), stack.dtype).at[each, :, each].set(stack)
        return spread.reshape(count * height, count * width)

    is_dense = any(isinstance(batch.correlation, Shear) for batch in batches)
    batches = [*map(jax.vmap(Normal.sheared), batches)] if is_dense else batches
    matrix = block_diag(*(blocks(batch.correlation[0]) for batch in batches))
    vectors = [(batch.mean, batch.log_scale, *batch.correlation[1:]) for batch in batches]
    mean, log_scale, *log_tau = (jnp.concatenate(x, axis=None) for x in zip(*vectors, strict=True))
    return Normal(mean, log_scale, Shear(matrix) if is_dense else Stretches(matrix, *log_tau))


@jax.jit
def normal_log_density(normal: Normal, x: Array) -> Array:
    """The log density at the vector `x`."""
    log_volume = normal.log_scale.sum() + normal.correlation.log_determinant()
    return -_squares(normal.to_noise(x)) / 2 - log_volume - x.size * math.log(2 * math.pi) / 2


@jax.jit
def normal_kl(posterior: Normal, prior: Normal) -> Array:
    """KL(posterior‖prior), which is never negative."""
    log_ratio = posterior.log_scale - prior.log_scale
    own, priors = posterior.correlation, prior.correlation
    if isinstance(own, Stretches) and isinstance(priors, Stretches):
        spread = _low_rank_spread(own, priors, log_ratio)
    else:
        spread = _dense_spread(own, priors, log_ratio)
    kl = spread + _squares(prior.to_noise(posterior.mean)) / 2
    return kl + _lost_digits(*lax.stop_gradient((posterior, prior, kl)))


def _lost_digits(posterior: Normal, prior: Normal, kl: Array) -> Array | float:
    """Bound the rounding error in a Gaussian KL where low-rank covariance factors cancel."""
    own, priors = posterior.correlation, prior.correlation
    if _rank(own) + _rank(priors) < 2:
        return 0.0
    own_gain = own.gain() if isinstance(own, Stretches) and _rank(own) else 1
    prior_gain = priors.inverse().gain() if isinstance(priors, Stretches) and _rank(priors) else 1
    shift = (posterior.mean - prior.mean) * jnp.exp(-prior.log_scale)
    ratio = jnp.exp(jnp.max(posterior.log_scale - prior.log_scale))
    # The error in a length, and then in a sum of squared lengths.
    error = jnp.finfo(kl.dtype).eps * (own_gain * prior_gain - 1)
    error *= 2 * (ratio + jnp.sqrt(_squares(shift)))
    return jnp.where(kl == jnp.inf, 0, error * (prior_gain * ratio + jnp.sqrt(2 * kl) + error))


def _rank(correlation: Shear | Stretches) -> int:
    """The number of rank-one factors in a `Stretches` map, or 0 for a `Shear`."""
    return correlation.log_tau.size if isinstance(correlation, Stretches) else 0


def _low_rank_spread(own: Stretches, priors: Stretches, log_ratio: Array) -> Array:
    """The KL at equal means of two Gaussians with `Stretches`, without a d × d matrix.

    With R = diag(e^log_ratio), the map M = T_prior⁻¹·R·T takes the posterior's noise to the
    prior's, and this KL is (‖M‖² − d)/2 − ln det M. M is built from R one stretch at a time:
    stretching by τ along u adds (τ² − 1)·‖B·u‖² to ‖B‖², for any matrix B.
    """
    ratio, undone = jnp.exp(log_ratio), Stretches(priors.directions, -priors.log_tau)
    by_prior = _squares(ratio * undone.carried_directions())
    by_own = _squares(priors.undo(ratio * own.carried_directions()))
    return cancelling_sum(
        exp_remainder(2 * log_ratio) / 2,
        jnp.expm1(2 * undone.log_tau) * by_prior / 2,
        jnp.expm1(2 * own.log_tau) * by_own / 2,
        priors.log_tau,
        -own.log_tau,
    )


def _dense_spread(own: Shear | Stretches, priors: Shear | Stretches, log_ratio: Array) -> Array:
    """The KL of two Gaussians at equal means, computed from dense d × d covariance factors."""
    transposed = priors.undo(own.transposed() * jnp.exp(log_ratio))
    above = _squares(jnp.triu(transposed, 1)).sum() / 2
    if not _rank(own) and not _rank(priors):
        # M is triangular, with e^log_ratio on its diagonal, so nothing cancels.
        return above + exp_remainder(2 * log_ratio).sum() / 2
    return cancelling_sum(
        above,
        _squares(jnp.tril(transposed, -1)) / 2,
        (jnp.diagonal(transposed) ** 2 - 1) / 2,
        -log_ratio,
        priors.log_determinant(),
        -own.log_determinant(),
    )


def _squares(x: Array) -> Array:
    return jnp.sum(x * x, axis=-1)


def _product(x: Array, y: Array) -> Array:
    return jnp.matmul(x, y, precision="highest")  # a GPU's default keeps about three digits
