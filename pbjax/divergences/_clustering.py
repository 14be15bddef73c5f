"""The divergence of a soft clustering from the combinatorial prior.

The prior gives a hard clustering of n items into k clusters the weight e^{−n·H}/S_k(n), where H is
the entropy of its cluster proportions and S_k(n) is the Shtarkov sum. A posterior assigns each item
independently. Its KL is n·E[H] + ln S_k(n) − Σ H(assignment), and since H is concave that is at
most n·I + ln S_k(n), with I the mutual information between a uniformly drawn item and its cluster.
"""

import functools
import math
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pbjax._numerics.arrays import check_arguments, poison
from pbjax._numerics.checks import UNIT, Domain, count, is_traced, require
from pbjax._numerics.rounding import pad

_ONE = Domain("1", lambda total: abs(total - 1) < 1e-3)


@functools.lru_cache(maxsize=256)
def log_shtarkov(k: int, n: int) -> float:
    """ln S_k(n), rounded up: the log of the summed maximum likelihoods of all n-letter words.

    S_k(n) bounds E exp(n·KL(p̂‖p)) for the frequencies p̂ of n draws from any p on k symbols. It
    is 1 for k = 1, and the factor ξ(n) of the PAC-Bayes-kl bound for k = 2.

    Example:
        >>> print(f"{math.exp(log_shtarkov(3, 10)):.4f}")
        14.6602
    """
    # S_{j+2} = S_{j+1} + (n/j)·S_j, written for the ratios of neighbours, which cannot overflow.
    ratios = [_binary_shtarkov(n)]
    for j in range(1, k - 1):
        ratios.append(1 + n / (j * ratios[-1]))
    total = math.fsum(map(math.log, ratios[: k - 1]))
    return total + 8 * sys.float_info.epsilon * (total + k - 1)


def _binary_shtarkov(n: int) -> float:
    """An upper bound on S_2(n) = 1 + Σ_j Π_{i≤j} (1 − i/n). A geometric series bounds its tail."""
    if n > 10**8:  # where Ramanujan's upper bound is exact to rounding
        return (math.sqrt(math.pi * n / 2) * math.exp(1 / (12 * n)) + 2 / 3) * (1 + 1e-14)
    last = min(n - 1, 9 * math.isqrt(n) + 9)
    terms = np.cumprod((n - np.arange(last + 1.0)) / n)
    tail = terms[-1] * (n - last - 1) / (last + 1)
    return float(1 + terms.sum() + tail) * (1 + 4 * (last + 1) * sys.float_info.epsilon)


def mutual_information(assignments: ArrayLike) -> Array:
    """The information, in nats, that a uniformly drawn item gives about its cluster.

    It is never negative. Gradients are finite where a probability is 0.

    Args:
        assignments: Probabilities of shape (..., items, clusters). Each row sums to 1.

    Example:
        >>> print(f"{mutual_information(np.eye(2)):.4f}")
        0.6931
    """
    probabilities, valid = _checked_rows(assignments)
    return poison(_mean_row_kl(probabilities), valid)


def clustering_kl(assignments: ArrayLike, *, items: int | None = None) -> Array:
    """An upper bound on the KL of a soft clustering of n items from the combinatorial prior.

    It is n·I + ln S_k(n), where I is `mutual_information` and S_k(n) is the Shtarkov sum for k
    clusters. The items and k must be declared before the data are seen, so items without data have
    rows too.

    Args:
        assignments: Probabilities of shape (..., items, clusters). Each row sums to 1.
        items: The declared n, if it exceeds the number of rows. Every other item is then assigned
            by the mean row, which adds no information.

    Example:
        >>> print(f"{clustering_kl(np.full((943, 13), 1 / 13, np.float32)):.1f}")
        32.3
    """
    probabilities, valid = _checked_rows(assignments)
    n, k = probabilities.shape[-2:]
    if (items := n if items is None else count("items", items)) < n:
        raise ValueError(f"assignments has {n:,} rows, which is more than items = {items:,}")
    # Each item's term is the difference of two logarithms, so its error is partly absolute.
    slack = 8 * (k > 1) * float(jnp.finfo(probabilities.dtype).eps)
    information = _mean_row_kl(probabilities) + slack
    return poison(pad(n * information + log_shtarkov(k, items), 64 + math.sqrt(n * k)), valid)


def _checked_rows(assignments: ArrayLike) -> tuple[Array, Array]:
    """Check cluster probabilities. Return them normalised, and whether each matrix is valid."""
    (rows,), inside = check_arguments(assignments=(assignments, UNIT))
    if rows.ndim < 2 or 0 in rows.shape[-2:]:
        raise ValueError(f"assignments must have shape (..., items, clusters), got {rows.shape}")
    if not is_traced(assignments):
        require("the sum of each row of assignments", np.sum(assignments, axis=-1), _ONE)
    totals = rows.sum(axis=-1, keepdims=True)
    return rows / totals, jnp.all(inside & _ONE.contains(totals), axis=(-2, -1))


@jax.jit
def _mean_row_kl(rows: Array) -> Array:
    """Return the mutual information of item and cluster: the mean of KL(row‖mean of the rows).

    Each row holds one item's cluster probabilities. No summed term is negative. The true mean row
    minimises this quantity, so rounding error in that mean can only raise the result.
    """
    mean = rows.mean(axis=-2, keepdims=True)
    present = (rows > 0) & (mean > 0)
    ratio = jnp.where(present, rows, 1) / jnp.where(present, mean, 1)
    terms = rows * jnp.log(ratio) + (mean - rows)
    return jnp.where(terms < 0, 0, terms).sum(axis=-1).mean(axis=-1)
