"""The file from which a run of `minimize` resumes.

Version 1 held the step, the code, the parameters, the best ones, their value and the trace, then
what the kind of run needed, and last a trace for each scalar of the aux.
"""

import dataclasses
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pbjax._jaxpr.compilation import digest, program_digest, software
from pbjax._numerics.arrays import on_host, one_key
from pbjax._numerics.sharing import is_first_process
from pbjax._numerics.trees import from_storable, to_storable
from pbjax.optimize._exact import ExactState
from pbjax.optimize._execution import Code, Loop
from pbjax.optimize._noisy import NoisyRun, NoisyState
from pbjax.optimize._objective import Numbers, Objective, Stream, as_argument
from pbjax.optimize._views import Optimizer, use_of_paths
from pbjax.storage import Format, RawArray

_FORMAT = Format("pbjax training", 2, "training", opener="minimize(checkpoint=its path)")
_PROGRAM = "objective or optimiser"
_RETRACED = 3  # steps
_KEYS = 32  # over which the spread of a trace is measured


@dataclasses.dataclass(frozen=True)
class _Contents:
    software: str
    identity: dict[str, str]
    state: list[RawArray]
    log: RawArray | None = None  # version 1 has its traces in the state
    saw_paths: bool = False
    notes: dict[str, float] = dataclasses.field(default_factory=dict)  # of a network, in version 1

    def _check_loaded(self) -> None:
        step, code, *_ = self.state
        if not -1 <= step.item() < 2**31 or code.item() not in list(Code):
            raise ValueError("its step or its status is impossible")


