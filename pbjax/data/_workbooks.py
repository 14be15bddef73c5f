"""Workbooks: xlsx through openpyxl, and xls and ods through calamine.

calamine reads xlsx too, but it takes #DIV/0! and unsaved formulas for empty cells, does not say
which cells show percentages, and fills a sheet's whole rectangle before its size can be checked.
"""

import datetime
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import IO, Any

from pbjax.data._columns import as_written
from pbjax.data._errors import DataError, listing, missing_reader, reading, show
from pbjax.data._grid import read_grid
from pbjax.data._limits import check_line, check_shape
from pbjax.data._names import find_column
from pbjax.data._options import Options
from pbjax.data._records import CELL, ESCAPE, Record
from pbjax.data._table import Table

Rows = dict[int, list[Any]]  # the rows that hold a value, by number
_PERCENT = re.compile(r'[^"\\]*%')  # a format with a % that is not quoted or escaped
# How a program that cannot compute formulas says so. openpyxl reports it even where it is absent.
_NOT_COMPUTED = re.compile(rb"""fullCalcOnLoad=["'](1|true)""")


class _Percentage(float):
    """A number that its cell shows as a percentage."""


def read_xlsx(file: IO[bytes], options: Options, notes: list[str]) -> Table:
    """Reads one worksheet, with the values that its formulas had when it was saved."""
    try:
        from openpyxl import load_workbook
    except ImportError:
        raise missing_reader("xlsx", "openpyxl") from None
    notes.append("xlsx")
    with reading("xlsx"):
        with closing(load_workbook(file, read_only=True)) as book:
            sheets = {sheet.title: sheet.sheet_state == "visible" for sheet in book.worksheets}
            title, rows = _choose(sheets, lambda name: _xlsx_rows(book[name]), options.sheet, notes)
        if formulas := _formulas(rows):
            with closing(load_workbook(file, read_only=True, data_only=True)) as book:
                rows = _xlsx_rows(book[title])
            # XlsxWriter saves 0 for every formula, which LibreOffice keeps.
            has_values = any(any(rows.get(r, [])[c : c + 1]) for r, c in formulas)
            if not has_values or _NOT_COMPUTED.search(
                zipfile.ZipFile(file).read("xl/workbook.xml")
            ):
                raise DataError(
                    f"row {formulas[0][0]} has a formula that may never have been computed; "
                    "recalculate the workbook in a spreadsheet program, and save it as CSV"
                )
    return _table(title, rows, options, notes)


def read_other_workbook(file: IO[bytes], kind: str, options: Options, notes: list[str]) -> Table:
    """Reads one sheet of an "xls" or "ods" file."""
    try:
        from python_calamine import CalamineWorkbook, SheetVisibleEnum
    except ImportError:
        raise missing_reader(kind, "python-calamine") from None
    notes.append(kind)

    def rows_of(name: str) -> Rows:
        sheet = book.get_sheet_by_name(name)
        check_shape(sheet.total_height, sheet.total_width)
        return _filled(
            [None if x == "" else x for x in row] for row in sheet.to_python(skip_empty_area=False)
        )

    with reading(kind):
        book = CalamineWorkbook.from_filelike(file)
        sheets = {s.name: s.visible == SheetVisibleEnum.Visible for s in book.sheets_metadata}
        title, rows = _choose(sheets, rows_of, options.sheet, notes)
    return _table(title, rows, options, notes)


def _choose(
    is_visible: dict[str, bool],
    rows_of: Callable[[str], Rows],
    wanted: str | None,
    notes: list[str],
) -> tuple[str, Rows]:
    """Takes the wanted sheet, or else the first with a table if no later one is larger."""
    titles = [*is_visible]
    if wanted is not None:
        title = find_column(titles, wanted)
        if title is None:
            raise DataError(f"there is no sheet {show(wanted)}; the sheets are {listing(titles)}")
        rows = rows_of(title)
    else:
        sheets = {title: rows_of(title) for title in titles if is_visible[title]}
        sizes = {title: sum(map(len, rows.values())) for title, rows in sheets.items()}
        tables = [t for t, rows in sheets.items() if sum(len(r) > 1 for r in rows.values()) > 1]
        title = max(tables or sizes, key=sizes.__getitem__)
        if tables and title != tables[0]:
            raise DataError(f"the sheets {listing(tables)} all hold tables; pick one with --sheet")
        rows = sheets[title]
    notes.append(f"sheet {show(title)}")
    if wanted is None and len(titles) > 1:
        notes.append(f"did not read {listing([other for other in titles if other != title])}")
    return title, rows


def _xlsx_rows(sheet: Any) -> Rows:
    def value(cell: Any) -> Any:
        is_percentage = type(cell.value) in (int, float) and _PERCENT.match(cell.number_format)
        return _Percentage(cell.value) if is_percentage else cell.value

    sheet.reset_dimensions()  # the size that a sheet declares is often wrong
    return _filled([*map(value, row)] for row in sheet.iter_rows())


def _filled(every: Iterable[list[Any]]) -> Rows:
    rows: Rows = {}
    width = 0
    for number, row in enumerate(every, 1):
        check_line(number, 0)
        while row and row[-1] is None:
            row.pop()
        if row:
            rows[number] = row
            width = max(width, len(row))
            check_shape(len(rows), width)
    return rows


def _formulas(rows: Rows) -> list[tuple[int, int]]:
    return [
        (number, column)
        for number, row in rows.items()
        for column, value in enumerate(row)
        if (isinstance(value, str) and value.startswith("=")) or hasattr(value, "ref")
    ]


def _table(title: str, rows: Rows, options: Options, notes: list[str]) -> Table:
    """Cuts the sheet to the rectangle that holds values, and reads it as if it were CSV."""
    if not rows:
        raise DataError(f"sheet {show(title)} is empty")
    left = min(next(i for i, v in enumerate(row) if v is not None) for row in rows.values())
    right = max(map(len, rows.values()))

    def records(mark: str | None = ".") -> Iterator[Record]:
        for number in range(min(rows), max(rows) + 1):
            row = rows.get(number, [None] * right)
            yield number, CELL.join(_cell(x, mark) for x in row[left:]) + CELL * (right - len(row))

    shown = {
        k - left for row in rows.values() for k, x in enumerate(row) if isinstance(x, _Percentage)
    }
    return read_grid(records, options, notes, unit="row", percentages=shown, with_mark=records)


def _cell(value: object, mark: str | None) -> str:
    if isinstance(value, float):
        return as_written(value).replace(".", mark or "")
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else re.sub(f"[{CELL}{ESCAPE}]", " ", str(value))
