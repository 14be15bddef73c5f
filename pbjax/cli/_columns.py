"""Reading a command's table, and checking each column for the part that it plays."""

import argparse
import contextlib
import dataclasses
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pbjax.certificates import Certificate
from pbjax.data._cells import PERCENT, as_written
from pbjax.data._errors import DataError, check_shape, counted, show
from pbjax.data._read import table_reader
from pbjax.data._table import Reading, Table, find_column
from pbjax.estimators._columns import days, is_identifier

FEWEST_SUBJECTS = 8  # an identifier with fewer different values is more like a category
GROUP_IT = "pass it to --group, so that each counts once"
UNAMBIGUOUS = "ISO8601"  # stands for every date that starts with its year or names its month

_FLAGS = ("header", "separator", "decimal", "encoding", "sheet", "keep_last")
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DAY = rf"\d{{4}}[-/]\d\d?[-/]\d\d?|\d\d?[ -]{_MONTH}[ -]\d{{4}}|{_MONTH} \d\d?,? \d{{4}}"
# pandas alone would also read 1/2/2024, and choose an order without a word.
_ORDERS = ("%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y")


@contextlib.contextmanager
def reader(a: argparse.Namespace) -> Iterator[Callable[..., Table]]:
    """Yields a function that reads the command's file, given any further options of `Reading`.

    It keeps rows of empty cells, which may be failures to be counted or cases to be predicted.
    """

    def read_with_gaps(**further: Any) -> Table:
        table = read(Reading(**flags, **further))
        # A position counts the table's columns, so it has moved if a row index was left out.
        roles: dict[str, Any] = {
            role: {find_column([*table.frame], key) for key in further.get(role, ())} - {None}
            for role in ("text", "labels")
        }
        if not roles["text"] | roles["labels"] <= table._reading.verbatim:
            table = read(Reading(**flags, **further | roles))
        if not (gaps := table._reading.gaps):
            return table
        check_shape(len(table.frame) + len(gaps), table.frame.shape[1])
        frame = table.frame.reindex(np.insert(table.frame.index, gaps, -1)).reset_index(drop=True)
        notes = tuple(re.sub(r"^skipped (?=\S+ empty row)", "", note) for note in table.notes)
        return dataclasses.replace(table, frame=frame, notes=notes)

    flags = {name: getattr(a, name) for name in _FLAGS}
    Reading(**flags)  # a wrong flag is named before a pipe is drained
    with table_reader(None if a.file == "-" else Path(a.file), name=a.file) as read:
        yield read_with_gaps


def how_read(name: str, table: Table) -> str:
    """Says how a file was read, in a sentence."""
    return f"Read {name}: {'; '.join(table.notes)}."


def require(column: pd.Series, is_valid: Any, fault: str) -> pd.Series:
    """Returns the column, or refuses its first invalid cell and names the row and the fault."""
    if len(invalid := column[~is_valid]):
        value = invalid.iloc[0]
        shown = show(value) if isinstance(value, str) else as_written(value)
        where = f"is {'missing' if pd.isna(value) else shown} in data row {invalid.index[0] + 1}"
        raise DataError(f"column {show(column.name)} {where}, {fault}")
    return column


def complete(column: pd.Series) -> pd.Series:
    """Returns the column, or raises `DataError` if any value is missing."""
    return require(column, column.notna(), "where a value is needed")


def numbers(column: pd.Series) -> pd.Series:
    """Returns a column of numbers, or of True and False as 1 and 0. Any other is refused."""
    if column.dtype != object:
        return column
    flags = column.astype(str).str.lower().map({"true": 1.0, "false": 0.0})
    if (flags.isna() != column.isna()).any():
        raise DataError(f"column {show(column.name)} must hold numbers")
    return flags


