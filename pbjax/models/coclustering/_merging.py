"""Choosing the numbers of clusters, by merging two at a time for as long as the bound gains."""

import math
from collections.abc import Callable

import jax
import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import softmax

from pbjax.models.coclustering._block_updates import LEAST_PROBABILITY
from pbjax.models.coclustering._clustering import Clustering

_PATIENCE = 2  # merges in a row that may fail to gain

# Trains a clustering further, and gives its score with it. The lowest score is best.
Refit = Callable[[Clustering], tuple[float, Clustering]]


def fewer_clusters(posterior: Clustering, score: float, refit: Refit, entries: int) -> Clustering:
    """The best clustering on a path of merges. Each is along the axis on which it does best."""
    best, failures = (score, posterior), 0
    # Every new shape is compiled anew, so clusters that are copies or empty go without a refit.
    for axis in range(len(posterior.assignments)):
        while posterior.assignments[axis].shape[1] > 1:
            smaller, change = merged(posterior, axis)
            if change * entries > 1:
                break
            posterior = smaller
    best = min(best, refit(posterior), key=lambda x: x[0])
    while failures < _PATIENCE:
        axes = [k for k, side in enumerate(posterior.assignments) if side.shape[1] > 1]
        if not axes:
            break
        found = min((refit(merged(posterior, axis)[0]) for axis in axes), key=lambda x: x[0])
        posterior = found[1]
        best, failures = (found, 0) if found[0] < best[0] else (best, failures + 1)
    return best[1]


def merged(posterior: Clustering, axis: int) -> tuple[Clustering, float]:
    """The clustering with one cluster fewer along an axis, and about what that adds to a mean loss.

    The pair is that of Ward's rule: clusters that predict alike, or of which one is nearly empty.
    """
    sides = [softmax(np.asarray(side, np.float64), axis=1) for side in posterior.assignments]
    cells = softmax(np.asarray(posterior._all_cells(), np.float64), axis=-1)
    sizes = [side.mean(axis=0) + LEAST_PROBABILITY for side in sides] * (
        2 if posterior.graph else 1
    )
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
    *logits, cell_logits = (
        jax.device_put(np.asarray(np.log(x + LEAST_PROBABILITY), posterior.cells.dtype))
        for x in (*sides, cells)
    )
    return Clustering(tuple(logits), cell_logits, graph=posterior.graph), float(costs.min())
