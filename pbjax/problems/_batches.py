"""Batches of a problem's rows. An *example* is a group, or else a row."""

import copy
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pbjax._jaxpr.programs import Program
from pbjax._numerics.checks import is_traced
from pbjax._numerics.reduction import capacity, count_rows, padded
from pbjax._numerics.sharing import by_rows, mesh, placed
from pbjax._rows import Rows

# For an array of limits, an independent whole number from 0 up to each.
Integers = Callable[[Any], Any]

_SMALL = 2**18  # numbers


def take(data: Any, numbers: Any) -> Any:
    """The rows of `data` at these positions. Unless those are traced, they stay on the host."""
    return jax.tree.map(lambda leaf: _at(leaf, numbers), data)


def one_of_each(rows: Rows, examples: Any, integers: Integers) -> Any:
    """For each of these examples, the number of one of its rows, picked at random."""
    if rows.groups is None:
        return examples
    order, starts, sizes = rows.members
    return _at(order, _at(starts, examples) + integers(_at(sizes, examples)))


def others(rows: Rows, examples: Any, integers: Integers) -> Any:
    """For each of these examples a different one, picked at random, or itself if n is 1."""
    return (examples + 1 + integers(np.full(examples.shape, max(1, rows.n - 1)))) % rows.n


def for_gathering(rows: Rows) -> Rows:
    """The rows on the devices, padded so that a similar number of rows needs no new compilation."""
    ready = copy.copy(rows)
    if not is_traced(rows.data):
        ready.data = placed(by_rows(jax.tree.map(padded, rows.data)))
    if rows.groups is not None:
        ready.members = jax.tree.map(padded, rows.members)
    return ready


def filled_up(data: Any, shares: np.ndarray) -> tuple[Any, np.ndarray]:
    """The data on the devices, and each row's share of the mean. Added rows have no share.

    A small table is padded to a power of 2, so that tables of about one size share their compiled
    code. For them, compiling is most of the work.
    """
    length, leaves = len(shares), jax.tree.leaves(data)
    if not is_traced(leaves) and sum(leaf.size for leaf in leaves) <= _SMALL:
        length = capacity(length)
    length += -length % (shared.size if (shared := mesh()) else 1)
    if length > len(shares):
        data = take(data, np.arange(length) % len(shares))
    return by_rows(data), np.pad(shares, (0, length - len(shares)))


def map_batches(data: Any, fn: Callable[[Any, Array], Any], size: int) -> Any:
    """What `fn(batch, batch_number)` gives for each row. One batch is in memory at a time."""
    if (length := count_rows(data)) <= size:
        return fn(jax.tree.map(jnp.asarray, data), jnp.array(0))

    def batch(number: Array) -> Any:
        numbers = (number * size + jnp.arange(size)) % length
        return by_rows(take(data, numbers))

    # Traced apart, so that its constants stay outside the loop, and new ones compile nothing.
    program = Program.of(lambda number: fn(batch(number), number), 0)
    one = jax.checkpoint(lambda number: program(number), prevent_cse=False)  # in the gradient too
    results = lax.map(one, jnp.arange(-(-length // size)))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:length], results)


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
    """A source of random whole numbers that works under a trace. Call it only once."""
    return lambda limits: jax.random.randint(key, limits.shape, 0, limits)


def _at(array: Any, numbers: Any) -> Any:
    return jnp.asarray(array)[numbers] if is_traced(numbers) else array[np.asarray(numbers)]
