"""Delimited text: finding the separator on a sample, and having pandas parse the rows."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice

import numpy as np
import pandas as pd

from pbjax.data._cells import EXACT_INTEGERS, MISSING, PLACEHOLDERS, decimal_mark, is_number
from pbjax.data._errors import DataError, check_shape
from pbjax.data._layout import Layout, Record
from pbjax.data._table import Columns, Reading

Line = tuple[int, str]
Lines = Callable[[], Iterator[Line]]  # each call starts again from the top of the file

_ONE_COLUMN = "\0"  # a separator that no line holds
_SEPARATORS = ("\t", ";", "|", ",", "::")  # in order: a comma is the likeliest to be in a cell
_DESCRIPTIONS = {"\t": "separated by tabs", " ": "separated by spaces", _ONE_COLUMN: "one column"}
_DECLARATION = re.compile(r'"?sep=([^"\w])"?[,;\t ]*', re.IGNORECASE)
_BLOCK_LENGTH = 2**24
# "none" may name a class beside numbered ones, which only a look at the whole column can tell.
_MISSING_NUMBERS = MISSING | PLACEHOLDERS - {"none"}
# Before 3.1, pandas' default parser may be off in the last digit.
_IS_EXACT = tuple(map(int, pd.__version__.split(".")[:2])) >= (3, 1)


def read_delimited(lines: Lines, head: list[Line], reading: Reading) -> Columns:
    """Reads CSV, TSV and their relatives. `head` has the first lines that are not empty."""
    declared = _DECLARATION.fullmatch(head[0][1])
    skip = head[0][0] if declared else 0
    separator = reading.separator or (declared[1] if declared else _detect(head, reading.decimal))
    reading.separator = separator
    reading.notes.append(_DESCRIPTIONS.get(separator, f"separated by {separator!r}"))
    layout = Layout(_records(islice(lines(), skip, None), separator), reading)
    free = {name: cells for name, cells in layout.sample.items() if name not in reading.verbatim}
    reading.decimal = reading.decimal or decimal_mark(free, reading)

    # pandas converts the columns of plain numbers, and all others go by the rules for text.
    plain = re.compile(rf"[-+\deE{reading.decimal or ''}]+")
    numeric = {
        name
        for name, cells in free.items()
        if (filled := {*cells} - _MISSING_NUMBERS) and all(map(plain.fullmatch, filled))
    }
    while True:
        rows = islice(lines(), max(skip, layout.start - 1), None)
        columns = _parse(rows, separator, layout, numeric)
        if not (belied := {name for name in numeric if not _is_plain(columns[name], reading)}):
            return layout.finish(columns)
        numeric -= belied  # the sample misled, so these are read again as text


def _parse(lines: Iterator[Line], separator: str, layout: Layout, numeric: set[str]) -> Columns:
    """Parses the data rows. The columns in `numeric` are numbers if pandas can convert them."""
    delimiter = separator if separator in ("\t", ";", "|") else ","
    places = [k for k, name in enumerate(layout.names) if name in numeric]
    pieces: dict[str, list[np.ndarray]] = {name: [] for name in layout.names}
    for block in _blocks(lines, separator, delimiter, layout):
        frame = pd.read_csv(
            io.BytesIO(block.encode()),
            sep=delimiter,
            header=None,
            dtype={k: object for k, name in enumerate(layout.names) if name not in numeric},
            decimal=layout.reading.decimal or ".",
            na_values=dict.fromkeys(places, _MISSING_NUMBERS),
            keep_default_na=False,
            skip_blank_lines=False,
            low_memory=False,
            **({} if _IS_EXACT else {"float_precision": "round_trip"}),
        )
        for name, (_, column) in zip(layout.names, frame.items(), strict=True):
            pieces[name].append(column.to_numpy(None if column.dtype.kind in "if" else object))
    if not layout.lines:
        raise DataError("the table has column names but no data rows")
    return {name: np.concatenate(pieces.pop(name)) for name in layout.names}


def _blocks(lines: Iterator[Line], separator: str, delimiter: str, layout: Layout) -> Iterator[str]:
    """Yields the data rows in blocks of CSV, in which every row has the table's width.

    pandas alone would fill a short row with missing values, and would not name a row's line. A line
    that plainly fits is passed on as it is. Any other is split, judged and written again.
    """
    layout.restart()
    width, header = len(layout.names), delimiter.join(layout.repeat)
    separators, blank = width - 1 if separator == delimiter else -1, f"{delimiter} \t\xa0"
    block = io.StringIO()
    for number, line in lines:
        fits = line.count(delimiter) == separators and '"' not in line
        if fits and line != header and line.strip(blank):
            layout.lines.append(number)
            block.write(line + "\n")
        elif layout.keeps(number, cells := _split(number, line, lines, separator)):
            csv.writer(block, delimiter=delimiter).writerow(cells[:width])
        if block.tell() > _BLOCK_LENGTH:
            check_shape(len(layout.lines), width)
            yield block.getvalue()
            block = io.StringIO()
    check_shape(len(layout.lines), width)
    if block.tell():
        yield block.getvalue()


def _is_plain(values: np.ndarray, reading: Reading) -> bool:
    """Tells whether pandas parsed a numeric column safely, so that it need not be read as text."""
    if values.dtype == np.float64:
        return reading.decimal is not None and np.fmax.reduce(np.abs(values)) < EXACT_INTEGERS
    return values.dtype == np.int64


def _records(lines: Iterable[Line], separator: str) -> Iterator[Record]:
    remaining = iter(lines)
    return ((number, _split(number, line, remaining, separator)) for number, line in remaining)


def _split(number: int, line: str, remaining: Iterator[Line], separator: str) -> list[str]:
    """Splits a row into cells, and takes further lines from `remaining` while a quote is open."""
    if '"' not in line or separator == "::":
        return line.split(None if separator == " " else separator)
    if separator == _ONE_COLUMN and line == '""':  # how pandas writes a gap in a single column
        return ["?"]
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


def _detect(head: list[Line], decimal: str | None) -> str:
    """Detects the separator: the one that splits the most rows into equally many cells."""
    head = [line for line in head if not line[1].startswith("#")] or head
    agreement = {separator: _agreement(_rows(head, separator)) for separator in _SEPARATORS}
    best = max(agreement, key=agreement.__getitem__)
    first, *others = (text.strip() for _, text in head)
    is_one_cell = "," not in first or (decimal == "," and is_number(first))
    if best == "," and is_one_cell and all(map(is_number, others)):
        return _ONE_COLUMN  # of numbers with decimal commas
    spaced = _rows(head, " ")
    if agreement[best]:
        commas = [cell for row in spaced for cell in row if "," in cell]
        has_decimal_commas = best == "," and all(map(is_number, commas))
        return " " if has_decimal_commas and _agreement(spaced) >= agreement[best] else best
    is_numeric = sum(any(map(is_number, row)) for row in spaced) > len(spaced) / 2
    return " " if _agreement(spaced) >= (0.5 if is_numeric else 1) else _ONE_COLUMN


def _rows(head: list[Line], separator: str) -> list[list[str]]:
    rows: list[list[str]] = []
    with suppress(DataError):  # a wrong separator, or the end of `head`, can leave a quote open
        rows.extend(cells for _, cells in _records(head, separator))
    return rows or [head[0][1].split(separator)]


def _agreement(rows: list[list[str]]) -> float:
    """Returns the share of rows with the commonest cell count, or 0 if most have one cell."""
    widths = Counter(len(row) for row in rows if len(row) > 1)
    if not widths or (widths.total() < len(rows) / 2 and min(map(len, rows[-2:])) == 1):
        return 0.0
    return max(widths.values()) / len(rows)
