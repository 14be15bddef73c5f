"""Sums over the observed entries: the one operation whose cost grows with their number.

XLA has no fast sparse product on a CPU, and scatters slowly. So the entries that add to one total
are laid out in runs of equal length. Summing a run is one fused loop, and only runs are scattered.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import sparse

_LENGTH, _MOST_PER_CHUNK, _GRAIN = 8, 4096, 512

# Weights are whole multiples of this, so that one layout serves float32 and float64.
WEIGHT_UNIT = 2.0**-30


class Runs(NamedTuple):
    """Entries in runs, and runs in chunks. Padding points past the last item, or has no weight.

    Attributes:
        targets: The total that each run adds to, of shape (chunks, runs).
        items: For each factor, every entry's item, of shape (chunks, length, runs).
        weights: In that shape, every entry's weight in `WEIGHT_UNIT`, unless all weigh 1.
    """

    targets: Array
    items: tuple[Array, ...]
    weights: Array | None

    @classmethod
    def of(
        cls, targets: np.ndarray, items: Sequence[np.ndarray], weights: np.ndarray | None
    ) -> Self:
        """Lay out entries by the total that they add to, in linear time."""
        n = len(targets)
        shape = (targets.max(initial=0) + 1, n)
        by_target = sparse.csr_array((np.ones(n, bool), (targets, np.arange(n))), shape)
        counts = np.diff(by_target.indptr)
        runs = -(-counts // _LENGTH)
        first_places = (np.cumsum(runs) - runs) * _LENGTH
        places = np.arange(n) + np.repeat(first_places - by_target.indptr[:-1], counts)
        chunks = max(1, -(-runs.sum() // _MOST_PER_CHUNK))
        width = _GRAIN * max(1, -(-runs.sum() // (chunks * _GRAIN)))

        def laid_out(values: np.ndarray, padding: int) -> Array:
            flat = np.full(chunks * width * _LENGTH, padding, np.int32)
            flat[places] = values[by_target.indices]
            return jnp.asarray(flat.reshape(chunks, width, _LENGTH).swapaxes(1, 2))

        owners = np.zeros(chunks * width, np.int32)
        owners[: runs.sum()] = np.repeat(np.arange(len(runs)), runs)
        return cls(
            jnp.asarray(owners.reshape(chunks, width)),
            tuple(laid_out(column, np.iinfo(np.int32).max) for column in items),
            None if weights is None else laid_out(np.round(weights / WEIGHT_UNIT), 0),
        )

    def totals(self, factors: Sequence[Array], size: int) -> Array:
        """For each of `size` totals, the sum over its entries of the outer product of their rows.

        Each factor is a matrix with a row for each item. The products come flattened.
        """
        padded = [jnp.pad(factor, ((0, 1), (0, 0))) for factor in factors]

        def product(chunk: Runs, place: int) -> Array:
            rows, *others = (
                factor.at[items[place]].get(mode="clip", wrap_negative_indices=False)
                for factor, items in zip(padded, chunk.items, strict=True)
            )
            for other in others:
                rows = (rows[:, :, None] * other[:, None, :]).reshape(len(rows), -1)
            if chunk.weights is None:
                return rows
            return rows * (chunk.weights[place, :, None].astype(rows.dtype) * WEIGHT_UNIT)

        def add(totals: Array, chunk: Runs) -> tuple[Array, None]:
            sums = jax.tree.reduce(jnp.add, [product(chunk, place) for place in range(_LENGTH)])
            return totals.at[chunk.targets].add(sums, mode="promise_in_bounds"), None

        width = np.prod([factor.shape[1] for factor in factors])
        return lax.scan(add, jnp.zeros((size, width), factors[0].dtype), self)[0]
