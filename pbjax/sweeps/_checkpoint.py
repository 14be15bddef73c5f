"""Sweep checkpoints, and the hashes that check whether two runs or processes do the same sweep."""

import dataclasses
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from pbjax._jaxpr.compilation import digest, software, steps_digest
from pbjax._jaxpr.programs import Program
from pbjax.storage import Format, NewerFormatError
from pbjax.sweeps._grid import Box, Grid, Subgrid
from pbjax.sweeps._tables import Record

Identity = dict[str, str]  # a digest of each part of a sweep, under the word for that part

_FORMAT = Format("pbjax checkpoint", 2, "checkpoint", opener="sweep(checkpoint=its folder)")


def grid_identity(grid: Grid, keep: int | None) -> Identity:
    """Hash a sweep's axes, δ, key and `keep`, so that a checkpoint can recognise the sweep."""
    words = [word for axis in grid.axes for word in (axis.name, axis.kind)]
    entries = [
        [axis.values if axis.static is None else str(axis.labels.tolist()), axis.weights]
        for axis in grid.axes
    ]
    return {
        "axes": digest([*words, *jax.tree.leaves(entries)]),
        "delta": digest([grid.delta, grid.delta_mc or 0.0]),
        "key": digest(jax.tree.leaves(grid.key)),
        "keep": digest([keep or 0]),
    }


def program_identity(program: Program) -> Identity:
    """Describe a cell's program by its precision, hashes of its code and data, and versions."""
    return {
        "precision": str(program.result[0].dtype),
        "function": steps_digest(program),
        "data": digest(program.constants),
        "software": software(),
    }


def require_agreement(identity: Identity, settings: Sequence[Any]) -> None:
    """Raise in every process unless all of them were asked for the same sweep."""
    parts = identity | {"batch_size or checkpoint": str(settings)}
    digests = np.array([[*bytes.fromhex(digest([part]))] for part in parts.values()], np.uint8)
    differs = (process_allgather(digests) != digests).any(axis=(0, 2))
    if differs.any():
        raise ValueError(
            f"the processes differ in the sweep's {[*parts][differs.argmax()]}. Make the same call "
            "in each, or pass devices=jax.local_devices() to let each sweep on its own"
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Header:
    """A chunk file's metadata: the hashes of its sweep, the shape of all chunks, and its name."""

    identity: Identity
    chunk: tuple[int, ...]
    name: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Chunk(_Header):
    record: dict[str, Any]

    def _check_loaded(self) -> None:
        if self.record["value"].dtype.kind != "f" or not self.record["value"].size:
            raise ValueError("it holds no values")


class Folder:
    """A sweep's checkpoint folder, with a file for each finished chunk. Nothing is ever deleted.

    A file is named after its chunk's first cell.

    Args:
        identity: The hashes of the grid. A folder with any chunk of another grid is refused.
        is_shared: Whether several processes make this sweep.
        writes: Whether this is the process that writes.
    """

    def __init__(
        self, path: str | os.PathLike[str], identity: Identity, *, is_shared: bool, writes: bool
    ) -> None:
        self.path, self.identity = Path(path), identity
        self.is_shared, self.writes = is_shared, writes
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"checkpoint must be a folder, and {path} is a file")
        self.path.mkdir(parents=True, exist_ok=True)
        found = {file: _read(file, _Header) for file in sorted(self.path.glob("chunk*.zip"))}
        self.headers: dict[Path, _Header] = {file: x for file, x in found.items() if x}
        for header in self.headers.values():
            self.require_same(header, identity)

    def require_same(self, header: _Header, identity: Identity) -> None:
        for part, expected in identity.items():
            if header.identity.get(part) != expected:
                raise self.refusal(f"differs in its {part}")

    def refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"{self.path} holds the checkpoint of another sweep, which {reason}: "
            "name another folder, or empty this one"
        )


class StoredChunks:
    """The checkpoint files of one subgrid: the cells that share their static entries.

    Attributes:
        chunk: The shape of the stored chunks, or None if there are none.
    """

    def __init__(self, folder: Folder, subgrid: Subgrid, identity: Identity) -> None:
        self._folder, self._subgrid, self._identity = folder, subgrid, folder.identity | identity
        self.chunk: tuple[int, ...] | None = None
        self._unverified: set[Path] = set()
        for path, header in folder.headers.items():
            corner = dict(enumerate(path.stem.split("-")[1:]))
            if any(corner.get(k) != str(position) for k, position in subgrid.fixed.items()):
                continue
            # Other software computes other digests of the same function and data.
            is_foreign = header.identity.get("software") != identity["software"]
            comparable = {"precision": identity["precision"]} if is_foreign else identity
            folder.require_same(header, comparable)
            if self.chunk not in (None, header.chunk):
                raise folder.refusal("was cut into other chunks")
            self.chunk = header.chunk
            if is_foreign or header.name is None:
                self._unverified.add(path)

    def resume(
        self, shape: tuple[int, ...], boxes: Sequence[Box], evaluate: Callable[[Box], Record]
    ) -> Iterator[tuple[Box, Record]]:
        """Read or evaluate every chunk. Each is on disk before the next starts."""
        self._verify(boxes, evaluate)
        for box in boxes:
            record, path = self._stored(box), self._path(box)
            if self._folder.is_shared and not process_allgather(np.array(bool(record))).all():
                record = None  # all processes must evaluate a chunk together
            if record is None:
                record = evaluate(box)
                chunk = _Chunk(identity=self._identity, chunk=shape, name=path.name, record=record)
                if self._folder.writes:
                    _FORMAT.write(path, chunk)
            yield box, record

    def _verify(self, boxes: Sequence[Box], evaluate: Callable[[Box], Record]) -> None:
        """Recompute the first and best chunks saved by other versions. Raise if they differ."""
        foreign = [box for box in boxes if self._path(box) in self._unverified]
        records = ((box, self._stored(box)) for box in foreign)
        lowest = {box: np.nan_to_num(x["value"], nan=np.inf).min() for box, x in records if x}
        for box in dict.fromkeys([*foreign[:1], *sorted(lowest, key=lowest.__getitem__)[:1]]):
            old, new = self._stored(box) or {}, evaluate(box)
            is_alike = jax.tree.map(np.shape, old) == jax.tree.map(np.shape, new)
            if not (is_alike and np.allclose(old["value"], new["value"], 1e-5, 0, equal_nan=True)):
                raise self._folder.refusal("gave other values, under other software")

    def _stored(self, box: Box) -> Record | None:
        found = _read(path, _Chunk, warn=True) if (path := self._path(box)).exists() else None
        return found and found.record

    def _path(self, box: Box) -> Path:
        corner = (self._subgrid.fixed.get(k, span.start) for k, span in enumerate(box))
        return self._folder.path / f"{'-'.join(['chunk', *map(str, corner)])}.zip"


def _read(path: Path, cls: type[_Header], *, warn: bool = False) -> Any:
    """A chunk's file, read as `cls`, or None if it is damaged."""

    def checked(found: _Header) -> _Header:
        if found.name not in (None, path.name):
            raise ValueError(f"it was written as {found.name}")
        if len(found.chunk) != path.name.count("-") or not all(0 < n < 2**40 for n in found.chunk):
            raise ValueError("its chunk does not match its name")
        return found

    try:
        return _FORMAT.read(path, cls, checked)
    except NewerFormatError:
        raise
    except ValueError as error:
        if warn:
            warnings.warn(f"{error}, so that chunk is done again", RuntimeWarning, stacklevel=2)
        return None
