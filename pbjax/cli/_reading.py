"""Reading a command's table, with each column read for the part that it plays."""

import argparse
import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pbjax.data import DataError, Table
from pbjax.data._errors import show
from pbjax.data._limits import check_shape
from pbjax.data._numbers import is_number, parse
from pbjax.data._options import Options
from pbjax.data._read import table_reader
from pbjax.data._table import PERCENT
from pbjax.data._text import is_blank

_FLAGS = ("header", "separator", "decimal", "encoding", "sheet", "keep_last")
_INTEGER = r"0|-?[1-9][0-9]{0,17}"  # as Python prints it
_SPREADSHEET_ERROR = re.compile(r"#(DIV/0!|NAME\?|NULL!|NUM!|REF!|VALUE!)")


@contextlib.contextmanager
def reader(arguments: argparse.Namespace) -> Iterator[Callable[..., Table]]:
    """Reads the command's file under its flags, and any further `Options`. - is standard input."""
    flags = {name: getattr(arguments, name) for name in _FLAGS}
    Options(**flags)  # a wrong flag is named before a pipe is drained
    path = None if arguments.file == "-" else Path(arguments.file)
    with table_reader(path, name=arguments.file) as read:
        yield lambda **further: _with_empty_rows(read(Options(**flags, **further)))


def _with_empty_rows(table: Table) -> Table:
    """A row of empty cells may be a failure to be counted, or a case to be predicted."""
    if not (empty := table._writing.empty):
        return table
    check_shape(len(table.frame) + len(empty), table.frame.shape[1])
    frame = table.frame.reindex(np.insert(table.frame.index, empty, -1)).reset_index(drop=True)
    notes = [re.sub(r"^skipped (?=\S+ empty row)", "", note) for note in table.notes]
    return dataclasses.replace(table, frame=frame, notes=tuple(notes))


def read_once(arguments: argparse.Namespace, **further: Any) -> Table:
    with reader(arguments) as read:
        return read(**further)


def truths_as_numbers(column: pd.Series) -> pd.Series | None:
    """A column of True and False as 1 and 0, with its gaps. None for any other column."""
    if column.dtype.kind != "O":
        return None
    flags = column.astype(str).str.lower().map({"true": 1.0, "false": 0.0})
    return None if (flags.isna() != column.isna()).any() else flags


def require_order(table: Table, remedy: str) -> None:
    """Refuse to find columns by their positions in a file that gives them none."""
    if not table._writing.is_ordered:
        raise DataError(f"the lines differ in their keys, so the columns have no order: {remedy}")


def require_fractions(table: Table, name: str, option: str, ends: Sequence[float]) -> None:
    """Refuse a range for a column of percentages that seems to count in percent."""
    if table._writing.units.get(name) == PERCENT and max(map(abs, ends)) > 1:
        written = 100 * table.frame[name].dropna()
        if written.between(ends[0], ends[1]).mean() > 0.5:
            raise DataError(
                f"column {show(name)} holds percentages, and 40% is read as 0.4: give {option} "
                "in fractions too"
            )


def labels_as_written(column: pd.Series) -> pd.Series:
    """A column of text as class labels, which are integers if they all print back as they came.

    Among numbers, a dash or the like is a missing label, as it is in any column of numbers.
    """
    counts = column.value_counts()
    if error := next(filter(_SPREADSHEET_ERROR.fullmatch, counts.index), None):
        row = (column == error).idxmax() + 1
        raise DataError(f"the label in data row {row} is {show(error)}: correct it, or empty it")
    blanks = [x for x, n in counts.items() if is_blank(x) and not (x.lower() == "none" and n > 1)]
    others = counts.index.difference(blanks)
    if len(others) and all(map(is_number, others)):
        column = column.mask(column.isin(blanks))
    labels = column.dropna()
    return labels.astype("int64") if labels.str.fullmatch(_INTEGER).all() else labels


def equal_as_numbers(labels: pd.Series) -> tuple[str, str] | None:
    """Two labels such as 3.1 and 3.10, if there are any."""
    seen: dict[tuple[float, str], str] = {}
    for label in sorted(map(str, labels.unique())):
        if number := parse(label, ".") or parse(label, ","):
            first = seen.setdefault((float(number[0]), number[1]), label)
            if first != label:
                return first, label
    return None
