"""Sweep checkpoints, and the hashes that check whether two runs or processes do the same sweep."""

import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from pbjax._jaxpr.compilation import digest, software, steps_digest
from pbjax._jaxpr.programs import Program
from pbjax.storage import Format, NewerFormatError
from pbjax.sweeps._chunks import ChunkLoop
from pbjax.sweeps._grid import Box, Grid, Subgrid
from pbjax.sweeps._tables import Record

Identity = dict[str, str]  # a digest of each part of a sweep, under the word for that part

_FORMAT = Format("pbjax checkpoint", 2, "checkpoint", opener="sweep(checkpoint=its folder)")
_OF_GRID = ("axes", "delta", "key", "keep")  # the parts that all subgrids have in common


def identity_of(grid: Grid, keep: int | None, program: Program) -> Identity:
    """Hash a sweep's grid and the `program` of one of its subgrids, to recognise them again."""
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


def headers_in(folder: Path) -> dict[Path, _Header]:
    """Read the header of each undamaged chunk in a checkpoint's folder, which is made if absent."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"checkpoint must be a folder, and {folder} is a file")
    folder.mkdir(parents=True, exist_ok=True)
    return {path: x for path in sorted(folder.glob("chunk*.zip")) if (x := _read(path, _Header))}


class StoredChunks:
    """The checkpoint files of one subgrid, each named after its chunk's first cell.

    A folder with any chunk of another sweep is refused. Nothing is ever deleted.

    Attributes:
        chunk: The shape of the stored chunks, or None if there are none.
    """

    def __init__(
        self, folder: Path, headers: Mapping[Path, _Header], subgrid: Subgrid, identity: Identity
    ) -> None:
        self._folder, self._subgrid, self._identity = folder, subgrid, identity
        self.chunk: tuple[int, ...] | None = None
        self._unverified: set[Path] = set()
        for path, header in headers.items():
            self._require_same(header, _OF_GRID)
            corner = dict(enumerate(path.stem.split("-")[1:]))
            if any(corner.get(k) != str(position) for k, position in subgrid.fixed.items()):
                continue
            # Other software computes other digests of the same function and data.
            is_foreign = header.identity.get("software") != identity["software"]
            self._require_same(header, ["precision"] if is_foreign else [*identity])
            if self.chunk not in (None, header.chunk):
                raise self._refusal("was cut into other chunks")
            self.chunk = header.chunk
            if is_foreign or header.name is None:
                self._unverified.add(path)

    def resume(self, loop: ChunkLoop, processes: Sequence[int]) -> Iterator[tuple[Box, Record]]:
        """Read or evaluate each chunk. The first of `processes` saves it before the next starts."""
        self._verify([*loop.boxes()], loop.evaluate)
        for box in loop.boxes():
            record, path = self._stored(box), self._path(box)
            if len(processes) > 1 and not process_allgather(np.array(bool(record))).all():
                record = None  # all processes must evaluate a chunk together
            if record is None:
                record, shape = loop.evaluate(box), loop.chunking.chunk
                chunk = _Chunk(identity=self._identity, chunk=shape, name=path.name, record=record)
                if jax.process_index() == processes[0]:
                    _FORMAT.write(path, chunk)
            yield box, record

    def _require_same(self, header: _Header, parts: Sequence[str]) -> None:
        for part in parts:
            if header.identity.get(part) != self._identity[part]:
                raise self._refusal(f"differs in its {part}")

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"{self._folder} holds the checkpoint of another sweep, which {reason}: "
            "name another folder, or empty this one"
        )

    def _verify(self, boxes: Sequence[Box], evaluate: Callable[[Box], Record]) -> None:
        """Recompute the first and best chunks saved by other versions. Raise if they differ."""
        foreign = [box for box in boxes if self._path(box) in self._unverified]
        records = ((box, self._stored(box)) for box in foreign)
        lowest = {box: np.nan_to_num(x["value"], nan=np.inf).min() for box, x in records if x}
        for box in dict.fromkeys([*foreign[:1], *sorted(lowest, key=lowest.__getitem__)[:1]]):
            old, new = self._stored(box) or {}, evaluate(box)
            is_alike = jax.tree.map(np.shape, old) == jax.tree.map(np.shape, new)
            if not (is_alike and np.allclose(old["value"], new["value"], 1e-5, 0, equal_nan=True)):
                raise self._refusal("gave other values, under other software")

    def _stored(self, box: Box) -> Record | None:
        found = _read(path, _Chunk, warn=True) if (path := self._path(box)).exists() else None
        return found and found.record

    def _path(self, box: Box) -> Path:
        corner = (self._subgrid.fixed.get(k, span.start) for k, span in enumerate(box))
        return self._folder / f"{'-'.join(['chunk', *map(str, corner)])}.zip"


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
