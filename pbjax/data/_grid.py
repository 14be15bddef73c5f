"""From the records of delimited text or a worksheet to a table."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from pbjax.data._body import EMPTY_ROW, Body, Raw
from pbjax.data._columns import type_columns
from pbjax.data._errors import DataError, counted, show
from pbjax.data._footer import refuse_footer
from pbjax.data._layout import find_layout
from pbjax.data._names import positions, unique_names
from pbjax.data._numbers import decimal_mark, is_number
from pbjax.data._options import Options
from pbjax.data._records import CELL, Record, sample
from pbjax.data._table import PERCENT, Table, Typed, make_table
from pbjax.data._text import clean, is_blank

_INDEX_NAMES = ("", "Unnamed: 0")


def read_grid(
    records: Callable[[], Iterable[Record]],
    options: Options,
    notes: list[str],
    *,
    unit: str,
    trust_points: bool = True,
    percentages: Collection[int] = (),
    with_mark: Callable[[str | None], Iterable[Record]] | None = None,
    raw: Raw | None = None,
) -> Table:
    """Finds the table among rows of cells and types its columns.

    Args:
        records: Returns all records, afresh at each call.
        options: The caller's overrides and hints.
        notes: Receives how the table was read.
        unit: The word for a record in messages: "line" or "row".
        trust_points: Whether 1.234 has a decimal point when no other number settles it.
        percentages: The places of a workbook's columns that show their numbers as percentages.
        with_mark: Returns a workbook's records with a given decimal mark in its typed numbers.
            Given None, it leaves their marks out, so that only text decides the mark of text.
        raw: A quicker way to the rows of a large file, as `Body` takes it.
    """
    head = sample(records())
    if not head:
        raise DataError("the file is empty: none of its cells holds a value")
    layout = find_layout(head, options, unit)
    if layout.titles:
        title = show(" ".join(head[0][1].split()))
        notes.append(f"skipped {counted(layout.titles, unit)} above the table, from {title}")
    line, first = head[layout.titles]
    if layout.header is None:
        notes.append("no header")
        body = Body(records, line if layout.titles else 1, layout.width, unit, raw=raw)
    else:
        notes.append(f"header on {unit} {line}")
        body = Body(
            records,
            line + 1,
            layout.width,
            unit,
            header=first if layout.may_repeat else None,
            raw=raw,
        )

    written = layout.header or positions(layout.width)
    names = unique_names(written, notes)
    forced = options.text_columns(names)
    as_text = partial(with_mark, None) if with_mark else records
    cells = _free_cells(sample(as_text()) if with_mark else head, body, names, forced)
    usual = options.usual_decimal
    mark = options.decimal or decimal_mark(cells, notes, trust_points=trust_points, usual=usual)
    if mark is None:  # the first rows hold whole numbers only
        marked = sample(record for record in as_text() if "." in record[1] or "," in record[1])
        later = _free_cells(marked, body, names, forced)
        mark = decimal_mark(later, notes, trust_points=trust_points, usual=usual)
    settled = replace(options, decimal=mark or ("." if with_mark else None))
    if with_mark:
        body.records = partial(with_mark, settled.decimal)

    text = {i for i, name in enumerate(names) if name in forced or _has_words(cells[name][:5])}
    columns = dict(zip(names, body.parse(text, settled.decimal), strict=True))
    notes.extend(f"skipped {counted(count, kind)}" for kind, count in body.skipped.items())
    if body.spanning:  # two stray quotes can join rows, and nothing else would show it
        notes.append(f"{counted(body.spanning, 'row')} with a line break inside a cell")
    typed, writing = type_columns(columns, settled, notes, body.locate, trust_points=trust_points)
    if layout.header is None:
        _drop_trailing(typed, len(options.expected), notes)
    elif (index := _drop_unnamed(typed, layout.header, options, notes)) is not None:
        writing = replace(writing, index_repeats=len(pd.unique(index)) < len(index))
    if not options.keep_last:
        refuse_footer(typed, body.locate)
    shown = {name: PERCENT for k, name in enumerate(names) if k in percentages}
    writing = replace(writing, units=shown | writing.units, decimal=mark, empty=body.empty)
    table = make_table(Typed(typed, writing), layout.header is not None, notes)
    return replace(table, empty_rows=body.skipped[EMPTY_ROW])


def _free_cells(
    records: list[Record], body: Body, names: list[str], forced: set[str]
) -> dict[str, list[str]]:
    """Returns the cells that sampled data rows hold in each column not forced to be text."""
    rows = [r.split(CELL) for number, r in records if number >= body.start and r != body.header]
    rows = [row for row in rows if len(row) >= body.width]
    return {name: [row[i] for row in rows] for i, name in enumerate(names) if name not in forced}


def _has_words(cells: list[str]) -> bool:
    return any(not is_blank(cell) and not is_number(cell) for cell in map(clean, cells))


def _drop_trailing(columns: dict[str, np.ndarray], keep: int, notes: list[str]) -> None:
    """Removes the empty columns that separators at the end of every row leave."""
    while len(columns) > max(keep, 1) and pd.isna(columns[next(reversed(columns))]).all():
        columns.popitem()
        notes.append("left out empty columns without a name")


def _drop_unnamed(
    columns: dict[str, np.ndarray], header: list[str], options: Options, notes: list[str]
) -> np.ndarray | None:
    """Removes columns without a name that are empty, and returns an index as pandas and R write."""
    index = None
    for name, written in zip(list(columns), header, strict=True):
        values = columns[name]
        if written not in _INDEX_NAMES or name in options.expected or len(columns) == 1:
            continue
        if pd.isna(values).all():
            notes.append("left out empty columns without a name")
            del columns[name]
        elif name == next(iter(columns)) and _is_index(values):
            notes.append("left out the unnamed first column, a row index")
            index = columns.pop(name)
    return index


def _is_index(values: np.ndarray) -> bool:
    """Recognises distinct row labels, or a count that restarts where frames were joined."""
    if values.dtype == np.int64 and (np.diff(values) == 1).sum() > len(values) / 2:
        return True
    return values.dtype != np.float64 and len(pd.unique(values)) == len(values)
