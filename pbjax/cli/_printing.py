"""Output: to terminals, spreadsheets and files."""

import contextlib
import csv
import io
import re
import tempfile
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import TextIO

from pbjax.certificates._display import printable
from pbjax.storage import replacing

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def say(words: str, stream: TextIO, *, wrap: bool = True) -> None:
    """Print a paragraph. Control characters from a user's file are shown, not obeyed."""
    words = printable(words)
    if wrap:
        words = textwrap.fill(words, 88, break_long_words=False, break_on_hyphens=False)
    print(words, file=stream)


def still_working_if_unread(has_file_to_write: bool) -> contextlib.AbstractContextManager:
    """For remarks before the work. A reader who stops early, as `head` does, must cost no file."""
    return contextlib.suppress(*[BrokenPipeError] * has_file_to_write)


def check_destination(option: str, path: Path, source: str | None) -> None:
    """Fail now rather than after the work."""
    if path.is_dir() or not path.parent.is_dir():
        cause = "it is a folder" if path.is_dir() else "its folder does not exist"
        raise OSError(f"nothing can be saved to {path}: {cause}")
    try:
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise OSError(f"nothing can be saved to {path}: {error.strerror}") from None
    if source not in (None, "-") and path.exists() and path.samefile(str(source)):
        raise OSError(f"{option} would overwrite the data in {source}")


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    """The rows as CSV that is safe to open in a spreadsheet."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(safe_cell, row) for row in rows)
    return text.getvalue()


def write_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    with replacing(path) as file:
        file.write(csv_text(rows).encode())


def safe_cell(value: object) -> str:
    """A value that a spreadsheet will not run as a formula."""
    text = str(value)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return "'" + text if is_formula and len(text) > 1 and not _NUMBER.fullmatch(text) else text