def within(table: Table, column: pd.Series, ends: Sequence[float], option: str) -> pd.Series:
    """Returns a column as numbers. Raises if any is outside `ends`, the range set by `option`."""
    values = numbers(column)
    is_in_percent = 1 < max(map(abs, ends)) < np.inf and (100 * values).between(*ends).mean() > 0.5
    if table._reading.units.get(column.name) == PERCENT and is_in_percent:
        cause = f"column {show(column.name)} holds percentages, and 40% is read as 0.4"
        raise DataError(f"{cause}: give {option} in fractions too")
    return require(values, values.between(*ends), f"outside {option} {ends[0]:g} {ends[1]:g}")


def require_order(table: Table, remedy: str) -> None:
    """Raises if the columns have no fixed order, as in JSON Lines whose keys vary by line."""
    if not table._reading.is_ordered:
        raise DataError(f"the lines differ in their keys, so the columns have no order: {remedy}")


def identifiers(frame: pd.DataFrame) -> pd.DataFrame:
    """Returns the columns that are named like identifiers, and have enough values to group by."""
    return frame[[k for k in frame if is_identifier(k) and frame[k].nunique() >= FEWEST_SUBJECTS]]


def refuse_repeats(frame: pd.DataFrame, remedy: str) -> None:
    """Refuses identifiers that repeat, since their rows may not be separate draws."""
    for name, values in frame.items():
        if (again := values.duplicated() & values.notna()).any():
            first = (values == values[again.idxmax()]).idxmax()
            raise DataError(
                f"column {show(name)} looks like an identifier, and is the same in data rows "
                f"{first + 1} and {again.idxmax() + 1}: {remedy}, or pass --independent if the "
                "rows are separate draws all the same"
            )


def items(frame: pd.DataFrame) -> pd.DataFrame:
    """Returns columns of item identifiers, reading 7.0 as 7. Raises if a value is missing."""
    return frame.apply(lambda x: complete(x).str.replace(r"^(-?[0-9]+)\.0$", r"\1", regex=True))


def date_format(column: pd.Series) -> str | None:
    """Returns the format in which a column of text is all dates, if there is exactly one."""
    texts = column.dropna()
    if column.dtype != object or texts.empty or not re.search(r"\d{4}", texts.iloc[0]):
        return None

    def fits(form: str) -> bool:
        return all(as_days(part, form).notna().all() for part in (texts.head(1), texts))

    if fits(UNAMBIGUOUS):
        return UNAMBIGUOUS
    fitting = [*filter(fits, (day + t for day in _ORDERS for t in ("", " %H:%M", " %H:%M:%S")))]
    return fitting[0] if len(fitting) == 1 else None


def as_days(column: pd.Series, form: str) -> pd.Series:
    """Reads text as days since 1970, or NaN. Unambiguous dates are understood beside any format."""
    is_clear = column.str.fullmatch(rf"({_DAY})([T ]\d.*)?").eq(True)
    found = pd.Series(np.nan, column.index, name=column.name)
    for rows, own in (is_clear, "mixed"), (~is_clear & (form != UNAMBIGUOUS), form):
        with contextlib.suppress(OverflowError), warnings.catch_warnings(action="ignore"):
            found[rows] = days(pd.to_datetime(column[rows], format=own, errors="coerce", utc=True))
    return found


def note_left_out(model: Any, rows: int, lacking: str) -> None:
    """Adds to a fitted estimator's certificates the assumption that unlabelled rows are omitted."""
    said = (
        f"Only rows that have a {lacking} matter: the guarantee leaves out the "
        f"{counted(rows, 'row')} without one, and new rows like them."
    )

    def noted(value: Any) -> Any:
        if isinstance(value, Certificate):
            return dataclasses.replace(value, assumptions=(*value.assumptions, said))
        names = {"certificate", "holdout", "process"} & vars(value).keys()
        parts = {name: noted(part) for name in names if (part := getattr(value, name))}
        return dataclasses.replace(value, **parts)

    if rows:
        trained = model._trained = noted(model._trained)
        model.certificate_, model.holdout_ = trained.certificate, trained.holdout
