"""Running a training loop with progress and checkpoints, and the `Fit` that says how it ended."""

import dataclasses
import enum
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from pbjax._jaxpr.programs import Program
from pbjax._numerics.arrays import is_key
from pbjax._numerics.checks import is_traced
from pbjax._numerics.sharing import is_first_process, spans_processes
from pbjax._progress import progress_bar
from pbjax.optimize._objective import Leaves, Suspect

_LIBRARIES = [Path(jax.__file__).parent, Path(optax.__file__).parent, Path(__file__).parents[1]]
_SECONDS_PER_STRETCH = 0.3
_SECONDS_PER_CHECKPOINT = 30.0
_WINDOW = 1024  # the most steps in one call: a log of fixed length compiles once for any `steps`
_SHARED_STRETCH = 32  # steps in each call when several processes must stay in step


class Code(enum.IntEnum):
    """How a run ended. A run that is still going has the code `STEP_LIMIT`."""

    STEP_LIMIT = 0
    CONVERGED = 1
    STALLED = 2
    SATURATED = 3
    NAN = 4


NAMES = np.array(["step limit", "converged", "stalled", "saturated", "nan"])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Fit:
    """The result of `minimize`. It is a pytree, so `vmap` stacks every field.

    Attributes:
        params: The best point found, or the last one if the objective is noisy.
        value: The objective at `params`. A noisy one is the mean of up to 64 further batches,
            which make whole passes if the data are that small.
        steps: The number of updates made.
        trace: The objective at the start and after each update. Under `jit` or `vmap` it is padded
            with NaN to the step limit.
        aux: With `has_aux`, the aux at `params`. In a noisy run its scalars are averaged as `value`
            is, and its other leaves come from the first `batch_size` rows.
        traces: With `has_aux`, the aux with each scalar replaced by its value at every step, in
            floating point, and with None for the other leaves.
        state: With `state`, the model's state that belongs to `params`.
    """

    params: Any
    value: Array
    steps: Array
    trace: Array
    _code: Array
    aux: Any = None
    traces: Any = None
    state: Any = None

    @property
    def converged(self) -> Array:
        """Whether the run ended at a minimum."""
        return self._code == int(Code.CONVERGED)

    @property
    def status(self) -> Any:
        """How the run ended, as a string or an array of them. Read it outside `jit` and `vmap`.

        - "converged": the gradient has vanished.
        - "step limit": allow more `steps`. A noisy run takes them all, so judge it by its `trace`.
        - "stalled": no step lowers the objective although its gradient is not 0, as at a kink.
        - "saturated": the objective is flat, as a bound is at 1. Train on `seeger_objective`.
        - "nan": the objective or its gradient stopped being finite.
        """
        names = NAMES[np.asarray(self._code)]
        return names if names.ndim else str(names)

    def __repr__(self) -> str:
        # A transformation may put tracers, shapes or axes in place of the arrays.
        is_known = isinstance(self._code, np.ndarray | Array) and not is_traced(self._code)
        status = f"status={self.status!r}, " if is_known else ""
        return f"Fit({status}value={self.value}, steps={self.steps})"


def warn_of_nan(fit: Fit, suspects: Iterable[Suspect], names: Sequence[str]) -> None:
    """Warn of a run that met NaN. The failing step is repeated uncompiled, to find the cause."""
    causes = filter(None, (_cause(f, point, names) for f, point in suspects))
    cause = next(causes, "The objective is finite there, so suspect the optimiser's update.")
    warnings.warn(
        f"minimize met NaN or infinity by step {fit.steps} and kept the best point before. {cause}",
        RuntimeWarning,
        stacklevel=3,
    )


def warn_if_unmoved(fit: Fit, start: Leaves, end: Leaves) -> None:
    if fit.status == "step limit" and all(map(np.array_equal, start, end)):
        warnings.warn(
            "minimize returns its start. The optimiser's steps are too small to change these "
            "floating-point numbers, or so large that none improved, or every leaf is frozen.",
            RuntimeWarning,
            stacklevel=3,
        )


def _cause(f: Callable[[Leaves], Array], point: Leaves, names: Sequence[str]) -> str | None:
    if leaf := _first_not_finite(point, names):
        return f"The leaf {leaf!r} is not finite, from the start or after the optimiser's update."
    try:
        value = f(point)
    except Exception as error:  # on concrete arguments, a bound raises and names the bad one
        origin = _origin(f, point) if "got nan" in str(error) else ""
        return f"There the objective fails{_place(error)}: {error}.{origin}"
    if not np.isfinite(value):
        hint = " A bound is infinite at an infinite KL, and seeger_objective at a risk of 1."
        return f"The objective is {value}.{hint if np.isinf(value) else _origin(f, point)}"
    if leaf := _first_not_finite(jax.grad(f)(point), names):
        origin = _origin(jax.grad(f), point)
        return f"The objective is finite, but not its gradient in {leaf!r}.{origin}"
    return None


