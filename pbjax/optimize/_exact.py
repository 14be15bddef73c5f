"""Runs on an objective that is the same at every step: L-BFGS, or the caller's optimiser.

A run is one loop that calls the objective once in each round, so the objective is compiled once.
The first round looks at the start, and the last few probe around the end.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from pbjax._jaxpr import loops
from pbjax._jaxpr.compilation import compile_for, jit_by_structure, transformed
from pbjax._jaxpr.programs import Program, work
from pbjax._numerics.looping import computed_once
from pbjax._numerics.special import unit_vector
from pbjax._numerics.trees import strongly_typed
from pbjax.optimize._curvature import Curvature
from pbjax.optimize._diagnosis import Suspect
from pbjax.optimize._execution import End, Loop, logging
from pbjax.optimize._line_search import Point, Search
from pbjax.optimize._objective import Leaves, Objective
from pbjax.optimize._result import ASIDE, Code, has_risen, scattered
from pbjax.optimize._views import Optimizer

_PATIENCE = 3  # line searches in a row that gain nothing
_USUAL_STEPS = 200  # of L-BFGS


class ExactState(NamedTuple):
    """An exact run in progress.

    Attributes:
        best: The best parameters so far, whose figures are `lowest`.
        is_fresh: Whether the objective has yet to be called at `here`.
        idle: The line searches in a row that have gained nothing.
        probes: Those still to be made around the end.
        first: The value and the length of the gradient at the start.
        method: The optimiser's state, or L-BFGS's search and curvature.
    """

    step: Array
    code: Array
    here: Point
    best: Array
    lowest: Array
    is_fresh: Array
    idle: Array
    probes: Array
    first: Array
    method: Any

    @property
    def best_value(self) -> Array:
        return self.lowest[0].astype(self.best.dtype)


@dataclasses.dataclass(frozen=True)
class ExactRun:
    """Descend until the gradient is small beside the value, and keep the best point.

    Attributes:
        point_at: The objective, for a vector of parameters.
        update: From a point and the optimiser's state, the next parameters and state. None stands
            for L-BFGS.
        is_free: For each parameter, whether it can move. A frozen one's slope never vanishes.
    """

    point_at: Callable[[Array], Point]
    steps: Any
    tol: Any
    update: Callable[[Point, Any], tuple[Array, Any]] | None = None
    is_free: Any = True

    def step(self, state: ExactState) -> tuple[ExactState, Array]:
        """The state after one more call of the objective, and the figures where it then is."""
        here, is_probing = state.here, state.probes > 0
        if self.update:
            trial, method = self.update(here, state.method)
            method = optax.tree.where(state.is_fresh | is_probing, state.method, method)
            searches = bool(optax.tree.get_all_with_path(method, "num_linesearch_steps"))
        else:
            (search, curvature), searches = state.method, True
            trial = search.trial(here)
        trial = jnp.where(state.is_fresh, here.params, trial)
        found = target = self.point_at(jnp.where(is_probing, _probe(state, self.is_free), trial))
        arrives = ~is_probing
        if not self.update:
            search, has_ended = search.after(here, found, state.is_fresh)
            target, arrives = search.best, computed_once(arrives & has_ended)
            move, change = target.params - here.params, target.gradient - here.gradient
            curvature = curvature.after(move, change, arrives & ~state.is_fresh)
            anew = Search.along(_downhill(curvature, target.gradient), target)
            method = optax.tree.where(arrives, anew, search), curvature
        both = self._moved(state, target, searches), _probed(state, found.value)
        state = optax.tree.where(arrives, *both)._replace(method=method)
        return state, state.here.figures

    def _moved(self, state: ExactState, point: Point, searches: bool) -> ExactState:
        """The state after a step to `point`. `searches` says whether a line search found it."""
        free = point._replace(gradient=jnp.where(self.is_free, point.gradient, 0))
        value, slope = point.value, _norm(free.gradient)
        is_start, step = state.step < 0, state.step + 1
        idle = jnp.where(searches & (value >= state.best_value), state.idle + 1, 0)
        # Before the start the slope is 0, unless the run has inherited a neighbour's.
        first = jnp.stack([value, jnp.maximum(slope, state.first[1])])
        first = jnp.where(is_start, first, state.first)
        is_better = computed_once(is_start | ((value <= state.best_value) & free.is_finite))
        best = jnp.where(is_better, point.params, state.best)
        lowest = jnp.where(is_better, point.figures, state.lowest)

        eps, least = jnp.finfo(value.dtype).eps, lowest[0]
        gain = slope * jnp.maximum(1, _norm(point.params))  # of a move as long as the parameters
        is_at_best = value <= least + (self.tol**2 + 8 * eps) * abs(least)

        def is_stationary(start: Array) -> Array:
            # A minimum of 0 leaves no value to compare with, so there the start serves.
            has_vanished = (abs(value) <= self.tol**2 * start) & (slope <= self.tol * first[1])
            return is_at_best & ((gain <= self.tol * abs(value)) | has_vanished)

        # A small slope ends the run only once it has fallen: a saturated start has one too. And
        # beside a huge start, any bound would pass for 0.
        is_early = (slope <= first[1] / 10) & is_stationary(jnp.minimum(abs(first[0]), 1))
        is_stuck = idle >= _PATIENCE
        is_level = is_stuck & (gain <= eps**0.125 * abs(value))  # rounding hides what is left
        has_failed = ~free.is_finite
        has_ended = has_failed | is_early | is_stuck | (step >= self.steps)
        has_converged = is_level | (has_ended & is_stationary(abs(first[0])))
        code = jnp.where(is_stuck, Code.STALLED, Code.STEP_LIMIT)
        code = jnp.where(has_failed, Code.NAN, jnp.where(has_converged, Code.CONVERGED, code))
        probes = jnp.where(has_ended & ~has_failed, len(ASIDE) + (is_stuck & ~is_level), 0)
        code, idle, probes = (jnp.int32(x) for x in (code, idle, probes))
        is_fresh = jnp.array(False)
        return ExactState(
            step, code, point, best, lowest, is_fresh, idle, probes, first, state.method
        )


def exact_loop(
    f: Objective,
    start: Leaves,
    optimizer: Optimizer | None,
    frozen: tuple[bool, ...],
    *,
    steps: int,
    tol: float | None,
    warm_start: bool,
) -> tuple[Loop, ExactState]:
    """A compiled run from these parameters, and its first state."""
    x = jax.ShapeDtypeStruct((sum(leaf.size for leaf in start),), f.dtype)
    value_at = Program.of(lambda x: f(as_leaves(x, start)), x)
    point_at = transformed(_point_at, value_at, x)
    tol = float(jnp.finfo(f.dtype).eps) ** 0.5 if tol is None else tol
    figures, each = point_at.result.figures, 3 * work(value_at.jaxpr.eqns) + 100 * x.size
    if optimizer is None:  # its loop is traced only once for objectives of one structure
        total = each * min(steps, _USUAL_STEPS)
        state = jit_by_structure(_first_state, point_at, work=0)(start)
        advance = jit_by_structure(_advance_lbfgs, point_at, warm_start, work=total)
        return Loop(functools.partial(advance, steps, tol), figures, point_at), state

    def update(here: Point, before: Any) -> tuple[Array, Any]:
        params, gradient = (as_leaves(vector, start) for vector in here[:2])
        updates, after = optimizer.update(
            gradient, before, params, value=here.value, grad=gradient, value_fn=f.value
        )
        return as_vector(optax.apply_updates(params, updates)), optax.tree.cast_like(after, before)

    def begin(start: Leaves) -> ExactState:
        return _first_state(point_at, start)._replace(method=strongly_typed(optimizer.init(start)))

    def step(state: ExactState) -> tuple[ExactState, Array]:
        flags = [jnp.full(x.shape, not held) for x, held in zip(start, frozen, strict=True)]
        is_free = as_vector(flags) if any(frozen) else True
        return ExactRun(point_at.inlined(), steps, tol, update, is_free).step(state)

    state = compile_for(begin, start, work=0)(start)
    program = Program.of(step, state)
    return Loop(jit_by_structure(_advance, program, work=each * steps), figures, program), state


def exact_end(f: Objective, like: Leaves, state: ExactState, log: Any) -> End:
    """The best point of a finished run, as leaves like these."""

    def suspects() -> list[Suspect]:
        points = jnp.asarray(state.here.params), state.best + _ahead(state)
        return [(f.value, as_leaves(x, like)) for x in points]

    best = as_leaves(state.best, like)
    return End(best, [], state.lowest, state.code, state.step, log, (), suspects)


def as_vector(leaves: Leaves) -> Array:
    return jnp.concatenate([leaf.ravel() for leaf in leaves])


def as_leaves(vector: Any, like: Leaves) -> Leaves:
    """The inverse of `as_vector`, in NumPy or in JAX."""
    leaves, start = [], 0
    for leaf in like:
        part = vector[start : (start := start + leaf.size)]
        leaves.append(part.reshape(leaf.shape).astype(leaf.dtype))
    return leaves


def _point_at(value_at: Program, x: Array) -> Point:
    slope, (figures, _) = jax.grad(value_at, has_aux=True)(x)
    return Point(x, slope, figures)


def _first_state(point_at: Program, start: Leaves) -> ExactState:
    zero, x, figures = jnp.zeros((), jnp.int32), as_vector(start), point_at.result.figures
    here = Point(x, jnp.zeros_like(x), jnp.full(figures.shape, jnp.inf, figures.dtype))
    method = Search.along(here.gradient, here), Curvature.unknown(x)
    first = jnp.zeros(2, x.dtype)
    return ExactState(zero - 1, zero, here, x, here.figures, zero == 0, zero, zero, first, method)


def _advance_lbfgs(point_at: Program, warm_start: bool, steps: Any, tol: Any, *rest: Any) -> Any:
    return _advance(ExactRun(point_at.inlined(), steps, tol).step, *rest, inherits=warm_start)


def _advance(
    step: Callable[..., Any], state: ExactState, log: Array, stop: Array, *, inherits: bool = False
) -> Any:
    def going(both: tuple[ExactState, Array]) -> Array:
        state = both[0]
        return (state.probes > 0) | ((state.step < stop) & (state.code == Code.STEP_LIMIT))

    inherit = _inherit if inherits else None
    return loops.while_loop(going, logging(step), (state, log), inherit=inherit)


def _inherit(own: tuple[ExactState, Array], neighbour: tuple[ExactState, Array]) -> Any:
    """A run that has not begun starts where its neighbour converged, with its curvature."""
    (state, log), (theirs, _) = own, neighbour
    here, method = state.here._replace(params=theirs.best), (state.method[0], theirs.method[1])
    heir = state._replace(here=here, first=theirs.first, method=method)
    return optax.tree.where((state.step < 0) & (theirs.code == Code.CONVERGED), heir, state), log


def _probe(state: ExactState, is_free: Any) -> Array:
    """A step aside from the best point, or first of all for a stalled run, one just downhill."""
    length = jnp.asarray(ASIDE, state.best.dtype)[len(ASIDE) - state.probes]
    aside = length * scattered(jnp, state.best)
    return state.best + jnp.where(state.probes > len(ASIDE), _ahead(state, is_free), aside)


def _ahead(state: ExactState, is_free: Any = True) -> Array:
    """A short step downhill. A line search backs away from NaN, and so comes to rest against it."""
    gradient = jnp.where(is_free, state.here.gradient, 0)
    return -1e-3 * jnp.maximum(1, _norm(state.here.params)) / _norm(gradient) * gradient


def _probed(state: ExactState, value: Array) -> ExactState:
    """The state after a probe, if it was one. Away from a minimum the value rises at once."""
    is_ahead = state.probes > len(ASIDE)
    is_blocked = is_ahead & jnp.isnan(value)
    is_clear = ~is_ahead & has_risen(value, state.best_value)
    code = jnp.where((state.probes == 1) & ~is_clear, Code.SATURATED, state.code)
    probes = jnp.where(is_blocked | is_clear, 0, jnp.maximum(0, state.probes - 1))
    return state._replace(code=jnp.int32(jnp.where(is_blocked, Code.NAN, code)), probes=probes)


def _downhill(curvature: Curvature, gradient: Array) -> Array:
    """Bounds have small slopes. So with no curvature to go by, the first try has length 1."""
    uphill = curvature.uphill(gradient)
    along = jnp.sum(uphill * gradient)
    return -jnp.where((along > 0) & (along < jnp.inf), uphill, unit_vector(gradient))


def _norm(x: Array) -> Array:
    return jnp.sqrt(jnp.sum(x * x))
