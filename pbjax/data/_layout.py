"""Finding the table among rows of cells: its titles, header, data rows, row index and totals."""

import re
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from math import prod

import numpy as np
import pandas as pd

from pbjax.data._cells import is_blank, is_number, type_columns
from pbjax.data._errors import DataError, check_shape, counted, listing, show
from pbjax.data._table import Columns, Reading, clean, fold, positions

Row = list[str]
Record = tuple[int, Row]  # a row, after the number of the line on which it starts

_MOST_TITLES = 100
_SURPRISING = 0.05  # a row that data would produce less often than this is not taken for data
_CUSTOMARY_NAMES = frozenset({"label", "class", "target", "category", "outcome", "id", "name"})
_COMMENTS = ("#", "%", "//")
_HASH = re.compile(r"^# (?!of )")  # numpy.savetxt puts this before a header
_SUMMARY = re.compile(
    r"(?i)(grand |sub)?(total[se]?|totaal|sum|summe|somme|suma|gesamt|mean|average|合计|合計)\W*"
)


class Layout:
    """The header and data rows of delimited text or a sheet, as detected from its first rows.

    Attributes:
        start: The first line that may hold data.
        sample: The cells of the first data rows, under their column's name.
        repeat: The header's cells, if a row equal to them could not be data.
        lines: The line of each data row that has been kept so far.
        skipped: How many records of each kind have been left out so far.
    """

    def __init__(self, records: Iterable[Record], reading: Reading) -> None:
        head: list[Record] = []
        for number, cells in records:
            check_shape(0, len(cells))
            if any(map(str.strip, cells)):
                head.append((number, cells))
            if len(head) >= min(1000, max(30, 20_000 / (len(cells) or 1))):
                break
        if not head:
            raise DataError("the file is empty: none of its cells holds a value")
        sample = _Sample(head, reading)
        top, self.header = sample.top_and_header()
        line, first = head[top]
        self.reading, reading.has_header = reading, bool(self.header)
        if top:
            titles, title = counted(top, reading.line), " ".join(" ".join(head[0][1]).split())
            reading.notes.append(f"skipped {titles} above the table, from {show(title)}")
        reading.notes.append(f"header on {reading.line} {line}" if self.header else "no header")
        self.start = line + 1 if self.header else line if top else 1
        self.repeat = first if self.header and sample.is_unlike_data(sample.rows[top]) else []
        self.names = reading.name_columns(self.header or positions(sample.width))
        data = (cells for number, cells in head if number >= self.start and cells != self.repeat)
        rows = [[*map(clean, cells)] for cells in data if len(cells) >= len(self.names)]
        self.sample = {name: [row[k] for row in rows] for k, name in enumerate(self.names)}
        self.restart()

    def restart(self) -> None:
        """Resets the record of kept and skipped rows, before a new pass over the file."""
        self.lines = self.reading.lines = array("q")
        self.skipped: Counter[str] = Counter()
        self.gaps: list[int] = []
        self.spanning = 0

    def keeps(self, number: int, cells: Row) -> bool:
        """Tells whether a record is a data row, and counts it. Raises if its width is wrong."""
        width, joined = len(self.names), "".join(cells)
        if not joined.strip():
            self.skipped["empty row"] += 1
            if len(cells) > 1 or width == 1:  # any other blank line has no cells
                self.gaps.append(len(self.lines))
        elif cells == self.repeat:
            self.skipped["repeated header"] += 1
        elif len(cells) >= width and not "".join(cells[width:]).strip():
            self.lines.append(number)
            self.spanning += "\n" in joined
            return True
        elif len(cells) == 1 and joined.startswith(("#", "```")):
            self.skipped["comment"] += 1
        else:
            remedy = "complete it, delete it if it is not data"
            remedy = "quote the cells that contain the separator" if len(cells) > width else remedy
            raise DataError(
                f"{self.reading.line} {number} has {counted(len(cells), 'cell')} "
                f"({listing(cells, 4)}) where the table has {counted(width, 'column')}; {remedy}, "
                "or pass --separator"
            )
        return False

    def finish(self, columns: Columns) -> Columns:
        """Infers column types, drops unnamed empty or index columns, and raises on a totals row."""
        reading, note = self.reading, self.reading.notes.append
        reading.notes += (f"skipped {counted(n, kind)}" for kind, n in self.skipped.items())
        if self.spanning:  # two stray quotes can join rows, and nothing else would show it
            note(f"{counted(self.spanning, 'row')} with a line break inside a cell")
        reading.empty_rows = self.skipped["empty row"]
        # Blank lines at the end of a single column are no rows.
        reading.gaps = [k for k in self.gaps if len(self.names) > 1 or k < len(self.lines)]
        columns = type_columns(columns, reading)
        fewest = max(len(reading.expected), 1)
        while not self.header and len(columns) > fewest and pd.isna([*columns.values()][-1]).all():
            columns.popitem()
            note("left out empty columns without a name")
        for name, written in zip(self.names, self.header, strict=False):
            if written not in ("", "Unnamed: 0") or name in reading.expected or len(columns) == 1:
                continue
            if pd.isna(values := columns[name]).all():
                note("left out empty columns without a name")
                del columns[name]
            elif name == next(iter(columns)) and _is_index(values):
                note("left out the unnamed first column, a row index")
                reading.index_repeats = len(pd.unique(columns.pop(name))) < len(values)
        if not reading.keep_last and len(self.lines) > 3 and (kind := _footer([*columns.values()])):
            remedy = "delete it, or pass --keep-last if it is data"
            raise DataError(f"{reading.locate(-1)} looks like {kind}; {remedy}")
        return columns


