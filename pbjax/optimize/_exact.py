"""Runs on an objective that is the same at every step: L-BFGS, or the caller's optimiser.

L-BFGS takes its direction from optax. Its line search, for the weak Wolfe conditions by doubling
and then bracketing, is written here.

optax's searches call the objective inside `lax.cond`. Under `vmap` that copies all data for every
run, and the runs no longer share matrix products. They are loops of their own too, so all runs wait
for the longest search. This one is a state that advances by one call of the objective. It also
follows the slope where rounding has made the value flat, as it is for a bound near 1.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from pbjax._jaxpr import loops
from pbjax._numerics.looping import either
from pbjax._numerics.special import unit_vector
from pbjax._numerics.trees import strongly_typed
from pbjax.optimize._diagnosis import Suspect
from pbjax.optimize._direction import lbfgs_direction, repeating_last_step
from pbjax.optimize._objective import Extras
from pbjax.optimize._result import Code, Fit
from pbjax.optimize._run import (
    Leaves,
    RunState,
    all_finite,
    blank_traces,
    probe_end,
    record,
    zero_frozen,
)

_PATIENCE = 3  # line searches in a row that gain nothing
_DECREASE, _CURVATURE = 1e-4, 0.9  # of the Wolfe conditions
_MOST_TRIALS = 30


class _Point(NamedTuple):
    """Parameters, with the objective, its gradient and the scalars of its aux there."""

    params: Leaves
    value: Array
    gradient: Leaves
    scalars: Leaves


class _Search(NamedTuple):
    """A search along a downhill direction. `best` is a lower point, or else the start."""

    direction: Leaves
    trials: Array
    done: Array
    length: Array  # to try next
    short: Array  # the longest that was too short, which leads to `best`
    long: Array  # the shortest that was too long
    best: _Point


class _Memory(NamedTuple):
    value: Array
    gradient: Leaves
    optimizer: Any
    idle: Array  # line searches in a row that have gained nothing
    first_slope: Array
    scalars: Leaves
    search: _Search | None = None


@dataclasses.dataclass(frozen=True)
class ExactRun:
    """Descend until the gradient is small beside the value, and keep the best point."""

    f: Callable[[Leaves], Array]
    with_gradient: Callable[[Leaves], tuple[tuple[Array, Extras], Leaves]]
    optimizer: optax.GradientTransformationExtraArgs | None
    steps: int
    tol: float | None
    frozen: tuple[bool, ...] = ()
    warm_start: bool = False

    def start(self, params: Leaves) -> RunState:
        zero = jnp.zeros((), jnp.int32)
        optimizer = strongly_typed((self.optimizer or optax.scale_by_lbfgs()).init(params))
        shapes = jax.eval_shape(self.with_gradient, params)
        (nothing, (scalars, _)), flat = optax.tree.zeros_like(shapes)
        memory = _Memory(nothing + jnp.inf, flat, optimizer, zero, optax.tree.norm(flat), scalars)
        trace, *traces = blank_traces([nothing, *scalars], self.steps)
        before = RunState(zero - 1, zero, params, params, memory.value, trace, memory, traces)
        if self.optimizer:
            return self._move_to(before, self._point_at(params), searches=False)
        # The start is the loop's first trial, so that the objective is compiled only there.
        search = _search_in_place(_point(before))
        return before._replace(memory=memory._replace(search=search))

    def advance(self, state: RunState, stop: Array) -> RunState:
        def going(state: RunState) -> Array:
            return (state.step < stop) & (state.code == Code.STEP_LIMIT)

        step = self._update if self.optimizer else self._try_step
        return loops.while_loop(going, step, state, inherit=_inherit if self.warm_start else None)

    def finish(self, state: RunState) -> Fit:
        state = self._without_frozen_slopes(state)
        params, ahead = state.best_params, _just_ahead(state)
        stalled = state.code == Code.STALLED
        blocked, saturated = probe_end(self.f, params, state.best_value, ahead, stalled)
        code = jnp.where(blocked, Code.NAN, state.code)
        code = jnp.where(
            (code != Code.NAN) & self._is_stationary(state, jnp.inf), Code.CONVERGED, code
        )
        code = jnp.where((code != Code.NAN) & saturated, Code.SATURATED, code)
        return Fit(params, state.best_value, state.step, state.trace, code, traces=state.traces)

    def _point_at(self, params: Leaves) -> _Point:
        (value, extras), gradient = self.with_gradient(params)
        return _Point(params, value, gradient, extras.scalars)

    def _update(self, state: RunState) -> RunState:
        """One step of the caller's optimiser."""
        assert self.optimizer is not None
        value, gradient, before = state.memory[:3]
        updates, after = self.optimizer.update(
            gradient, before, state.params, value=value, grad=gradient, value_fn=self.f
        )
        params = optax.apply_updates(state.params, updates)
        memory = state.memory._replace(optimizer=optax.tree.cast_like(after, before))
        searches = bool(optax.tree.get_all_with_path(after, "num_linesearch_steps"))
        point = self._point_at(params)
        return self._move_to(state._replace(memory=memory), point, searches)

    def _try_step(self, state: RunState) -> RunState:
        """One trial of L-BFGS's line search, and the step that follows if it was the last."""
        search = _next_trial(self._point_at, _point(state), state.memory.search)
        return either(
            search.done,
            lambda: self._with_new_search(self._move_to(state, search.best, searches=True)),
            lambda: state._replace(memory=state.memory._replace(search=search)),
        )

    def _with_new_search(self, state: RunState) -> RunState:
        """The state with a new line search, along L-BFGS's direction."""
        gradient, before = state.memory.gradient, state.memory.optimizer
        has_curvature = state.step > 0
        if self.warm_start:
            is_inherited = (state.step == 0) & (before.count > 1)
            before = optax.tree.where(
                is_inherited, repeating_last_step(before, gradient, state.params), before
            )
            has_curvature |= is_inherited
        uphill, after = lbfgs_direction(gradient, before, state.params)
        # Bounds have small slopes. With no curvature to go by, the first try has length 1.
        informed = has_curvature & all_finite(uphill) & (optax.tree.vdot(uphill, gradient) > 0)
        flat, unravel = ravel_pytree(gradient)
        direction = [
            -leaf for leaf in optax.tree.where(informed, uphill, unravel(unit_vector(flat)))
        ]
        search = _begin_search(_point(state), direction)
        optimizer = optax.tree.cast_like(after, before)
        return state._replace(memory=state.memory._replace(optimizer=optimizer, search=search))

    def _move_to(self, state: RunState, point: _Point, searches: bool) -> RunState:
        """The state after a step to `point`. `searches` says whether a line search found it."""
        params, value, gradient, scalars = point
        idle = jnp.where(searches & (value >= state.best_value), state.memory.idle + 1, 0)
        is_start = state.step < 0
        slope = optax.tree.norm(zero_frozen(gradient, self.frozen))
        # Before the start this is 0, unless the run has inherited a neighbour's.
        earlier = state.memory.first_slope
        slope = jnp.where(is_start, jnp.maximum(slope, earlier), earlier)
        memory = state.memory._replace(
            value=value, gradient=gradient, idle=idle, first_slope=slope, scalars=scalars
        )
        better = is_start | ((value <= state.best_value) & all_finite((value, params)))
        best = optax.tree.where(better, (params, value), (state.best_params, state.best_value))
        trace, *traces = record([state.trace, *state.traces], state.step + 1, [value, *scalars])
        after = RunState(
            state.step + 1, state.code, params, best[0], best[1], trace, memory, traces
        )
        return after._replace(code=self._verdict(self._without_frozen_slopes(after)))

    def _without_frozen_slopes(self, state: RunState) -> RunState:
        """The slope in a frozen leaf never vanishes, and must not keep a run from converging."""
        gradient = zero_frozen(state.memory.gradient, self.frozen)
        return state._replace(memory=state.memory._replace(gradient=gradient))

    def _verdict(self, state: RunState) -> Array:
        value, gradient, _, idle, first_slope, *_ = state.memory
        # A small slope ends the run only once it has fallen: a saturated start has one too.
        fallen = optax.tree.norm(gradient) <= first_slope / 10
        stuck = idle >= _PATIENCE
        # Rounding hides what little a stuck run has left to gain.
        level = _gain(state) <= jnp.finfo(value.dtype).eps ** 0.125 * abs(value)
        code = jnp.select(
            [
                ~all_finite((value, gradient, state.params)),
                (fallen & self._is_stationary(state, 1.0)) | (stuck & level),
                stuck,
            ],
            [Code.NAN, Code.CONVERGED, Code.STALLED],
            Code.STEP_LIMIT,
        )
        return code.astype(jnp.int32)

    def _is_stationary(self, state: RunState, most: float) -> Array:
        """The start counts as at most `most`. Beside a huge one, any bound would pass for 0."""
        value, gradient, _, _, first_slope, *_ = state.memory
        eps = jnp.finfo(value.dtype).eps
        tol = jnp.sqrt(eps) if self.tol is None else self.tol
        # A minimum of 0 leaves no value to compare with, so there the start serves.
        vanished = abs(value) <= tol**2 * jnp.minimum(abs(state.trace[0]), most)
        vanished &= optax.tree.norm(gradient) <= tol * first_slope
        at_best = value <= state.best_value + (tol**2 + 8 * eps) * abs(state.best_value)
        return at_best & ((_gain(state) <= tol * abs(value)) | vanished)


