"""Readers for NumPy's npz archives, Parquet and workbooks. Nothing is ever unpickled."""

import datetime
import math
import re
import sys
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import IO, Any

import numpy as np
import pandas as pd

from pbjax.data._cells import PERCENT, as_written, type_columns
from pbjax.data._errors import (
    DataError,
    check_bytes,
    check_shape,
    counted,
    listing,
    optional,
    reporting_damage,
    show,
)
from pbjax.data._layout import Layout
from pbjax.data._table import LABEL, Columns, Reading, find_column, positions

Sheet = dict[int, list[Any]]  # the rows that hold a value, by number

# The names of features and of their labels in an npz archive, in order of preference.
_FEATURES = ("x", "x_train", "data", "features", "images", "x_test", "arr_0")
_LABELS = ("y", "y_train", "target", "labels", "labels", "y_test", "arr_1")
# How a program that cannot compute formulas says so. openpyxl reports it even where it is absent.
_NOT_COMPUTED = re.compile(rb"""fullCalcOnLoad=["'](1|true)""")


class _Percentage(float):
    """A number that its cell shows as a percentage."""


def _read_npz(file: IO[bytes], reading: Reading) -> Columns:
    """Reads features and their labels, features alone, or 1-D arrays as named columns."""
    with reporting_damage("npz"), np.load(file, allow_pickle=False) as archive:
        spelled = {name.lower(): name for name in archive}
        if "format" in spelled and spelled.keys() & {"indptr", "row"}:
            raise DataError("the archive holds a SciPy sparse matrix; save it dense, or as LIBSVM")
        pairs = (pair for pair in zip(_FEATURES, _LABELS, strict=True) if {*pair} <= {*spelled})
        arrays = {spelled[key]: _load(archive, spelled[key]) for key in next(pairs, ())}
        if not arrays or next(iter(arrays.values())).ndim < 2:
            arrays = {name: _load(archive, name) for name in archive}
            arrays = {name: values for name, values in arrays.items() if values.ndim}
            if not arrays or sum(v.ndim > 1 for v in arrays.values()) > (len(arrays) <= 2):
                raise DataError(
                    "cannot tell the features from the labels among the arrays "
                    f"{listing([*archive])}; save them as X and y"
                )
    customary = (spelled.get(name) for name in (LABEL, "labels", "target", "y"))
    used = sorted(arrays, key=lambda name: arrays[name].ndim == 1)
    first = arrays[used[0]]
    reading.has_header = first.ndim == 1
    label = next((k for k in (customary if reading.has_header else used[1:]) if k in arrays), None)
    for name, values in arrays.items():
        if values.shape[:1] != first.shape[:1] or (name == label and values.size != len(first)):
            rows = f"{show(used[0])} has {counted(len(first), 'row')}"
            raise DataError(f"array {show(name)} has shape {values.shape}, but {rows}")
        if not values.size:
            raise DataError(f"array {show(name)} is empty")
    check_shape(len(first), sum(values.size for values in arrays.values()) // len(first))
    reading.notes.append(f"arrays {listing(used)}")
    if unused := [name for name in spelled.values() if name not in used]:
        reading.notes.append(f"did not read {listing(unused)}")
    if first.ndim > 2:
        reading.notes.append(f"flattened {' × '.join(map(str, first.shape[1:]))} values to a row")
    labels = [(LABEL, arrays.pop(label).ravel())] if label and len(arrays) > 1 else []
    if not reading.has_header:
        matrix = first.reshape(len(first), -1).T
        arrays = dict(zip(positions(len(matrix)), matrix, strict=True))
    return _typed([*arrays.items(), *labels], reading)


def _load(archive: Any, name: str) -> np.ndarray:
    """Loads an array of real numbers or text from an npz archive."""
    try:
        values = archive[name]
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        cause = "holds pickled objects, which are never loaded; save it with astype(str)"
        raise DataError(f"array {show(name)} {cause}") from None
    if values.dtype.kind not in "biufUSM":
        raise DataError(f"array {show(name)} has type {values.dtype}, not real numbers or text")
    check_shape(len(values) if values.ndim else 1, math.prod(values.shape[1:]))
    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    if values.dtype.kind == "U" and (values.ravel().view(np.uint32) > sys.maxunicode).any():
        raise DataError(f"array {show(name)} is damaged: its text is not Unicode")
    return values.astype(object) if values.dtype.kind in "US" else values


def _typed(columns: list[tuple[str, np.ndarray]], reading: Reading) -> Columns:
    names, values = zip(*columns, strict=True)
    return type_columns(dict(zip(reading.name_columns(names), values, strict=True)), reading)


def _read_parquet(file: IO[bytes], reading: Reading) -> Columns:
    """Reads Parquet. A named pandas index comes first, as in CSV; an unnamed one is left out."""
    parquet = optional("pyarrow.parquet", "pyarrow", "Parquet")
    with reporting_damage("Parquet"):
        schema, metadata = parquet.read_schema(file), parquet.read_metadata(file)
        groups = [*map(metadata.row_group, range(metadata.num_row_groups))]
        check_bytes(sum(group.total_byte_size for group in groups))
        cells = sum(g.column(k).num_values for g in groups for k in range(g.num_columns))
        check_shape(metadata.num_rows, max(len(schema), cells // max(metadata.num_rows, 1)))
        # Text stays a dictionary, or one long value repeated in every row would fill the memory.
        text = [field.name for field in schema if str(field.type).endswith("string")]
        table = parquet.ParquetFile(
            file, pre_buffer=False, read_dictionary=text, page_checksum_verification=True
        ).read(use_threads=False)
        table.validate(full=True)
        frame = table.to_pandas(integer_object_nulls=True, use_threads=False)
        levels = [pd.Series(frame.index.get_level_values(k)) for k in range(frame.index.nlevels)]
        if any(name.startswith("__index_level_") for name in schema.names):
            reading.notes.append("left out the unnamed row index")
            unnamed = {k: level for k, level in enumerate(levels) if level.name is None}
            reading.index_repeats = pd.DataFrame(unnamed).duplicated().any()
        named = [(level.name, level) for level in levels if level.name is not None]
        items = [(str(name), column) for name, column in [*named, *frame.items()]]
        if not items or not table.num_rows:
            raise DataError("the table has no data rows")
        nested = {field.name for field in schema if field.type.num_fields}
        aside = {find_column([name for name, _ in items], key) for key in reading.text}
        columns = []
        for name, column in items:
            if name in nested and name not in aside:
                columns += _spread(name, column, reading)
                continue
            if name in nested:
                column = column.map(_nested_as_text, na_action="ignore")
            is_exact = column.dtype.kind == "f" or (
                column.dtype.kind in "iu" and not column.hasnans
            )
            columns.append((name, np.array(column.to_numpy(None if is_exact else object))))
    check_shape(len(frame), len(columns))
    return _typed(columns, reading)


def _spread(name: str, column: pd.Series, reading: Reading) -> list[tuple[str, np.ndarray]]:
    """Turns a column of lists of numbers, all of one length, into that many columns."""
    lists = [np.asarray(value) for value in column.dropna()]
    shapes = {value.shape if value.dtype.kind in "biuf" else () for value in lists}
    if len(shapes) != 1 or shapes & {(), (0,)}:
        raise DataError(
            f"column {show(name)} holds lists or records that are not numbers of one length; "
            "leave it out with --drop"
        )
    check_shape(len(column), width := len(lists[0]))
    matrix = np.full((width, len(column)), np.nan)
    matrix[:, column.notna()] = np.stack(lists, axis=1)
    reading.notes.append(f"read the lists in column {show(name)} as {counted(width, 'column')}")
    return [(f"{name}.{k}", values) for k, values in enumerate(matrix, 1)]


def _nested_as_text(value: Any) -> str:
    """Returns a list or record as text. A float array is cut to 8 entries, which identify it."""
    if isinstance(value, np.ndarray):
        value = (value[:8] if value.dtype.kind == "f" else value).tolist()
    return str(value)


def _read_xlsx(file: IO[bytes], reading: Reading) -> Columns:
    """Reads one worksheet, with the values that its formulas had when it was saved.

    calamine would take #DIV/0! and uncomputed formulas for empty cells, and hide percentages.
    """
    load_workbook = optional("openpyxl", "openpyxl", "xlsx").load_workbook

    def value(cell: Any) -> Any:
        is_number = type(cell.value) in (int, float)
        is_percentage = is_number and re.match(r'[^"\\]*%', cell.number_format)
        return _Percentage(cell.value) if is_percentage else cell.value

    def rows_of(title: str) -> Sheet:
        book[title].reset_dimensions()  # the size that a sheet declares is often wrong
        return _filled([*map(value, row)] for row in book[title].iter_rows())

    with reporting_damage("xlsx"):
        with closing(load_workbook(file, read_only=True)) as book:
            is_visible = {sheet.title: sheet.sheet_state == "visible" for sheet in book.worksheets}
            title, rows = _choose_sheet(is_visible, rows_of, reading)
        formulas = [
            (number, column)
            for number, row in rows.items()
            for column, cell in enumerate(row)
            if (isinstance(cell, str) and cell.startswith("=")) or hasattr(cell, "ref")
        ]
        if formulas:
            with closing(load_workbook(file, read_only=True, data_only=True)) as book:
                rows = rows_of(title)
            # XlsxWriter saves 0 for every formula, which LibreOffice keeps.
            has_values = any(any(rows.get(r, [])[c : c + 1]) for r, c in formulas)
            settings = zipfile.ZipFile(file).read("xl/workbook.xml")
            if not has_values or _NOT_COMPUTED.search(settings):
                raise DataError(
                    f"row {formulas[0][0]} has a formula that may never have been computed; "
                    "recalculate the workbook in a spreadsheet program, and save it as CSV"
                )
    return _read_sheet(rows, reading)


def _read_xls_or_ods(file: IO[bytes], reading: Reading) -> Columns:
    calamine = optional("python_calamine", "python-calamine", "xls or ods")

    def rows_of(title: str) -> Sheet:
        sheet = book.get_sheet_by_name(title)
        check_shape(sheet.total_height, sheet.total_width)
        rows = sheet.to_python(skip_empty_area=False)
        return _filled([None if cell == "" else cell for cell in row] for row in rows)

    with reporting_damage("xls or ods"):
        book, visible = calamine.load_workbook(file), calamine.SheetVisibleEnum.Visible
        is_visible = {sheet.name: sheet.visible == visible for sheet in book.sheets_metadata}
        _, rows = _choose_sheet(is_visible, rows_of, reading)
    return _read_sheet(rows, reading)


def _filled(every: Iterable[list[Any]]) -> Sheet:
    """Numbers the rows of a sheet, and leaves out empty ones and the empty cells at their ends."""
    rows: Sheet = {}
    width = 0
    for number, row in enumerate(every, 1):
        while row and row[-1] is None:
            row.pop()
        check_shape(number, 0)
        if row:
            rows[number] = row
            check_shape(len(rows), width := max(width, len(row)))
    return rows


def _choose_sheet(
    is_visible: dict[str, bool], rows_of: Callable[[str], Sheet], reading: Reading
) -> tuple[str, Sheet]:
    """Returns the requested sheet, or the first with a table. Raises if a later one is larger."""
    titles, wanted = [*is_visible], reading.sheet
    if wanted is not None and not (wanted := find_column(titles, wanted)):
        raise DataError(f"there is no sheet {reading.sheet!r}; the sheets are {listing(titles)}")
    sheets = {t: rows_of(t) for t in titles if t == wanted or (not wanted and is_visible[t])}
    tables = [t for t, rows in sheets.items() if sum(len(row) > 1 for row in rows.values()) > 1]
    title = max(tables or sheets, key=lambda title: sum(map(len, sheets[title].values())))
    if tables and title != tables[0]:
        raise DataError(f"the sheets {listing(tables)} all hold tables; pick one with --sheet")
    reading.notes.append(f"sheet {show(title)}")
    if not wanted and len(titles) > 1:
        reading.notes.append(f"did not read {listing([t for t in titles if t != title])}")
    if not sheets[title]:
        raise DataError(f"sheet {show(title)} is empty")
    return title, sheets[title]


def _read_sheet(rows: Sheet, reading: Reading) -> Columns:
    """Cuts a sheet to the rectangle that holds values, and finds the table in it."""

    def cell(value: Any) -> Any:
        if isinstance(value, datetime.datetime | bool):
            return str(value).removesuffix(" 00:00:00")
        return "" if value is None else value

    def grid(start: int) -> Iterator[tuple[int, list[Any]]]:
        for number in range(start, max(rows) + 1):
            yield number, [*map(cell, (rows.get(number, []) + [None] * right)[left:right])]

    left = min(next(k for k, v in enumerate(row) if v is not None) for row in rows.values())
    right, reading.line = max(map(len, rows.values())), "row"
    layout = Layout(((k, [*map(as_written, row)]) for k, row in grid(min(rows))), reading)
    below = grid(max(layout.start, min(rows)))
    data = [row for k, row in below if layout.keeps(k, [*map(as_written, row)])]
    if not data:
        raise DataError("the table has column names but no data rows")
    columns = dict(zip(layout.names, np.array(data, object).T, strict=False))
    for name, values in columns.items():
        if any(isinstance(value, _Percentage) for value in values):
            reading.units[name] = PERCENT
    return layout.finish(columns)


READERS = {
    "npz": _read_npz,
    "Parquet": _read_parquet,
    "xlsx": _read_xlsx,
    "xls": _read_xls_or_ods,
    "ods": _read_xls_or_ods,
}
