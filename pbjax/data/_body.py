"""The data rows of a table: checking each, and parsing them in blocks with pyarrow."""

import functools
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from pyarrow import csv

from pbjax.data._columns import EXACT_INTEGERS
from pbjax.data._errors import DataError, counted, listing
from pbjax.data._limits import check_shape
from pbjax.data._records import CELL, ESCAPE, Record
from pbjax.data._text import MISSING, PLACEHOLDERS

EMPTY_ROW = "empty row"
_BLOCK_LENGTH = 16 * 1024**2

# "none" may name a class beside numbered ones, which only a look at the whole column can tell.
_MISSING_NUMBERS = MISSING | PLACEHOLDERS - {"none"}
_NEED_A_LOOK = (b'"', b"\0", b"\x1a", b"\x1e", b"\x1f", b"\xef\xbb\xbf")

Raw = tuple[str, Callable[[int, int], Iterator[bytes]]]


@dataclass
class Body:
    """The records from line `start` on, which must each have `width` cells.

    Attributes:
        records: Returns all records of the file, afresh at each call.
        start: The first line that may hold data.
        width: The number of cells in a row.
        unit: The word for a record in messages: "line" or "row".
        header: The header's record, whose repeats are skipped.
        raw: For delimited text, its separator and `Lines.raw_blocks`.
        lines: After parsing, the line of each data row.
        skipped: After parsing, how many records of each kind were not data.
        empty: After parsing, for each row of empty cells, the number of data rows above it.
        spanning: After parsing, how many rows hold a line break.
    """

    records: Callable[[], Iterable[Record]]
    start: int
    width: int
    unit: str
    header: str | None = None
    raw: Raw | None = None
    lines: "array[int]" = field(default_factory=lambda: array("q"))
    skipped: Counter[str] = field(default_factory=Counter)
    empty: list[int] = field(default_factory=list)
    spanning: int = 0

    def locate(self, index: int) -> str:
        """Says where a data row lies in the file."""
        return f"{self.unit} {self.lines[index]}"

    def parse(self, text: set[int], mark: str | None) -> list[np.ndarray]:
        """Parses plain numbers, and returns every other column as its strings.

        Args:
            text: Columns to return as strings. Any others that need it cost a second pass.
            mark: The decimal mark. Without one, only integers count as plain numbers.
        """
        columns = self._parse_raw(text, mark) or self._parse(range(self.width), text, mark)
        if late := set(range(self.width)) - set(columns):
            columns |= self._parse(sorted(late), late, mark)
        return [columns[index] for index in range(self.width)]

    def _parse_raw(self, text: set[int], mark: str | None) -> dict[int, np.ndarray]:
        """All columns of a large file straight from its bytes, or none if any row needs a look."""
        numeric = [index for index in range(self.width) if index not in text]
        if self.raw is None or not numeric or self.width < 2:
            return {}
        (separator, blocks), rows = self.raw, 0
        pieces: dict[int, list[np.ndarray]] = {index: [] for index in range(self.width)}
        for block in blocks(self.start, _BLOCK_LENGTH):
            if any(x[:1] in block and x in block for x in _NEED_A_LOOK) or _holds_hexadecimal(
                block
            ):
                return {}
            try:
                found = self._columns(block, [*pieces], text, mark, separator)
            except pa.ArrowInvalid:  # a row of another width, or a very long one
                return {}
            if not all(_is_plain(found[i], mark) for i in numeric):
                return {}
            gaps = (np.isnan(found[i]) for i in numeric)
            if np.isnan(found[numeric[0]]).any() and functools.reduce(np.logical_and, gaps).any():
                return {}  # a row may be empty
            check_shape(rows := rows + len(found[0]), self.width)
            for index, values in found.items():
                pieces[index].append(values)
        if not rows or not all(_can_join(pieces[i]) for i in numeric):
            return {}
        self.lines = array("q", range(self.start, self.start + rows))
        return {i: np.concatenate(pieces.pop(i)) for i in range(self.width)}

    def _parse(
        self, wanted: Iterable[int], text: set[int], mark: str | None
    ) -> dict[int, np.ndarray]:
        """Makes one pass, leaving out the columns that are neither in `text` nor plain numbers."""
        pieces: dict[int, list[np.ndarray]] = {index: [] for index in wanted}
        for block in self._blocks():
            if len(text) < len(pieces) and _holds_hexadecimal(block):
                return {}  # pyarrow would take 0x10 for 16
            for index, values in self._columns(block, list(pieces), text, mark).items():
                if index in text or _is_plain(values, mark):
                    pieces[index].append(values)
                else:
                    del pieces[index]
            if not pieces:
                return {}
        if not self.lines:
            raise DataError("the table has column names but no data rows")
        kept = [i for i, parts in pieces.items() if i in text or _can_join(parts)]
        return {i: np.concatenate(pieces.pop(i)) for i in kept}

    def _columns(
        self,
        block: bytes,
        wanted: list[int],
        text: set[int],
        mark: str | None,
        separator: str = CELL,
    ) -> dict[int, np.ndarray]:
        names = [*map(str, range(self.width))]
        has_breaks = ESCAPE.encode() in block
        table = csv.read_csv(
            pa.BufferReader(block),
            csv.ReadOptions(
                column_names=names, block_size=len(block) + 1 if separator == CELL else 2**20
            ),
            csv.ParseOptions(
                delimiter=separator,
                ignore_empty_lines=False,
                quote_char=False,
                escape_char=ESCAPE if has_breaks else False,
                newlines_in_values=has_breaks,
            ),
            csv.ConvertOptions(
                include_columns=[names[i] for i in wanted],
                column_types={names[i]: pa.string() for i in text},
                decimal_point=mark or ".",
                null_values=sorted(_MISSING_NUMBERS),
            ),
        )
        return {i: _in_numpy(column) for i, column in zip(wanted, table.columns, strict=True)}

    def _blocks(self) -> Iterator[bytes]:
        block: list[str] = []
        length = 0
        for record in self._rows():
            if "\n" in record or "\r" in record:
                record = record.replace("\n", f"{ESCAPE}\n").replace("\r", f"{ESCAPE}\r")
            block.append(record)
            length += len(record)
            if length > _BLOCK_LENGTH:
                check_shape(len(self.lines), self.width)
                yield "\n".join([*block, ""]).encode(errors="replace")
                block, length = [], 0
        check_shape(len(self.lines), self.width)
        if block:
            yield "\n".join([*block, ""]).encode(errors="replace")

    def _rows(self) -> Iterator[str]:
        del self.lines[:], self.empty[:]
        self.skipped.clear()
        self.spanning = 0
        for number, record in self.records():
            if number < self.start:
                continue
            self.spanning += "\n" in record
            if not record or record.isspace():
                self.skipped[EMPTY_ROW] += 1
                if CELL in record or self.width == 1:  # any other blank line has no cells
                    self.empty.append(len(self.lines))
            elif record == self.header:
                self.skipped["repeated header"] += 1
            elif record.count(CELL) + 1 == self.width:
                self.lines.append(number)
                yield record
            elif CELL not in record and record.startswith(("#", "```")):
                self.skipped["comment"] += 1
            else:
                self.lines.append(number)
                yield self._trim(number, record.split(CELL))
        if self.width == 1:  # blank lines at the end of a file are no rows
            self.empty = [above for above in self.empty if above < len(self.lines)]

    def _trim(self, number: int, cells: list[str]) -> str:
        """Removes separators from the end of a row, or refuses a row that does not fit."""
        if len(cells) > self.width and not "".join(cells[self.width :]).strip():
            return CELL.join(cells[: self.width])
        if len(cells) > self.width:
            remedy = "quote the cells that contain the separator"
        else:
            remedy = "complete it, delete it if it is not data"
        raise DataError(
            f"{self.unit} {number} has {counted(len(cells), 'cell')} ({listing(cells, 4)}) where "
            f"the table has {counted(self.width, 'column')}; {remedy}, or pass --separator"
        )


def _holds_hexadecimal(block: bytes) -> bool:
    return any(x in block and b"0" + x in block for x in (b"x", b"X"))


def _in_numpy(column: pa.ChunkedArray) -> np.ndarray:
    """Numbers, with NaN for a gap. What pyarrow took for dates or truths is no array of numbers."""
    if column.type == pa.null():
        return np.full(len(column), np.nan)
    is_read = column.type in (pa.int64(), pa.float64(), pa.string())
    return np.array(column.to_numpy()) if is_read else np.empty(0, object)


def _is_plain(values: np.ndarray, mark: str | None) -> bool:
    """Tells whether pyarrow's reading of a column can stand without a look at its text."""
    if values.dtype == np.float64:
        return mark is not None and not (np.abs(values) >= EXACT_INTEGERS).any()
    return values.dtype == np.int64


def _can_join(parts: list[np.ndarray]) -> bool:
    """Tells whether a column's blocks hold a number, and no integer that joining would round."""
    if all(part.dtype == np.int64 for part in parts):
        return True
    largest = np.fmax.reduce([np.fmax.reduce(np.abs(part, dtype=np.float64)) for part in parts])
    return bool(largest < EXACT_INTEGERS)
