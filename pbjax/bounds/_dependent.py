"""Bounds for loss terms that are not independent."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from scipy import fft, special

from pbjax._numerics.arrays import poison
from pbjax._numerics.checks import AT_LEAST_ONE, KL, UNIT, Domain, is_traced, require
from pbjax._numerics.rounding import pad
from pbjax._numerics.special import at_most
from pbjax.bounds._pac_bayes_kl import log_moment, radius
from pbjax.bounds._statistics import Statistics, statistics
from pbjax.divergences._binary import comparator_inverse, unchecked_kl, upper_root

_LARGEST_EXACT = 1 << 22

SIZE = Domain("a whole number, at least 0", lambda x: (x >= 0) & (x % 1 == 0))
_ORDER = Domain("a whole number, at least 1", lambda x: (x >= 1) & (x % 1 == 0))


def chromatic(
    risk: ArrayLike, kl: ArrayLike, n: ArrayLike, delta: ArrayLike, *, chi: ArrayLike = 1.0
) -> Array:
    """The chromatic bound of Ralaivola et al.: `seeger` with n/χ in place of n.

    Args:
        risk: The Gibbs predictor's mean over n loss terms, each with the same expectation.
        kl: KL(posterior‖prior).
        n: The number of terms.
        delta: The probability of failure.
        chi: At least the fractional chromatic number of a graph on the terms, in which any that
            share no edge are jointly independent. For all pairs of a positive and a negative
            example it is the size of the larger class.
    """
    s = statistics(risk, kl, n, delta, chi=(chi, AT_LEAST_ONE))
    independent = s.n / s.options["chi"]
    require("n/chi", independent, AT_LEAST_ONE)
    # The proof applies Jensen's inequality to 2√n. The bound on ξ(n) is concave too, so it serves.
    bound = upper_root(s.risk, s.cost(log_moment(independent, "xi")) / independent)
    return poison(s.finish(bound, trivial=1), independent >= 1)


def u_statistic(
    risk: ArrayLike, kl: ArrayLike, n: ArrayLike, delta: ArrayLike, *, order: ArrayLike = 2
) -> Array:
    """A bound for a loss of several examples at once, as in ranking: `seeger` at ⌊n/order⌋.

    Args:
        risk: The Gibbs predictor's mean loss over all ordered tuples of distinct examples.
        kl: KL(posterior‖prior).
        n: The number of examples, and not of tuples.
        delta: The probability of failure.
        order: The number of examples in a tuple. With fewer examples in all, the bound is 1.

    Example:
        >>> print(f"{u_statistic(0.1, 5.0, 1000, 0.05, order=3):.4f}")
        0.1948
    """
    s = statistics(risk, kl, n, delta, order=(order, _ORDER))
    tuples = lax.stop_gradient(s.n // s.options["order"])
    bound = upper_root(s.risk, radius(dataclasses.replace(s, n=jnp.maximum(tuples, 1)), "xi"))
    return s.finish(jnp.where(tuples < 1, 1, bound), trivial=1)


def beta_mixing(
    risk: ArrayLike, kl: ArrayLike, n: ArrayLike, delta: ArrayLike, *, beta: ArrayLike
) -> Array:
    """A bound for a stationary β-mixing series: `seeger` with δ − 2(n − 1)·beta in place of δ.

    The result is 1 if that leaves no δ.

    Args:
        risk: The Gibbs risk on the whole series, which is cut into 2n blocks of one length.
        kl: KL(posterior‖prior).
        n: The number of *pairs* of blocks.
        delta: The probability of failure.
        beta: At least the series' β-mixing coefficient at a block's length. It must be known
            beforehand: the series itself cannot show it.

    Example:
        >>> print(f"{beta_mixing(0.1, 5.0, 50, 0.05, beta=1e-4):.4f}")
        0.3863
    """
    s = statistics(risk, kl, n, delta, beta=(beta, UNIT))
    left = s.delta - pad(2 * (s.n - 1) * s.options["beta"], 4)
    is_left = left > 1e-4 * s.delta  # a smaller remainder would be mostly rounding error
    level = jnp.where(is_left, left, s.delta)
    bound = upper_root(s.risk, radius(dataclasses.replace(s, delta=level), "xi"))
    return s.finish(jnp.where(is_left, bound, 1), trivial=1)


def meta_learning(
    risk: ArrayLike,
    task_kl: ArrayLike,
    kl: ArrayLike,
    n: ArrayLike,
    delta: ArrayLike,
    *,
    rows: ArrayLike,
) -> Array:
    """A bound on the risk on a new task, after a drawn prior is adapted to that task's rows.

    A hyper-posterior draws a prior, and a fixed rule turns that prior and one task's rows into a
    posterior. `seeger` is applied twice, with δ/2 each: to all n·rows examples at a KL of
    kl + n·task_kl, and then to the n tasks at a KL of kl.

    Args:
        risk: The adapted posteriors' mean loss on their own rows, over tasks and drawn priors.
        task_kl: Their KL from the drawn prior, averaged in the same way.
        kl: KL(hyper-posterior‖hyper-prior).
        n: The number of independent tasks.
        delta: The probability of failure.
        rows: The number of independent examples in each task, a new one included.

    Example:
        >>> print(f"{meta_learning(0.1, 2.0, 5.0, 100, 0.05, rows=50):.4f}")
        0.4350
    """
    s = statistics(risk, kl, n, delta, task_kl=(task_kl, KL), rows=(rows, AT_LEAST_ONE)).shared(2)
    both_levels = at_most(pad(s.kl + s.n * s.options["task_kl"], 4), 1e30)
    examples = dataclasses.replace(s, kl=both_levels, n=s.n * s.options["rows"])
    on_tasks_seen = upper_root(s.risk, radius(examples, "xi"))
    return s.finish(upper_root(on_tasks_seen, radius(s, "xi")), trivial=1)


def sample_compression(
    risk: ArrayLike, kl: ArrayLike, n: ArrayLike, delta: ArrayLike, *, size: ArrayLike = 1
) -> Array:
    """The PAC-Bayes-kl bound for hypotheses that are built from a few of the training examples.

    A fixed rule builds each hypothesis from those examples and side information (the "message").

    Args:
        risk: The empirical Gibbs risk on all n examples, including those used to build hypotheses.
        kl: KL(posterior‖prior), both over the positions of those examples and the message.
        n: The number of examples.
        delta: The probability of failure.
        size: The most examples behind one hypothesis, chosen beforehand. The number of support
            vectors that an SVM turned out to have is no such number.
    """
    s = statistics(risk, kl, n, delta, size=(size, SIZE))
    return s.finish(compressed_root(s, s.options["size"]), trivial=1)


@jax.jit
def compressed_root(s: Statistics, size: ArrayLike) -> Array:
    """The PAC-Bayes-kl bound for hypotheses that are built from `size` of the n examples.

    The risk on all n examples is converted to an upper bound on the risk on the other n − size.
    """
    fresh = jnp.where(s.n - size >= 1, s.n - size, 1)
    outside = pad(s.risk * (s.n / fresh), 4)
    bound = upper_root(at_most(outside, 1), s.cost(log_moment(fresh, "xi")) / fresh)
    return jnp.where(s.n - size >= 1, bound, 1)


def transductive(
    risk: ArrayLike, kl: ArrayLike, n: ArrayLike, delta: ArrayLike, *, unlabelled: ArrayLike
) -> Array:
    """The bound of Bégin et al. on the Gibbs risk over the unlabelled rest of a fixed pool.

    Nothing is assumed about where the pool came from, and the prior may use all of its inputs. The
    loss must be 0 or 1.

    Args:
        risk: The Gibbs risk on the labelled examples.
        kl: KL(posterior‖prior).
        n: The number of labelled examples, which were picked from the pool uniformly at random.
        delta: The probability of failure.
        unlabelled: The number of examples left in the pool.
    """
    s = statistics(risk, kl, n, delta, unlabelled=(unlabelled, AT_LEAST_ONE))
    if is_traced((n, unlabelled)):
        return _transductive(s, _log_moment(s.n, s.options["unlabelled"]))
    # A callback needs JAX's CPU backend, which JAX_PLATFORMS=cuda leaves out.
    counts = np.stack(np.broadcast_arrays(np.asarray(n), np.asarray(unlabelled)), axis=-1)
    return _transductive(s, _on_host(np.round(counts)).astype(s.n.dtype))


@jax.jit
def _transductive(s: Statistics, log_moment: ArrayLike) -> Array:
    u = s.options["unlabelled"]

    def comparator(labelled: Array, rest: Array) -> Array:
        pooled = jnp.minimum(labelled + u / (s.n + u) * (rest - labelled), 1)
        return s.n * unchecked_kl(labelled, pooled) + u * unchecked_kl(rest, pooled)

    # Invalid traced values become NaN in `finish`.
    q, cost = jnp.where(s.valid, s.risk, 0), jnp.where(s.valid, s.cost(log_moment), 0)
    return s.finish(comparator_inverse(comparator, q, cost), trivial=1)


@jax.jit
def _log_moment(n: Array, u: Array) -> Array:
    """Compute the transductive bound's log moment term by a host callback, with gradient 0."""
    counts = lax.stop_gradient(jnp.round(jnp.stack(jnp.broadcast_arrays(n, u), axis=-1)))
    result = jax.ShapeDtypeStruct(counts.shape[:-1], jnp.float32)
    # The callback's thread may lack float64. float32 holds the result and counts to 2²⁴ exactly.
    narrow = counts.astype(jnp.float32)
    return jax.pure_callback(_on_host, result, narrow, vmap_method="broadcast_all").astype(n.dtype)


