"""From bytes to numbered lines of text."""

import io
import re
from collections.abc import Iterator
from functools import partial
from typing import IO

from pbjax.data._errors import DataError
from pbjax.data._limits import MAX_LINE_LENGTH, check_line
from pbjax.data._source import CHUNK, peek

Line = tuple[int, str]

_ENCODINGS = ["UTF-8", "Windows-1252", "Latin-1"]  # in order, unless a byte-order mark names one
# Read as Windows-1252, UTF-8 has these pairs, and other scripts have whole words of accents.
_UTF8_LETTER = re.compile(rb"[\xc2-\xc5][\x80-\xbf]|\xe2\x80[\x80-\xbf]")
_ACCENTS = re.compile(rb"[\x80-\xff]+")


class Lines:
    """The lines of a text file, numbered from 1 and without their ends.

    Each iteration starts again from the top, so only one may be in progress.
    """

    def __init__(self, file: IO[bytes], encoding: str | None, notes: list[str]) -> None:
        """Detects the encoding unless it is given, and notes it."""
        chosen = encoding or _encoding_of(file)
        guessed = encoding is None and not chosen.startswith("UTF")
        notes.append(f"{chosen} (a guess; --encoding overrides it)" if guessed else chosen)
        self._file, self._is_utf8 = file, chosen == "UTF-8"
        self._text = io.TextIOWrapper(file, chosen)

    def close(self) -> None:
        self._text.detach()  # the file may be read again

    def raw_blocks(self, start: int, size: int) -> Iterator[bytes]:
        """The bytes from line `start` on, in whole lines, if the text is UTF-8 and is that long."""
        if not self._is_utf8 or self._file.seek(0, io.SEEK_END) < size:
            return
        self._file.seek(0)
        above = b"".join(self._file.readline(MAX_LINE_LENGTH) for _ in range(start - 1))
        if above.count(b"\n") == start - 1 and b"\r" not in above.replace(b"\r\n", b""):
            while block := self._file.read(size):
                yield block + self._file.readline(4 * MAX_LINE_LENGTH)

    def __iter__(self) -> Iterator[Line]:
        self._text.seek(0)
        lines = iter(partial(self._text.readline, MAX_LINE_LENGTH + 1), "")
        try:
            for number, line in enumerate(lines, 1):
                check_line(number, len(line))
                if "\0" in line or "\x1e" in line or "\x1f" in line:
                    raise DataError(
                        f"line {number} holds a NUL or another control character: the file is "
                        "binary data, or damaged, or needs another --encoding"
                    )
                yield number, line.lstrip("\ufeff").rstrip("\n\x1a")
        except UnicodeError as error:
            raise DataError(
                f"the text is not valid {self._text.encoding}; name its encoding with --encoding"
            ) from error


def _encoding_of(file: IO[bytes]) -> str:
    # UTF-16 without a mark is valid UTF-8 as well, so no decoder can tell. Every other byte is 0.
    start = peek(file, 4096)
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 4 and min(even, odd) < len(start) / 40:
        return "UTF-16-LE" if odd > even else "UTF-16-BE"
    if all(chunk.isascii() for chunk in iter(partial(file.read, CHUNK), b"")):
        return "UTF-8"  # and a large table of numbers is never held whole
    from bs4 import UnicodeDammit  # it is slow to load, and most tables are ASCII

    file.seek(0)
    content = file.read()
    found = str(UnicodeDammit(content, user_encodings=_ENCODINGS).original_encoding)
    if found.startswith("utf"):
        return found.upper()
    _refuse_garbled(content)
    return found.capitalize()


def _refuse_garbled(content: bytes) -> None:
    """Labels are kept as written, so text that a Western encoding would garble is refused."""
    if b"\0" in content:
        raise DataError("this is binary data, not a table in a known format")
    if _UTF8_LETTER.search(content):
        raise DataError("the text is only partly valid UTF-8; save it as UTF-8, or pass --encoding")
    runs = [*map(len, _ACCENTS.findall(content))]
    if sum(run for run in runs if run > 2) > sum(runs) / 3:
        raise DataError(
            "the text is neither UTF-8 nor Western European; name its encoding with --encoding, "
            "such as cp1251, gbk or shift_jis"
        )
