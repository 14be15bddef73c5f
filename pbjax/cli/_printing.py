"""Output: to terminals, spreadsheets and files."""

import re
import textwrap
from pathlib import Path
from typing import TextIO

from pbjax.certificates._display import printable

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def say(words: str, stream: TextIO, *, wrap: bool = True) -> None:
    """Print a paragraph. Control characters from a user's file are shown, not obeyed."""
    words = printable(words)
    if wrap:
        words = textwrap.fill(words, 88, break_long_words=False, break_on_hyphens=False)
    print(words, file=stream)


def check_destination(option: str, path: Path, source: str | None) -> None:
    """Fail now rather than after the work."""
    if path.is_dir() or not path.parent.is_dir():
        cause = "it is a folder" if path.is_dir() else "its folder does not exist"
        raise OSError(f"nothing can be saved to {path}: {cause}")
    if source is not None and path.exists() and path.samefile(source):
        raise OSError(f"{option} would overwrite the data in {source}")


def cell(value: object) -> str:
    """A value that a spreadsheet will not run as a formula."""
    text = str(value)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return "'" + text if is_formula and len(text) > 1 and not _NUMBER.fullmatch(text) else text
