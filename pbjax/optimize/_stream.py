"""The batch and the key of each step of a noisy run, computed from the step's number alone."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pbjax._numerics.arrays import nth_key

_ROUNDS = 12


@dataclasses.dataclass(frozen=True)
class Numbers:
    """Data that are just the row indices 0 to n − 1. If they may `repeat`, a batch may exceed n.

    `source` holds the rows that they stand for and the caller's key, which identify a checkpoint.
    """

    n: int
    repeat: bool
    source: tuple[Any, Any] | None = None


@dataclasses.dataclass(frozen=True)
class Stream:
    """A noisy run's keys, and its batches of `size` from `n` rows. Without batches, `size` is 0.

    Batches are cut from an endless sequence of shuffled passes through the rows, and one may
    straddle two passes. No batch is short, so every row weighs the same.

    A *cursor* is the array (key number, pass, position in the pass, n). Since it holds n, data of
    another length reuse the compiled code.
    """

    key: Array
    n: int = 1
    size: int = 0

    def cursor(self, draw: int, step: int | None = None) -> np.ndarray:
        """The cursor for key number `draw`, and the batch of `step`, which defaults to `draw`."""
        passes, place = divmod((draw if step is None else step) * self.size, self.n)
        return np.array([draw, passes, place, self.n]).astype(np.int32)

    def read(self, cursor: Any) -> tuple[Array | None, Array, Array]:
        """The rows and the key at a cursor, and the cursor of the next step."""
        draw, passes, place, n = cursor
        whole, rest = divmod(self.size, self.n)
        turns = place + rest >= n
        after = jnp.stack([draw + 1, passes + whole + turns, place + rest - turns * n, n])
        return self.rows(passes, place, n) if self.size else None, nth_key(self.key, draw), after

    def rows(self, passes: Array, place: Array, n: Array) -> Array:
        """The row indices of the batch that begins at position `place` of pass number `passes`.

        The shuffle is swap-or-not (Hoang, Morris and Rogaway, 2012), which finds the row at one
        position without finding the others.
        """
        places = place + jnp.arange(self.size, dtype=jnp.int32)
        seed = jax.random.key_data(self.key)[0].astype(jnp.uint32)
        seeds = _mixed(seed + _mixed((passes + lax.div(places, n)).astype(jnp.uint32)))

        def swap_or_not(number: Array, rows: Array) -> Array:
            own = _mixed(seeds + number.astype(jnp.uint32))
            pivot = jnp.minimum(n - 1, (own * np.float32(2**-32) * n).astype(jnp.int32))
            partners = pivot - rows + jnp.where(pivot < rows, n, 0)
            coins = _mixed(own ^ jnp.maximum(rows, partners).astype(jnp.uint32))
            return jnp.where(coins >> 31, partners, rows)

        return lax.fori_loop(0, _ROUNDS, swap_or_not, lax.rem(places, n))

    @property
    def batches_in_whole_passes(self) -> int:
        """The fewest batches that hold all rows equally often, up to max(64, one pass)."""
        return min(self.n // math.gcd(self.n, self.size), max(64, -(-self.n // self.size)))


def _mixed(x: Array) -> Array:
    """A hash of 32 bits, with Wellons's constants."""
    x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
    x = (x ^ x >> 15) * np.uint32(0x846CA68B)
    return x ^ x >> 16
