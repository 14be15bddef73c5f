"""Minimising a deterministic objective, by L-BFGS or by the caller's optimiser.

A run is one loop that calls the objective once in each iteration, so the objective is compiled
once. The first iteration evaluates the start, and the last few probe around the end.

The line search is not optax's, which calls the objective inside `lax.cond` and a loop of its own.
Under `vmap` that copies all data for every run, and makes all runs wait for the longest search.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from pbjax._jaxpr import loops
from pbjax._jaxpr.compilation import compile_for, jit_by_structure, transformed
from pbjax._jaxpr.programs import Program, work
from pbjax._numerics.special import unit_vector
from pbjax._numerics.trees import strongly_typed
from pbjax.optimize._execution import Code, End, Loop, computed_once
from pbjax.optimize._objective import Leaves, Objective, Suspect
from pbjax.optimize._views import Optimizer, frozen_leaves

_DECREASE, _CURVATURE = 1e-4, 0.9  # the constants of the weak Wolfe conditions
_MOST_TRIALS = 30  # in one line search
MEMORY = 10  # the number of steps that L-BFGS remembers
_PATIENCE = 3  # a run has stalled after this many line searches in a row gain nothing
_USUAL_STEPS = 200  # the expected length of a run of L-BFGS, which sets XLA's optimisation level
# The lengths of the steps aside from a run's end that tell a minimum from a plateau.
_ASIDE = [sign * length for length in (1, 10, 0.1, 100, 0.01) for sign in (1, -1)]


class Point(NamedTuple):
    """A vector of parameters, with the objective's gradient and value there.

    Attributes:
        figures: One vector of the value, followed by the scalars of the aux.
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
    """A line search for the weak Wolfe conditions, which advances by one evaluation at a time.

    It doubles the step until it is too long, and then brackets. Where rounding has made the value
    flat, as it is for a bound near 1, it goes by the directional derivative alone.

    Attributes:
        marks: The step size to try next, the largest that was too short, the smallest that was too
            long, and the number of trials made.
        best: The point at the largest step size that was too short, or else the start.
    """

    direction: Array
    marks: Array
    best: Point

    @classmethod
    def along(cls, direction: Array, start: Point) -> Self:
        """Begin a search along `direction`, with a first step size of 1."""
        return cls(direction, jnp.array([1, 0, jnp.inf, 0], direction.dtype), start)

    def trial(self, start: Point) -> Array:
        """The parameters to try next."""
        return start.params + self.marks[0] * self.direction

    def after(self, start: Point, found: Point, is_forced: Array) -> tuple["Search", Array]:
        """Update the search with the trial `found`, and say whether it has ended.

        If `is_forced`, the trial is accepted whatever its value.
        """
        length, short, long, trials = self.marks
        first_slope, slope = (jnp.sum(x.gradient * self.direction) for x in (start, found))
        rise = found.value - start.value
        noise = 4 * jnp.finfo(rise.dtype).eps * abs(start.value)
        lower = rise < jnp.minimum(_DECREASE * length * first_slope, -noise)
        level = (rise <= noise) & (slope <= -_CURVATURE * first_slope)
        fine = computed_once(((lower | level) & found.is_finite) | is_forced)

        # Until a trial is accepted, shrink the step to the minimum of a fitted parabola.
        share = jnp.clip(jnp.nan_to_num(0.5 / (1 - rise / (length * first_slope))), 0.1, 0.5)
        short, long = jnp.where(fine, length, short), jnp.where(fine, long, length)
        between = jnp.where(short > 0, (short + long) / 2, share * long)
        marks = jnp.stack([jnp.where(long < jnp.inf, between, 2 * short), short, long, trials + 1])
        has_ended = (fine & (slope >= _CURVATURE * first_slope)) | (trials + 1 >= _MOST_TRIALS)
        best = optax.tree.where(fine, found, self.best)
        return Search(self.direction, marks, best), has_ended | is_forced


