"""Minimising an objective that changes from step to step, with the batch, the key or a state.

After the last update, the same loop goes on for a few batches with the parameters held still, to
find the objective's mean there. So the objective is compiled only once.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from pbjax._jaxpr.compilation import compile_for, jit_by_structure
from pbjax._jaxpr.programs import Program, work
from pbjax._numerics.checks import is_traced
from pbjax._numerics.sharing import placed
from pbjax._numerics.trees import strongly_typed
from pbjax.optimize._execution import Code, End, Loop, computed_once
from pbjax.optimize._objective import Leaves, Objective, Stream, Suspect
from pbjax.optimize._views import Optimizer

_SMOOTHING = 0.9  # the decay of the running mean of the values
_MOST_MEASUREMENTS = 64  # batches

STATE_IN_LINE_SEARCH = (
    "state is updated once in each step, but a line search, as in L-BFGS, calls the objective many "
    "times in one: pass an optimizer without one, such as optax.adam(0.01)"
)


class NoisyState(NamedTuple):
    """The state of a stochastic training run, such as one on minibatches.

    Attributes:
        best: The parameters and the model's state at which `smoothed` was `lowest`. A run that
            fails returns them.
        smoothed: A running mean of the objective's values.
        last: The step after which the parameters are held still, to measure the objective.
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
    def measurements(self) -> int:
        """The number of batches on which the last point is measured: whole passes, if that few."""
        whole = self.stream.n // math.gcd(self.stream.n, self.stream.size)
        if self.stream.size and whole <= _MOST_MEASUREMENTS:
            return whole
        return min(_MOST_MEASUREMENTS, max(8, self.steps // 8))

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

    def end(self, state: NoisyState, log: Any) -> End:
        """Read the last point (or the best, if the run failed), its mean value and the status.

        Args:
            log: From row 1 on, the value and the auxiliary scalars before each update, and then in
                each of the `measurements`.
        """
        xp: Any = jnp if is_traced((state, log)) else np
        kept = _kept(state, state.code == Code.NAN)
        updates, figures = log[1 : self.steps + 1], log[self.steps + 1 :].mean(axis=0)
        is_flat = xp.ptp(log[1:, 0]) <= 4 * np.finfo(log.dtype).eps * abs(figures[0])
        code = xp.where(is_flat, Code.SATURATED, state.code).astype(np.int32)
        last = xp.where(code == Code.NAN, np.nan, figures)
        made, stream = xp.isfinite(updates[:, 0]).sum(dtype=np.int32), self.stream
        draw = np.arange(stream.size) % stream.n if stream.size else None, stream.key
        suspects = functools.partial(self._suspects, state, made)
        return End(kept, figures, code, made, xp.vstack([updates, last]), draw, suspects)

    def _suspects(self, state: NoisyState, steps: int) -> Iterator[Suspect]:
        """Yield (objective, parameters) for the last two steps, to find where a NaN arose."""
        for step in range(max(0, int(steps) - 1), int(steps) + 1):
            *draw, _ = self.stream.read(jnp.asarray(self.stream.cursor(step)))
            yield self._at_draw(state.model_state, *draw), [*map(jnp.asarray, state.params)]

    def _step(self, state: NoisyState) -> tuple[NoisyState, Array]:
        place = jnp.where(state.step == state.last, 0, state.cursor[2])  # to measure whole passes
        rows, key, cursor = self.stream.read((*state.cursor[:2], place, state.cursor[3]))
        with_gradient = jax.value_and_grad(self.objective, has_aux=True)
        now, is_held = (state.params, state.model_state), state.step >= state.last
        point = _kept(state, is_held & (state.code == Code.NAN))
        (value, (figures, model_state)), gradient = with_gradient(*point, rows, key)
        f = _refuse_line_search if self.objective.has_state else self._at_draw([], rows, key)
        updates, optimizer = self.optimizer.update(
            gradient, state.optimizer, state.params, value=value, grad=gradient, value_fn=f
        )
        params: Any = optax.apply_updates(state.params, updates)

        is_seen = (state.code != Code.NAN) & jnp.isfinite(value)
        smoothed = jnp.where(state.step == 0, value, value + _SMOOTHING * (state.smoothed - value))
        is_better = computed_once(is_seen & ~is_held & ~(smoothed > state.lowest))
        best, lowest = optax.tree.where(is_better, (now, smoothed), (state.best, state.lowest))
        # A run that has failed stays where it was, so that the cause can be found at that point.
        moves = computed_once(is_seen & ~is_held & jnp.isfinite(sum(map(_zero_if_finite, params))))
        params, model_state = optax.tree.where(moves, (params, model_state), now)
        code = jnp.int32(jnp.where(moves | (is_seen & is_held), state.code, Code.NAN))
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


def _kept(state: NoisyState, has_failed: Any) -> tuple[Leaves, Leaves]:
    """The parameters and the model's state: the best ones if `has_failed`, and else the latest."""
    now = state.params, state.model_state
    if is_traced(has_failed):
        return optax.tree.where(has_failed, state.best, now)
    return state.best if has_failed else now


def _zero_if_finite(x: Array) -> Array:
    return jnp.sum(0 * x)


def _refuse_line_search(params: Leaves) -> Array:
    raise ValueError(STATE_IN_LINE_SEARCH)
