"""The file from which a run of `minimize` resumes."""

import dataclasses
import os
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from pbjax._jaxpr.digests import digest, program_digest, software
from pbjax._numerics.arrays import on_host, one_key
from pbjax._numerics.sharing import is_first_process
from pbjax._numerics.trees import from_storable, to_storable
from pbjax.optimize import _migration
from pbjax.optimize._execution import Loop
from pbjax.optimize._noisy import NoisyRun
from pbjax.optimize._objective import Leaves, as_argument
from pbjax.optimize._result import Code
from pbjax.optimize._stream import Numbers
from pbjax.optimize._views import Optimizer, use_of_paths
from pbjax.storage import (
    Format,
    RawArray,
)

_FORMAT = Format("pbjax training", 2, "training", opener="minimize(checkpoint=its path)")
_PROGRAM = "objective or optimiser"
_RETRACED = 3  # steps


class Call(NamedTuple):
    """The arguments that must be the same in a call that resumes."""

    start: Any
    data: Any
    key: Any
    steps: int
    batch_size: int | None
    state: Any = None
    tol: float | None = None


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


class Checkpoint:
    """A run's whole state and its log, with digests of the arguments that say which run it is.

    Args:
        views: The user's optimisers, each with its view of `leaves`, from which the run starts.
        run: None for an exact run.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        call: Call,
        views: list[tuple[Optimizer, Any]],
        leaves: Leaves,
        run: NoisyRun | None,
    ) -> None:
        self._numbered = None  # the call by which version 1 knew a problem's run
        if isinstance(rows := call.data, Numbers) and rows.source:
            repeats = max(1, (call.batch_size or 0) // rows.n * rows.repeat)
            self._numbered = call._replace(data=as_argument(np.tile(np.arange(rows.n), repeats)))
            call = call._replace(data=rows.source[0], key=one_key(rows.source[1]))
        self._call = call._replace(data=jax.tree.map(as_argument, call.data))
        self._path, self._views, self._leaves, self._run = Path(path), views, leaves, run
        self._identity: dict[str, str] = {}

    def resume(self, loop: Loop, start: Any, log: np.ndarray) -> tuple[Any, np.ndarray]:
        """The stored state and log if there are any. Otherwise these are stored, to fail early."""
        stored = _FORMAT.read(self._path, _Contents) if self._path.exists() else None
        if stored and self._numbered and stored.identity.get("key") == digest([self._numbered.key]):
            self._call = self._numbered
        arguments = self._call._asdict()
        tol = arguments.pop("tol")  # It ends an exact run, and only judges a noisy one.
        if self._call.state is None:
            del arguments["state"]
        self._identity = {name: digest(jax.tree.leaves(x)) for name, x in arguments.items()}
        self._identity[_PROGRAM] = digest(
            [program_digest(loop.program), "" if self._run else str(tol)]
        )
        if stored is None:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self.write(start, log)
            return start, log
        is_foreign = stored.software != software()
        for part, expected in self._identity.items():
            if stored.identity.get(part) != expected and not (is_foreign and part == _PROGRAM):
                raise self._refusal(part)
        uses = (use_of_paths(*view, self._leaves) for view in self._views)
        if not stored.saw_paths and any(use != "blind" for use in uses):
            raise ValueError(
                f"{self._path} was written by a pbjax that hid the paths of the leaves from the "
                "optimiser, so its masks or labels had no effect: delete it, and train again"
            )
        try:
            arrays, found = self._in_todays_layout(stored, start, log)
        except (ValueError, StopIteration):
            raise self._refusal(_PROGRAM) from None
        blanks, structure = jax.tree.flatten(start)
        if [*map(np.shape, [*arrays, found])] != [on_host(x).shape for x in [*blanks, log]]:
            raise self._refusal(_PROGRAM)
        state = jax.tree.unflatten(structure, map(from_storable, arrays, blanks))
        if is_foreign and not self._begins_as(found[:, 0], loop, start, stored.log is None):
            raise self._refusal(_PROGRAM)
        if self._run and stored.log is None and not _migration.ends_alike(loop, state, found):
            raise self._refusal(_PROGRAM)
        return state, found

    def write(self, state: Any, log: np.ndarray) -> None:
        if not is_first_process():
            return
        leaves = [*map(to_storable, jax.tree.leaves(state))]
        contents = _Contents(software(), self._identity, leaves, log, True)
        _FORMAT.write(self._path, contents)

    def _in_todays_layout(self, stored: _Contents, start: Any, log: np.ndarray) -> tuple[Any, Any]:
        if stored.log is not None:
            return stored.state, stored.log
        state: Any
        given = stored.state, start, log
        if self._run:
            state, log = _migration.noisy_from_version_1(*given, self._run.stream)
        else:
            state, log = _migration.exact_from_version_1(*given, len(self._leaves), not self._views)
        return [*map(to_storable, jax.tree.leaves(state))], log

    def _begins_as(self, trace: np.ndarray, loop: Loop, start: Any, is_version_1: bool) -> bool:
        """Other software cannot recognise the program, so it retraces the first steps."""
        values = trace[int(start.step) + 1 :][:_RETRACED]
        if not (steps := np.isfinite(values).sum()):
            return True
        if self._run and is_version_1:
            key = jax.random.key(0) if self._call.key is None else one_key(self._call.key)
            rows = len(jax.tree.leaves(self._call.data)[0]) if self._run.stream.size else 1
            again = _migration.noisy_beginnings(self._run, self._leaves, key, rows, steps)
        else:
            again = loop.stretch(start, int(start.step) + steps)[1].T[:1]
        values, again = values[: min(steps, again.shape[1])], again[:, :steps]
        room = 1e-3 * abs(values) + 8 * again.std(axis=0)
        return bool(np.all(abs(again.mean(axis=0) - values) <= room))

    def _refusal(self, part: str) -> ValueError:
        return ValueError(
            f"{self._path} is the checkpoint of another run, which differs in its {part}: "
            "name another checkpoint, or delete this one"
        )


def checkpoint_notes(path: str | os.PathLike[str], data: Any) -> dict[str, float] | None:
    """The numbers noted in the checkpoint at `path`, or None if there is none for these rows."""
    if not Path(path).exists():
        return None
    stored, arrays = _FORMAT.read(path, _Contents), map(as_argument, jax.tree.leaves(data))
    return stored.notes if stored.identity.get("data") == digest(arrays) else None
