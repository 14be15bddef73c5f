"""An aligned posterior with the same majority vote as any given one."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pbjax._numerics.arrays import check_arguments, poison
from pbjax._numerics.checks import FINITE, POSITIVE


def align(weights: ArrayLike, *, prior: ArrayLike | None = None) -> Array:
    """The aligned posterior whose vote is that of these weights, with the largest margins.

    A posterior is aligned if it gives each voter and its negation together what the prior gives
    them. Then `bounds.aligned` and `bounds.aligned_c_bound` hold with no KL. The price is that
    every margin shrinks, by the factor that brings the heaviest voter down to its prior weight.

    Args:
        weights: Each voter's weight, less any weight on its negation. Only their ratios count.
        prior: The prior's weight on each voter and its negation together, fixed without the data.
            By default all are equal.

    Returns:
        Two rows, which total 1: the weights on the voters, and those on their negations.

    Example:
        >>> print(align([0.8, -0.2]))
        [[0.5    0.1875]
         [0.     0.3125]]
    """
    (weights, pairs), valid = check_arguments(
        weights=(weights, FINITE), prior=(1.0 if prior is None else prior, POSITIVE)
    )
    if (
        weights.ndim != 1
        or not weights.size
        or (prior is not None and pairs.shape != weights.shape)
    ):
        raise ValueError(
            "weights and any prior need one number for each voter, got shapes "
            f"{weights.shape} and {pairs.shape}"
        )
    pairs = jnp.broadcast_to(pairs, weights.shape)
    pairs = _over_largest(pairs)
    pairs, leaning = pairs / pairs.sum(), _over_largest(_over_largest(weights) / pairs)
    return poison(pairs * jnp.stack([1 + leaning, 1 - leaning]).clip(0) / 2, valid.all())


def _over_largest(x: Array) -> Array:
    """`x` over its largest size. It takes two steps, as XLA flushes 1/huge to 0."""
    largest = abs(x).max()
    x = x / jnp.sqrt(jnp.where(largest > 0, largest, 1))
    return x / jnp.where(largest > 0, abs(x).max(), 1)
