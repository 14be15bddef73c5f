"""Signs that entries were not drawn independently."""

import math
import warnings

import numpy as np

from pbjax.models.coclustering._ratings import Ratings

_ENTRIES_READ = 200_000


def check_sampling(ratings: Ratings) -> None:
    """Refuse entries that were copied or mirrored, and warn of a list of existing edges.

    Among independent draws, an entry that occurs at all is less likely to occur a multiple of k
    times than not, for any k > 1.
    """
    pairs, values = ratings._pairs, ratings._values
    if ratings.graph and np.all(values > 0):
        warnings.warn(
            "no pair has the lowest weight: if these are only the edges that exist, the "
            "certificate is about those alone, so add sampled pairs that have no edge",
            stacklevel=3,
        )
    read = pairs.sum(axis=1) % (1 + len(pairs) // _ENTRIES_READ) == 0  # copies stay together
    ends = np.sort(pairs[read], axis=1) if ratings.graph == "undirected" else pairs[read]
    counts = np.unique(np.column_stack([ends, values[read]]), axis=0, return_counts=True)[1]
    for k in (2, 3, 5):
        if 2 * np.sum(counts % k == 0) - len(counts) > 5 * math.sqrt(len(counts)):
            mirrored = ", in either direction" * (ratings.graph == "undirected")
            raise ValueError(
                f"most entries come in {k} copies, so they are not independent draws: give each "
                f"observation once{mirrored}"
            )
