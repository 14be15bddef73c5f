"""The file from which a run of `minimize` resumes."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from pbjax._archive import ArrayReader, Format
from pbjax._numerics.checks import on_host
from pbjax._numerics.digests import digest, software, steps_digest
from pbjax._numerics.leaves import restored, storable
from pbjax._numerics.programs import Program
from pbjax.optimize._result import Code
from pbjax.optimize._run import State

_FORMAT = Format("pbjax training", 1, "training")
_ARGUMENTS = ("start", "data", "key", "steps", "batch_size")
_PROGRAM = "objective or optimiser"


class Checkpoint:
    """A run's whole state, with digests of the arguments that say which run it is."""

    def __init__(self, path: str | os.PathLike[str], arguments: Mapping[str, Any]) -> None:
        self._path, self._arguments = Path(path), arguments
        self._identity: dict[str, str] = {}

    @classmethod
    def of(cls, path: str | os.PathLike[str] | None, *arguments: Any) -> Self | None:
        """From a path, if there is one, and then the arguments that `_ARGUMENTS` names."""
        return None if path is None else cls(path, dict(zip(_ARGUMENTS, arguments, strict=True)))

    def resume(self, advance: Callable[..., State], start: State) -> State:
        """The stored state if there is one. Otherwise `start` is stored, to fail early."""
        program = Program.of(advance, start, np.int32(0))
        self._identity = {name: digest(jax.tree.leaves(x)) for name, x in self._arguments.items()}
        self._identity[_PROGRAM] = digest([steps_digest(program), *program.constants])
        if not self._path.exists():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self.write(start)
            return start
        written_by, identity, arrays = _FORMAT.read(self._path, _contents)
        is_foreign = written_by != software()
        for part, expected in self._identity.items():
            if identity.get(part) != expected and not (is_foreign and part == _PROGRAM):
                raise self._refusal(part)
        blanks, structure = jax.tree.flatten(start)
        if [x.shape for x in arrays] != [on_host(blank).shape for blank in blanks]:
            raise self._refusal(_PROGRAM)
        state = jax.tree.unflatten(structure, map(restored, arrays, blanks))
        if is_foreign:  # it cannot recognise the program, so it retraces the first steps
            again, steps = start, max(0, min(3, int(state.step)))
            for stop in range(1, steps + 1):
                again = advance(again, np.int32(stop))
            if not np.allclose(again.trace[:steps], state.trace[:steps], 1e-3, 0, equal_nan=True):
                raise self._refusal(_PROGRAM)
        return state

    def write(self, state: State) -> None:
        leaves = [*map(storable, jax.tree.leaves(state))]
        fields = {"software": software(), "identity": self._identity, "state": leaves}
        _FORMAT.write(self._path, fields)

    def _refusal(self, part: str) -> ValueError:
        return ValueError(
            f"{self._path} is the checkpoint of another run, which differs in its {part}: "
            "name another checkpoint, or delete this one"
        )


def _contents(
    document: dict[str, Any], array: ArrayReader
) -> tuple[str, dict[str, str], list[Any]]:
    step, code, *_ = arrays = [*map(array, document["state"])]
    if not 0 <= step.item() < 2**31 or code.item() not in list(Code):
        raise ValueError("its step or its status is impossible")
    return document["software"], dict(document["identity"]), arrays
