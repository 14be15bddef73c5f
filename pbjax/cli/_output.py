"""What the commands print and write: remarks, certificates and CSV."""

import argparse
import contextlib
import csv
import io
import re
import sys
import tempfile
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import TextIO

from pbjax.certificates import Certificate
from pbjax.certificates._display import printable
from pbjax.storage import replacing

_FORMULA = re.compile(r"(?s)(?![+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?\Z)(?=..)(\s*[-=+@]|[\t\r])")


class Report:
    """The output of a command that certifies. With --json, its remarks go to standard error."""

    def __init__(self, a: argparse.Namespace) -> None:
        """Checks that every file can be written, so that a bad path fails before the work."""
        self.as_json, self.stream = a.json, sys.stderr if a.json else sys.stdout
        options = ("save", "weights", "assignments", "plot")
        self.paths = {f"--{name}": path for name in options if (path := vars(a).get(name))}
        sources = [Path(name) for name in (a.file, vars(a).get("given")) if name]
        for option, path in self.paths.items():
            if path.is_dir() or not path.parent.is_dir():
                cause = "it is a folder" if path.is_dir() else "its folder does not exist"
                raise OSError(f"nothing can be saved to {path}: {cause}")
            try:
                tempfile.TemporaryFile(dir=path.resolve().parent).close()
            except OSError as error:
                raise OSError(f"nothing can be saved to {path}: {error.strerror}") from None
            if path.exists() and any(x.exists() and path.samefile(x) for x in sources):
                raise OSError(f"{option} would overwrite the data in {path}")
        if len({path.resolve() for path in self.paths.values()}) < len(self.paths):
            raise ValueError(f"{' and '.join(self.paths)} need different files")

    def say(self, *lines: str, wrap: bool = True) -> None:
        """Prints paragraphs. A closed pipe (as after `head`) is ignored if files must be saved."""
        with contextlib.suppress(*[BrokenPipeError] if self.paths else []):
            for line in lines:
                say(line, self.stream, wrap=wrap)

    def conclude(self, certificate: Certificate, *paragraphs: str | None) -> None:
        """Prints the certificate, any closing paragraphs, and the files that were written."""
        print(certificate.to_json() if self.as_json else certificate, flush=True)
        for paragraph in filter(None, paragraphs):
            self.say("", paragraph)
        self.say(*(f"Wrote {path}." for path in self.paths.values()))


def say(words: str, stream: TextIO, *, wrap: bool = True) -> None:
    """Prints a paragraph. Control characters from a user's file are shown, not obeyed."""
    words = printable(words)
    if wrap:
        words = textwrap.fill(words, 88, break_long_words=False, break_on_hyphens=False)
    print(words, file=stream, flush=True)


def safe_cell(value: object) -> str:
    """Returns a value's text, after an apostrophe if a spreadsheet would run it as a formula."""
    return f"'{value!s}" if _FORMULA.match(str(value)) else str(value)


def write_csv(path: Path | None, rows: Iterable[Iterable[object]]) -> None:
    """Writes CSV that is safe to open in a spreadsheet, to a file or else to standard output."""
    text = sys.stdout if path is None else io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(safe_cell, row) for row in rows)
    if path is not None and isinstance(text, io.StringIO):
        with replacing(path) as file:
            file.write(text.getvalue().encode())
