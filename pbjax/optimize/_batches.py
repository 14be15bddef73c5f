"""Minibatches of one size, cut from an endless stream of shuffled passes through the data.

A batch may straddle two passes. None is short, and so every example weighs the same.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax


class Stream(NamedTuple):
    """The rows of this pass and the next, and how far they have been read."""

    order: Array
    position: Array
    passes: Array


@dataclasses.dataclass(frozen=True)
class Batches:
    """Batches of `size` from `n` rows, where `size` is at most `n`."""

    n: int
    size: int
    key: Array

    def start(self) -> Stream:
        zero = jnp.zeros((), jnp.int32)
        return Stream(jnp.concatenate([self._shuffle(0), self._shuffle(1)]), zero, zero + 2)

    def next(self, stream: Stream) -> tuple[Array, Stream]:
        """The rows of the next batch, and the stream after it."""
        rows = lax.dynamic_slice_in_dim(stream.order, stream.position, self.size)
        stream = stream._replace(position=stream.position + self.size)
        return rows, lax.cond(stream.position >= self.n, self._refill, lambda s: s, stream)

    def at(self, step: int) -> Array:
        """The rows of one step's batch, without reading the stream up to it."""
        passes, position = divmod(step * self.size, self.n)
        order = jnp.concatenate([self._shuffle(passes), self._shuffle(passes + 1)])
        return order[position : position + self.size]

    def _refill(self, stream: Stream) -> Stream:
        order = jnp.concatenate([stream.order[self.n :], self._shuffle(stream.passes)])
        return Stream(order, stream.position - self.n, stream.passes + 1)

    def _shuffle(self, number: Array | int) -> Array:
        return jax.random.permutation(jax.random.fold_in(self.key, number), self.n)
