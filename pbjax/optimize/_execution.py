"""Driving a compiled loop from the host, with progress and checkpoints between its calls."""

import collections
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pbjax._jaxpr.programs import Program
from pbjax._numerics.checks import is_traced
from pbjax._numerics.sharing import is_first_process, spans_processes
from pbjax._progress import progress_bar
from pbjax.optimize._result import Code, Suspect

_SECONDS_PER_STRETCH = 0.3
_SECONDS_PER_CHECKPOINT = 30.0
_WINDOW = 1024  # the most steps in one call: a log of fixed length compiles once for any `steps`
_SHARED_STRETCH = 32  # steps in each call when several processes must stay in step


class Loop(NamedTuple):
    """The compiled loop of a run, whose state has a `step`, a `code` and its `lowest` value.

    Attributes:
        advance: Takes a state, a log and the step to stop at, and returns the state and the log
            there.
        figures: The shape and type of a row of the log: the value, and the scalars of the aux.
        program: The traced objective or step, from which a checkpoint recognises the run.
    """

    advance: Callable[[Any, Any, Any], tuple[Any, Any]]
    figures: Any
    program: Program

    def blank(self, steps: int, xp: Any = np) -> Any:
        """A log of NaN, with one row for the start and one for each of `steps` steps."""
        return xp.full((steps + 1, *self.figures.shape), np.nan, self.figures.dtype)

    def stretch(self, state: Any, stop: int) -> tuple[Any, np.ndarray]:
        """Run to `stop`, at most `_WINDOW` steps away. Return the state and the log's new rows."""
        after, log = self.advance(state, self.blank(_WINDOW), np.int32(stop))
        log = np.asarray(log)
        return after, log[np.arange(int(state.step) + 1, int(after.step) + 1) % len(log)]


class End(NamedTuple):
    """Where and how a run ended.

    Attributes:
        figures: The value and the scalars of the aux at the end.
        log: The figures at the start and after each step.
        draw: For a noisy run, rows and a key with which to compute the rest of the aux.
        suspects: Lists the objectives and points at which a run that ended in NaN may have met it.
    """

    params: list[Any]
    model_state: list[Any]
    figures: Any
    code: Any
    steps: Any
    log: Any
    draw: tuple[Any, ...]
    suspects: Callable[[], Iterable[Suspect]]


def logging(step: Callable[[Any], tuple[Any, Array]]) -> Callable[[Any], Any]:
    """Wrap `step` as a loop's body that writes each step's figures to a circular log."""

    def body(both: tuple[Any, Array]) -> tuple[Any, Array]:
        (state, figures), log = step(both[0]), both[1]
        place = lax.rem(state.step, np.int32(len(log)))
        return state, lax.dynamic_update_index_in_dim(log, figures, place, 0)

    return body


def computed_once(flag: Array) -> Array:
    """Return a Boolean unchanged, but keep XLA from recomputing it in every kernel that reads it.

    XLA duplicates cheap operations when it fuses kernels, but never a square root.
    """
    return jnp.sqrt(flag.astype(jnp.float32)) > 0.5


def execute(
    loop: Loop, state: Any, steps: int, progress: bool, checkpoint: Any, *, beyond: int = 0
) -> tuple[Any, Any]:
    """Run a loop for `steps` steps, and return its state and its log.

    Args:
        beyond: Further steps to take at the end, which are not logged, shown or saved.
    """
    if is_traced((state, loop.program.constants)):
        if checkpoint:
            raise TypeError("checkpoint needs a concrete run: call minimize outside jit and vmap")
        state, log = loop.advance(state, loop.blank(steps + beyond, jnp), np.int32(steps + beyond))
        return state, log[: steps + 1]
    log = loop.blank(steps)
    if checkpoint is None:
        state = collections.deque(_stretches(loop, state, log, progress), 1).pop()
    else:
        state, log = checkpoint.resume(loop, state, log)
        saved, last_write = state, time.monotonic()
        try:
            for state in _stretches(loop, saved, log, progress):
                if time.monotonic() - last_write > _SECONDS_PER_CHECKPOINT:
                    checkpoint.write(saved := state, log)
                    last_write = time.monotonic()
        finally:
            if state is not saved:
                checkpoint.write(state, log)
    if beyond and int(state.code) != Code.NAN:
        state, _ = loop.stretch(state, steps + beyond)
    return jax.tree.map(_to_host, state), log


def _stretches(loop: Loop, state: Any, log: np.ndarray, progress: bool) -> Iterator[Any]:
    """Run the loop in short calls, so that Ctrl-C and the progress bar work. Yield each state."""
    steps, is_shared = len(log) - 1, spans_processes()
    stretch = _SHARED_STRETCH if is_shared else 1
    yield state
    shown = progress and is_first_process()
    with progress_bar(steps, shown=shown, initial=max(0, int(state.step))) as bar:
        while (done := int(state.step)) < steps and int(state.code) == Code.STEP_LIMIT:
            began = time.perf_counter()
            state, rows = loop.stretch(state, min(steps, done + stretch))
            log[done + 1 : done + 1 + len(rows)] = rows
            if time.perf_counter() - began < _SECONDS_PER_STRETCH and not is_shared:
                stretch = min(_WINDOW, 4 * stretch)
            best = np.asarray(state.lowest).flat[0]
            bar.set_postfix_str(f"best {best:.5g}", refresh=False)
            bar.update(int(state.step) - max(0, done))
            yield state


def _to_host(x: Array) -> Any:
    return x if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) else np.asarray(x)
