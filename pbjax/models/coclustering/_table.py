"""The observed entries as compiled code sees them: through their tallies by item and by cell."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax.models.coclustering._scale import Scale
from pbjax.models.coclustering._sparse import Runs


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Table:
    """The entries, laid out once for each axis. A graph's self-loops are kept apart.

    The methods take probabilities. A graph has one matrix of assignments, for both axes.
    """

    axes: tuple[Runs, ...]
    loops: Runs | None
    scale: Scale = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, pairs: np.ndarray, values: np.ndarray, scale: Scale, is_graph: bool) -> Self:
        """A value between two labels counts as a part of each, which keeps its mean."""
        places = np.interp(values, scale.knots, np.arange(len(scale.labels)))
        labels, weights = places.astype(np.int32), None
        if len(between := np.flatnonzero(places != labels)):
            upper = places - labels
            pairs, labels = np.vstack([pairs, pairs[between]]), np.r_[labels, labels[between] + 1]
            weights = np.r_[1 - upper, upper[between]]

        def runs(axis: int, rows: np.ndarray | slice) -> Runs:
            own, *others = (pairs[rows, a] for a in (axis, *np.delete(range(pairs.shape[1]), axis)))
            targets = own.astype(np.int64) * len(scale.labels) + labels[rows]
            return Runs.of(targets, others, None if weights is None else weights[rows])

        if not is_graph:
            return cls(
                tuple(runs(axis, slice(None)) for axis in range(pairs.shape[1])), None, scale
            )
        loops = pairs[:, 0] == pairs[:, 1]
        return cls((runs(0, ~loops), runs(1, ~loops)), runs(0, loops), scale)

    def tallies(self, axis: int, assignments: Sequence[Array]) -> Array:
        """Each item's expected number of entries, by label and by the other axes' clusters."""
        others = list(assignments) * (1 if self.loops is None else 2)
        n = len(others.pop(axis))
        return self.axes[axis].totals(others, n * len(self.scale.labels)).reshape(n, -1)

    def loop_counts(self, nodes: Array) -> Array:
        """Each node's number of self-loops with each label."""
        assert self.loops is not None
        size = len(nodes) * len(self.scale.labels)
        return self.loops.totals([jnp.ones_like(nodes[:, :1])], size).reshape(len(nodes), -1)

    def loop_masses(self, assignments: Sequence[Array]) -> Array | float:
        """What self-loops add to `masses`. Both their ends are in the one cluster drawn."""
        if self.loops is None:
            return 0.0
        loops = assignments[0].T @ self.loop_counts(assignments[0])
        return jnp.eye(len(loops), dtype=loops.dtype)[:, :, None] * loops

    def masses_along(self, axis: int, tallies: Array, assignments: Sequence[Array]) -> Array:
        """`masses` without self-loops, from the tallies of one axis. It is linear in that axis."""
        sides = list(assignments) * (1 if self.loops is None else 2)
        return by_cell(axis, tallies, sides.pop(axis), [side.shape[1] for side in sides])

    def losses(self, by_label: Array, power: int = 1) -> Array:
        """From weights on the labels, their summed loss against each label, to a power."""
        return by_label @ jnp.asarray(self.scale.matrix**power, by_label.dtype)


def costs(axis: int, tallies: Array, cell_losses: Array) -> Array:
    """The summed loss of each item's entries, were it put in each cluster."""
    by_cluster = jnp.moveaxis(cell_losses, (-1, axis), (0, -1))
    return tallies @ by_cluster.reshape(-1, by_cluster.shape[-1])


def by_cell(axis: int, tallies: Array, rows: Array, other_clusters: Sequence[int]) -> Array:
    """An axis's tallies, summed into its clusters: an array of cells, with the labels last."""
    sums = (tallies.T @ rows).reshape(-1, *other_clusters, rows.shape[1])
    return jnp.moveaxis(sums, (0, -1), (-1, axis))


@jax.custom_jvp
def masses(table: Table, assignments: Sequence[Array]) -> Array:
    """Each cell's expected number of entries with each label."""
    along = table.masses_along(0, table.tallies(0, assignments), assignments)
    return along + table.loop_masses(assignments)


@masses.defjvp
def _masses_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
    """The product rule on the tallies. Automatic gradients would scatter every entry."""
    (table, assignments), moves = primals, tangents[1]
    tallies = [table.tallies(axis, assignments) for axis in range(len(table.axes))]
    value = table.masses_along(0, tallies[0], assignments) + table.loop_masses(assignments)
    slopes = (table.masses_along(axis, own, moves) for axis, own in enumerate(tallies))
    return value, sum(slopes, table.loop_masses(moves))
