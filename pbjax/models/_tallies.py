"""Sparse sums and spectral initialisation, shared by co-clustering and grid densities.

An item's *tallies* are its expected numbers of entries, by label and by the other axes' clusters.
A cell's *masses* are its expected numbers of entries, by label.

XLA has no fast sparse product on a CPU, and scatters slowly. So the entries that add to one total
are laid out in runs of equal length. Summing a run is one fused loop, and only runs are scattered.
"""

import dataclasses
import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import sparse
from scipy.cluster.vq import kmeans2
from sklearn.cluster import kmeans_plusplus

from pbjax._numerics.checks import array_without_mask, count
from pbjax._numerics.precision import on_accelerator

_LENGTH, _GRAIN = 8, 512
_CPU_CHUNK, _ACCELERATOR_CHUNK = 4096, 2**17  # the most runs that are summed at once
_MOST_CELLS, _BLOCK = 2**24, 2**21  # numbers in a model's cells, and in a temporary array
LEAST_PROBABILITY = 1e-17  # so that logits stay finite, and an empty cluster can fill again

# Weights are whole multiples of this, so that one layout serves float32 and float64.
WEIGHT_UNIT = 2.0**-30


class Runs(NamedTuple):
    """A table's entries, laid out for a fast segment sum: padded into runs of equal length.

    Each run adds to one segment, and runs are summed a chunk at a time. Padding adds nothing.

    Attributes:
        targets: The segment that each run adds to, of shape (chunks, runs).
        items: For each other axis, every entry's index along it, of shape (chunks, length, runs).
        weights: In that shape, every entry's weight in `WEIGHT_UNIT`, unless all weigh 1.
    """

    targets: Array
    items: tuple[Array, ...]
    weights: Array | None

    @classmethod
    def of(
        cls, targets: np.ndarray, items: Sequence[np.ndarray], weights: np.ndarray | None
    ) -> Self:
        """Sort entries by their segment in `targets` and cut them into rows of equal length."""
        n = len(targets)
        shape = (targets.max(initial=0) + 1, n)
        by_target = sparse.csr_array((np.ones(n, bool), (targets, np.arange(n))), shape)
        counts = np.diff(by_target.indptr)
        runs = -(-counts // _LENGTH)
        first_places = (np.cumsum(runs) - runs) * _LENGTH
        places = np.arange(n) + np.repeat(first_places - by_target.indptr[:-1], counts)
        chunks = max(1, -(-runs.sum() // (_ACCELERATOR_CHUNK if on_accelerator() else _CPU_CHUNK)))
        width = _GRAIN * max(1, -(-runs.sum() // (chunks * _GRAIN)))

        def in_runs(values: np.ndarray, padding: int) -> Array:
            flat = np.full(chunks * width * _LENGTH, padding, np.int32)
            flat[places] = values[by_target.indices]
            return jnp.asarray(flat.reshape(chunks, width, _LENGTH).swapaxes(1, 2))

        owners = np.zeros(chunks * width, np.int32)
        owners[: runs.sum()] = np.repeat(np.arange(len(runs)), runs)
        return cls(
            jnp.asarray(owners.reshape(chunks, width)),
            tuple(in_runs(column, np.iinfo(np.int32).max) for column in items),
            None if weights is None else in_runs(np.round(weights / WEIGHT_UNIT), 0),
        )

    def totals(self, factors: Sequence[Array], size: int) -> Array:
        """Sum into `size` segments, over entries, the outer product of the vectors of their items.

        `factors` holds an items × features matrix for each of `self.items`. Products are flattened.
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
            if on_accelerator():
                return _add_in_order(totals, chunk.targets, sums), None
            return totals.at[chunk.targets].add(sums, mode="promise_in_bounds"), None

        width = np.prod([factor.shape[1] for factor in factors])
        return lax.scan(add, jnp.zeros((size, width), factors[0].dtype), self)[0]


def _add_in_order(totals: Array, targets: Array, sums: Array) -> Array:
    """Scatter-add `sums` into `totals` at `targets` in a fixed order, even on a GPU."""
    is_first = jnp.append(True, targets[1:] != targets[:-1])

    def joined(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        return left[0] | right[0], jnp.where(right[0], right[1], left[1] + right[1])

    running = lax.associative_scan(joined, (is_first[:, None], sums))[1]
    last_only = jnp.where(jnp.roll(is_first, -1), targets, len(totals))
    return totals.at[last_only].add(running, mode="drop")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class EntryLayout:
    """A table's observed entries, indexed along each axis for fast sums over clusters.

    The methods take cluster probabilities. A graph has one matrix of them for both axes, and its
    self-loops are kept apart.
    """

    axes: tuple[Runs, ...]
    loops: Runs | None
    # Between any two labels. As Python numbers, they serve float32 and float64 alike.
    label_losses: tuple[tuple[float, ...], ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls, pairs: np.ndarray, places: np.ndarray, label_losses: np.ndarray, is_graph: bool
    ) -> Self:
        """Build the layout of the table entries at the coordinates `pairs`.

        `places` are their ratings as indices into the labels. A fractional index is split between
        the two neighbouring labels, which keeps its mean.
        """
        labels, weights = places.astype(np.int32), None
        if len(between := np.flatnonzero(places != labels)):
            upper = places - labels
            pairs, labels = np.vstack([pairs, pairs[between]]), np.r_[labels, labels[between] + 1]
            weights = np.r_[1 - upper, upper[between]]

        def runs(axis: int, rows: np.ndarray | slice) -> Runs:
            own, *others = (pairs[rows, a] for a in (axis, *np.delete(range(pairs.shape[1]), axis)))
            targets = own.astype(np.int64) * len(label_losses) + labels[rows]
            return Runs.of(targets, others, None if weights is None else weights[rows])

        loops = pairs[:, 0] == pairs[:, 1]
        axes = tuple(runs(a, ~loops if is_graph else slice(None)) for a in range(pairs.shape[1]))
        losses = tuple(map(tuple, label_losses.tolist()))
        return cls(axes, runs(0, loops) if is_graph else None, losses)

    def tallies(self, axis: int, assignments: Sequence[Array]) -> Array:
        """Each item's expected number of entries, by label and by the other axes' clusters."""
        others = list(assignments) * (1 if self.loops is None else 2)
        n = len(others.pop(axis))
        return self.axes[axis].totals(others, n * len(self.label_losses)).reshape(n, -1)

    def loop_counts(self, nodes: Array) -> Array:
        """Each node's number of self-loops with each label."""
        assert self.loops is not None
        size = len(nodes) * len(self.label_losses)
        return self.loops.totals([jnp.ones_like(nodes[:, :1])], size).reshape(len(nodes), -1)

    def loop_masses(self, assignments: Sequence[Array]) -> Array | float:
        """Each cell's expected self-loop count by label. A loop's ends share a cluster."""
        if self.loops is None:
            return 0.0
        loops = assignments[0].T @ self.loop_counts(assignments[0])
        return jnp.eye(len(loops), dtype=loops.dtype)[:, :, None] * loops

    def masses_along(self, axis: int, tallies: Array, assignments: Sequence[Array]) -> Array:
        """The expected number of entries with each label in each co-cluster, without self-loops.

        It reuses the result of `self.tallies` for `axis`, and is linear in that axis's assignments.
        """
        sides = list(assignments) * (1 if self.loops is None else 2)
        rows = sides.pop(axis)
        sums = (tallies.T @ rows).reshape(-1, *(side.shape[1] for side in [*sides, rows]))
        return jnp.moveaxis(sums, (0, -1), (-1, axis))

    def losses(self, by_label: Array, power: int = 1) -> Array:
        """The total loss^`power` of predicting each label, given the counts of the true labels."""
        return by_label @ jnp.asarray(np.power(self.label_losses, power), by_label.dtype)


def cluster_costs(axis: int, tallies: Array, cell_losses: Array) -> Array:
    """The summed loss of each item's entries, were it put in each cluster."""
    by_cluster = jnp.moveaxis(cell_losses, (-1, axis), (0, -1))
    return tallies @ by_cluster.reshape(-1, by_cluster.shape[-1])


@jax.custom_jvp
def masses(layout: EntryLayout, assignments: Sequence[Array]) -> Array:
    """Each cell's expected number of entries with each label."""
    along = layout.masses_along(0, layout.tallies(0, assignments), assignments)
    return along + layout.loop_masses(assignments)


@masses.defjvp
def _masses_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    """Differentiate `masses` by the product rule. Autodiff would scatter every entry."""
    (layout, assignments), moves = primals, tangents[1]
    tallies = [layout.tallies(axis, assignments) for axis in range(len(layout.axes))]
    value = layout.masses_along(0, tallies[0], assignments) + layout.loop_masses(assignments)
    changes = (layout.masses_along(axis, own, moves) for axis, own in enumerate(tallies))
    return value, sum(changes, layout.loop_masses(moves))


def floored_softmax(logits: Array) -> Array:
    """The softmax of `logits`, plus a tiny constant so that no probability is 0."""
    return jax.nn.softmax(logits) + LEAST_PROBABILITY


def expected_cells(
    assignments: Sequence[np.ndarray], cells: np.ndarray, pairs: np.ndarray
) -> np.ndarray:
    """For each entry, the mean over its items' clusters of the vector that their cell holds."""
    found = np.empty((len(pairs), cells.shape[-1]))
    # Entries that share their first item share most of the work.
    order, size = np.argsort(pairs[:, 0]), max(1, _BLOCK // cells[0].size)
    for rows in np.array_split(order, range(size, len(order), size)):
        items, repeats = np.unique(pairs[rows, 0], return_inverse=True)
        part = np.tensordot(assignments[0][items], cells, 1)[repeats]
        for axis, side in enumerate(assignments[1:], 1):
            part = side[pairs[rows, axis], None, :] @ part.reshape(len(rows), side.shape[1], -1)
        found[rows] = part[:, 0]
    return found


def spectral_embedding(
    pairs: np.ndarray, values: Any, shape: Sequence[int], axis: int, k: int, rng: Any
) -> np.ndarray:
    """Embed one axis's items by the top singular vectors of their co-occurrence matrix."""
    counts = [np.bincount(items) for items in pairs.T]
    # Damping the busiest items keeps them from having singular vectors of their own.
    damping = [(c + c.mean())[items] ** -0.5 for c, items in zip(counts, pairs.T, strict=True)]

    def table(other: int) -> sparse.csr_array:
        entries = values * damping[axis] * damping[other], (pairs[:, axis], pairs[:, other])
        return sparse.csr_array(entries, (shape[axis], shape[other]))

    matrix = sparse.hstack([table(a) for a in range(len(shape)) if a != axis], format="csr")
    basis = rng.normal(size=(shape[axis], min(12, k)))
    for _ in range(6):  # steps of the power method
        basis = np.linalg.qr(matrix @ (matrix.T @ basis))[0]
    return matrix @ (matrix.T @ basis)


def k_means(points: np.ndarray, k: int, rng: np.random.Generator) -> np.ndarray:
    """Each point's cluster index, after a few k-means iterations from k-means++ seeds."""
    seeds = kmeans_plusplus(points, min(k, len(points)), random_state=int(rng.integers(2**31)))[0]
    with warnings.catch_warnings(action="ignore"):  # a cluster may be empty
        return kmeans2(points, seeds, iter=8, minit="matrix")[1]


def checked_sizes(name: str, given: Any, axes: int | None = None) -> tuple[int, ...]:
    """The argument `name` as a tuple. Raises unless it has a positive integer for each axis."""
    if np.ndim(given) != 1 or len(given) < 2 or len(given) != (axes or len(given)):
        needed = axes or "2 or more"
        raise ValueError(f"{name} needs a number for each of {needed} axes, got {given}")
    return tuple(count(name, size) for size in given)


def checked_clusters(n_clusters: Sequence[int], axes: int, labels: int = 1) -> tuple[int, ...]:
    """The number of clusters along each axis. Raises if they make too many cells."""
    clusters = checked_sizes("n_clusters", n_clusters, axes)
    if math.prod(clusters) * labels > _MOST_CELLS:
        raise ValueError(f"n_clusters {clusters} makes too many cells, of at most {_MOST_CELLS:,}")
    return clusters


def checked_pairs(pairs: Any, shape: tuple[int, ...]) -> np.ndarray:
    """The entries' positions as integers. Raises unless they lie in a table of this shape."""
    pairs = array_without_mask("pairs", pairs)
    if pairs.ndim != 2 or pairs.shape[1] != len(shape) or not len(pairs):
        raise ValueError(f"pairs must have shape (entries, {len(shape)}), got {pairs.shape}")
    if pairs.dtype.kind not in "iu":
        raise TypeError(f"pairs must be whole numbers, got {pairs.dtype}")
    if (outside := ((pairs < 0) | (pairs >= shape)).any(axis=1)).any():
        first = outside.argmax()
        raise ValueError(f"pairs[{first}] is {pairs[first].tolist()}, outside the shape {shape}")
    return pairs.astype(np.int32)
