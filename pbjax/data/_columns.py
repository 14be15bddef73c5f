"""Giving each column its type: int64, float64 or text."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pbjax.data._errors import DataError, show
from pbjax.data._numbers import OTHER_MARK, decimal_mark, parse
from pbjax.data._options import Options
from pbjax.data._table import PERCENT, Typed, Writing
from pbjax.data._text import MISSING, NO_LABEL, clean, is_blank, lookalikes

EXACT_INTEGERS = 2**53  # float64 holds every integer below this
_MOST_CODES = 30


def _row(index: int) -> str:
    return f"row {index + 1}"


def type_columns(
    columns: Mapping[str, np.ndarray],
    options: Options,
    notes: list[str],
    locate: Callable[[int], str] = _row,
    *,
    trust_points: bool = True,
) -> Typed:
    """Types columns by the same rules whatever format they came from.

    Args:
        columns: Arrays of numbers, or of anything else, which is read through its text.
        options: Gives the decimal mark, if known, and the columns that must stay text.
        notes: Receives whatever was not read at face value.
        locate: Says where the row with an index lies in the file, as in "line 7".
        trust_points: Whether 1.234 has a decimal point when no other number settles it.

    Raises:
        DataError: A column of numbers holds a word or an infinite value.
    """
    text, labels = options.text_columns([*columns]), options.label_columns([*columns])
    written = {
        name: _Cells.of(name, values, locate, NO_LABEL if name in labels else MISSING)
        for name, values in columns.items()
        if name in text or not _are_numbers(values)
    }
    free = {name: cells.levels for name, cells in written.items() if name not in text}
    mark = options.decimal or decimal_mark(free, notes, trust_points=trust_points) or "."
    if mark == ",":
        notes.append("decimal commas")
    typed, units = {}, {}
    for name, values in columns.items():
        if name in text:
            typed[name] = written[name].as_text()
        elif name in written:
            typed[name], units[name] = _interpret(written[name], mark, notes)
        else:
            if (infinite := np.isinf(values)).any():
                raise _infinite(f"{locate(int(infinite.argmax()))}, column {show(name)}", "inf")
            typed[name] = _narrow(values)
    units = {name: PERCENT if unit == "%" else unit for name, unit in units.items() if unit}
    return Typed(typed, Writing(units, verbatim=frozenset(text)))


@dataclass(frozen=True)
class _Cells:
    """A column of text, as its distinct values and each row's index among them (-1 if missing)."""

    name: str
    levels: list[str]
    codes: np.ndarray
    locate: Callable[[int], str]

    @classmethod
    def of(
        cls, name: str, values: np.ndarray, locate: Callable[[int], str], gaps: frozenset[str]
    ) -> "_Cells":
        raw_codes, raw = pd.factorize(values)
        index: dict[str, int] = {}
        cells = (clean(as_written(value)) for value in raw)
        merged = [-1 if cell in gaps else index.setdefault(cell, len(index)) for cell in cells]
        return cls(name, list(index), np.array([*merged, -1])[raw_codes], locate)

    def as_text(self) -> np.ndarray:
        return np.array([*self.levels, None], dtype=object)[self.codes]

    def where(self, level: int) -> str:
        return f"{self.locate(int((self.codes == level).argmax()))}, column {show(self.name)}"


