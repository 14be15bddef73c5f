"""The result of reading a file."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd

from pbjax.data._errors import DataError, counted, listing, show
from pbjax.data._names import find_column, fold

PERCENT = "%, as a fraction"  # the unit of a column in which 94% was read as 0.94


@dataclass(frozen=True)
class Writing:
    """How a file wrote what its table holds.

    Attributes:
        units: The unit that was taken off each column of numbers that had one.
        decimal: The decimal mark of delimited text, if its numbers or the caller settled it.
        verbatim: The columns that were kept as text on request.
        empty: For each row whose cells were all empty, how many of the table's rows lie above it.
        is_ordered: Whether all rows have the same columns in the same order, as JSON need not.
        index_repeats: Whether an unnamed row index, which was left out, holds a value twice.
    """

    units: dict[str, str] = field(default_factory=dict)
    decimal: str | None = None
    verbatim: frozenset[str] = frozenset()
    empty: Sequence[int] = ()
    is_ordered: bool = True
    index_repeats: bool = False


class Typed(NamedTuple):
    """Columns with their types."""

    columns: dict[str, np.ndarray]
    writing: Writing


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
    _writing: Writing = field(default_factory=Writing, repr=False)

    def column(self, name_or_position: str | int) -> str:
        """Finds the column that a person means.

        Args:
            name_or_position: An exact name, or else a position counted from 1, or else a name that
                matches exactly one column when case and spaces are ignored.

        Returns:
            The column's name in `frame`.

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


def make_table(typed: Typed, has_header: bool, notes: Iterable[str]) -> Table:
    """Wraps typed columns without copying them, and notes how many values are missing."""
    columns = typed.columns
    missing = sum(int(pd.isna(values).sum()) for values in columns.values())
    if missing:
        notes = [*notes, counted(missing, "missing value")]
    series = {name: pd.Series(v, dtype=v.dtype, copy=False) for name, v in columns.items()}
    frame = pd.DataFrame(series, copy=False)
    return Table(frame, has_header, tuple(dict.fromkeys(notes)), _writing=typed.writing)
