"""From a path to a table: decompress the file, recognise its format and call that reader."""

import bz2
import gzip
import io
import lzma
import os
import re
import sys
import tempfile
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

import chardet
import pandas as pd

from pbjax.data import _binary_formats, _text_formats
from pbjax.data._cells import type_columns
from pbjax.data._delimited import Line, read_delimited
from pbjax.data._errors import (
    DataError,
    check_bytes,
    check_limit,
    counted,
    listing,
    optional,
    reporting_damage,
    show,
)
from pbjax.data._table import LABEL, Columns, Reading, Table

EXAMPLES = ("digits", "iris", "wine", "breast_cancer")
MAX_LINES = 20_000_000
MAX_LINE_LENGTH = 4_000_000

_CHUNK = 2**17
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252")
_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
_DECOMPRESSORS: dict[bytes, Callable[[], Any]] = {
    b"BZh": bz2.BZ2Decompressor,
    b"\xfd7z": lzma.LZMADecompressor,
    b"(\xb5/": lambda: optional(_ZSTD, "backports.zstd", "Zstandard").ZstdDecompressor(),
}
_UNSUPPORTED = {
    rb"\x93NUMPY": "a single NumPy array; save it with numpy.savez(file, X=X, y=y)",
    rb"\x80[\x02-\x05]": "a pickle, which is never loaded; save the table as CSV or Parquet",
    rb"%PDF-": "a PDF document; save the table as CSV",
    rb"(?i)\s*<(!doctype|html|\?xml|table)": "an HTML or XML document; save the table as CSV",
    rb'\s*\[\s*(\{\s*"|\[)|\s*\{\s*\n\s*"': "one JSON document; save it as JSON Lines or CSV",
    rb"version https://git-lfs": "a Git LFS pointer; fetch the data with git lfs pull",
}


def read_table(
    path: str | os.PathLike[str],
    *,
    header: bool | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    keep_last: bool = False,
    text: Collection[str] = (),
    expected: Sequence[str] = (),
) -> Table:
    """Reads delimited text, JSON Lines, ARFF, LIBSVM, npz, Parquet or a workbook.

    Whatever is not given is detected from the content, and reported in the table's notes.

    Args:
        path: A file or a pipe, compressed or not. Its extension does not matter.
        header: Whether delimited text or a worksheet has a row of column names.
        separator: One character, "::", "tab", or "space" for any run of spaces and tabs.
        decimal: The decimal mark, "." or ",".
        encoding: The name of a text encoding that Python knows.
        sheet: The name of a worksheet, or its position from 1.
        keep_last: The last row is data, even if it looks like totals or a footnote.
        text: Columns that stay text as written and are never refused for their content. They are
            resolved as in `Table.column`; those that the file lacks are ignored.
        expected: The column names that a saved model knows. They help to detect a header, and give
            a LIBSVM file its full width.

    Raises:
        DataError: The file is unreadable, ambiguous, too large or holds an infinite value. The
            message starts with the path and names the cause.
    """
    text = [text] if isinstance(text, str) else text
    reading = Reading(header, separator, decimal, encoding, sheet, keep_last, text, [*expected])
    with table_reader(Path(path), name=path) as read:
        return read(reading)


def load_example(name: str) -> Table:
    """Loads a small classification set of scikit-learn's. Nothing is downloaded.

    Args:
        name: "digits", "iris", "wine" or "breast_cancer".

    Returns:
        The features, then the class under the name "label", numbered from 0.

    Examples:
        >>> load_example("iris").frame.shape
        (150, 5)
    """
    if name not in EXAMPLES:
        raise DataError(f"there is no example {show(name)}; the examples are {listing(EXAMPLES)}")
    from sklearn import datasets

    bunch = getattr(datasets, f"load_{name}")()
    columns = dict(zip(map(str, bunch.feature_names), bunch.data.T, strict=True))
    reading = Reading(notes=[f"scikit-learn's {name} data"])
    return _table(type_columns(columns | {LABEL: bunch.target}, reading), reading)