def as_written(value: object) -> str:
    """Returns the text that a CSV file would hold for a value."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(value).removesuffix(".0") if isinstance(value, float | np.floating) else str(value)


def _are_numbers(values: np.ndarray) -> bool:
    too_long = values.dtype == np.uint64 and values.max() >= 2**63
    return values.dtype.kind in "iuf" and not too_long


def _narrow(values: np.ndarray) -> np.ndarray:
    """Returns int64 if every value is a whole number that fits, and float64 otherwise."""
    if values.dtype.kind == "f":
        values = values.astype(np.float64, copy=False)
        if not (np.abs(values).max() < 2**63 and (values == np.trunc(values)).all()):
            return values
    return values.astype(np.int64, copy=False)


def _infinite(where: str, value: str) -> DataError:
    return DataError(
        f"{where}: {show(value)} is infinite or too large for float64; "
        "correct it or leave the cell empty"
    )


def _interpret(cells: _Cells, mark: str, notes: list[str]) -> tuple[np.ndarray, str]:
    """Reads a column as numbers with their unit, or as text if it holds categories, or refuses."""
    name, levels = show(cells.name), cells.levels
    counts = np.bincount(cells.codes + 1, minlength=len(levels) + 1)[1:]
    parsed = {i: number for i, level in enumerate(levels) if (number := parse(level, mark))}
    unit = parsed[max(parsed, key=counts.__getitem__)][1] if parsed else ""
    if any(found != unit for _, found in parsed.values()):
        unit = unit if all(found for _, found in parsed.values()) else ""
    numbers = {i: number for i, (number, found) in parsed.items() if found == unit}
    others = [i for i in range(len(levels)) if i not in numbers]
    words = [i for i in others if not is_blank(levels[i])]

    # A few recurring integers beside recurring words, as in 2, 4, "more", are categories.
    named = words + [i for i in others if levels[i].lower() == "none"]
    codes = (
        bool(named)
        and counts[named].min() > 1
        and len(numbers) <= min(_MOST_CODES, counts.sum() / 2)
        and all(number.lstrip("+-").isdigit() for number in numbers.values())
    )
    if not levels or (numbers and not words and not codes):
        if others:
            notes.append(f"read {show(levels[others[0]])} in column {name} as missing")
        return _as_numbers(cells, numbers, unit, mark, notes), unit
    if numbers and not codes:
        _refuse_strays(cells, words, counts[words].sum() / counts.sum(), mark)
    if parsed or (levels and all(parse(level, OTHER_MARK[mark]) for level in levels)):
        notes.append(f"read column {name} as text, although some of it looks like numbers")
    if pair := lookalikes(levels):
        notes.append(f"kept {show(pair[0])} and {show(pair[1])} in column {name} apart")
    return cells.as_text(), ""


def _refuse_strays(cells: _Cells, words: list[int], share: float, mark: str) -> None:
    """Refuses words that look like slips in a column of numbers, given their share of its cells."""
    for word in words:
        if parse(cells.levels[word], OTHER_MARK[mark]) and not parse(cells.levels[word], mark):
            raise DataError(
                f"{cells.where(word)}: {show(cells.levels[word])} is not a number with the decimal "
                f"mark {mark!r}; correct it, pass --decimal, or leave the column out with --drop"
            )
    if share <= 0.1 or (share < 0.5 and len(words) <= 3):
        is_last = (cells.codes == words[0]).argmax() == len(cells.codes) - 1
        raise DataError(
            f"{cells.where(words[0])}: {show(cells.levels[words[0]])} is not a number, unlike most "
            f"of the column; {'delete the row if it is a total or a footer, ' * int(is_last)}"
            "correct the cell, write NA for a missing value, leave the column out with --drop, or "
            "for certify keep it as categories with --text"
        )


def _as_numbers(
    cells: _Cells, numbers: dict[int, str], unit: str, mark: str, notes: list[str]
) -> np.ndarray:
    """Converts the levels in `numbers`. The others become NaN."""
    name = show(cells.name)
    table = np.full(len(cells.levels) + 1, np.nan)
    table[list(numbers)] = [float(number) for number in numbers.values()]
    table /= 100 if unit == "%" else 1
    if (infinite := np.isinf(table)).any():
        level = int(infinite.argmax())
        raise _infinite(cells.where(level), cells.levels[level])
    for level, number in numbers.items():
        if cells.levels[level].replace(mark, ".") != number:
            example = f"{show(cells.levels[level])} in column {name}"
            read = (
                f"{table[level]:g}" if unit == "%" else number + ", without its unit" * bool(unit)
            )
            notes.append(f"read {example} as {read}")
            break
    values = table[cells.codes]
    if unit != "%" and (np.abs(table) >= EXACT_INTEGERS).any():
        digits = [number.removesuffix(".0") for number in numbers.values()]
        if all(number.lstrip("+-").isdigit() and len(number) < 400 for number in digits):
            exact = [int(number) for number in digits]
            if not np.isnan(values).any() and max(map(abs, exact)) < 2**63:
                return np.array(exact, dtype=np.int64)[cells.codes]
            notes.append(f"read column {name} as text, since float64 would round its integers")
            return np.where(np.isnan(values), np.array(None), cells.as_text())
    return _narrow(values)
