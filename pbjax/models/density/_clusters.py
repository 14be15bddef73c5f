"""Soft clusters of a grid's axes that keep as much as they can of the dependence between them.

The trade-off is β·n·I(clusters) − KL, with I the information between the axes' clusters. It is
convex in one axis's assignments, so maximising its tangent never lowers it.
"""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pbjax.models.coclustering._sparse import Runs
from pbjax.models.coclustering._spectral import embedding, k_means
from pbjax.models.coclustering._table import by_cell, costs
from pbjax.models.coclustering._updates import LEAST, gibbs


def laid_out(pairs: np.ndarray) -> tuple[Runs, ...]:
    """The sample, once for each axis."""
    columns = list(pairs.T)
    return tuple(
        Runs.of(own, columns[:a] + columns[a + 1 :], None) for a, own in enumerate(columns)
    )


def starts(
    pairs: np.ndarray, shape: tuple[int, ...], clusters: tuple[int, ...], rng: np.random.Generator
) -> Iterator[list[Array]]:
    """Hard assignments without end, by the direction of each item in the singular vectors."""
    sides = [embedding(pairs, np.ones(1), shape, a, k, rng) for a, k in enumerate(clusters)]
    sides = [side / (np.linalg.norm(side, axis=1, keepdims=True) + 1e-300) for side in sides]
    while True:
        found = (np.eye(k)[k_means(side, k, rng)] for side, k in zip(sides, clusters, strict=True))
        yield [jnp.asarray(rows + LEAST, float) for rows in found]


def _tallies(axes: Sequence[Runs], assignments: Sequence[Array], axis: int) -> Array:
    others = list(assignments)
    n = len(others.pop(axis))
    return axes[axis].totals(others, n)


def _joint(tallies: Array, assignments: Sequence[Array], axis: int) -> Array:
    clusters = [rows.shape[1] for rows in assignments]
    del clusters[axis]
    joint = by_cell(axis, tallies, assignments[axis], clusters)[..., 0]
    return joint / joint.sum()


@jax.jit
def cell_frequencies(axes: Sequence[Runs], assignments: Sequence[Array]) -> Array:
    """The expected share of the sample in each cell."""
    return _joint(_tallies(axes, assignments, 0), assignments, 0)


@jax.jit
def ascend(axes: Sequence[Runs], start: list[Array], beta: Array, steps: Array) -> list[Array]:
    """The assignments after this many block updates."""

    def step(_: Array, before: list[Array]) -> list[Array]:
        assignments = list(before)
        for axis, rows in enumerate(before):
            tallies = _tallies(axes, assignments, axis)
            joint = _joint(tallies, assignments, axis) + LEAST
            others = tuple(np.delete(range(joint.ndim), axis))
            # Of ln(joint/marginals), only the terms that vary with this axis's cluster matter.
            surprise = jnp.log(joint.sum(others, keepdims=True) / joint)
            cost = costs(axis, tallies, surprise[..., None])
            assignments[axis] = gibbs(jnp.log(rows.mean(axis=0)) - beta * cost)
        return assignments

    return lax.fori_loop(0, steps, step, start)
