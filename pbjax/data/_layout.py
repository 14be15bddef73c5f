"""Where a table begins: its width, the titles above it and whether it has a header."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import prod

from pbjax.data._errors import DataError, listing
from pbjax.data._limits import check_shape
from pbjax.data._names import fold, positions
from pbjax.data._numbers import is_number
from pbjax.data._options import Options
from pbjax.data._records import CELL, Record
from pbjax.data._text import clean, is_blank

_MOST_TITLES = 100
_SURPRISING = 0.05  # a row that data would produce less often than this is not taken for data
_CUSTOMARY_NAMES = frozenset({"label", "class", "target", "category", "outcome", "id", "name"})
_COMMENTS = ("#", "%", "//")
_HASH = re.compile(r"^# (?!of )")  # numpy.savetxt puts this before a header
_YEAR = re.compile(r"(19|20)\d\d")

Row = list[str]


@dataclass(frozen=True)
class Layout:
    """The shape of the top of a table.

    Attributes:
        width: The number of cells in a row.
        titles: The number of sampled records above the table.
        header: The names as written, one per column, or None. It follows the titles.
        may_repeat: Whether the header is unlike data, so that a row equal to it is a repeat.
    """

    width: int
    titles: int
    header: Row | None
    may_repeat: bool = False


def find_layout(head: list[Record], options: Options, unit: str) -> Layout:
    """Finds the layout from the first records. `unit` is the word for one: "line" or "row"."""
    check_shape(0, max(record.count(CELL) + 1 for _, record in head))
    sample = _Sample([[clean(cell) for cell in record.split(CELL)] for _, record in head])
    rows, width = sample.rows, sample.width
    top = sample.top(options)

    def quote(index: int) -> str:
        return f"{unit} {head[index][0]} ({listing(rows[index], 5)})"

    has_header = options.header
    if top and not sample.are_names(rows[top]):
        above = rows[top - 1]
        if has_header is not False and sample.is_commented_header(above):
            return Layout(width, top - 1, above[1:])
        if has_header is not False and sample.is_short_header(above, top):
            raise DataError(
                f"{quote(top - 1)} has 2 cells above rows of {width}; pass --no-header if it is a "
                "title, or else quote the cells that contain the separator"
            )
    if has_header is None:
        has_header = sample.is_header(top, options.expected)
    if has_header is None:
        raise DataError(
            f"cannot tell whether {quote(top)} holds column names or data; "
            "pass --header or --no-header"
        )
    if not has_header:
        if top and sample.could_be_data(rows[top - 1]):
            raise DataError(
                f"cannot tell whether {quote(top - 1)} is a title or data; "
                "delete it, or write NA in its empty cells"
            )
        return Layout(width, top, None)
    if len(rows) > top + 2 and rows[top + 1] != rows[top] and sample.are_units(rows[top + 1]):
        raise DataError(
            f"{quote(top + 1)} looks like a second header or a row of units; "
            "keep one row of column names"
        )
    header = [_HASH.sub("", rows[top][0]), *rows[top][1:]]
    if len(header) == width - 1 and width - 1 in sample.used and sample.has_row_names(top):
        header = ["", *header]
    elif any(header[width:]) or len(header) <= max(sample.used, default=0):
        width = len(header)  # the rows do not fit, and the first of them will be refused
    return Layout(width, top, (header + [""] * width)[:width], sample.is_unlike_data(rows[top]))


class _Sample:
    """The first rows, and what the later half of them says about each column."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows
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

    def fits(self, row: Row) -> bool:
        """Allows for a separator at the end of some rows, and for R's header that is one short."""
        return len(row) >= self.width - 1 and not any(row[self.width :])

    def below(self, row: Row, column: int) -> Counter[str]:
        """Counts a column's values in the rows that differ from `row`."""
        others = (other for other in self.rows if other != row and len(other) == self.width)
        return Counter(other[column] for other in others)

    def over_numbers(self, row: Row) -> tuple[list[str], list[str]]:
        """Returns the words and the numbers that a row holds in numeric columns."""
        cells = [row[c] for c in self.numeric if c < len(row) and not is_blank(row[c])]
        return [c for c in cells if not is_number(c)], [c for c in cells if is_number(c)]

    def recurrence(self, row: Row) -> tuple[int, list[float]]:
        """Compares a row's text with the rest of its columns.

        Returns:
            How many cells recur, and for each of the others the Good–Turing chance that a data row
            would hold a value seen nowhere else.
        """
        recurring, chances = 0, []
        for column in self.textual:
            if column < len(row) and row[column]:
                counts = self.below(row, column)
                if row[column] in counts:
                    recurring += 1
                else:
                    singles = sum(count == 1 for count in counts.values())
                    chances.append((singles + 1) / (counts.total() + 1))
        return recurring, chances

    def are_names(self, row: Row, fewest: int = 1) -> bool:
        """Tells whether a row has words, and no numbers, where the columns hold numbers."""
        words, numbers = self.over_numbers(row)
        if numbers or len(words) < fewest or not self.fits(row):
            return False
        return len(words) > 1 or self.recurrence(row)[0] <= len(self.textual) / 2

    def are_units(self, row: Row) -> bool:
        """Recognises words above numbers, or the dashes that stand for no unit or for a rule."""
        return self.are_names(row, 2) or (len(row) > 1 and not "".join(row).strip("-–—"))

    def is_unlike_data(self, row: Row) -> bool:
        """Tells whether a row has words above numbers, or names that no other row could hold."""
        words, numbers = self.over_numbers(row)
        if words or self._are_numbered_names(row, numbers, has_words=False):
            return True
        text = {cell for cell in row if cell and not is_number(cell)}
        is_new = all(text.isdisjoint(other) for other in self.rows if other != row)
        return self.width > 1 and bool(text) and is_new

    def is_commented_header(self, row: Row) -> bool:
        """Recognises "# a b c", which numpy.savetxt writes above numbers separated by spaces."""
        return row[0] == "#" and len(row) == self.width + 1 and self.are_names(row[1:])

    def is_short_header(self, title: Row, top: int) -> bool:
        """Tells whether a title could be two names above numbers split at their decimal commas."""
        if len(title) != 2 or not all(title) or any(map(is_number, title)) or self.width > 4:
            return False
        is_remark = title[0].endswith(":") or title[0].startswith(_COMMENTS)
        return not is_remark and bool(self.over_numbers(self.rows[top])[1])

    def could_be_data(self, title: Row) -> bool:
        """Tells whether a title could be a row with one cell of text and the others missing."""
        filled = [column for column, cell in enumerate(title) if cell]
        return len(title) == self.width and len(filled) == 1 and filled[0] in self.textual

    def is_title(self, row: Row) -> bool:
        """Recognises a heading, a comment or a short "key, value" line."""
        filled = [cell for cell in row if cell]
        if not filled or self.width == 1:
            return not filled
        if is_number(filled[0]) or is_blank(filled[0]):
            return False
        column = row.index(filled[0])
        if column < self.width and filled[0] in self.below(row, column):
            return False
        if len(row) != self.width and filled[0].startswith(_COMMENTS):
            return True
        if len(filled) == 1:
            return len(self.used) > 1
        return len(filled) == 2 and (filled[0].endswith(":") or len(row) < self.width - 1)

    def top(self, options: Options) -> int:
        """Returns the index of the header or, without one, of the first data row."""
        rows = self.rows[:_MOST_TITLES]
        first = next((i for i, row in enumerate(rows) if not self.is_title(row)), 0)
        if options.header is False:
            return first
        # Among rows of names above the data, the one with the most names is the header.
        best, most = first, 0
        for index, row in enumerate(rows[first:], first):
            if self.are_names(row):
                count = len(set(row) - {""})
                if count > most or (count == most and _HASH.match(rows[best][0])):
                    best, most = index, count
            elif self._is_data(row):
                break
        return best

    def _is_data(self, row: Row) -> bool:
        """Recognises a row that is complete, starts with a number, or shares text with others."""
        complete = self.fits(row) and sum(map(bool, row)) >= len(self.used)
        return complete or is_number(next(filter(None, row), "")) or self.recurrence(row)[0] > 0

    def has_row_names(self, top: int) -> bool:
        """Recognises R's row names: a first column of distinct words or of counted rows."""
        cells = [row[0] for row in self.rows[top + 1 :]]
        counts = all(cell.isdecimal() for cell in cells) and cells[:2] == positions(2)
        return len(set(cells)) == len(cells) and (counts or 0 in self.textual)

    def is_header(self, top: int, expected: Sequence[str]) -> bool | None:
        """Tells whether a row holds column names. None means that it could be either."""
        row = self.rows[top]
        if _has_names(row, expected) or self.are_names(row):
            return True
        words, numbers = self.over_numbers(row)
        if words or numbers:
            return self._is_header_with_numbers(row, words, numbers)
        # All text. A model that knows none of these words is reason to take them for data.
        unknown = bool(expected) and set(map(fold, expected)).isdisjoint(map(fold, row))
        if top == len(self.rows) - 1:
            return not unknown
        recurring, chances = self.recurrence(row)
        if recurring:
            return False if recurring >= sum(chance < 0.5 for chance in chances) else None
        if _has_customary_name(row) or prod(chances) < _SURPRISING:
            return True
        return False if unknown or not chances else None

    def _is_header_with_numbers(self, row: Row, words: Row, numbers: Row) -> bool | None:
        """A row with numbers is data, unless they could be names such as years or wavelengths."""
        if self._are_numbered_names(row, numbers, bool(words)):
            return True
        recurring, chances = self.recurrence(row)
        if recurring:
            return False
        new_word = min(chances, default=1) < _SURPRISING
        if words or (new_word and (_has_customary_name(row) or _are_increasing(numbers))):
            return None
        if _are_years(numbers) and not _are_years(self.over_numbers(self.rows[-1])[1]):
            return None
        return None if len(row) > 3 and row == ["0", *positions(len(row) - 1)] else False

    def _are_numbered_names(self, row: Row, numbers: list[str], has_words: bool) -> bool:
        """Recognises names such as 0, 1, 2 or 2019, 2020, 2021 above data that looks otherwise."""
        if len(numbers) < 2 or not all(cell.isdecimal() and len(cell) < 5 for cell in numbers):
            return False
        if any(int(b) - int(a) != 1 for a, b in pairwise(numbers)):
            return False
        if has_words or _has_customary_name(row):
            return True
        columns = [self.below(row, column) for column in self.numeric]
        fractional = [not any(cell.lstrip("-").isdecimal() for cell in cells) for cells in columns]
        return len(self.rows) > 5 and sum(fractional) > max(1, len(columns) / 2)


def _has_names(row: Row, expected: Sequence[str]) -> bool:
    """Tells whether a row holds most of a model's names. Numbers count only all together."""
    names = [fold(name) for name in expected]
    cells = [fold(cell) for cell in row]
    if words := {name for name in names if not is_number(name)}:
        return len(words.intersection(cells)) >= len(words) / 2
    return names != positions(len(names)) and [c for c in cells if c in names] == names


def _has_customary_name(row: Row) -> bool:
    return not _CUSTOMARY_NAMES.isdisjoint(map(fold, row))


def _are_years(numbers: Row) -> bool:
    return all(map(_YEAR.fullmatch, numbers)) and _are_increasing(numbers)


def _are_increasing(numbers: Row) -> bool:
    try:
        return len(numbers) > 2 and all(float(a) < float(b) for a, b in pairwise(numbers))
    except ValueError:
        return False