class Curvature(NamedTuple):
    """L-BFGS's estimate of the inverse Hessian, applied by a few matrix products.

    Each half of the usual two-loop recursion solves a triangular system (Byrd, Nocedal and
    Schnabel, 1994). Here the inverse of that triangle is kept up to date instead.

    Attributes:
        inverse: The inverse of the matrix of move·change, where no move is newer than the change.
        products: The diagonal of that matrix.
        scale: The inverse curvature along the newest step, or 0 before the first.
        count: The steps remembered so far.
        moves: The latest steps, one in each row. An unused row holds zeros.
        changes: The change of the gradient along each of those steps.
    """

    moves: Array
    changes: Array
    inverse: Array
    products: Array
    scale: Array
    count: Array  # type: ignore[assignment]

    @classmethod
    def unknown(cls, like: Array) -> Self:
        """An L-BFGS history with no steps yet, for vectors of the length and type of `like`."""
        shapes = (MEMORY, len(like)), (MEMORY, len(like)), (MEMORY, MEMORY), (MEMORY,), ()
        moves, changes, inverse, products, scale = (jnp.zeros(s, like.dtype) for s in shapes)
        return cls(moves, changes, inverse, products, scale, jnp.zeros((), jnp.int32))

    def after(self, move: Array, change: Array, is_made: Array) -> "Curvature":
        """Add a step and its gradient change to the L-BFGS history, in place of the oldest.

        The history is returned unchanged unless `is_made` is true and the curvature is positive.
        """
        product = _dot(move, change)
        scale = product / _dot(change, change)
        is_kept = computed_once(is_made & (scale > 0) & jnp.isfinite(scale + 1 / product))
        new = is_kept & (jnp.arange(MEMORY) == self.count % MEMORY)
        # Deleting a triangle's oldest row and column just deletes them from its inverse.
        older = jnp.where(new | new[:, None], 0, self.inverse)
        column = (new - _dot(older, _dot(self.moves, change))) / product
        return Curvature(
            jnp.where(new[:, None], move, self.moves),
            jnp.where(new[:, None], change, self.changes),
            jnp.where(new, column[:, None], older),
            jnp.where(new, product, self.products),
            jnp.where(is_kept, scale, self.scale),
            self.count + is_kept,
        )

    def uphill(self, gradient: Array) -> Array:
        """Multiply `gradient` by the estimated inverse Hessian. It gives zeros before any step."""
        first = _dot(self.inverse, _dot(self.moves, gradient))
        rest = self.scale * (gradient - _dot(first, self.changes))
        second = _dot(self.products * first - _dot(self.changes, rest), self.inverse)
        return rest + _dot(second, self.moves)


def _dot(x: Array, y: Array) -> Array:
    return jnp.matmul(x, y, precision="highest")


class ExactState(NamedTuple):
    """The state of a run on a deterministic objective.

    Attributes:
        best: The best parameters so far.
        is_fresh: Whether the objective has yet to be called at the current point, `here`.
        idle: The line searches in a row that have gained nothing.
        probes: The evaluations still to be made near the final point, to test it is a minimum.
        first: The value and the gradient's norm at the start.
        method: The optimiser's state, or L-BFGS's search and curvature.
        lowest: The value and the scalars of the objective's auxiliary output at `best`.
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
    """Deterministic minimisation, which ends once the gradient is small relative to the value.

    Attributes:
        point_at: Evaluates the objective and its gradient at a vector of parameters.
        update: Takes a point and the optimiser's state to the next parameters and state. None
            stands for L-BFGS.
        is_free: Whether each parameter can move. The test for convergence ignores the others.
    """

    point_at: Callable[[Array], Point]
    steps: Any
    tol: Any
    update: Callable[[Point, Any], tuple[Array, Any]] | None = None
    is_free: Any = True

    def step(self, state: ExactState) -> tuple[ExactState, Array]:
        """Call the objective once. Return the new state, and its current value and aux scalars."""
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
        """Update the state and its status after a step to `point`, by line search if `searches`."""
        free = point._replace(gradient=jnp.where(self.is_free, point.gradient, 0))
        value, slope = point.value, _norm(free.gradient)
        is_start, step = state.step < 0, state.step + 1
        idle = jnp.where(searches & (value >= state.best_value), state.idle + 1, 0)
        # `state.first` is still 0 at the start, unless a warm start copied it from a neighbour.
        first = jnp.stack([value, jnp.maximum(slope, state.first[1])])
        first = jnp.where(is_start, first, state.first)
        is_better = computed_once(is_start | ((value <= state.best_value) & free.is_finite))
        best = jnp.where(is_better, point.params, state.best)
        lowest = jnp.where(is_better, point.figures, state.lowest)

        eps, least = jnp.finfo(value.dtype).eps, lowest[0]
        gain = slope * jnp.maximum(1, _norm(point.params))  # from a step as long as the parameters
        is_at_best = value <= least + (self.tol**2 + 8 * eps) * abs(least)

        def is_stationary(start: Array) -> Array:
            # A relative tolerance fails at a minimum of 0, so compare with the start's value too.
            has_vanished = (abs(value) <= self.tol**2 * start) & (slope <= self.tol * first[1])
            return is_at_best & ((gain <= self.tol * abs(value)) | has_vanished)

        # A small gradient ends the run only if it has fallen, since a saturated start has one too.
        # The start's value is capped at 1, since any bound would look like 0 beside a huge one.
        is_early = (slope <= first[1] / 10) & is_stationary(jnp.minimum(abs(first[0]), 1))
        is_stuck = idle >= _PATIENCE
        is_level = is_stuck & (gain <= eps**0.125 * abs(value))  # rounding hides any further gain
        has_failed = ~free.is_finite
        has_ended = has_failed | is_early | is_stuck | (step >= self.steps)
        has_converged = is_level | (has_ended & is_stationary(abs(first[0])))
        code = jnp.where(is_stuck, Code.STALLED, Code.STEP_LIMIT)
        code = jnp.where(has_failed, Code.NAN, jnp.where(has_converged, Code.CONVERGED, code))
        probes = jnp.where(has_ended & ~has_failed, len(_ASIDE) + (is_stuck & ~is_level), 0)
        code, idle, probes = (jnp.int32(x) for x in (code, idle, probes))
        is_fresh = jnp.array(False)
        return ExactState(
            step, code, point, best, lowest, is_fresh, idle, probes, first, state.method
        )


def exact_loop(
    f: Objective, optimizer: Optimizer | None, *, steps: int, tol: float | None, warm_start: bool
) -> tuple[Loop, ExactState]:
    """Build the compiled loop that minimises a deterministic `f`, and its first state."""
    start = f.start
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
        return ExactRun(point_at.flat(depth=1), steps, tol, update, is_free).step(state)

    state, frozen = compile_for(begin, start, work=0)(start), frozen_leaves(optimizer, start)
    program = Program.of(step, state)
    return Loop(jit_by_structure(_advance, program, work=each * steps), figures, program), state


def exact_end(f: Objective, state: ExactState, log: Any) -> End:
    """Read the best point and the status from the last state of a deterministic run."""

    def suspects() -> list[Suspect]:
        points = jnp.asarray(state.here.params), state.best + _ahead(state)
        return [(f.value, as_leaves(x, f.start)) for x in points]

    trained: Any = as_leaves(state.best, f.start), []
    return End(trained, state.lowest, state.code, state.step, log, (), suspects)


def as_vector(leaves: Leaves) -> Array:
    return jnp.concatenate([leaf.ravel() for leaf in leaves])


def as_leaves(vector: Any, like: Leaves) -> Leaves:
    """Cut a NumPy or JAX vector into arrays with the shapes and types of `like`."""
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
    return _advance(ExactRun(point_at.flat(depth=1), steps, tol).step, *rest, inherits=warm_start)


def _advance(
    step: Callable[..., Any], state: ExactState, log: Array, stop: Array, *, inherits: bool = False
) -> Any:
    def going(both: tuple[ExactState, Array]) -> Array:
        state = both[0]
        return (state.probes > 0) | ((state.step < stop) & (state.code == Code.STEP_LIMIT))

    body, inherit = functools.partial(Loop.body, step), _inherit if inherits else None
    return loops.while_loop(going, body, (state, log), inherit=inherit)


def _inherit(own: tuple[ExactState, Array], neighbour: tuple[ExactState, Array]) -> Any:
    """Give the run `own`, if not begun, a converged neighbour's parameters and L-BFGS history."""
    (state, log), (theirs, _) = own, neighbour
    here, method = state.here._replace(params=theirs.best), (state.method[0], theirs.method[1])
    heir = state._replace(here=here, first=theirs.first, method=method)
    return optax.tree.where((state.step < 0) & (theirs.code == Code.CONVERGED), heir, state), log


