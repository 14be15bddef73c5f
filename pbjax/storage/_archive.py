"""A zip archive of one JSON document and NumPy arrays of numbers, and atomic writing.

In the document an array stands as {"array": the name of its member}. Nothing is pickled. The zip
format checks each member alone. The document's "checksum" ties them together, so it also shows an
edit, or a member from another file. A file may lack it, and then opens unchecked.
"""

import contextlib
import glob
import hashlib
import json
import math
import os
import re
import secrets
import time
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

FilePath = str | os.PathLike[str]

_MOST_BYTES = 8 * 1024**3
_BEST_RATIO = 1032  # of deflate
_ABANDONED_AFTER = 3600  # seconds without a write to a temporary file


class NewerFormatError(ValueError):
    """A later release wrote the file, which may well be intact."""


def parse_document(text: str | bytes, name: str, newest: int) -> dict[str, Any]:
    """Parse a JSON document. Raise unless its "format" is `name` and its "version" ≤ `newest`."""
    try:
        document = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON: {error}") from None
    if not isinstance(document, dict) or "format" not in document:
        raise ValueError(f'it lacks "format": "{name}"')
    if document["format"] != name:
        raise ValueError(f"its format is {document['format']!r:.60}")
    if type(version := document.get("version")) is not int or version < 1:
        raise ValueError(f"the field 'version' must be a whole number, got {version!r:.60}")
    if version > newest:
        raise NewerFormatError(
            f"format version {version!r:.20} is too new, as this pbjax reads up to {newest}: "
            "upgrade pbjax"
        )
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object, and raise on a repeated key: parsers disagree on which one counts."""
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError("a key appears twice")
    return record


def write_archive(path: FilePath, noun: str, document: Mapping[str, Any], compress: bool) -> None:
    """Write a document, which may hold NumPy arrays and scalars, as the member `{noun}.json`."""
    arrays: dict[str, np.ndarray] = {}

    def plain(value: Any) -> Any:
        if isinstance(value, np.number | np.bool_):
            return value.item()
        if not isinstance(value, np.ndarray):
            raise TypeError(
                f"a {type(value).__name__} among the labels or settings cannot be saved"
            )
        arrays[name := f"{len(arrays)}.npy"] = value
        return {"array": name}

    entries = json.loads(json.dumps(document, default=plain, allow_nan=False))
    compression = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    with replacing(path) as file, zipfile.ZipFile(file, "w", compression) as archive:
        for name, array in arrays.items():
            with archive.open(name, "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
        entries["checksum"] = _checksum(entries, archive)
        archive.writestr(f"{noun}.json", json.dumps(entries, indent=1))


class Archive(zipfile.ZipFile):
    """An archive that is open for reading. A damaged one may raise any exception."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        size = os.fstat(file.fileno()).st_size
        most = max(size, min(_MOST_BYTES, _BEST_RATIO * size))
        if sum(member.file_size for member in self.infolist()) > most:
            raise ValueError(f"it unpacks to more than {most:,} bytes")

    def format_name(self) -> str:
        names = [name for name in self.namelist() if re.fullmatch(r"\w+\.json", name)]
        if len(names) != 1:
            raise ValueError(f"it has {len(names)} JSON documents, and needs one")
        return str(json.loads(self.read(names[0]))["format"])

    def document(self, noun: str, name: str, newest: int) -> dict[str, Any]:
        """Read the member `{noun}.json`. Raise if its format, version or checksum is wrong."""
        document = parse_document(self.read(f"{noun}.json"), name, newest)
        if "checksum" in document and document.pop("checksum") != _checksum(document, self):
            raise ValueError("its checksum shows that it has changed since it was written")
        return document

    def array(self, entry: Mapping[str, str]) -> np.ndarray:
        """Read the array that `entry` names. Its header is checked before anything is allocated."""
        with self.open(name := entry["array"]) as member:
            np.lib.format.read_magic(member)
            shape, _, dtype = np.lib.format.read_array_header_1_0(member)
            length = member.tell() + math.prod(shape) * dtype.itemsize
        if dtype.kind not in "biufc":
            raise ValueError(f"{name} holds {dtype}, not numbers")
        if length != self.getinfo(name).file_size:
            raise ValueError(f"{name} is not as long as it says")
        # An empty array can declare huge axes, which a later sum would allocate.
        if math.prod(filter(None, shape)) > _MOST_BYTES + length:
            raise ValueError(f"{name} has the shape {shape}")
        with self.open(name) as member:
            return np.lib.format.read_array(member, allow_pickle=False)


def _checksum(document: Mapping[str, Any], archive: zipfile.ZipFile) -> str:
    """A digest of the document and of each array's CRC, which zipfile checks as it reads."""
    arrays = [m for m in archive.infolist() if re.fullmatch(r"\d+\.npy", m.filename)]
    text = json.dumps([document, sorted((m.filename, m.CRC) for m in arrays)])
    return hashlib.sha256(text.encode()).hexdigest()


def require_regular(path: FilePath) -> None:
    """Raise for a folder, a pipe or a device, whose reader could wait or read for ever."""
    if Path(path).exists() and not Path(path).is_file():
        raise OSError(f"{path} is not a regular file")


@contextlib.contextmanager
def replacing(path: FilePath) -> Iterator[IO[bytes]]:
    """Open a temporary file that atomically replaces `path` if the block ends without an error.

    A reader sees either all of the new file, or what was there before. Old temporary files for the
    same path were left by a writer that was killed, and are removed.
    """
    require_regular(path)
    target = Path(path).resolve()
    prefix = f".{target.name[:100]}."
    draft = target.with_name(f"{prefix}{secrets.token_hex(4)}.tmp")
    try:
        for other in target.parent.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 8}.tmp"):
            with contextlib.suppress(OSError):  # another writer may have renamed it by now
                if other.stat().st_mtime < time.time() - _ABANDONED_AFTER:
                    other.unlink()
        with draft.open("xb") as file:
            if target.exists():
                draft.chmod(target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(f"{path} cannot be written ({error.strerror or error})") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
