"""Clusterings to train from: first guesses, and merges of two clusters into one.

Uniform assignments are a fixed point of the block updates, and random ones are close to it.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from scipy.spatial.distance import cdist
from scipy.special import softmax

from pbjax._numerics.arrays import on_host, one_key
from pbjax._numerics.checks import count
from pbjax.models._tallies import LEAST_PROBABILITY, checked_clusters, k_means, spectral_embedding
from pbjax.models.coclustering._clustering import Clustering
from pbjax.models.coclustering._ratings import Ratings

_SMOOTHING = 0.02  # the uniform share of every distribution, so that gradients can move it


def initial_clusterings(
    ratings: Ratings, n_clusters: Sequence[int], *, key: Array, restarts: int = 4
) -> Iterator[Clustering]:
    """Random starts of two kinds in turn, as float64 arrays on the host.

    One kind sorts the items by their mean rating. The other is k-means on the leading singular
    vectors, and finds blocks that the means do not show. The 0/1 loss has only the second.

    Args:
        ratings: The entries.
        n_clusters: The number of clusters along each axis. For a graph, (k, k).
        key: The source of randomness.
        restarts: How many starts to give.
    """
    scale, shape, graph, knots = ratings._scale, ratings.shape, ratings.graph, ratings._scale.knots
    clusters = checked_clusters(n_clusters, len(shape), len(knots))
    if graph and clusters[0] != clusters[1]:
        raise ValueError(f"n_clusters of a graph must be (k, k), got {n_clusters}")
    pairs, values = ratings._pairs, ratings._values
    if graph == "undirected":
        pairs, values = np.vstack([pairs, pairs[:, ::-1]]), np.tile(values, 2)
    rng = np.random.default_rng(on_host(one_key(key)))
    axes, ends = range(1 if graph else len(shape)), 2 if graph else 1
    residuals, spread = values - values.mean(), values.std() + 1e-12

    def by_means() -> Any:
        """Clusters at quantiles of the items' means, and cells that exaggerate their sum."""
        assignments, effects = [], []
        for axis in axes:
            counts = np.bincount(pairs[:, axis], minlength=shape[axis])
            means = np.bincount(pairs[:, axis], residuals, shape[axis]) / (counts + 3)
            levels = (np.arange(clusters[axis]) + 0.5) / clusters[axis]
            effects.append(np.quantile(means, levels, weights=counts, method="inverted_cdf"))
            gaps = (means[:, None] - effects[-1]) / (0.3 * spread)
            assignments.append(softmax(-(gaps**2), axis=1))
        cells = rng.normal(values.mean() + 1.5 * sum(np.ix_(*effects * ends)), 0.45 * spread)
        return assignments, abs(cells[..., None] - knots).argmin(axis=-1)

    @functools.cache
    def embeddings() -> list[np.ndarray]:
        along = range(2) if graph == "directed" else axes
        found = [spectral_embedding(pairs, residuals, shape, a, clusters[a], rng) for a in along]
        return [np.hstack(found)] if graph else found

    def by_vectors() -> Any:
        """Clusters by k-means on the singular vectors, and the best label for each cell."""
        found = [k_means(points, clusters[a], rng) for a, points in enumerate(embeddings())]
        places = [side[items] for side, items in zip(found * ends, pairs.T, strict=True)]
        nearest = np.searchsorted((knots[1:] + knots[:-1]) / 2, values)
        cells = (*clusters, len(knots))
        seen = np.bincount(np.ravel_multi_index([*places, nearest], cells), None, math.prod(cells))
        counts = seen.reshape(cells) + np.bincount(nearest, None, len(knots)) / len(nearest)
        return [np.eye(clusters[a])[found[a]] for a in axes], (counts @ scale.matrix).argmin(-1)

    def start(number: int) -> Clustering:
        assignments, labels = by_means() if scale.power and number % 2 == 0 else by_vectors()
        *sides, cells = (
            np.log((1 - _SMOOTHING) * rows + _SMOOTHING / rows.shape[-1])
            for rows in (*assignments, np.eye(len(knots))[labels])
        )
        return Clustering(tuple(sides), cells, graph=graph)

    return map(start, range(count("restarts", restarts)))


def merged(posterior: Clustering, axis: int) -> tuple[Clustering, float]:
    """The clustering with one cluster fewer along an axis, and about what that adds to a mean loss.

    The pair is that of Ward's rule: clusters that predict alike, or of which one is nearly empty.
    """
    sides = [softmax(np.asarray(side, np.float64), axis=1) for side in posterior.assignments]
    cells = softmax(np.asarray(posterior._all_cells(), np.float64), axis=-1)
    sizes = [side.mean(axis=0) + LEAST_PROBABILITY for side in sides]
    sizes *= 2 if posterior.graph else 1
    ends = (0, 1) if posterior.graph else (axis,)  # a graph's clusters lie along both
    own, distances = sizes[axis], 0.0
    for end in ends:
        others = np.ix_(*(np.ones(len(s)) if k == end else s for k, s in enumerate(sizes)))
        weighted = cells.cumsum(axis=-1) * np.sqrt(math.prod(others))[..., None]
        profiles = np.moveaxis(weighted, end, 0).reshape(len(own), -1)
        distances += cdist(profiles, profiles, "sqeuclidean")
    costs = distances * np.outer(own, own) / np.add.outer(own, own) + np.diag(own * np.inf)
    kept, dropped = sorted(np.unravel_index(costs.argmin(), costs.shape))

    joining = np.eye(len(own))
    joining[dropped, kept] = 1
    joining = np.delete(joining, dropped, axis=1)
    sides[axis] = sides[axis] @ joining
    averaging = joining * own[:, None] / (own @ joining)
    for end in ends:
        cells = np.moveaxis(np.tensordot(cells, averaging, (end, 0)), -1, end)
    logits = (np.log(x + LEAST_PROBABILITY).astype(posterior.cells.dtype) for x in (cells, *sides))
    cells, *sides = jax.device_put([*logits])
    return Clustering(tuple(sides), cells, graph=posterior.graph), float(costs.min())
