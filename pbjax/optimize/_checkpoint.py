"""The file from which a run of `minimize` resumes."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from pbjax._archive import ArrayReader, Format, Kind, register
from pbjax._jaxpr.digests import digest, program_digest, software
from pbjax._jaxpr.programs import Program
from pbjax._numerics.arrays import on_host
from pbjax._numerics.checks import FINITE, scalar
from pbjax._numerics.trees import from_storable, to_storable
from pbjax.optimize._result import Code
from pbjax.optimize._run import RunState

_FORMAT = Format("pbjax training", 1, "training")
register(Kind(_FORMAT, opener="minimize(checkpoint=its path)"))
_PROGRAM = "objective or optimiser"


class Call(NamedTuple):
    """The arguments that must be the same in a call that resumes."""

    start: Any
    data: Any
    key: Any
    steps: int
    batch_size: int | None
    state: Any = None


class _Contents(NamedTuple):
    software: str
    identity: dict[str, str]
    state: list[np.ndarray]
    saw_paths: bool
    notes: dict[str, float]


class Checkpoint:
    """A run's whole state, with digests of the arguments that say which run it is.

    Args:
        reads_paths: Tells whether the optimiser depends on the paths of the leaves.
        notes: Numbers that the run was built from, for `stored_notes` to give back.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        call: Call,
        *,
        reads_paths: Callable[[], bool],
        notes: Mapping[str, float] | None = None,
    ) -> None:
        self._path, self._arguments = Path(path), call._asdict()
        if call.state is None:
            del self._arguments["state"]
        self._reads_paths, self._notes = reads_paths, dict(notes or {})
        self._identity: dict[str, str] = {}

    def resume(self, advance: Callable[..., RunState], start: RunState) -> RunState:
        """The stored state if there is one. Otherwise `start` is stored, to fail early."""
        self._identity = {name: digest(jax.tree.leaves(x)) for name, x in self._arguments.items()}
        self._identity[_PROGRAM] = program_digest(Program.of(advance, start, np.int32(0)))
        if not self._path.exists():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self.write(start)
            return start
        stored = _FORMAT.read(self._path, _contents)
        is_foreign = stored.software != software()
        for part, expected in self._identity.items():
            if stored.identity.get(part) != expected and not (is_foreign and part == _PROGRAM):
                raise self._refusal(part)
        if not stored.saw_paths and self._reads_paths():
            raise ValueError(
                f"{self._path} was written by a pbjax that hid the paths of the leaves from the "
                "optimiser, so its masks or labels had no effect: delete it, and train again"
            )
        blanks, structure = jax.tree.flatten(start)
        if [x.shape for x in stored.state] != [on_host(blank).shape for blank in blanks]:
            raise self._refusal(_PROGRAM)
        state = jax.tree.unflatten(structure, map(from_storable, stored.state, blanks))
        if is_foreign:  # it cannot recognise the program, so it retraces the first steps
            again, steps = start, max(0, min(3, int(state.step)))
            for stop in range(1, steps + 1):
                again = advance(again, np.int32(stop))
            if not np.allclose(again.trace[:steps], state.trace[:steps], 1e-3, 0, equal_nan=True):
                raise self._refusal(_PROGRAM)
        return state

    def write(self, state: RunState) -> None:
        leaves = [*map(to_storable, jax.tree.leaves(state))]
        fields = {"software": software(), "identity": self._identity, "state": leaves}
        _FORMAT.write(self._path, fields | {"saw_paths": True, "notes": self._notes})

    def _refusal(self, part: str) -> ValueError:
        return ValueError(
            f"{self._path} is the checkpoint of another run, which differs in its {part}: "
            "name another checkpoint, or delete this one"
        )


def stored_notes(path: str | os.PathLike[str] | None) -> dict[str, float]:
    """The notes of the checkpoint at `path`, if there is one."""
    return _FORMAT.read(path, _contents).notes if path and Path(path).exists() else {}


def was_trained_on(path: str | os.PathLike[str], data: Any) -> bool:
    """Whether the checkpoint at `path` is of a run on exactly these arrays."""
    arrays = map(jax.numpy.asarray, jax.tree.leaves(data))
    return _FORMAT.read(path, _contents).identity.get("data") == digest(arrays)


def _contents(document: dict[str, Any], array: ArrayReader) -> _Contents:
    step, code, *_ = arrays = [*map(array, document["state"])]
    if not 0 <= step.item() < 2**31 or code.item() not in list(Code):
        raise ValueError("its step or its status is impossible")
    return _Contents(
        software=document["software"],
        identity=dict(document["identity"]),
        state=arrays,
        saw_paths=document.get("saw_paths") is True,
        notes={name: scalar(name, x, FINITE) for name, x in document.get("notes", {}).items()},
    )