@contextmanager
def table_reader(path: Path | None, *, name: object) -> Iterator[Callable[[Reading], Table]]:
    """Opens a file, or with None standard input, and yields a function that reads its table.

    The function may be called again with other options, even on a pipe. Errors start with `name`.
    """
    notes: list[str] = []

    def read(reading: Reading) -> Table:
        reading.notes += notes
        with _naming(name):
            return _table(_read(file, reading), reading)

    with ExitStack() as stack:
        with _naming(name):
            file = _open(path, stack, notes)
        yield read


@contextmanager
def _naming(path: object) -> Iterator[None]:
    """Turns any failure to read into a `DataError` that starts with the path."""
    try:
        yield
    except DataError as error:
        raise DataError(f"{path}: {error}") from error.__cause__ or error.__context__
    except OSError as error:
        raise DataError(f"{path}: {(error.strerror or str(error)).lower()}") from error
    except MemoryError:
        raise DataError(f"{path}: the table does not fit in memory") from None


def _open(path: Path | None, stack: ExitStack, notes: list[str]) -> IO[bytes]:
    """Returns a file's content, decompressed, as a seekable file that `stack` will close."""

    def copy(chunks: Iterable[bytes]) -> IO[bytes]:
        spooled = stack.enter_context(tempfile.SpooledTemporaryFile(2**26))  # noqa: SIM115
        for chunk in chunks:
            check_bytes(spooled.tell() + len(chunk))
            spooled.write(chunk)
        return spooled

    file: IO[bytes] = sys.stdin.buffer if path is None else stack.enter_context(path.open("rb"))
    if path is None or not path.is_file():
        file = copy(_chunks(file))
    check_bytes(file.seek(0, io.SEEK_END))
    with reporting_damage("compressed"):
        if (start := _peek(file)[:3]) in _DECOMPRESSORS:
            file = copy(_all_streams(file, _DECOMPRESSORS[start]))
            notes.append("compressed")
        elif start.startswith(b"\x1f\x8b"):
            file = copy(_chunks(gzip.GzipFile(fileobj=file)))
            notes.append("compressed")
        if _format(file) == "zip":
            archive = zipfile.ZipFile(file)
            names = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX/" not in n]
            if len(names) != 1:
                raise DataError(f"the archive must hold one file, and holds [{listing(names)}]")
            file = copy(_chunks(archive.open(names[0])))
            notes.append("zip")
    return file


def _chunks(stream: IO[bytes] | gzip.GzipFile) -> Iterator[bytes]:
    return iter(partial(stream.read, _CHUNK), b"")


def _peek(file: IO[bytes]) -> bytes:
    """Returns the first bytes of a file, and leaves it at its start."""
    file.seek(0)
    start = file.read(256)
    file.seek(0)
    return start


def _all_streams(file: IO[bytes], decompressor: Callable[[], Any]) -> Iterator[bytes]:
    """Decompresses one stream after another, with nothing but zeros between or after them.

    `bz2.open` and `lzma.open` would take a damaged later stream for the end, and so lose rows.
    """
    stream = decompressor()
    for chunk in _chunks(file):
        while chunk := chunk.lstrip(b"\0") if stream.eof else chunk:
            stream = decompressor() if stream.eof else stream
            yield stream.decompress(chunk, _CHUNK)
            while not (stream.eof or stream.needs_input):
                yield stream.decompress(b"", _CHUNK)
            chunk = stream.unused_data
    if not stream.eof:
        raise EOFError("it ends within a stream")


def _format(file: IO[bytes]) -> str:
    """Returns "xlsx", "ods", "xls", "npz", "Parquet", "zip" for any other archive, or "text"."""
    start = _peek(file)
    if start.startswith((b"PK\3\4", b"PK\5\6")):
        with reporting_damage("zip, xlsx or npz"):
            archive = zipfile.ZipFile(file)
        # zipfile never returns more bytes than an entry declares, so this sum is a true limit.
        check_bytes(sum(entry.file_size for entry in archive.infolist()))
        names = [name for name in archive.namelist() if "__MACOSX/" not in name]
        if any(name.startswith("xl/") for name in names):
            return "xlsx"
        if names and all(name.endswith(".npy") for name in names):
            return "npz"
        return "ods" if "content.xml" in names else "zip"
    for signature, description in _UNSUPPORTED.items():
        if re.match(signature, start):
            raise DataError(f"this is {description}")
    if re.match(rb"PAR1[^\w ,;|\t\r\n]", start):
        return "Parquet"
    return "xls" if start.startswith(b"\xd0\xcf\x11\xe0") else "text"


