"""A table of planted blocks whose true distribution is known. Its one size shares compilations."""

import numpy as np

SHAPE, CLUSTERS, LABELS, N = (30, 20), (3, 2), (1, 2, 3, 4, 5), 2400
BLOCKS, NOISE = np.array([[1, 5], [5, 1], [3, 3]]), 0.2  # the means of rows and columns are equal
GRID = np.indices(SHAPE).reshape(2, -1).T


def chances(pairs):
    """The true probability of each label."""
    planted = BLOCKS[pairs[:, 0] % 3, pairs[:, 1] % 2]
    return (1 - NOISE) * (planted[:, None] == LABELS) + NOISE / len(LABELS)


def sample(seed=0):
    rng = np.random.default_rng(seed)
    pairs = GRID[rng.integers(len(GRID), size=N)]
    return pairs, 1 + np.argmax(chances(pairs).cumsum(axis=1) > rng.random((N, 1)), axis=1)


def true_error(predictions):
    """Of a prediction for each entry of `GRID`."""
    return np.mean(np.sum(chances(GRID) * abs(predictions[:, None] - np.array(LABELS)), axis=1))
