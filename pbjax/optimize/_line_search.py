"""L-BFGS's line search, for the weak Wolfe conditions, by doubling and then bracketing.

optax's searches call the objective inside `lax.cond`. Under `vmap` that copies all data for every
run, and the runs no longer share matrix products. They are loops of their own too, so all runs wait
for the longest search. This one is a state that advances by one call of the objective. It also
follows the slope where rounding has made the value flat, as it is for a bound near 1.
"""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import optax
from jax import Array

from pbjax._numerics.looping import computed_once

_DECREASE, _CURVATURE = 1e-4, 0.9  # of the Wolfe conditions
_MOST_TRIALS = 30


class Point(NamedTuple):
    """A vector of parameters, and what the objective gave there.

    Attributes:
        figures: The value, and then the scalars of the aux.
    """

    params: Any
    gradient: Array
    figures: Array

    @property
    def value(self) -> Array:
        return self.figures[0].astype(self.params.dtype)

    @property
    def is_finite(self) -> Array:
        return jnp.isfinite(self.value + jnp.sum(0 * self.params + 0 * self.gradient))


class Search(NamedTuple):
    """A search along a downhill direction.

    Attributes:
        marks: The length to try next, the longest that was too short, the shortest that was too
            long, and the number of trials made.
        best: The point at the longest that was too short, or else the start.
    """

    direction: Array
    marks: Array
    best: Point

    @classmethod
    def along(cls, direction: Array, start: Point) -> Self:
        """A search whose first try is the whole of `direction`."""
        return cls(direction, jnp.array([1, 0, jnp.inf, 0], direction.dtype), start)

    def trial(self, start: Point) -> Array:
        """The parameters to try next."""
        return start.params + self.marks[0] * self.direction

    def after(self, start: Point, found: Point, is_forced: Array) -> tuple["Search", Array]:
        """The search after that trial, and whether it has ended. A forced trial is always taken."""
        length, short, long, trials = self.marks
        first_slope, slope = (jnp.sum(x.gradient * self.direction) for x in (start, found))
        rise = found.value - start.value
        noise = 4 * jnp.finfo(rise.dtype).eps * abs(start.value)
        lower = rise < jnp.minimum(_DECREASE * length * first_slope, -noise)
        level = (rise <= noise) & (slope <= -_CURVATURE * first_slope)
        fine = computed_once(((lower | level) & found.is_finite) | is_forced)

        # The first steps back go to the lowest point of a parabola, within reason.
        share = jnp.clip(jnp.nan_to_num(0.5 / (1 - rise / (length * first_slope))), 0.1, 0.5)
        short, long = jnp.where(fine, length, short), jnp.where(fine, long, length)
        between = jnp.where(short > 0, (short + long) / 2, share * long)
        marks = jnp.stack([jnp.where(long < jnp.inf, between, 2 * short), short, long, trials + 1])
        has_ended = (fine & (slope >= _CURVATURE * first_slope)) | (trials + 1 >= _MOST_TRIALS)
        best = optax.tree.where(fine, found, self.best)
        return Search(self.direction, marks, best), has_ended | is_forced
