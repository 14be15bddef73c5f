"""Random orders of rows, from which every split is cut.

A fixed seed gives a fixed permutation, and so a split by position. That is random enough for rows
in the order drawn. In a file that is sorted by label it is not: the same positions always hold
the same class, and a seed that is unlucky for one such sample is unlucky for most of them.

So the permutation is drawn from a hash of the seed and of the rows themselves. The same call still
repeats, and every other sample gets a permutation of its own.
"""

import hashlib
from collections.abc import Sequence

import numpy as np

BY_CONTENT = (
    "Any split was drawn from a hash of the rows and the seed, which stands in for chance. Neither "
    "was changed to get a better split."
)


def shuffle_by_position(groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return shuffled row indices, with the groups in a random order and each kept together."""
    places = rng.permutation(groups.max() + 1)[groups]
    return np.lexsort((rng.random(len(places)), places))


def shuffle_by_content(
    arrays: Sequence[np.ndarray], groups: np.ndarray | None, rng: np.random.Generator
) -> np.ndarray:
    """Shuffle the row indices by group, into an order that does not depend on the given one.

    Args:
        arrays: Everything that is known of the rows, labels included. Labels alone would not do:
            sorted, they take so few forms that a handful of permutations would serve all samples.
        groups: Each row's group, numbered from 0. By default a row is a group.
        rng: Stands for the user's seed.
    """
    hashes = row_hashes(arrays)
    groups = np.arange(len(hashes)) if groups is None else groups
    group_hashes = np.zeros(groups.max() + 1, np.uint64)
    np.add.at(group_hashes, groups, hashes)
    canonical = np.lexsort((hashes, groups, group_hashes[groups]))
    renumbered = in_sequence(groups[canonical])
    content = np.stack([hashes[canonical], renumbered.astype(np.uint64)]).astype("<u8")
    seed = hashlib.sha256(rng.bytes(32) + content.tobytes()).digest()
    return canonical[shuffle_by_position(renumbered, np.random.default_rng([*seed]))]


def in_sequence(groups: np.ndarray) -> np.ndarray:
    """Renumber groups from 0 in order of appearance. Each group's rows must be adjacent."""
    return np.cumsum(np.diff(groups, prepend=groups[0]) != 0)


def row_hashes(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Hash each row, across all the arrays, to a 64-bit integer that only equal rows share."""
    import pandas as pd  # the core loads without it

    tables = [_comparable(array.reshape(len(array), -1)) for array in arrays if array.size]
    frames = [pd.DataFrame(table, dtype=table.dtype, copy=False) for table in tables]
    return pd.util.hash_pandas_object(pd.concat(frames, axis=1), index=False).to_numpy()


def _comparable(table: np.ndarray) -> np.ndarray:
    """Convert a table for hashing: numbers become float32, so parsers' last digits do not count."""
    if table.dtype.kind in "OSUMm":
        return table.astype(object, copy=False)
    with np.errstate(over="ignore"):
        numbers = table.astype(np.float32)
    numbers[numbers == 0], numbers[np.isnan(numbers)] = 0, np.nan  # each has several bit patterns
    return numbers
