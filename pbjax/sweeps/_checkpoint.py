"""A folder of finished chunks, from which a sweep resumes."""

import os
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from pbjax._archive import ArrayReader, Format, NewerFormatError
from pbjax.sweeps import _storage
from pbjax.sweeps._grid import Box
from pbjax.sweeps._identity import from_all_processes
from pbjax.sweeps._tables import Record

_FORMAT = Format("pbjax checkpoint", 1, "checkpoint")
_PROGRAM = ("function", "data")  # digests that other software computes otherwise


class Checkpoint:
    """One file for each chunk, which also says what sweep it belongs to. Nothing is ever deleted.

    Args:
        shared: Whether several processes make this sweep. The first one writes.
    """

    def __init__(
        self, folder: str | os.PathLike[str], identity: dict[str, str], shared: bool, writes: bool
    ) -> None:
        self._folder, self._identity = Path(folder), identity
        self._shared, self._writes = shared, writes
        if self._folder.exists() and not self._folder.is_dir():
            raise NotADirectoryError(f"checkpoint must be a folder, and {folder} is a file")
        self._folder.mkdir(parents=True, exist_ok=True)
        self.chunk: tuple[int, ...] | None = None
        self._unverified: set[Path] = set()
        for path in sorted(self._folder.glob("chunk*.zip")):
            if found := _read(path, _header):
                self._admit(path, *found)

    def _admit(
        self, path: Path, identity: dict[str, str], chunk: tuple[int, ...], is_named: bool
    ) -> None:
        is_foreign = identity.get("software") != self._identity["software"]
        unchecked = ("software", *(_PROGRAM if is_foreign else ()))
        for part, digest in self._identity.items():
            if part not in unchecked and identity.get(part) != digest:
                raise self._refusal(f"differs in its {part}")
        if self.chunk not in (None, chunk):
            raise self._refusal("was cut into other chunks")
        self.chunk = chunk
        if is_foreign or not is_named:
            self._unverified.add(path)

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"{self._folder} holds the checkpoint of another sweep, which {reason}: "
            "name another folder, or empty this one"
        )

    def verify(self, boxes: Iterable[Box], evaluate: Callable[[Box], Record]) -> None:
        """Other software cannot recognise the function, so it redoes the first and best chunks."""
        foreign = [box for box in boxes if self._path(box) in self._unverified]
        records = ((box, self._stored(box)) for box in foreign)
        lowest = {box: np.nan_to_num(x["value"], nan=np.inf).min() for box, x in records if x}
        for box in dict.fromkeys([*foreign[:1], *sorted(lowest, key=lowest.__getitem__)[:1]]):
            old, new = self._stored(box) or {}, evaluate(box)
            is_same = old.keys() == new.keys() and old["value"].shape == new["value"].shape
            if not is_same or not np.allclose(old["value"], new["value"], 1e-5, 0, equal_nan=True):
                raise self._refusal("gave other values, under other versions of pbjax or JAX")

    def read(self, box: Box) -> Record | None:
        """A chunk's record, if every process has it."""
        record = self._stored(box)
        is_common = not self._shared or from_all_processes(np.array(record is not None)).all()
        return record if is_common else None

    def write(self, box: Box, record: Record) -> None:
        if self._writes:
            columns = {name: _storage.encoded(x) for name, x in record.items()}
            path, fields = self._path(box), {"identity": self._identity, "chunk": self.chunk}
            _FORMAT.write(path, fields | {"name": path.name, "record": columns})

    def _stored(self, box: Box) -> Record | None:
        return _read(path, _record, warn=True) if (path := self._path(box)).exists() else None

    def _path(self, box: Box) -> Path:
        return self._folder / f"{'-'.join(['chunk', *(str(span.start) for span in box)])}.zip"


def _header(document: dict[str, Any], _: ArrayReader) -> tuple[Any, ...]:
    chunk = tuple(document["chunk"])
    if not all(type(length) is int and 0 < length < 2**40 for length in chunk):
        raise ValueError("its chunk is no shape")
    return dict(document["identity"].items()), chunk, "name" in document


def _record(document: dict[str, Any], array: ArrayReader) -> Record:
    record = {name: _storage.decoded(x, array) for name, x in document["record"].items()}
    if record["value"].dtype.kind != "f" or not record["value"].size:
        raise ValueError("it holds no values")
    return record


def _read(path: Path, build: Callable[..., Any], *, warn: bool = False) -> Any:
    """What a chunk's file holds, or None if it is damaged."""

    def checked(document: dict[str, Any], array: ArrayReader) -> Any:
        if (name := document.get("name", path.name)) != path.name:  # it is optional
            raise ValueError(f"it was written as {name}")
        if len(_header(document, array)[1]) != path.name.count("-"):
            raise ValueError("its chunk does not match its name")
        return build(document, array)

    try:
        return _FORMAT.read(path, checked)
    except NewerFormatError:
        raise
    except ValueError as error:
        if warn:
            warnings.warn(f"{error}, so that chunk is done again", RuntimeWarning, stacklevel=2)
        return None