@dataclasses.dataclass
class Checkpoint:
    """The file that saves a run's state and log, with hashes of the arguments that identify it.

    Attributes:
        call: The `data`, `key`, `steps` and `batch_size` that `minimize` was given.
        optimizer: The user's optimiser, or None for the default.
        run: The stochastic run, or None if the objective is deterministic.
    """

    path: str | os.PathLike[str]
    call: dict[str, Any]
    f: Objective
    optimizer: Optimizer | None
    run: NoisyRun | None
    tol: float | None

    def resume(self, loop: Loop, start: Any, log: np.ndarray) -> tuple[Any, np.ndarray]:
        """Load the stored state and log. If none exist, write the initial ones, to fail early."""
        path, call, f = Path(self.path), self.call, self.f
        stored = _FORMAT.read(path, _Contents) if path.exists() else None
        if isinstance(rows := call["data"], Numbers) and rows.source:
            if stored and stored.identity.get("key") == digest([call["key"]]):
                # Version 1 knew a problem's run by the numbers of its rows.
                repeats = max(1, (call["batch_size"] or 0) // rows.n * rows.repeat)
                call["data"] = np.tile(np.arange(rows.n), repeats)
            else:
                call["data"], call["key"] = rows.source[0], one_key(rows.source[1])
        call["data"] = jax.tree.map(as_argument, call["data"])
        arguments = {"start": f.trainable.start, **call}
        arguments |= {"state": f.first_state} if f.first_state else {}
        self._identity = {name: digest(jax.tree.leaves(x)) for name, x in arguments.items()}
        tol = "" if self.run else str(self.tol)  # a noisy run ignores it
        self._identity[_PROGRAM] = digest([program_digest(loop.program), tol])
        if stored is None:
            path.parent.mkdir(parents=True, exist_ok=True)
            self.write(start, log)
            return start, log
        is_foreign = stored.software != software()
        for part, expected in self._identity.items():
            if stored.identity.get(part) != expected and not (is_foreign and part == _PROGRAM):
                raise self._refusal(part)
        is_hidden = self.optimizer and not stored.saw_paths
        if is_hidden and use_of_paths(self.optimizer, f.trainable.view, f.start) != "blind":
            raise ValueError(
                f"{self.path} was written by a pbjax that hid the paths of the leaves from the "
                "optimiser, so its masks or labels had no effect: delete it, and train again"
            )
        arrays, found = stored.state, stored.log
        if found is None:
            try:
                state, found = (
                    noisy_from_version_1(arrays, start, log, self.run.stream)
                    if self.run
                    else exact_from_version_1(arrays, start, log, len(f.start), not self.optimizer)
                )
            except (ValueError, StopIteration):
                raise self._refusal(_PROGRAM) from None
            arrays = [*map(to_storable, jax.tree.leaves(state))]
        blanks, structure = jax.tree.flatten(start)
        if [*map(np.shape, [*arrays, found])] != [on_host(x).shape for x in [*blanks, log]]:
            raise self._refusal(_PROGRAM)
        state = jax.tree.unflatten(structure, map(from_storable, arrays, blanks))
        if is_foreign and not self._begins_as(found[:, 0], loop, start, stored.log is None):
            raise self._refusal(_PROGRAM)
        if self.run and stored.log is None and not ends_alike(loop, state, found):
            raise self._refusal(_PROGRAM)
        return state, found

    def write(self, state: Any, log: np.ndarray) -> None:
        if not is_first_process():
            return
        leaves = [*map(to_storable, jax.tree.leaves(state))]
        _FORMAT.write(self.path, _Contents(software(), self._identity, leaves, log, True))

    def _begins_as(self, trace: np.ndarray, loop: Loop, start: Any, is_version_1: bool) -> bool:
        """Whether rerunning the first steps reproduces `trace`, which identifies a stored run."""
        values = trace[int(start.step) + 1 :][:_RETRACED]
        if not (steps := np.isfinite(values).sum()):
            return True
        if self.run and is_version_1:
            again = noisy_beginnings(self.run, self.call, steps)
        else:
            again = loop.stretch(start, int(start.step) + steps)[1].T[:1]
        values, again = values[: min(steps, again.shape[1])], again[:, :steps]
        room = 1e-3 * abs(values) + 8 * again.std(axis=0)
        return bool(np.all(abs(again.mean(axis=0) - values) <= room))

    def _refusal(self, part: str) -> ValueError:
        return ValueError(
            f"{self.path} is the checkpoint of another run, which differs in its {part}: "
            "name another checkpoint, or delete this one"
        )


def checkpoint_notes(path: str | os.PathLike[str], data: Any) -> dict[str, float] | None:
    """Read the named scalars noted in a checkpoint. None if it is missing or is for other data."""
    if not Path(path).exists():
        return None
    stored, arrays = _FORMAT.read(path, _Contents), map(as_argument, jax.tree.leaves(data))
    return stored.notes if stored.identity.get("data") == digest(arrays) else None


def exact_from_version_1(
    arrays: list[np.ndarray], start: ExactState, log: np.ndarray, leaves: int, is_lbfgs: bool
) -> tuple[ExactState, np.ndarray]:
    """Convert a version 1 checkpoint of a deterministic run. L-BFGS learns its curvature anew."""
    rest = iter(arrays)
    step, _ = next(rest), next(rest)
    params, best = (np.concatenate([*map(np.ravel, _take(rest, leaves))]) for _ in range(2))
    _, trace, *_ = _take(rest, 3 + leaves)
    method = start.method if is_lbfgs else _like(start.method, rest)
    _take(rest, (3 + 4 * leaves - 1) * is_lbfgs)
    _, first_slope = _take(rest, 2)
    log = np.column_stack([trace, *arrays[len(arrays) + 1 - log.shape[1] :]]).astype(log.dtype)
    lowest = log[np.argmin(np.nan_to_num(trace, nan=np.inf))]
    here, first = start.here._replace(params=params), np.array([trace[0], first_slope])
    fields = {"here": here, "best": best, "lowest": lowest, "first": first, "method": method}
    return start._replace(step=step - 1, **fields), log


def noisy_from_version_1(
    arrays: list[np.ndarray], start: NoisyState, log: np.ndarray, stream: Stream
) -> tuple[NoisyState, np.ndarray]:
    """Convert a version 1 checkpoint of a noisy run, to go on with the current batches and keys."""
    rest = iter(arrays)
    step, code, params, best, lowest, trace = _like((0, 0, *[start.params] * 2, 0, 0), rest)
    optimizer = _like(start.optimizer, rest)
    _take(rest, 3 * bool(stream.size))
    smoothed, model_state, best_model_state = _like((0, *[start.model_state] * 2), rest)
    traces = np.column_stack([trace, *rest])
    # A network's run kept no trace of its risk and its KL.
    traces = np.pad(traces, [(0, 0), (0, log.shape[1] - traces.shape[1])], constant_values=np.nan)
    log = np.concatenate([log[:1], traces[:-1]], dtype=log.dtype)
    kept = step, code, params, model_state, (best, best_model_state), lowest, smoothed, optimizer
    return NoisyState(*kept, stream.cursor(int(step)), start.last), log


def noisy_beginnings(run: NoisyRun, call: dict[str, Any], steps: int) -> np.ndarray:
    """Replay a stochastic run's first steps with the batch order of version 1 checkpoints.

    Return the objective's values, as (keys, steps), to compare with a stored trace.
    """
    key = jax.random.key(0) if call["key"] is None else one_key(call["key"])
    rows = len(jax.tree.leaves(call["data"])[0]) if run.stream.size else 1  # repeats included
    shuffles = (jax.random.fold_in(jax.random.split(key)[1], k) for k in range(steps))
    order = np.concatenate([jax.random.permutation(k, rows) for k in shuffles]) % run.stream.n
    stream = _Listed(run.stream.key, rows, min(rows, run.stream.size), order)
    loop, start = dataclasses.replace(run, stream=stream).compiled()
    starts = (start._replace(cursor=stream.cursor(k * steps, 0)) for k in range(_KEYS))
    return np.array([loop.stretch(state, steps)[1][:, 0] for state in starts])


def ends_alike(loop: Loop, state: NoisyState, log: np.ndarray) -> bool:
    """Whether the objective at a checkpoint's parameters is within noise of its last log rows."""
    last = log[1 : int(state.step) + 1, 0][-3:]
    if len(last) < 3 or not np.isfinite(last).all():
        return True
    held = state._replace(step=np.int32(0), last=np.int32(-1))
    values = loop.stretch(held, _KEYS)[1][:, 0]
    room = 6 * values.std() + 3 * np.ptp(last) + 1e-3 * abs(last[-1])
    return not abs(values.mean() - last.mean()) > room


@dataclasses.dataclass(frozen=True)
class _Listed(Stream):
    order: Any = None

    def rows(self, passes: Array, place: Array, n: Array) -> Array:
        return jnp.asarray(self.order)[passes * n + place + jnp.arange(self.size)]


def _take(arrays: Iterator[np.ndarray], count: int) -> list[np.ndarray]:
    return [*itertools.islice(arrays, count)]


def _like(tree: Any, arrays: Iterator[np.ndarray]) -> Any:
    return jax.tree.unflatten(jax.tree.structure(tree), _take(arrays, len(jax.tree.leaves(tree))))
