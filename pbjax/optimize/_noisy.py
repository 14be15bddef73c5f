"""Minimising an objective that changes from step to step, with the batch, the key or a state.

After the last step, the objective is evaluated at a few points around the end, to find its mean
value and whether more steps would gain anything. A concrete run is then judged in NumPy, so that
little or nothing is compiled beside its loop.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from pbjax._jaxpr.compilation import BRIEF, compile_for, jit_by_structure
from pbjax._jaxpr.programs import Program, work
from pbjax._numerics.checks import is_traced
from pbjax._numerics.sharing import placed
from pbjax._numerics.trees import strongly_typed
from pbjax.optimize._execution import ASIDE, Code, End, Loop, computed_once, has_risen, scattered
from pbjax.optimize._objective import Leaves, Objective, Stream, Suspect
from pbjax.optimize._views import Optimizer, frozen_leaves

_SMOOTHING = 0.9  # the decay of the running mean of the values

STATE_IN_LINE_SEARCH = (
    "state is updated once in each step, but a line search, as in L-BFGS, calls the objective many "
    "times in one: pass an optimizer without one, such as optax.adam(0.01)"
)

_MOST_DRAWS = 32  # the most batches and keys on which one trial point is evaluated
# The trial steps from the end, as pairs. The first number is the length along the negative
# gradient, relative to the parameters' norm; it may be negative, since noise can reverse the
# gradient. The second is the length along the line from the start to the end, relative to that.
_FURTHER = (
    *((downhill, 0) for downhill in (0, 1e-3, 1e-2, -1e-2, 1e-1, -1e-1, 1)),
    *((0, onward) for onward in (0.03, 0.3)),
)
_RESOLUTION = 30  # a run is too noisy to judge if noise could hide a gain of this many tol


class NoisyState(NamedTuple):
    """The state of a stochastic training run, such as one on minibatches.

    Attributes:
        best: The parameters and the model's state at which `smoothed` was `lowest`. Only a failed
            run needs them, so after step `last`, `best[0]` is reused to sum the gradients.
        smoothed: A running mean of the objective's values.
        last: The step after which the parameters are held still, so that they can be assessed.
    """

    step: Any
    code: Any
    params: Leaves
    model_state: Leaves
    best: tuple[Leaves, Leaves]
    lowest: Any
    smoothed: Any
    optimizer: Any
    cursor: Any
    last: Any


@dataclasses.dataclass(frozen=True)
class NoisyRun:
    """Stochastic minimisation, which takes all steps and keeps the last, as values are noisy."""

    objective: Objective
    given: Optimizer | None
    stream: Stream
    steps: int

    @functools.cached_property
    def optimizer(self) -> Optimizer:
        adam = optax.adam(optax.cosine_decay_schedule(0.05, self.steps))
        return self.given or optax.with_extra_args_support(adam)

    @property
    def draws(self) -> int:
        """The number of batches on which a point is evaluated once the run has ended."""
        return min(_MOST_DRAWS, max(8, self.steps // 16))

    def compiled(self) -> tuple[Loop, NoisyState]:
        """Build the run's compiled loop, and its first state."""
        params = self.objective.start
        init = compile_for(lambda x: strongly_typed(self.optimizer.init(x)), params, work=0)
        zero, nan = np.int32(0), np.full((), np.nan, self.objective.dtype)
        start, cursor = (params, self.objective.first_state), self.stream.cursor(0)
        state = NoisyState(
            zero, zero, *start, start, nan, nan, init(params), cursor, np.int32(self.steps)
        )
        step = Program.of(self._step, state)
        if not is_traced(state):  # move the data to the device once, for all later calls
            step = dataclasses.replace(step, constants=placed(step.constants))
        advance = jit_by_structure(_advance, step, work=self.steps * work(step.jaxpr.eqns))
        return Loop(advance, step.result[1], step), state

    def suspects(self, state: NoisyState, steps: int) -> Iterator[Suspect]:
        """Yield (objective, parameters) for the last two steps, to find where a NaN arose."""
        for step in range(max(0, int(steps) - 1), int(steps) + 1):
            *draw, _ = self.stream.read(jnp.asarray(self.stream.cursor(step)))
            yield self._at_draw(state.model_state, *draw), [*map(jnp.asarray, state.params)]

    def _step(self, state: NoisyState) -> tuple[NoisyState, Array]:
        rows, key, cursor = self.stream.read(state.cursor)
        with_gradient = jax.value_and_grad(self.objective, has_aux=True)
        now = state.params, state.model_state
        (value, (figures, model_state)), gradient = with_gradient(*now, rows, key)
        f = _refuse_line_search if self.objective.has_state else self._at_draw([], rows, key)
        updates, optimizer = self.optimizer.update(
            gradient, state.optimizer, state.params, value=value, grad=gradient, value_fn=f
        )
        params: Any = optax.apply_updates(state.params, updates)

        is_held, is_seen = state.step >= state.last, (state.code != Code.NAN) & jnp.isfinite(value)
        smoothed = jnp.where(state.step == 0, value, value + _SMOOTHING * (state.smoothed - value))
        is_better = computed_once(is_seen & ~is_held & ~(smoothed > state.lowest))
        best, lowest = optax.tree.where(is_better, (now, smoothed), (state.best, state.lowest))
        total = optax.tree.where(state.step > state.last, best[0], optax.tree.zeros_like(params))
        total = optax.tree.add(total, gradient)
        best = optax.tree.where(computed_once(is_seen & is_held), total, best[0]), best[1]
        # A run that has failed stays where it was, so that the cause can be found at that point.
        moves = computed_once(is_seen & ~is_held & jnp.isfinite(sum(map(_zero_if_finite, params))))
        params, model_state = optax.tree.where(moves, (params, model_state), now)
        is_fine = moves | (is_seen & is_held) | (state.step > state.last)
        code = jnp.int32(jnp.where(is_fine, state.code, Code.NAN))
        optimizer = optax.tree.cast_like(optimizer, state.optimizer)
        kept = params, model_state, best, lowest, smoothed, optimizer
        after = NoisyState(state.step + 1, code, *kept, cursor, state.last)
        return after, jnp.where(is_seen | is_held, figures, jnp.nan)

    def _at_draw(self, model_state: Leaves, *draw: Any) -> Callable[[Leaves], Array]:
        """Return the objective as a function of the parameters alone, for a fixed batch and key."""
        return lambda params: self.objective.value(params, model_state, *draw)


