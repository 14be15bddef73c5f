"""Text for terminals and for spreadsheets."""

import re
import textwrap
from typing import TextIO

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def say(words: str, stream: TextIO, *, wrap: bool = True) -> None:
    """Print a paragraph. Control characters from a user's file are shown, not obeyed."""
    words = "".join(ch if ch.isprintable() else ascii(ch)[1:-1] for ch in words)
    if wrap:
        words = textwrap.fill(words, 88, break_long_words=False, break_on_hyphens=False)
    print(words, file=stream)


def cell(value: object) -> str:
    """A value that a spreadsheet will not run as a formula."""
    text = str(value)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return "'" + text if is_formula and len(text) > 1 and not _NUMBER.fullmatch(text) else text
