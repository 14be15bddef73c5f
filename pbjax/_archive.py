"""pbjax's files: a zip archive of one JSON document and NumPy arrays of numbers.

In the document an array stands as {"array": the name of its member}. Nothing is pickled.
"""

import dataclasses
import json
import math
import os
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from pbjax._files import replacing

Content = TypeVar("Content")
ArrayReader = Callable[[Mapping[str, str]], np.ndarray]

_MOST_BYTES = 8 * 1024**3
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    ArithmeticError,
    AttributeError,
    EOFError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
)


@dataclasses.dataclass(frozen=True)
class Format:
    """One kind of archive. Its document is the member `{noun}.json`."""

    name: str
    version: int
    noun: str
    compression: int = zipfile.ZIP_STORED

    def write(
        self,
        path: str | os.PathLike[str],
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
        text = json.dumps(document, default=encoded, allow_nan=False, indent=1)
        with replacing(path) as file, zipfile.ZipFile(file, "w", self.compression) as archive:
            archive.writestr(f"{self.noun}.json", text)
            for name, array in arrays.items():
                with archive.open(name, "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)

    def names(self, path: str | os.PathLike[str]) -> bool:
        """Whether a file begins like one of this format. `write` puts the name first."""
        try:
            with zipfile.ZipFile(path) as archive, archive.open(f"{self.noun}.json") as document:
                return json.dumps(self.name).encode() in document.read(100)
        except (*_DAMAGE, OSError):
            return False

    def read(
        self, path: str | os.PathLike[str], build: Callable[[dict[str, Any], ArrayReader], Content]
    ) -> Content:
        """What `build` makes of the document. If it raises, the file counts as damaged."""
        most = max(_MOST_BYTES, Path(path).stat().st_size)
        with Path(path).open("rb") as file:
            try:
                with zipfile.ZipFile(file) as archive:
                    if sum(member.file_size for member in archive.infolist()) > most:
                        raise ValueError(f"it unpacks to more than {most:,} bytes")
                    document = json.loads(archive.read(f"{self.noun}.json"))
                    if document["format"] != self.name:
                        raise ValueError(f"its format is {document['format']!r}")
                    if (version := document["version"]) in range(1, self.version + 1):
                        return build(document, lambda entry: _array(archive, entry["array"]))
            except (*_DAMAGE, OSError) as error:
                cause = f"{error!s:.120}"
                message = f"{path} is not a pbjax {self.noun}, or is damaged ({cause})"
                raise ValueError(message) from error
        raise ValueError(
            f"{path} has format version {version!r:.20}, and this pbjax reads up to "
            f"{self.version}: upgrade pbjax"
        )


def _array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as member:
        np.lib.format.read_magic(member)
        shape, _, dtype = np.lib.format.read_array_header_1_0(member)
        length = member.tell() + math.prod(shape) * dtype.itemsize
        if length != archive.getinfo(name).file_size and not dtype.hasobject:
            raise ValueError(f"{name} is not as long as it says")
        member.seek(0)
        return np.lib.format.read_array(member, allow_pickle=False)
