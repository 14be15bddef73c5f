"""Runs on an objective that changes from step to step, with the batch, the key or a state."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from pbjax._jaxpr.compilation import compile_for, jit_by_structure
from pbjax._jaxpr.programs import Program, work
from pbjax._numerics.checks import is_traced
from pbjax._numerics.looping import blocked_while, computed_once
from pbjax._numerics.sharing import placed
from pbjax._numerics.trees import strongly_typed
from pbjax.optimize._diagnosis import Suspect
from pbjax.optimize._execution import Loop, logging
from pbjax.optimize._objective import Leaves, Objective
from pbjax.optimize._result import Code
from pbjax.optimize._stream import Stream
from pbjax.optimize._views import Optimizer

_BLOCK = 16  # the most steps between two waits of an accelerator
_SMOOTHING = 0.9

STATE_IN_LINE_SEARCH = (
    "state is updated once in each step, but a line search, as in L-BFGS, calls the objective many "
    "times in one: pass an optimizer without one, such as optax.adam(0.01)"
)


class NoisyState(NamedTuple):
    """A noisy run in progress.

    Attributes:
        best: The parameters and the model's state at which `smoothed` was `lowest`. A run needs
            them only if it fails, so past `last` the sum of the gradients takes the former's place.
        smoothed: A running mean of the values.
        last: The step from which on the parameters are held still, so that they can be assessed.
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
    """Take every step allowed. One value is too noisy to rank points by, so return the last."""

    objective: Objective
    optimizer: Optimizer
    stream: Stream
    steps: int

    def compiled(self, params: Leaves) -> tuple[Loop, NoisyState]:
        """The run's loop, and its first state."""
        init = compile_for(lambda x: strongly_typed(self.optimizer.init(x)), params, work=0)
        zero, nan = np.int32(0), np.full((), np.nan, self.objective.dtype)
        start, cursor = (params, self.objective.first_state), self.stream.cursor(0)
        state = NoisyState(
            zero, zero, *start, start, nan, nan, init(params), cursor, np.int32(self.steps)
        )
        step = Program.of(self._step, state)
        if not is_traced(state):  # once, for the loop and for the assessment
            step = dataclasses.replace(step, constants=placed(step.constants))
        advance = jit_by_structure(_advance, step, work=self.steps * work(step.jaxpr.eqns))
        return Loop(advance, step.result[1], step), state

    def suspects(self, state: NoisyState, steps: int) -> Iterator[Suspect]:
        """The steps in which a run that ended in NaN may have met it: in a slope, or in a value."""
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
        # A run that has failed stays where it was, since `suspects` needs that point.
        moves = computed_once(is_seen & ~is_held & jnp.isfinite(sum(map(_zero_if_finite, params))))
        params, model_state = optax.tree.where(moves, (params, model_state), now)
        is_fine = moves | (is_seen & is_held) | (state.step > state.last)
        code = jnp.int32(jnp.where(is_fine, state.code, Code.NAN))
        optimizer = optax.tree.cast_like(optimizer, state.optimizer)
        kept = params, model_state, best, lowest, smoothed, optimizer
        after = NoisyState(state.step + 1, code, *kept, cursor, state.last)
        return after, jnp.where(is_seen | is_held, figures, jnp.nan)

    def _at_draw(self, model_state: Leaves, *draw: Any) -> Callable[[Leaves], Array]:
        """The objective as a function of the parameters alone."""
        return lambda params: self.objective.value(params, model_state, *draw)


def _advance(step: Program, state: NoisyState, log: Array, stop: Array) -> Any:
    # A run that has met NaN idles to the end, so that under vmap all runs share one stream.
    return blocked_while(lambda x: x[0].step < stop, logging(step), (state, log), block=_BLOCK)


def _zero_if_finite(x: Array) -> Array:
    return jnp.sum(0 * x)


def _refuse_line_search(params: Leaves) -> Array:
    raise ValueError(STATE_IN_LINE_SEARCH)