def _probe(state: ExactState, is_free: Any) -> Array:
    """Return the next point to evaluate after a run ends, to tell a minimum from a plateau.

    It is a pseudo-random perturbation of the best point. A stalled run first tries a gradient step.
    """
    length = jnp.asarray(_ASIDE, state.best.dtype)[len(_ASIDE) - state.probes]
    bits = jnp.arange(1, state.best.size + 1, dtype=np.uint32) * np.uint32(0x9E3779B9)
    scatter = bits.astype(np.int32).astype(length.dtype) * 2.0**-31  # within ±1
    aside = length * scatter * jnp.maximum(1, abs(state.best))
    return state.best + jnp.where(state.probes > len(_ASIDE), _ahead(state, is_free), aside)


def _ahead(state: ExactState, is_free: Any = True) -> Array:
    """Return a short step along the negative gradient, to find a NaN that stalled a line search."""
    gradient = jnp.where(is_free, state.here.gradient, 0)
    return -1e-3 * jnp.maximum(1, _norm(state.here.params)) / _norm(gradient) * gradient


def _probed(state: ExactState, value: Array) -> ExactState:
    """Update the status from the objective's `value` at a test point near the final parameters.

    It becomes "saturated" if no test point is higher, and "nan" if a gradient step gives NaN.
    """
    is_ahead = state.probes > len(_ASIDE)
    is_blocked = is_ahead & jnp.isnan(value)
    is_clear = ~is_ahead & (value > state.best_value + 1e-4 * abs(state.best_value))
    code = jnp.where((state.probes == 1) & ~is_clear, Code.SATURATED, state.code)
    probes = jnp.where(is_blocked | is_clear, 0, jnp.maximum(0, state.probes - 1))
    return state._replace(code=jnp.int32(jnp.where(is_blocked, Code.NAN, code)), probes=probes)


def _downhill(curvature: Curvature, gradient: Array) -> Array:
    """L-BFGS's search direction. Without usable curvature it is the negative unit gradient.

    Bounds have small gradients, so an unscaled first step would be far too short.
    """
    uphill = curvature.uphill(gradient)
    along = jnp.sum(uphill * gradient)
    return -jnp.where((along > 0) & (along < jnp.inf), uphill, unit_vector(gradient))


def _norm(x: Array) -> Array:
    return jnp.sqrt(jnp.sum(x * x))
