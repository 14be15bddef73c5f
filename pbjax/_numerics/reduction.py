"""Means over more examples than should be in memory at once."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pbjax._numerics.arrays import floats, is_key
from pbjax._numerics.checks import count, is_traced

_LEAST_ROOM, _MOST_PADDED = 2**20, 2**25  # in bytes: the least to pad to, and the most to pad


def mean_loss(loss: Callable[[Any], Array], data: Any, *, batch_size: int = 4096) -> Array:
    """The mean of a loss over all examples, computed a batch at a time.

    Under `sweep` or `vmap`, a plain mean would hold every example's loss for every cell in memory.
    This function holds one batch of losses for each cell, in the gradient too.

    Args:
        loss: A function from a batch of `data` to one loss for each of its examples.
        data: A pytree of arrays whose first dimension runs over the examples.
        batch_size: The most examples in a batch.

    Example:
        >>> print(mean_loss(lambda x: x % 2, jnp.arange(10), batch_size=4))
        0.5
    """
    n = count_rows(data)
    size = min(n, count("batch_size", batch_size))
    whole = n - n % size

    def total(batch: Any) -> Array:
        losses, rows = loss(batch), count_rows(batch)
        if jnp.shape(losses) != (rows,):
            raise ValueError(f"loss gave shape {jnp.shape(losses)} for a batch of {rows} examples")
        return floats(losses)[0].sum()

    data = jax.tree.map(jnp.asarray, data)
    if size == n:
        return total(data) / n
    batches = jax.tree.map(lambda x: x[:whole].reshape(whole // size, size, *x.shape[1:]), data)
    zero = jnp.zeros((), jax.eval_shape(total, jax.tree.map(lambda x: x[0], batches)).dtype)
    rest = total(jax.tree.map(lambda x: x[whole:], data)) if whole < n else zero
    step = jax.checkpoint(total, prevent_cse=False)
    return lax.scan(lambda sum_, batch: (sum_ + step(batch), None), rest, batches)[0] / n


def blocks(rows: int, size: int) -> Iterator[slice]:
    """Consecutive slices of `size` rows that together cover `rows` rows."""
    return (slice(start, start + size) for start in range(0, rows, size))


def capacity(count: int, least: int = 1) -> int:
    """Round `count` up to a power of 2, or to `least` if that is more."""
    return max(least, 1 << (count - 1).bit_length())


def padded(leaf: Any) -> Any:
    """Pad an array with rows of zeros, so that data of a similar length reuse compiled code."""
    if is_traced(leaf) or is_key(leaf) or not 0 < leaf.nbytes <= _MOST_PADDED:
        return leaf
    room = capacity(len(leaf), _LEAST_ROOM * len(leaf) // leaf.nbytes)
    whole = np.zeros((room, *leaf.shape[1:]), leaf.dtype)
    whole[: len(leaf)] = leaf
    return whole


def count_rows(data: Any) -> int:
    """The length of the first axis, which all leaves of `data` must share."""
    lengths = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(data)}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(data)]
        raise ValueError(f"batches need data whose arrays share a first axis, got {shapes}")
    return lengths.pop()[0]