def _on_host(counts: ArrayLike) -> np.ndarray:
    pairs = np.asarray(counts, float).reshape(-1, 2)
    logs = [log_transductive_moment(*pair) if np.all(pair >= 1) else 0 for pair in pairs]
    return np.reshape(np.array(logs, np.float32), np.shape(counts)[:-1])


@functools.lru_cache(maxsize=256)
def log_transductive_moment(n: float, u: float) -> float:
    """The log factor that replaces ln ξ(n) in `transductive`, for n labelled and u unlabelled.

    It is ln max_K Σₖ α(k, n)·α(K − k, u)/α(K, n + u), rounded up to a multiple of 2⁻¹⁶. α(k, n) is
    the chance of k heads in n tosses of a coin with bias k/n. If n + u is too large to sum over, Σₖ
    α(k, n) ≤ 2√n, α ≤ 1 and α(K, N) ≥ 1/√(2N) give a looser value.
    """
    if n + u > _LARGEST_EXACT:
        return float(np.ceil(math.log(8 * min(n, u) * (n + u)) / 2 + 0.01))
    size, length = int(n + u) + 1, fft.next_fast_len(int(n + u) + 1, real=True)
    sums = fft.irfft(fft.rfft(_alpha(n), length) * fft.rfft(_alpha(u), length), length)[:size]
    return math.ceil((math.log(np.max(sums / _alpha(n + u))) + 1e-6) * 2**16) / 2**16


def _alpha(n: float) -> np.ndarray:
    k = np.arange(n + 1)
    remainder = special.gammaln(k + 1) - special.xlogy(k, k) + k
    return np.exp(remainder[-1] - remainder - remainder[::-1])
