"""pbjax's files: a zip archive of one JSON document and NumPy arrays of numbers.

In the document an array stands as {"array": the name of its member}. Nothing is pickled. The zip
format checks each member alone. The document's "checksum" ties them together, so it also shows an
edit, or a member from another file. A file may lack it, and then opens unchecked.

Each format registers a `Kind` beside its model, where `pbjax.load` and the commands look it up.
"""

import contextlib
import dataclasses
import hashlib
import json
import math
import os
import re
import secrets
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np

Content = TypeVar("Content")
FilePath = str | os.PathLike[str]
ArrayReader = Callable[[Mapping[str, str]], np.ndarray]

_MOST_BYTES = 8 * 1024**3
_BEST_RATIO = 1032  # of deflate


class NewerFormatError(ValueError):
    """A later release wrote the file, which may well be intact."""


def parse_document(text: str | bytes, name: str, newest: int) -> dict[str, Any]:
    """A JSON document whose "format" is `name`, and whose "version" is at most `newest`."""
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
    """Parsers disagree on which of two equal keys counts, so a reader could see another bound."""
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError("a key appears twice")
    return record


def format_of(file: IO[bytes]) -> str:
    """The name of an archive's format. For a file that has none, it may raise anything."""
    with _open_within_limits(file) as archive:
        names = [name for name in archive.namelist() if re.fullmatch(r"\w+\.json", name)]
        if len(names) != 1:
            raise ValueError(f"it has {len(names)} JSON documents, and needs one")
        return str(json.loads(archive.read(names[0]))["format"])


def _open_within_limits(file: IO[bytes]) -> zipfile.ZipFile:
    archive, size = zipfile.ZipFile(file), os.fstat(file.fileno()).st_size
    most = max(size, min(_MOST_BYTES, _BEST_RATIO * size))
    if sum(member.file_size for member in archive.infolist()) > most:
        raise ValueError(f"it unpacks to more than {most:,} bytes")
    return archive


@dataclasses.dataclass(frozen=True)
class Format:
    """How one kind of archive is written and read. Its document is the member `{noun}.json`."""

    name: str
    version: int
    noun: str
    compression: int = zipfile.ZIP_STORED

    def write(
        self,
        path: FilePath,
        fields: Mapping[str, Any],
        plain: Callable[[Any], Any] | None = None,
    ) -> None:
        """Write atomically. `plain` puts what is neither JSON nor an array in those terms."""
        arrays: dict[str, np.ndarray] = {}

        def encoded(value: Any) -> Any:
            if plain and not isinstance(value, np.ndarray):
                return plain(value)
            arrays[name := f"{len(arrays)}.npy"] = value
            return {"array": name}

        document = {"format": self.name, "version": self.version, **fields}
        document = json.loads(json.dumps(document, default=encoded, allow_nan=False))
        with replacing(path) as file, zipfile.ZipFile(file, "w", self.compression) as archive:
            for name, array in arrays.items():
                with archive.open(name, "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
            document["checksum"] = _checksum(document, archive)
            archive.writestr(f"{self.noun}.json", json.dumps(document, indent=1))

    def read(
        self, path: FilePath, build: Callable[[dict[str, Any], ArrayReader], Content]
    ) -> Content:
        """What `build` makes of the document. If it raises, the file counts as damaged."""
        require_regular(path)
        with Path(path).open("rb") as file:
            try:
                with _open_within_limits(file) as archive:
                    document = self._document(archive)
                    return build(document, lambda entry: _array(archive, entry["array"]))
            except NewerFormatError as error:
                raise NewerFormatError(f"{path}: {error}") from None
            except MemoryError:
                raise
            except Exception as error:  # damage can make zipfile and NumPy raise almost anything
                raise ValueError(f"{path} {self._refusal(file, error)}") from error

    def _refusal(self, file: IO[bytes], error: Exception) -> str:
        try:
            other = format_of(file)
        except Exception:
            other = self.name
        if other != self.name and re.fullmatch("pbjax [a-z ]{1,40}", other):
            return f"holds a {other}: use {KINDS[other].opener if other in KINDS else 'pbjax.load'}"
        return f"is not a pbjax {self.noun}, or is damaged ({one_line(error)})"

    def _document(self, archive: zipfile.ZipFile) -> dict[str, Any]:
        document = parse_document(archive.read(f"{self.noun}.json"), self.name, self.version)
        if "checksum" in document and document.pop("checksum") != _checksum(document, archive):
            raise ValueError("its checksum shows that it has changed since it was written")
        return document


@dataclasses.dataclass(frozen=True)
class Kind:
    """What can be done with the files of one format. Each function takes a path.

    Attributes:
        opener: The call that opens such a file, for messages.
        load: Gives the saved object, and may take keywords. A checkpoint has none.
        certificates: Gives the file's certificates by name, and needs none of those keywords.
        for_tables: Gives the `TableModel` that `pbjax predict` applies.
    """

    format: Format
    _: dataclasses.KW_ONLY
    opener: str
    load: Callable[..., Any] | None = None
    certificates: Callable[[FilePath], Mapping[str, Any]] | None = None
    for_tables: Callable[[FilePath], Any] | None = None


KINDS: dict[str, Kind] = {}


def register(kind: Kind) -> None:
    KINDS[kind.format.name] = kind


def _checksum(document: Mapping[str, Any], archive: zipfile.ZipFile) -> str:
    """Of the document and each array's CRC, which zipfile compares with the bytes as it reads."""
    arrays = [m for m in archive.infolist() if re.fullmatch(r"\d+\.npy", m.filename)]
    text = json.dumps([document, sorted((m.filename, m.CRC) for m in arrays)])
    return hashlib.sha256(text.encode()).hexdigest()


def _array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as member:
        np.lib.format.read_magic(member)
        shape, _, dtype = np.lib.format.read_array_header_1_0(member)
        length = member.tell() + math.prod(shape) * dtype.itemsize
    if dtype.kind not in "biufc":
        raise ValueError(f"{name} holds {dtype}, not numbers")
    if length != archive.getinfo(name).file_size:
        raise ValueError(f"{name} is not as long as it says")
    if math.prod(filter(None, shape)) > _MOST_BYTES + length:  # empty, until it is summed
        raise ValueError(f"{name} has the shape {shape}")
    with archive.open(name) as member:
        return np.lib.format.read_array(member, allow_pickle=False)


def one_line(error: Exception) -> str:
    """An error's message as one short printable line, since it may quote the file."""
    words = str(error) or type(error).__name__
    if isinstance(error, KeyError):
        words = f"missing or unknown: {words}"
    return f"{words if words.isprintable() else ascii(words):.120}"


def require_regular(path: str | os.PathLike[str]) -> None:
    """Raise for a folder, a pipe or a device, whose reader could wait or read for ever."""
    if Path(path).exists() and not Path(path).is_file():
        raise OSError(f"{path} is not a regular file")


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path` once the block ends without an error."""
    require_regular(path)
    target = Path(path).resolve()
    draft = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.tmp")
    try:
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
        draft.unlink(missing_ok=True)