def _read(file: IO[bytes], reading: Reading) -> Columns:
    kind = _format(file)
    file.seek(0)
    if reading.sheet is not None and kind not in ("xlsx", "xls", "ods"):
        raise DataError("--sheet applies to workbooks, and this is not one")
    if kind in _binary_formats.READERS:
        reading.notes.append(kind)
        return _binary_formats.READERS[kind](file, reading)
    text = io.TextIOWrapper(file, _encoding(file, reading))
    try:
        lines = partial(_lines, text)
        head = list(islice((line for line in lines() if line[1].strip()), 60))
        if not head:
            raise DataError("the file is empty")
        if reader := _text_formats.reader_of(lines(), head, reading):
            return reader(lines, reading)
        return read_delimited(lines, head, reading)
    except UnicodeError as error:
        remedy = "name its encoding with --encoding, or save the table as CSV in UTF-8"
        raise DataError(f"the file is not valid {text.encoding} text; {remedy}") from error
    finally:
        text.detach()  # the file may be read again


def _encoding(file: IO[bytes], reading: Reading) -> str:
    """Returns the text's encoding, and notes it. The first chunk that is not ASCII decides."""
    if reading.encoding:
        reading.notes.append(reading.encoding)
        return reading.encoding
    sample = next((chunk for chunk in _chunks(file) if not chunk.isascii()), b"")
    found = chardet.detect(sample, include_encodings=_ENCODINGS)["encoding"] or "utf-8"
    if found.upper().startswith("UTF"):
        reading.notes.append(found.upper().removesuffix("-SIG"))
        return found.upper()
    # Read as Windows-1252, UTF-8 and other scripts would garble labels without any error.
    runs = [*map(len, re.findall(rb"[\x80-\xff]+", sample))]
    has_utf8 = re.search(rb"[\xc2-\xc5][\x80-\xbf]|\xe2\x80[\x80-\xbf]", sample)
    if has_utf8 or sum(run for run in runs if run > 2) > sum(runs) / 3:
        raise DataError(
            "the text is neither wholly UTF-8 nor Western European; name its encoding with "
            "--encoding, such as cp1251, gbk or shift_jis"
        )
    reading.notes.append("Windows-1252 (a guess; --encoding overrides it)")
    return "Windows-1252"


def _lines(text: IO[str]) -> Iterator[Line]:
    """Yields the lines from the top of the file, numbered from 1 and without their ends."""
    text.seek(0)
    for number, line in enumerate(iter(partial(text.readline, MAX_LINE_LENGTH + 1), ""), 1):
        if number > MAX_LINES or len(line) > MAX_LINE_LENGTH or "\0" in line:
            check_limit(number, MAX_LINES, "lines")
            check_limit(len(line), MAX_LINE_LENGTH, f"characters in line {number}")
            raise DataError(
                f"line {number} holds a NUL: the file is binary data, or damaged, or needs "
                "--encoding, such as utf-16-le"
            )
        yield number, line.lstrip("\ufeff").rstrip("\n\x1a")


def _table(columns: Columns, reading: Reading) -> Table:
    """Wraps typed columns without copying them, and notes how many values are missing."""
    if missing := sum(int(pd.isna(values).sum()) for values in columns.values()):
        reading.notes.append(counted(missing, "missing value"))
    series = {name: pd.Series(v, dtype=v.dtype, copy=False) for name, v in columns.items()}
    frame, notes = pd.DataFrame(series, copy=False), tuple(dict.fromkeys(reading.notes))
    return Table(frame, reading.has_header, notes, reading.empty_rows, reading)
