"""Records: the one form in which delimited text, workbooks and ARFF hand over their rows.

A record is a line number and that row's cells, unquoted and joined by `CELL`. One string per row
is cheap to count and compare, and pyarrow can parse it with no quoting rules of its own.
"""

import csv
from collections.abc import Iterable, Iterator

from pbjax.data._errors import DataError

Record = tuple[int, str]

# ASCII's unit and record separators. `str.strip` counts them as spaces, so a row of empty cells
# strips to nothing.
CELL = "\x1f"
ESCAPE = "\x1e"  # stands before a line break within a cell, while pyarrow parses it

_SAMPLE_ROWS = 1000
_SAMPLE_CELLS = 20_000
_SAMPLE_MIN_ROWS = 30


def split_lines(lines: Iterable[tuple[int, str]], separator: str) -> Iterator[Record]:
    """Splits lines at a separator. A space stands for any run of spaces and tabs."""
    remaining = iter(lines)
    for number, line in remaining:
        if separator == CELL and line == '""':  # how pandas writes a gap in a single column
            yield number, "?"
        elif '"' in line and len(separator) == 1:
            yield number, CELL.join(_split_quoted(number, line, remaining, separator))
        elif separator == " ":
            yield number, CELL.join(line.split())
        else:
            yield number, line.replace(separator, CELL)


def _split_quoted(
    number: int, line: str, remaining: Iterator[tuple[int, str]], separator: str
) -> list[str]:
    """Splits a row with quotes, taking more lines while a quote is open."""
    taken = [line.replace("\t", " ").strip() if separator == " " else line]

    def feed() -> Iterator[str]:
        yield taken[0]
        for _, following in remaining:
            taken.append("\n" + following)
            yield taken[-1]
        raise csv.Error

    try:
        cells = next(csv.reader(feed(), delimiter=separator, skipinitialspace=True))
        if len(taken) > 1:
            # A stray quote swallows rows up to the next one, so these must be quoted by the book.
            next(csv.reader(taken, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        raise DataError(
            f"line {number} opens a quote that is not closed properly, or not within "
            f"{csv.field_size_limit():,} characters"
        ) from None
    return cells


def sample(records: Iterable[Record]) -> list[Record]:
    """Returns the first records that are not empty: those on which detection is based."""
    head: list[Record] = []
    cells = 0
    for number, record in records:
        if record.strip():
            head.append((number, record))
            cells += record.count(CELL) + 1
        if len(head) == _SAMPLE_ROWS or (cells > _SAMPLE_CELLS and len(head) >= _SAMPLE_MIN_ROWS):
            break
    return head