def _first_not_finite(leaves: Leaves, names: Sequence[str]) -> str | None:
    pairs = zip(names, leaves, strict=True)
    return next((name for name, leaf in pairs if not np.isfinite(leaf).all()), None)


def _origin(f: Callable[[Leaves], object], point: Leaves) -> str:
    """A sentence that names the first operation in `f` to give NaN, or "" if JAX cannot tell."""
    try:
        with jax.debug_nans(True):
            f(point)
    except FloatingPointError as error:
        words = str(error).splitlines()[0].rstrip(".")
        return f" The first NaN arose{_place(error)}: {words}."
    except Exception:  # the caller has already said what is wrong
        pass
    return ""


def _place(error: BaseException) -> str:
    """The words " at file, line n" for the innermost frame of the user's code in a traceback."""
    frames = [
        frame
        for source in (error, error.__cause__)
        for frame in traceback.extract_tb(source.__traceback__ if source else None)
        if not any(map(Path(frame.filename).is_relative_to, _LIBRARIES))
    ]
    return f" at {Path(frames[-1].filename).name}, line {frames[-1].lineno}" if frames else ""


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

    @staticmethod
    def body(step: Callable[[Any], tuple[Any, Array]], both: tuple[Any, Array]) -> Any:
        """Take a `step` from (state, log), and write its figures to that circular log."""
        (state, figures), log = step(both[0]), both[1]
        place = lax.rem(state.step, np.int32(len(log)))
        return state, lax.dynamic_update_index_in_dim(log, figures, place, 0)

    def blank(self, steps: int, xp: Any = np) -> Any:
        """A log of NaN, with one row for the start and one for each of `steps` steps."""
        return xp.full((steps + 1, *self.figures.shape), np.nan, self.figures.dtype)

    def stretch(self, state: Any, stop: int) -> tuple[Any, np.ndarray]:
        """Train to step `stop`, at most `_WINDOW` steps on. Return the state and new log rows."""
        after, log = self.advance(state, self.blank(_WINDOW), np.int32(stop))
        log = np.asarray(log)
        return after, log[np.arange(int(state.step) + 1, int(after.step) + 1) % len(log)]


class End(NamedTuple):
    """The final parameters, status and log of a training run, from which a `Fit` is built.

    Attributes:
        trained: The parameters, and the model's state.
        figures: The objective's final value, followed by the scalars of its auxiliary output (aux).
        log: The value and the scalars of the aux at the start and after each step.
        draw: For a noisy run, rows and a key with which to compute the rest of the aux.
        suspects: A function that lists (objective, parameters) pairs that may have caused a NaN.
    """

    trained: tuple[Leaves, Leaves]
    figures: Any
    code: Any
    steps: Any
    log: Any
    draw: tuple[Any, ...]
    suspects: Callable[[], Iterable[Suspect]]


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
        beyond: Further steps to take and log at the end, which are not shown or saved.
    """
    if is_traced((state, loop.program.constants)):
        if checkpoint:
            raise TypeError("checkpoint needs a concrete run: call minimize outside jit and vmap")
        return loop.advance(state, loop.blank(steps + beyond, jnp), np.int32(steps + beyond))
    log = loop.blank(steps)
    if checkpoint:
        state, log = checkpoint.resume(loop, state, log)
    saved, last_write = state, time.monotonic()
    try:
        for state in _stretches(loop, saved, log, progress):
            if checkpoint and time.monotonic() - last_write > _SECONDS_PER_CHECKPOINT:
                checkpoint.write(saved := state, log)
                last_write = time.monotonic()
    finally:
        if checkpoint and state is not saved:
            checkpoint.write(state, log)
    if beyond:  # a run that failed has stopped early
        state, further = loop.stretch(state._replace(step=np.int32(steps)), steps + beyond)
        log = np.vstack([log, further])
    return jax.tree.map(lambda x: x if is_key(x) else np.asarray(x), state), log


def _stretches(loop: Loop, state: Any, log: np.ndarray, progress: bool) -> Iterator[Any]:
    """Run the loop in short calls, so that Ctrl-C and the progress bar work. Yield each state."""
    steps, is_shared = len(log) - 1, spans_processes()
    stretch = _SHARED_STRETCH if is_shared else 1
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
