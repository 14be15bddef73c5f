"""How a noisy run ended: its mean value, and whether further steps would gain anything.

The objective is called at a few points around the end. A concrete run is then judged in NumPy, so
that little or nothing is compiled beside its loop.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pbjax._jaxpr.compilation import BRIEF, jit_by_structure
from pbjax._jaxpr.programs import Program, work
from pbjax._numerics.checks import is_traced
from pbjax._numerics.sharing import placed
from pbjax.optimize._execution import End, Loop
from pbjax.optimize._noisy import NoisyRun, NoisyState
from pbjax.optimize._objective import Leaves
from pbjax.optimize._result import ASIDE, Code, has_risen, scattered

_MOST_DRAWS = 32  # at one point
# Further steps to try. One part is downhill, as a share of the parameters' size, and may be
# negative since noise can turn the gradient round. The other is onward, as a share of the way made.
_FURTHER = (
    *((downhill, 0) for downhill in (0, 1e-3, 1e-2, -1e-2, 1e-1, -1e-1, 1)),
    *((0, onward) for onward in (0.03, 0.3)),
)
_RESOLUTION = 30  # in units of tol: noise that could hide a larger gain is too much to tell


class _Around(NamedTuple):
    """The last point, a step downhill that is as long as the parameters, and the way made."""

    params: Leaves
    model_state: Leaves
    downhill: Leaves
    onward: Leaves

    def moved(self, xp: Any, shares: Any) -> Leaves:
        """The point at these shares of a step downhill, onward and aside."""
        ways = zip(self.params, self.downhill, self.onward, strict=True)
        return [
            (x + shares[0] * down + shares[1] * on + shares[2] * scattered(xp, x)).astype(x.dtype)
            for x, down, on in ways
        ]


class _Trial(NamedTuple):
    """So many draws from a cursor on, at the point that `_Around.moved` gives."""

    shares: Any
    cursor: Any
    draws: Any


def draws_for(steps: int) -> int:
    """How many draws judge a point, after a run of so many steps."""
    return min(_MOST_DRAWS, max(8, steps // 16))


@np.errstate(all="ignore")
def noisy_end(
    run: NoisyRun,
    loop: Loop,
    state: NoisyState,
    log: Any,
    *,
    origin: Leaves,
    frozen: Sequence[bool],
    tol: float,
) -> End:
    """The last point of a run, or its best if it failed, with the mean figures there.

    Args:
        state: That after `draws_for` steps in which the parameters were held still.
        log: Its first row is blank, since each step enters the figures of the point that it left.
    """
    xp: Any = jnp if is_traced((state, log)) else np
    trace = log[1:, 0]
    has_failed, now = state.code == Code.NAN, (state.params, state.model_state)
    kept = jax.tree.map(lambda x, y: x if x is y else _either(has_failed, x, y), state.best, now)
    (params, model_state), stream, draws = kept, run.stream, draws_for(run.steps)
    uphill = [xp.nan_to_num(x) * (not held) for x, held in zip(state.best[0], frozen, strict=True)]
    slope, size = (xp.sqrt(sum(xp.sum(x * x) for x in tree)) for tree in (uphill, params))
    downhill = [xp.nan_to_num(-xp.maximum(1, size) / slope * x) for x in uphill]
    onward = [xp.nan_to_num(x - xp.asarray(y)) for x, y in zip(params, origin, strict=True)]

    # All further steps meet the same batches and keys, so that most of the noise cancels.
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

    # A minimum of 0 leaves no value to compare with, so there the start serves.
    negligible = tol * (abs(figures[0]) + tol * abs(trace[0]))
    is_settled = _is_level(xp, trace, tol) & _is_flat(further[:, :draws, 0], negligible)
    has_failed |= ~xp.isfinite(figures[0])
    is_saturated = ~has_risen(aside[:, 0, 0], further[0, 0, 0]).any()
    codes = [Code.NAN, Code.SATURATED, Code.CONVERGED]
    code = xp.select([has_failed, is_saturated, is_settled], codes, Code.STEP_LIMIT)
    code, made = code.astype(np.int32), xp.isfinite(trace).sum(dtype=np.int32)
    log = xp.vstack([log[1:], xp.where(has_failed, np.nan, figures)], dtype=log.dtype)
    draw = np.arange(stream.size) % stream.n if stream.size else None, stream.key
    suspects = functools.partial(run.suspects, state, made)
    return End(params, model_state, figures, code, made, log, draw, suspects)


def _figures(
    run: NoisyRun, loop: Loop, state: NoisyState, around: _Around, trials: list[_Trial]
) -> Any:
    """For each trial the figures of its draws, padded with NaN.

    A small run's own loop finds them. For another, it pays to compile the objective again without
    its gradient.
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
    """Whether the last two quarters of the trace differ by no more than its noise."""
    if (quarter := len(values) // 4) < 5:
        return np.False_
    before, after = values[-2 * quarter :].reshape(2, quarter)
    error = xp.sqrt(xp.mean(xp.diff(after) ** 2) / quarter)
    return abs(before.mean() - after.mean()) <= 3 * error + tol * abs(after.mean())


def _is_flat(values: Any, negligible: Any) -> Any:
    """Whether no point gains on the first, with little enough noise to be sure.

    A trace is also level when noise hides its fall, or when the learning rate is tiny.
    """
    gains = values[0] - values[1:]
    gain, doubt = gains.mean(axis=1), 2 * gains.std(axis=1, ddof=1) / gains.shape[1] ** 0.5
    # A step that leaves the objective's domain gives NaN, which is no gain.
    return ~((gain - doubt > negligible) | (gain + doubt > _RESOLUTION * negligible)).any()
