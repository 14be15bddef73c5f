"""Padding arrays to a few sizes, so that tables of about one size share their compiled code."""

import numpy as np


def rounded_size(count: int) -> int:
    """The next number from `count` up that is 4, 5, 6 or 7 times a power of 2."""
    step = 1 << max(0, count.bit_length() - 3)
    return -(-count // step) * step


def pad_to(array: np.ndarray, *lengths: int) -> np.ndarray:
    """The array with its first dimensions filled up with zeros."""
    shape = (*lengths, *array.shape[len(lengths) :])
    return np.pad(array, [(0, new - old) for new, old in zip(shape, array.shape, strict=True)])
