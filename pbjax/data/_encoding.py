"""From bytes to numbered lines of text."""

import codecs
import io
import re
from collections.abc import Iterator
from functools import partial
from typing import IO

from pbjax.data._errors import DataError
from pbjax.data._limits import MAX_LINE_LENGTH, check_line
from pbjax.data._source import CHUNK, peek

Line = tuple[int, str]

# UTF-32 comes first because its little-endian mark begins with that of UTF-16.
_MARKS = {
    "UTF-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "UTF-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "UTF-8": (codecs.BOM_UTF8,),
}
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x19\x1c-\x1f]")
_UTF8_LETTER = re.compile(rb"[\xc2-\xc5][\x80-\xbf]|\xe2\x80[\x80-\xbf]")


class Lines:
    """The lines of a text file, numbered from 1 and without their ends.

    Each iteration starts again from the top, so only one may be in progress.
    """

    def __init__(self, file: IO[bytes], encoding: str | None, notes: list[str]) -> None:
        """Detects the encoding unless it is given, and notes it."""
        chosen = encoding or _detect(file)
        guessed = encoding is None and not chosen.startswith("UTF")
        notes.append(f"{chosen} (a guess; --encoding overrides it)" if guessed else chosen)
        self._text = io.TextIOWrapper(file, chosen)

    def close(self) -> None:
        self._text.close()

    def __iter__(self) -> Iterator[Line]:
        self._text.seek(0)
        lines = iter(partial(self._text.readline, MAX_LINE_LENGTH + 1), "")
        try:
            for number, line in enumerate(lines, 1):
                check_line(number, len(line))
                if "\0" in line or "\x1e" in line or "\x1f" in line:
                    raise DataError(
                        f"line {number} holds a NUL or another control character: the file is "
                        "damaged, or needs another --encoding"
                    )
                yield number, line.lstrip("\ufeff").rstrip("\n\x1a")
        except UnicodeError as error:
            raise DataError(
                f"the text is not valid {self._text.encoding}; name its encoding with --encoding"
            ) from error


def _detect(file: IO[bytes]) -> str:
    start = peek(file, 4096)
    for encoding, marks in _MARKS.items():
        if start.startswith(marks):
            return encoding
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 4 and min(even, odd) < len(start) / 40:
        return "UTF-16-LE" if odd > even else "UTF-16-BE"
    if len(_CONTROL.findall(start)) > len(start) / 25:
        raise DataError("this is binary data, not a table in a known format")
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        while chunk := file.read(CHUNK):
            decoder.decode(chunk)
        decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        return _legacy_encoding(file)
    return "UTF-8"


def _legacy_encoding(file: IO[bytes]) -> str:
    """Accepts Western text, whose accented letters stand alone among ASCII ones."""
    file.seek(0)
    in_words = total = 0
    encoding = "Windows-1252"
    while chunk := file.read(CHUNK):
        if chunk.isascii():
            continue
        if _UTF8_LETTER.search(chunk):
            raise DataError(
                "the text is only partly valid UTF-8; save it as UTF-8, or pass --encoding"
            )
        runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", chunk)]
        total += sum(runs)
        in_words += sum(run for run in runs if run > 2)
        if re.search(rb"[\x81\x8d\x8f\x90\x9d]", chunk):  # unassigned in Windows-1252
            encoding = "Latin-1"
    if in_words > total / 3:
        raise DataError(
            "the text is neither UTF-8 nor Western European; name its encoding with --encoding, "
            "such as cp1251, gbk or shift_jis"
        )
    return encoding
