"""What keeps a fit quick: shapes that share compiled code, and a short search of a costly grid."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


def rounded_size(count: int) -> int:
    """The next number from `count` up that is 4, 5, 6 or 7 times a power of 2."""
    step = 1 << max(0, count.bit_length() - 3)
    return -(-count // step) * step


def pad_to(array: np.ndarray, *lengths: int) -> np.ndarray:
    """The array with its first dimensions filled up with zeros."""
    shape = (*lengths, *array.shape[len(lengths) :])
    return np.pad(array, [(0, new - old) for new, old in zip(shape, array.shape, strict=True)])


def descend_grid(cost: Callable[..., float], *axes: Sequence[Any]) -> tuple[Any, ...]:
    """A good point of the grid, found by walking each axis in turn from its middle.

    The walk goes both ways for as long as the cost falls, so an axis of three is seen whole.
    """
    cost = functools.cache(cost)
    best = [axis[len(axis) // 2] for axis in axes]
    for k, axis in enumerate(axes):
        middle = len(axis) // 2
        for way in (axis[middle:], axis[middle::-1]) if len(axis) > 1 else ():
            previous = None
            for value in way:
                point = [*best[:k], value, *best[k + 1 :]]
                if previous is not None and cost(*point) >= previous:
                    break
                previous = cost(*point)
                best = point if previous < cost(*best) else best
    return tuple(best)