def _advance(step: Program, state: NoisyState, log: Array, stop: Array) -> Any:
    # A run that has met NaN idles to the end, so that under vmap all runs share their batches.
    body = functools.partial(Loop.body, step)
    return lax.while_loop(lambda x: x[0].step < stop, body, (state, log))


def _zero_if_finite(x: Array) -> Array:
    return jnp.sum(0 * x)


def _refuse_line_search(params: Leaves) -> Array:
    raise ValueError(STATE_IN_LINE_SEARCH)


class _Around(NamedTuple):
    """A run's final parameters, with the directions in which to test for further improvement.

    Attributes:
        downhill: The negative gradient, scaled to the norm of the parameters.
        onward: The end minus the start.
    """

    params: Leaves
    model_state: Leaves
    downhill: Leaves
    onward: Leaves

    def moved(self, xp: Any, shares: Any) -> Leaves:
        """The final parameters plus `shares` · (descent step, the run's net move, random step)."""
        ways = zip(self.params, self.downhill, self.onward, strict=True)
        return [
            (x + shares[0] * down + shares[1] * on + shares[2] * scattered(xp, x)).astype(x.dtype)
            for x, down, on in ways
        ]


class _Trial(NamedTuple):
    """A point near a run's final parameters, to evaluate on `draws` batches from `cursor` on."""

    shares: Any
    cursor: Any
    draws: Any


@np.errstate(all="ignore")
def noisy_end(run: NoisyRun, loop: Loop, state: NoisyState, log: Any, tol: float) -> End:
    """Return a stochastic run's `End`: its last point (best, if it failed), mean value and status.

    Args:
        state: The state after `run.draws` more steps in which the parameters were held still.
        log: The value and auxiliary scalars before each update, from row 1 on. Row 0 is blank.
    """
    xp: Any = jnp if is_traced((state, log)) else np
    trace = log[1:, 0]
    has_failed, now = state.code == Code.NAN, (state.params, state.model_state)
    kept = jax.tree.map(lambda x, y: x if x is y else _either(has_failed, x, y), state.best, now)
    (params, model_state), stream, draws = kept, run.stream, run.draws
    made = xp.isfinite(trace).sum(dtype=np.int32)
    draw = np.arange(stream.size) % stream.n if stream.size else None, stream.key
    suspects = functools.partial(run.suspects, state, made)
    if not tol:  # no run can converge, so the last steps' figures serve
        figures = log[1:][-draws:].mean(axis=0)
        code = xp.where(has_failed, Code.NAN, Code.STEP_LIMIT).astype(np.int32)
        return End(kept, figures, code, made, xp.vstack([log[1:], figures]), draw, suspects)

    origin = run.objective.start
    frozen = frozen_leaves(run.given, origin) if run.given else [False] * len(origin)
    uphill = [xp.nan_to_num(x) * (not held) for x, held in zip(state.best[0], frozen, strict=True)]
    slope, size = (xp.sqrt(sum(xp.sum(x * x) for x in tree)) for tree in (uphill, params))
    downhill = [xp.nan_to_num(-xp.maximum(1, size) / slope * x) for x in uphill]
    onward = [xp.nan_to_num(x - xp.asarray(y)) for x, y in zip(params, origin, strict=True)]

    # All trial points are evaluated on the same batches and keys, so most of the noise cancels.
    same, batches = run.steps + draws, stream.batches_in_whole_passes if stream.size else 32
    trials = [_Trial((*shares, 0), stream.cursor(same), draws) for shares in _FURTHER]
    trials += [_Trial((0, 0, length), stream.cursor(same), 1) for length in ASIDE]
    trials += [
        _Trial((0, 0, 0), stream.cursor(same + draws + k, k), min(_MOST_DRAWS, batches - k))
        for k in range(0, batches, _MOST_DRAWS)
    ]
    found = _figures(run, loop, state, _Around(params, model_state, downhill, onward), trials)
    further, aside, whole = xp.split(found, [len(_FURTHER), len(_FURTHER) + len(ASIDE)])
    figures = whole.reshape(-1, whole.shape[-1])[:batches].mean(axis=0)

    # A relative tolerance fails at a minimum of 0, so the start's value is added.
    negligible = tol * (abs(figures[0]) + tol * abs(trace[0]))
    is_settled = _is_level(xp, trace, tol) & _is_flat(further[:, :draws, 0], negligible)
    has_failed |= ~xp.isfinite(figures[0])
    is_saturated = ~has_risen(aside[:, 0, 0], further[0, 0, 0]).any()
    codes = [Code.NAN, Code.SATURATED, Code.CONVERGED]
    code = xp.select([has_failed, is_saturated, is_settled], codes, Code.STEP_LIMIT)
    code = code.astype(np.int32)
    log = xp.vstack([log[1:], xp.where(has_failed, np.nan, figures)], dtype=log.dtype)
    return End(kept, figures, code, made, log, draw, suspects)


