"""A cheap search of a grid on which every point is costly."""

import functools
from collections.abc import Callable, Sequence
from typing import Any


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
