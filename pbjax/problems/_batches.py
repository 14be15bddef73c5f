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


def for_gathering(rows: Rows) -> Rows:
    """The rows on the devices, with room after them so that a like number compile nothing."""
    ready = copy.copy(rows)
    ready.data = placed(by_rows(jax.tree.map(padded, rows.data)))
    if rows.groups is not None:
        ready.members = jax.tree.map(padded, rows.members)
    return ready


def filled_up(rows: Rows) -> tuple[Any, np.ndarray]:
    """The data on the devices and each row's weight. A small table gains rows that weigh nothing.

    So tables of about one size share their compiled code, where compiling is most of the work.
    """
    length, leaves = len(rows), jax.tree.leaves(rows.data)
    if not is_traced(leaves) and sum(leaf.size for leaf in leaves) <= _SMALL:
        length = capacity(length)
    length += -length % (shared.size if (shared := mesh()) else 1)
    data = rows.data if length == len(rows) else take(rows, np.arange(length) % len(rows))
    return by_rows(data), np.pad(rows.weights, (0, length - len(rows)))


def map_batches(data: Any, fn: Callable[[Any, Array], Any], size: int) -> Any:
    """What `fn(batch, batch_number)` gives for each row. One batch is in memory at a time."""
    if (length := count_rows(data)) <= size:
        return fn(jax.tree.map(jnp.asarray, data), jnp.array(0))

    def batch(number: Array) -> Any:
        numbers = (number * size + jnp.arange(size)) % length
        return by_rows(jax.tree.map(lambda leaf: _at(leaf, numbers), data))

    # Traced apart, so that its numbers stay outside the loop, where new ones compile nothing.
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
    """Whole numbers that may be traced. Call the result once."""
    return lambda limits: jax.random.randint(key, limits.shape, 0, limits)


def _at(array: Any, numbers: Any) -> Any:
    return jnp.asarray(array)[numbers] if is_traced(numbers) else array[np.asarray(numbers)]
