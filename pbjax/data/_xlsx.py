"""Excel workbooks, through openpyxl."""

import datetime
from contextlib import closing
from typing import IO, Any

from pbjax.data._columns import as_written
from pbjax.data._errors import DataError, listing, missing_reader, reading, show
from pbjax.data._grid import read_grid
from pbjax.data._limits import check_line, check_shape
from pbjax.data._names import find_column
from pbjax.data._options import Options
from pbjax.data._records import CELL, Record
from pbjax.data._table import Table

Rows = dict[int, list[Any]]  # the rows that hold a value, by number


def read_xlsx(file: IO[bytes], options: Options, notes: list[str]) -> Table:
    """Reads one worksheet, with the values that its formulas had when it was saved."""
    try:
        from openpyxl import load_workbook
    except ImportError:
        raise missing_reader("xlsx", "openpyxl") from None
    notes.append("xlsx")
    with reading("xlsx"):
        with closing(load_workbook(file, read_only=True)) as book:
            title, rows = _choose(book, options.sheet, notes)
        if formulas := _formulas(rows):
            with closing(load_workbook(file, read_only=True, data_only=True)) as book:
                rows = _rows(book[title])
            if all(rows.get(r, [])[c : c + 1] in ([], [None]) for r, c in formulas):
                raise DataError(
                    f"row {formulas[0][0]} has a formula without a saved value; open the workbook "
                    "in a spreadsheet program and save it again"
                )
    if not rows:
        raise DataError(f"sheet {show(title)} is empty")
    records = _records(rows, options.decimal or ".")
    return read_grid(lambda: records, options, notes, unit="row")


def _choose(book: Any, wanted: str | None, notes: list[str]) -> tuple[str, Rows]:
    """Takes the wanted sheet, or else the first with a table if no later one is larger."""
    titles = [sheet.title for sheet in book.worksheets]
    if wanted is not None:
        title = find_column(titles, wanted)
        if title is None:
            raise DataError(f"there is no sheet {show(wanted)}; the sheets are {listing(titles)}")
        rows = _rows(book[title])
    else:
        sheets = {s.title: _rows(s) for s in book.worksheets if s.sheet_state == "visible"}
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


def _rows(sheet: Any) -> Rows:
    sheet.reset_dimensions()  # the size that a sheet declares is often wrong
    rows: Rows = {}
    width = 0
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        check_line(number, 0)
        row = list(values)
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


def _records(rows: Rows, mark: str) -> list[Record]:
    """Cuts the sheet to the rectangle that holds values, and writes each cell as CSV would."""
    left = min(next(i for i, v in enumerate(row) if v is not None) for row in rows.values())
    right = max(map(len, rows.values()))
    records = []
    for number in range(min(rows), max(rows) + 1):
        row = rows.get(number, [])
        cells = [_cell(value, mark) for value in row[left:]]
        records.append((number, CELL.join(cells) + CELL * (right - len(row)) if row else ""))
    return records


def _cell(value: object, mark: str) -> str:
    if isinstance(value, float):
        return as_written(value).replace(".", mark)
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value)
