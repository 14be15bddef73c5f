"""Padding to powers of 2, which lets most data sets share a compiled loop."""

import numpy as np


def capacity(count: int, least: int) -> int:
    """The power of 2 that holds `count`, or `least`."""
    return max(least, 1 << (count - 1).bit_length())


def padded(array: np.ndarray, *lengths: int) -> np.ndarray:
    """The array with its first dimensions filled up with zeros."""
    shape = (*lengths, *array.shape[len(lengths) :])
    return np.pad(array, [(0, new - old) for new, old in zip(shape, array.shape, strict=True)])
