"""A line search for the weak Wolfe conditions, by doubling and then bracketing.

optax's searches call the objective inside `lax.cond`. Under `vmap` that copies all data for every
run, and the runs no longer share matrix products. This one has a single call and no branch. It also
follows the slope where rounding has made the value flat, as it is for a bound near 1.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from pbjax.optimize._run import Leaves, all_finite, choose

_DECREASE, _CURVATURE = 1e-4, 0.9
_MOST_TRIALS = 30


class Point(NamedTuple):
    """Parameters, with the objective and its gradient there."""

    params: Leaves
    value: Array
    gradient: Leaves


class _Bracket(NamedTuple):
    trials: Array
    done: Array
    length: Array  # to try next
    short: Array  # the longest that was too short, which leads to `best`
    long: Array  # the shortest that was too long
    best: Point


def search(f: Callable[[Leaves], Array], start: Point, direction: Leaves, needed: Array) -> Point:
    """A lower point along a downhill `direction`, or `start` if none is found or `needed`."""
    zero, first_slope = jnp.zeros_like(start.value), _slope(start, direction)
    noise = 4 * jnp.finfo(zero.dtype).eps * abs(start.value)

    def trial(b: _Bracket) -> _Bracket:
        params = optax.apply_updates(start.params, [b.length * d for d in direction])
        point = Point(params, *jax.value_and_grad(f)(params))
        rise, slope = point.value - start.value, _slope(point, direction)
        lower = rise < jnp.minimum(_DECREASE * b.length * first_slope, -noise)
        level = (rise <= noise) & (slope <= -_CURVATURE * first_slope)
        fine = (lower | level) & all_finite(point)

        short, long = jnp.where(fine, b.length, b.short), jnp.where(fine, b.long, b.length)
        # The first steps back go to the lowest point of a parabola, within reason.
        share = jnp.clip(jnp.nan_to_num(0.5 / (1 - rise / (b.length * first_slope))), 0.1, 0.5)
        between = jnp.where(short > 0, (short + long) / 2, share * long)
        length = jnp.where(long < jnp.inf, between, 2 * short).astype(zero.dtype)
        done = fine & (slope >= _CURVATURE * first_slope)
        return _Bracket(b.trials + 1, done, length, short, long, choose(fine, point, b.best))

    first = _Bracket(jnp.zeros((), int), ~needed, zero + 1, zero, zero + jnp.inf, start)
    return lax.while_loop(lambda b: ~b.done & (b.trials < _MOST_TRIALS), trial, first).best


def _slope(point: Point, direction: Leaves) -> Array:
    return optax.tree.vdot(point.gradient, direction).astype(point.value.dtype)
