"""From a path to the bytes inside it, decompressed within the size limit."""

import bz2
import lzma
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

from xopen import xopen

from pbjax.data._errors import DataError, listing, reading
from pbjax.data._limits import check_bytes

CHUNK = 1024**2
# Python's own readers of these take a later stream that does not decode for the end of the file.
_BY_STREAM = {b"BZh": bz2.BZ2Decompressor, b"\xfd7z": lzma.LZMADecompressor}


def peek(file: IO[bytes], size: int) -> bytes:
    """Returns the first bytes of a file and leaves it at its start."""
    file.seek(0)
    start = file.read(size)
    file.seek(0)
    return start


@contextmanager
def open_source(path: Path | None, notes: list[str]) -> Iterator[tuple[IO[bytes], str | None]]:
    """Opens a file, a pipe or with None standard input, and takes off its compression.

    Yields:
        The seekable content, and "xlsx", "ods" or "npz" if it is a zip archive of that kind.
    """
    if path is not None and path.is_dir():
        raise DataError("this is a directory, not a file")
    with ExitStack() as stack:
        file: IO[bytes] = sys.stdin.buffer if path is None else stack.enter_context(path.open("rb"))
        if path is not None and path.is_file():
            check_bytes(path.stat().st_size)
            # Without its name, xopen goes by the file's content and not by its extension.
            file = stack.enter_context(open(file.fileno(), "rb", closefd=False))
        else:
            file = _spool(_chunks(file), stack)
        with reading("compressed"):
            if decompressor := _BY_STREAM.get(peek(file, 3)):
                file = _spool(_all_streams(file, decompressor), stack)
                notes.append("compressed")
            elif (stream := xopen(file, "rb", threads=0)) is not file:
                file = _spool(_chunks(stack.enter_context(stream)), stack)
                notes.append("compressed")
        kind = None
        if peek(file, 4) in (b"PK\3\4", b"PK\5\6"):
            with reading("zip, xlsx or npz"):
                file, kind = _unzip(file, stack, notes)
        if not peek(file, 1):
            raise DataError("the file is empty")
        yield file, kind


def _chunks(stream: IO[bytes]) -> Iterator[bytes]:
    return iter(partial(stream.read, CHUNK), b"")


def _all_streams(file: IO[bytes], decompressor: Callable[[], Any]) -> Iterator[bytes]:
    """Decompresses one stream after another. Only zeros may lie between or after them."""
    stream = decompressor()
    for chunk in _chunks(file):
        while chunk := chunk.lstrip(b"\0") if stream.eof else chunk:
            stream = decompressor() if stream.eof else stream
            yield stream.decompress(chunk, CHUNK)
            while not (stream.eof or stream.needs_input):
                yield stream.decompress(b"", CHUNK)
            chunk = stream.unused_data
    if not stream.eof:
        raise EOFError("it ends within a stream")


def _spool(chunks: Iterable[bytes], stack: ExitStack) -> IO[bytes]:
    """Copies a stream so that it can be read again: in memory if small, else on disk."""
    copy = stack.enter_context(tempfile.SpooledTemporaryFile(64 * CHUNK))  # noqa: SIM115
    for chunk in chunks:
        check_bytes(copy.tell() + len(chunk))
        copy.write(chunk)
    return copy


def _unzip(file: IO[bytes], stack: ExitStack, notes: list[str]) -> tuple[IO[bytes], str | None]:
    """Recognises a workbook or NumPy archive, or extracts the only file of another archive."""
    with zipfile.ZipFile(file) as archive:
        # zipfile never returns more bytes than an entry declares, so this sum is a true limit.
        check_bytes(sum(entry.file_size for entry in archive.infolist()))
        names = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX/" not in n]
        if not names:
            raise DataError("the archive is empty")
        if any(name.startswith("xl/") for name in names):
            return file, "xlsx"
        if all(name.endswith(".npy") for name in names):
            return file, "npz"
        if "content.xml" in names:
            return file, "ods"
        if len(names) > 1:
            raise DataError(f"the archive holds several files ({listing(names)}); extract one")
        notes.append("zip")
        with archive.open(names[0]) as stream:
            return _spool(_chunks(stream), stack), None