class _Sample:
    """A file's first rows, with the table's width and column types inferred from the later half."""

    def __init__(self, head: list[Record], reading: Reading) -> None:
        self.head, self.reading = head, reading
        self.rows = rows = [[clean(cell) for cell in cells] for _, cells in head]
        later = rows[len(rows) // 2 :]
        widths = Counter(len(row) for row in (later if len(rows) > 6 else rows))
        self.width = max(widths, key=lambda width: (width > 1, widths[width]))
        if widths[self.width] < widths[1] / 2 and len(rows[-1]) == 1:
            self.width = 1
        self.used: list[int] = []
        self.numeric: list[int] = []
        for column in range(self.width):
            cells = [row[column] for row in later if self.fits(row) and column < len(row)]
            values = [cell for cell in cells if not is_blank(cell)][:50]
            if any(cells):
                self.used.append(column)
            if sum(map(is_number, values)) > len(values) / 2:
                self.numeric.append(column)
        self.textual = sorted(set(self.used) - set(self.numeric))

    def top_and_header(self) -> tuple[int, Row]:
        """Returns the number of titles above the table, and its column names, if it has any."""
        rows, width, has_header = self.rows, self.width, self.reading.header

        def refusal(index: int, cause: str) -> DataError:
            place = f"{self.reading.line} {self.head[index][0]} ({listing(rows[index], 5)})"
            return DataError(f"{place} {cause}")

        top = self.count_titles()
        above = rows[top - 1] if top else []
        if above and has_header is not False and not self.are_names(rows[top]):
            if above[0] == "#" and len(above) == width + 1 and self.are_names(above[1:]):
                return top - 1, above[1:]  # as numpy.savetxt writes a header
            # Two names above rows of three or four numbers suggest unquoted decimal commas.
            is_remark = above[0].endswith(":") or above[0].startswith(_COMMENTS)
            are_two = len(above) == 2 and all(above) and not any(map(is_number, above))
            if are_two and not is_remark and width <= 4 and self.over_numbers(rows[top])[1]:
                remedy = "pass --no-header if it is a title, or quote the cells with a separator"
                raise refusal(top - 1, f"has 2 cells above rows of {width}; {remedy}")
        if has_header is None and (has_header := self.is_header(top)) is None:
            raise refusal(top, "could be column names or data; pass --header or --no-header")
        if not has_header:
            filled = [column for column, cell in enumerate(above) if cell]
            if len(above) == width and len(filled) == 1 and filled[0] in self.textual:
                remedy = "delete it, or write NA in its empty cells"
                raise refusal(top - 1, f"could be a title or data; {remedy}")
            return top, []
        second = rows[top + 1] if len(rows) > top + 2 and rows[top + 1] != rows[top] else []
        if self.are_names(second, 2) or (len(second) > 1 and not "".join(second).strip("-–—")):
            raise refusal(top + 1, "looks like a second header or a row of units; delete it")
        header = [_HASH.sub("", rows[top][0]), *rows[top][1:]]
        if len(header) == width - 1 and width - 1 in self.used and self.has_row_names(top):
            header = ["", *header]
        elif any(header[width:]) or len(header) <= max(self.used, default=0):
            width = len(header)  # the rows do not fit, and the first of them will be refused
        return top, (header + [""] * width)[:width]

    def fits(self, row: Row) -> bool:
        """Tells whether a row fits the table: at most one cell short, and no extra values."""
        return len(row) >= self.width - 1 and not any(row[self.width :])

    def below(self, row: Row, column: int) -> Counter[str]:
        """Counts the values in `column` over the sampled rows, leaving out any equal to `row`."""
        others = (other for other in self.rows if other != row and len(other) == self.width)
        return Counter(other[column] for other in others)

    def over_numbers(self, row: Row) -> tuple[Row, Row]:
        """Returns a row's non-blank cells in numeric columns, as (non-numbers, numbers)."""
        cells = [row[c] for c in self.numeric if c < len(row) and not is_blank(row[c])]
        return [c for c in cells if not is_number(c)], [c for c in cells if is_number(c)]

    def recurrence(self, row: Row) -> tuple[int, list[float]]:
        """Returns how many text cells of a possible header row recur elsewhere in their columns.

        Also returns, for each that does not, the Good–Turing chance of a new value in its column.
        """
        filled = {c: self.below(row, c) for c in self.textual if c < len(row) and row[c]}
        new = [counts for column, counts in filled.items() if row[column] not in counts]
        chances = [([*counts.values()].count(1) + 1) / (counts.total() + 1) for counts in new]
        return len(filled) - len(new), chances

    def are_names(self, row: Row, fewest: int = 1) -> bool:
        """Tells whether a row has words, and no numbers, where the columns hold numbers."""
        words, numbers = self.over_numbers(row)
        if numbers or len(words) < fewest or not self.fits(row):
            return False
        return len(words) > 1 or self.recurrence(row)[0] <= len(self.textual) / 2

    def is_unlike_data(self, row: Row) -> bool:
        """Whether a row looks like a header, as with words in numeric columns or unique text."""
        words, numbers = self.over_numbers(row)
        if words or self.are_numbered_names(row, words, numbers):
            return True
        text = {cell for cell in row if cell and not is_number(cell)}
        is_new = all(text.isdisjoint(other) for other in self.rows if other != row)
        return self.width > 1 and bool(text) and is_new

    def is_title(self, row: Row) -> bool:
        """Recognises a heading, a comment or a short "key, value" line."""
        filled = [cell for cell in row if cell]
        if not filled or self.width == 1:
            return not filled
        column = row.index(filled[0])
        recurs = column < self.width and filled[0] in self.below(row, column)
        if recurs or is_number(filled[0]) or is_blank(filled[0]):
            return False
        if len(row) != self.width and filled[0].startswith(_COMMENTS):
            return True
        if len(filled) == 1:
            return len(self.used) > 1
        return len(filled) == 2 and (filled[0].endswith(":") or len(row) < self.width - 1)

    def count_titles(self) -> int:
        """Returns the index of the header or, without one, of the first data row."""
        rows = self.rows[:_MOST_TITLES]
        best, most = next((i for i, row in enumerate(rows) if not self.is_title(row)), 0), 0
        if self.reading.header is False:
            return best
        # Among rows of names above the data, the one with the most names is the header.
        for index, row in enumerate(rows[best:], best):
            is_complete = self.fits(row) and sum(map(bool, row)) >= len(self.used)
            if self.are_names(row):
                count = len(set(row) - {""})
                if count > most or (count == most and _HASH.match(rows[best][0])):
                    best, most = index, count
            elif is_complete or is_number(next(filter(None, row), "")) or self.recurrence(row)[0]:
                break
        return best

    def has_row_names(self, top: int) -> bool:
        """Tells whether the first column holds R's row names: distinct words, or 1, 2, 3, …"""
        cells = [row[0] for row in self.rows[top + 1 :]]
        counts = all(cell.isdecimal() for cell in cells) and cells[:2] == positions(2)
        return len(set(cells)) == len(cells) and (counts or 0 in self.textual)

    def is_header(self, top: int) -> bool | None:
        """Tells whether a row holds column names. None means that it could be names or data."""
        row, expected = self.rows[top], self.reading.expected
        words, numbers = self.over_numbers(row)
        if _has_names(row, expected) or self.are_names(row):
            return True
        if self.are_numbered_names(row, words, numbers):
            return True
        recurring, chances = self.recurrence(row)
        if words or numbers:  # data, unless they could be names such as years or wavelengths
            is_new = min(chances, default=1) < _SURPRISING
            could_be_names = (
                words
                or (is_new and (_has_customary_name(row) or _are_increasing(numbers)))
                or (_are_years(numbers) and not _are_years(self.over_numbers(self.rows[-1])[1]))
                or (len(row) > 3 and row == ["0", *positions(len(row) - 1)])
            )
            return None if could_be_names and not recurring else False
        # All text. A model that knows none of these words is reason to take them for data.
        is_unknown = bool(expected) and set(map(fold, expected)).isdisjoint(map(fold, row))
        if top == len(self.rows) - 1:
            return not is_unknown
        if recurring:
            return False if recurring >= sum(chance < 0.5 for chance in chances) else None
        if _has_customary_name(row) or prod(chances) < _SURPRISING:
            return True
        return False if is_unknown or not chances else None

    def are_numbered_names(self, row: Row, words: Row, numbers: Row) -> bool:
        """Whether consecutive integers in `row`, such as 2019, 2020, 2021, are column names."""
        are_small = len(numbers) > 1 and all(x.isdecimal() and len(x) < 5 for x in numbers)
        if not are_small or any(int(b) - int(a) != 1 for a, b in pairwise(numbers)):
            return False
        if words or _has_customary_name(row):
            return True
        columns = [self.below(row, column) for column in self.numeric]
        fractional = [not any(cell.lstrip("-").isdecimal() for cell in cells) for cells in columns]
        return len(self.rows) > 5 and sum(fractional) > max(1, len(columns) / 2)


def _has_names(row: Row, expected: Sequence[str]) -> bool:
    """Tells whether a row holds half of the expected column names, or all if they are numbers."""
    names, cells = [*map(fold, expected)], [*map(fold, row)]
    if words := {name for name in names if not is_number(name)}:
        return len(words.intersection(cells)) >= len(words) / 2
    return names != positions(len(names)) and [c for c in cells if c in names] == names


def _has_customary_name(row: Row) -> bool:
    return not _CUSTOMARY_NAMES.isdisjoint(map(fold, row))


def _are_years(numbers: Row) -> bool:
    return all(re.fullmatch(r"(19|20)\d\d", x) for x in numbers) and _are_increasing(numbers)


def _are_increasing(numbers: Row) -> bool:
    return len(numbers) > 2 and bool((np.diff(pd.to_numeric(numbers, "coerce")) > 0).all())


def _is_index(values: np.ndarray) -> bool:
    """Tells whether a column is a row index: distinct labels, or a counter that may restart."""
    if values.dtype == np.int64 and (np.diff(values) == 1).sum() > len(values) / 2:
        return True
    return values.dtype != np.float64 and len(pd.unique(values)) == len(values)


@np.errstate(over="ignore", invalid="ignore")
def _footer(columns: list[np.ndarray]) -> str | None:
    """Describes the last row if it sums the others, is labelled as a summary, or is a remark."""
    filled = [values for values in columns if not pd.isna(values[-1])]
    gaps = sum(pd.isna(v[-1]) and not pd.isna(v[:-1]).any() for v in columns)
    numeric = [(v[:-1], v[-1]) for v in filled if v.dtype != object]
    novel = [v[-1] for v in filled if v.dtype == object and not (v[:-1] == v[-1]).any()]
    sums = sum(
        last != 0 and np.count_nonzero(v) > 2 and np.isclose(last, np.nansum(v, 0, float), 1e-3, 0)
        for v, last in numeric
    )
    means = (v.min() < v.max() and np.isclose(last, v.mean(), 1e-3, 0) for v, last in numeric)
    if (label := next(filter(_SUMMARY.fullmatch, novel), None)) and (sums or gaps or any(means)):
        return f"a totals row ({show(label)})"
    if sums > len(numeric) / 2 and (sums > 1 or gaps) and len(columns[0]) > 8:
        return "a totals row (its numbers are the sums of those above)"
    return f"a footnote ({show(novel[0])})" if len(filled) == len(novel) == 1 < gaps else None
