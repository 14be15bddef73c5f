"""Batches of a problem's rows. An *example* is a group, or else a row."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pbjax._numerics.checks import is_traced
from pbjax._rows import Rows

# For an array of limits, an independent whole number from 0 up to each.
Integers = Callable[[Any], Any]


def take(rows: Rows, numbers: Any) -> Any:
    """The data of these rows. Unless the numbers are traced, it stays on the host."""
    return jax.tree.map(lambda leaf: _at(leaf, numbers), rows.data)


def one_of_each(rows: Rows, examples: Any, integers: Integers) -> Any:
    """For each of these examples, the number of one of its rows, picked at random."""
    if rows.groups is None:
        return examples
    order, starts, sizes = rows.members
    return _at(order, _at(starts, examples) + integers(_at(sizes, examples)))


def others(rows: Rows, examples: Any, integers: Integers) -> Any:
    """For each of these examples another, picked at random. An only example gets itself."""
    return (examples + 1 + integers(np.full(examples.shape, max(1, rows.n - 1)))) % rows.n


def map_batches(rows: Rows, fn: Callable[[Any, Array], Any], size: int) -> Any:
    """What `fn(batch, batch_number)` gives for each row. One batch is in memory at a time."""
    if len(rows) <= size:
        return fn(jax.tree.map(jnp.asarray, rows.data), jnp.array(0))

    @functools.partial(jax.checkpoint, prevent_cse=False)  # and in the gradient too
    def one(number: Array) -> Any:
        return fn(take(rows, (number * size + jnp.arange(size)) % len(rows)), number)

    results = lax.map(one, jnp.arange(-(-len(rows) // size)))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: len(rows)], results)


def require_pairs_of_blocks(rows: Rows) -> None:
    """Raise unless the groups cut a series into stretches of one length."""
    stretches = np.arange(len(rows)) // (len(rows) // rows.n)
    if rows.groups is None or not np.array_equal(rows.groups, stretches):
        raise ValueError(
            "this bound counts pairs of neighbouring blocks, all of one length: pass "
            "groups=np.arange(steps) // (2 * length), and leave out any steps beyond the last "
            "whole pair"
        )


def integers_from(key: Array) -> Integers:
    """Whole numbers that may be traced. Call the result once."""
    return lambda limits: jax.random.randint(key, limits.shape, 0, limits)


def _at(array: Any, numbers: Any) -> Any:
    return jnp.asarray(array)[numbers] if is_traced(numbers) else array[np.asarray(numbers)]