def _figures(
    run: NoisyRun, loop: Loop, state: NoisyState, around: _Around, trials: list[_Trial]
) -> Any:
    """Evaluate the objective and its auxiliary scalars at test points near the final parameters.

    The result has the shape (trials, batches, scalars), padded with NaN. A cheap objective is
    evaluated by the training loop. A costly one is compiled again without its gradient.
    """
    trials = [
        _Trial(np.array(shares, run.objective.dtype), cursor, np.int32(draws))
        for shares, cursor, draws in trials
    ]
    is_concrete, draws = not is_traced((state, around)), sum(trial.draws for trial in trials)
    zero = np.int32(0)
    held = state._replace(step=zero, code=zero, model_state=around.model_state, last=zero - 1)
    if is_concrete and draws * work(loop.program.jaxpr.eqns) < BRIEF:
        found = np.stack([loop.blank(_MOST_DRAWS - 1)] * len(trials))
        for rows, trial in zip(found, trials, strict=True):
            there = held._replace(params=around.moved(np, trial.shares), cursor=trial.cursor)
            rows[: trial.draws] = loop.stretch(there, trial.draws)[1]
        return found
    compiled = jit_by_structure(
        _on_draws, loop.program.only(lambda both: (both[1], both[0].cursor))
    )
    if is_concrete:
        return np.stack([*map(functools.partial(compiled, *placed((held, around))), trials)])
    stacked = jax.tree.map(lambda *x: np.stack(x), *trials)
    return lax.map(functools.partial(compiled, held, around), stacked)


def _on_draws(draw: Program, held: NoisyState, around: _Around, trial: _Trial) -> Array:
    there, like = held._replace(params=around.moved(jnp, trial.shares)), draw.result[0]

    def one(k: Array, both: tuple[Array, Array]) -> tuple[Array, Array]:
        figures, cursor = draw(there._replace(cursor=both[1]))
        return both[0].at[k].set(figures), cursor

    blank = jnp.full((_MOST_DRAWS, *like.shape), jnp.nan, like.dtype)
    return lax.fori_loop(np.int32(0), trial.draws, one, (blank, trial.cursor))[0]


def _either(condition: Any, x: Any, y: Any) -> Any:
    return jnp.where(condition, x, y) if is_traced(condition) else x if condition else y


def _is_level(xp: Any, values: Any, tol: float) -> Any:
    """Whether the means of the last two quarters of `values` agree to within noise and `tol`."""
    if (quarter := len(values) // 4) < 5:
        return np.False_
    before, after = values[-2 * quarter :].reshape(2, quarter)
    error = xp.sqrt(xp.mean(xp.diff(after) ** 2) / quarter)
    return abs(before.mean() - after.mean()) <= 3 * error + tol * abs(after.mean())


def _is_flat(values: Any, negligible: Any) -> Any:
    """Whether no test point is lower than the final parameters, with noise small enough to tell.

    `values` has a row of objective values per point, the final parameters first. A level training
    curve would not suffice: noise may hide its fall, or the learning rate may be tiny.
    """
    gains = values[0] - values[1:]
    gain, doubt = gains.mean(axis=1), 2 * gains.std(axis=1, ddof=1) / gains.shape[1] ** 0.5
    # A step that leaves the objective's domain gives NaN, which is no gain.
    return ~((gain - doubt > negligible) | (gain + doubt > _RESOLUTION * negligible)).any()
