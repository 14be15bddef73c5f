"""The table that reading a file gives, the options for reading it, and its columns' names."""

import difflib
import unicodedata
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from pbjax.data._errors import DataError, listing, show

Columns = dict[str, np.ndarray]

LABEL = "label"  # the name of the labels in a format that gives them none

_SPELLED = {"tab": "\t", r"\t": "\t", "space": " ", "comma": ",", "semicolon": ";", "pipe": "|"}
_INVISIBLE = str.maketrans({"\xa0": " ", "\u202f": " ", "\ufeff": None, "\u200b": None})


@dataclass
class Reading:
    """The options for reading one file, as in `read_table`, and what the reader detects in it."""

    header: bool | None = None
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    keep_last: bool = False
    text: Collection[str] = ()
    expected: Sequence[str] = ()
    labels: Collection[str] = ()  # text columns in which a word such as NA is not a missing value
    last_is_label: bool = False  # the last column that is not in `text` holds labels
    usual_decimal: str | None = None  # the mark to take if the numbers leave it in doubt

    notes: list[str] = field(default_factory=list)
    has_header: bool = True
    verbatim: set[str] = field(default_factory=set)  # the names that `text` and `labels` resolve to
    label_names: set[str] = field(default_factory=set)
    units: dict[str, str] = field(default_factory=dict)  # what was taken off each column's numbers
    lines: Sequence[int] = ()  # where each data row starts, in a file of lines or a sheet
    line: str = "line"  # what messages call such a place
    empty_rows: int = 0
    gaps: Sequence[int] = ()  # for each row of empty cells, the number of data rows above it
    is_ordered: bool = True  # false if the lines of JSON differ in their keys
    index_repeats: bool = False  # an unnamed row index, which was left out, holds a value twice

    def __post_init__(self) -> None:
        if self.separator is not None:
            self.separator = _SPELLED.get(self.separator.lower(), self.separator)
            if self.separator != "::" and (len(self.separator) != 1 or self.separator in '"\r\n\0'):
                raise DataError("--separator must be one character, ::, tab or space")
        if self.decimal is not None:
            self.decimal = {"comma": ",", "point": "."}.get(self.decimal.lower(), self.decimal)
            if self.decimal not in (".", ","):
                raise DataError(f"--decimal must be '.' or ',', not {self.decimal!r}")
        try:
            "a".encode(self.encoding or "ascii")
        except (LookupError, ValueError):
            raise DataError(f"--encoding {self.encoding!r} is not a known encoding") from None

    def name_columns(self, written: Sequence[str]) -> list[str]:
        """Returns unique names for the columns, and finds those that must stay text.

        A column without a name is named by its position, and the repeats of a name are numbered.
        """
        given = [clean(name) for name in written]
        taken, names = set(given), []
        repeats: dict[str, int] = {}
        for position, name in enumerate(given, 1):
            stem = name or str(position)
            if stem in repeats or (not name and stem in taken):
                while not name or name in taken:
                    repeats[stem] = repeats.get(stem, 1) + 1
                    name = f"{stem} ({repeats[stem]})"
                self.notes.append(f"renamed a repeated column {show(stem)} to {show(name)}")
            names.append(name or stem)
            taken.add(names[-1])
            repeats[names[-1]] = 1
        text = {found for key in self.text if (found := find_column(names, key))}
        self.label_names = {found for key in self.labels if (found := find_column(names, key))}
        if self.last_is_label:
            self.label_names.update([name for name in names if name not in text][-1:])
        self.verbatim = text | self.label_names
        return names

    def locate(self, row: int, column: str | None = None) -> str:
        """Says where a data row, or a cell of it, lies in the file."""
        place = f"{self.line} {self.lines[row]}" if self.lines else f"row {row + 1}"
        return place if column is None else f"{place}, column {show(column)}"


@dataclass(frozen=True, eq=False)
class Table:
    """A table, and how it was read.

    Attributes:
        frame: The rows in the file's order, under unique names. A column is int64 (whole numbers,
            none missing), float64 (other numbers, NaN if missing) or object (str, None if missing).
        has_header: Whether the file named its columns. If not, they are "1", "2", …
        notes: Short phrases that say how the file was read and what was left out.
        empty_rows: How many rows of the file's table were left out because they were empty.
    """

    frame: pd.DataFrame
    has_header: bool
    notes: tuple[str, ...]
    empty_rows: int = 0
    _reading: Reading = field(default_factory=Reading, repr=False)

    def column(self, name_or_position: str | int) -> str:
        """Resolves a user's column name or position to the column's exact name in `frame`.

        Args:
            name_or_position: An exact name, or else a position counted from 1, or else a name that
                matches exactly one column when case and spaces are ignored.

        Raises:
            DataError: There is no such column. The message lists close matches and the columns.
        """
        names = list(self.frame.columns)
        if (name := find_column(names, name_or_position)) is not None:
            return name
        wanted = str(name_or_position)
        close = difflib.get_close_matches(fold(wanted), map(fold, names))
        similar = [name for name in names if fold(name) in close]
        hint = f" (did you mean {listing(similar)}?)" if similar else ""
        raise DataError(
            f"there is no column {show(wanted)}{hint}; the columns, at positions 1 to "
            f"{len(names)}, are {listing(names, 30)}"
        )


def find_column(names: Sequence[str], key: str | int) -> str | None:
    """Returns the column that `key` names exactly, by position from 1 or loosely, or else None."""
    if isinstance(key, str) and key in names:
        return key
    wanted = fold(str(key))
    if wanted.isdecimal() and len(wanted) < 10 and 1 <= int(wanted) <= len(names):
        return names[int(wanted) - 1]
    matches = [name for name in names if fold(name) == wanted]
    return matches[0] if len(matches) == 1 else None


def positions(count: int) -> list[str]:
    """Returns the names of columns without a header: "1", "2", …"""
    return [str(position) for position in range(1, count + 1)]


def clean(cell: str) -> str:
    """Strips a cell's outer spaces and invisible characters, and normalises its Unicode to NFC."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFC", cell.translate(_INVISIBLE))
    return cell.strip()


def fold(name: str) -> str:
    """Returns a name in lower case and without spaces, for loose matching."""
    return "".join(clean(name).split()).casefold()