def exact_suspects(f: Callable[[Leaves], Array], state: RunState) -> list[Suspect]:
    """Where a run that ended in NaN may have met it."""
    return [(f, state.params), (f, _just_ahead(state))]


def _just_ahead(state: RunState) -> Leaves:
    """A short step downhill. A line search backs away from NaN, and so comes to rest against it."""
    params, gradient = state.best_params, state.memory.gradient
    reach = jnp.maximum(1, optax.tree.norm(params)) / optax.tree.norm(gradient)
    return optax.apply_updates(params, [-1e-3 * reach * slope for slope in gradient])


def _point(state: RunState) -> _Point:
    return _Point(state.params, state.memory.value, state.memory.gradient, state.memory.scalars)


def _inherit(run: RunState, neighbour: RunState) -> RunState:
    """A run that has not begun starts where its neighbour converged, with its curvature."""
    theirs = neighbour.memory
    memory = run.memory._replace(optimizer=theirs.optimizer, first_slope=theirs.first_slope)
    heir = run._replace(params=neighbour.best_params, memory=memory)
    return optax.tree.where((run.step < 0) & (neighbour.code == Code.CONVERGED), heir, run)


def _gain(state: RunState) -> Array:
    """What a move as long as the parameters themselves would gain, to first order."""
    return optax.tree.norm(state.memory.gradient) * jnp.maximum(1, optax.tree.norm(state.params))


