"""A rough hard clustering of a sparse table's items, from its leading singular vectors."""

import numpy as np
from scipy import sparse
from sklearn.cluster import kmeans_plusplus

_MOST_RANK, _POWER_STEPS, _LLOYD_STEPS = 12, 6, 8


def embedding(
    pairs: np.ndarray,
    values: np.ndarray,
    shape: tuple[int, ...],
    axis: int,
    k: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Coordinates for the items of one axis, from its tables against each other axis."""
    rows, blocks = pairs[:, axis], []
    for other in np.delete(range(len(shape)), axis):
        columns = pairs[:, other]
        # Damping the busiest items keeps them from having singular vectors of their own.
        weights = values / np.sqrt(_degrees(rows) * _degrees(columns))
        blocks.append(sparse.csr_array((weights, (rows, columns)), (shape[axis], shape[other])))
    matrix = sparse.hstack(blocks, format="csr")
    basis = rng.normal(size=(shape[axis], min(_MOST_RANK, k)))
    for _ in range(_POWER_STEPS):
        basis = np.linalg.qr(matrix @ (matrix.T @ basis))[0]
    return matrix @ (matrix.T @ basis)


def _degrees(items: np.ndarray) -> np.ndarray:
    counts = np.bincount(items)
    return (counts + counts.mean())[items]


def k_means(points: np.ndarray, k: int, rng: np.random.Generator) -> np.ndarray:
    """Each point's cluster, after a few of Lloyd's steps from seeds that lie far apart."""
    k, seed = min(k, len(points)), int(rng.integers(2**31))
    centres = kmeans_plusplus(points, k, random_state=seed)[0]
    for _ in range(_LLOYD_STEPS):
        nearest = np.argmax(points @ centres.T - np.square(centres).sum(axis=1) / 2, axis=1)
        members = np.bincount(nearest, minlength=k)[:, None]
        sums = np.stack([np.bincount(nearest, x, k) for x in points.T], axis=1)
        centres = np.where(members > 0, sums / np.maximum(1, members), centres)
    return nearest