def _begin_search(start: _Point, direction: Leaves) -> _Search:
    """A search whose first try is the whole of `direction`."""
    zero = jnp.zeros_like(start.value)
    trials, done = jnp.zeros((), jnp.int32), jnp.array(False)
    return _Search(direction, trials, done, zero + 1, zero, zero + jnp.inf, start)


def _search_in_place(start: _Point) -> _Search:
    """A search whose one trial is the start itself, and is taken whatever it finds."""
    return _begin_search(start, optax.tree.zeros_like(start.gradient))._replace(
        done=jnp.array(True)
    )


def _next_trial(point_at: Callable[[Leaves], _Point], start: _Point, s: _Search) -> _Search:
    """The search after one more call of the objective."""
    params = optax.apply_updates(start.params, [s.length * d for d in s.direction])
    point = point_at(params)
    first_slope, slope = _slope(start, s.direction), _slope(point, s.direction)
    rise = point.value - start.value
    noise = 4 * jnp.finfo(rise.dtype).eps * abs(start.value)
    lower = rise < jnp.minimum(_DECREASE * s.length * first_slope, -noise)
    level = (rise <= noise) & (slope <= -_CURVATURE * first_slope)
    fine = ((lower | level) & all_finite((params, point.value, point.gradient))) | s.done

    short, long = jnp.where(fine, s.length, s.short), jnp.where(fine, s.long, s.length)
    # The first steps back go to the lowest point of a parabola, within reason.
    share = jnp.clip(jnp.nan_to_num(0.5 / (1 - rise / (s.length * first_slope))), 0.1, 0.5)
    between = jnp.where(short > 0, (short + long) / 2, share * long)
    length = jnp.where(long < jnp.inf, between, 2 * short).astype(rise.dtype)
    done = (fine & (slope >= _CURVATURE * first_slope)) | (s.trials + 1 >= _MOST_TRIALS) | s.done
    return _Search(
        s.direction, s.trials + 1, done, length, short, long, optax.tree.where(fine, point, s.best)
    )


def _slope(point: _Point, direction: Leaves) -> Array:
    return optax.tree.vdot(point.gradient, direction).astype(point.value.dtype)
