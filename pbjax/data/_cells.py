"""Parsing numbers and missing values in cells, and typing each column as int64, float64 or text."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd

from pbjax.data._errors import DataError, show
from pbjax.data._table import Columns, Reading, clean

EXACT_INTEGERS = 2**53  # float64 holds every integer below this
PERCENT = "%, as a fraction"  # the unit of a column in which 94% was read as 0.94

# Among labels, a word is a name: NA may be North America. Only these marks are missing there.
NO_LABEL = frozenset({"", "?", "#N/A", "<NA>", r"\N"})
# "None" and "none" are absent on purpose: they name real categories.
MISSING = NO_LABEL | {"NA", "N/A", "n/a", "NaN", "nan", "NULL"}
# These mean "missing" among numbers only, in any case.
PLACEHOLDERS = frozenset({"na", "n/a", "n.a.", "nan", "null", "none", "-", "--", "–", "—", "."})

_OTHER_MARK = {".": ",", ",": "."}
_MOST_CODES = 30


def _pattern(mark: str) -> re.Pattern[str]:
    point, other = re.escape(mark), re.escape(_OTHER_MARK[mark])
    thousands = rf"[1-9]\d{{0,2}}(?:[{other} ']\d{{3}})+"
    lakhs = r"|[1-9]\d?(?:,\d\d)+,\d{3}" if mark == "." else ""
    plain = rf"(?:\d+(?:{point}\d*)?|{point}\d+)(?:e[+-]?\d+)?"
    grouped = rf"(?:{thousands}{lakhs})(?:{point}\d*)?"
    return re.compile(rf"[+-]?(?:{plain}|{grouped}|inf|infinity)", re.ASCII | re.IGNORECASE)


_NUMBER = {mark: _pattern(mark) for mark in _OTHER_MARK}
_TO_PYTHON = {".": str.maketrans("", "", ", '"), ",": str.maketrans(",", ".", ". '")}
_SIGNS = str.maketrans({"−": "-", "–": "-", "’": "'", "∞": "inf"})
_NEGATIVE = re.compile(r"\(([\d.,' ]+)\)|([\d.,' ]+)-")
_CURRENCY = re.compile(r"([+-]?)([$€£¥₹]) *(.+)")
_DEBT = re.compile(r"^\(([$€£¥₹]) *(.+)\)$")
_UNIT = re.compile(r"(.*\d)( ?[%$€£¥₹°][CF]?| [^\W\d][\w/]{0,7}|[a-zμ]{2})")


def parse(cell: str, mark: str) -> tuple[str, str] | None:
    """Splits a cell into a number's text, as Python writes it, and its unit. None if no number.

    Examples:
        >>> parse("1.234,5 kg", ",")
        ('1234.5', 'kg')
    """
    unit = ""
    if not _NUMBER[mark].fullmatch(cell):
        cell = _DEBT.sub(r"\1(\2)", unicodedata.normalize("NFKC", cell).translate(_SIGNS))
        if match := _CURRENCY.fullmatch(cell):  # accounts write nothing as "$ -"
            cell, unit = match[1] + ("0" if match[3] == "-" else match[3]), match[2]
        elif match := _UNIT.fullmatch(cell):
            cell, unit = match[1], match[2].strip()
        if match := _NEGATIVE.fullmatch(cell):
            cell = "-" + (match[1] or match[2])
        if not _NUMBER[mark].fullmatch(cell):
            return None
    return cell.translate(_TO_PYTHON[mark]), unit


def is_number(cell: str) -> bool:
    """Tells whether a cell is a number with either decimal mark."""
    return bool(parse(cell, ".") or parse(cell, ","))


def is_blank(cell: str) -> bool:
    """Tells whether a cell would be a missing value in a column of numbers."""
    return cell in MISSING or cell.lower() in PLACEHOLDERS


def as_written(value: object, mark: str = ".") -> str:
    """Returns the text that a CSV file with this decimal mark would hold for a typed value."""
    if isinstance(value, float | np.floating):
        return str(value).removesuffix(".0").replace(".", mark)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(value).replace(".", mark) if isinstance(value, Decimal) else clean(str(value))


def decimal_mark(columns: Mapping[str, Iterable[Any]], reading: Reading) -> str | None:
    """Finds a table's decimal mark from the text cells that can be read in only one way.

    Columns that are mostly words are ignored. The result is None if no number holds a mark.
    """
    certain: dict[str, str] = {}
    doubtful: dict[str, str] = {}
    for name, written in columns.items():
        texts = (clean(cell) for cell in dict.fromkeys(written) if isinstance(cell, str))
        cells = [(cell, parse(cell, "."), parse(cell, ",")) for cell in texts if not is_blank(cell)]
        if sum(bool(point or comma) for _, point, comma in cells) < len(cells) / 2:
            continue
        for cell, point, comma in cells:
            found = doubtful if point and comma else certain
            mark = "," if not point or (comma and "," in cell) else "."
            if point != comma and mark not in found:
                found[mark] = f"{show(cell)} in column {show(name)}"
    remedy = "pass --decimal . or --decimal , to name the decimal mark"
    if len(certain) == 2:
        raise DataError(f"{certain['.']} and {certain[',']} use different decimal marks; {remedy}")
    if certain or not doubtful:
        return next(iter(certain), None)
    if usual := reading.usual_decimal:
        reading.notes.append(f"took the decimal mark to be {usual!r}, as in training")
        return usual
    # Semicolons are the custom where 1.234 is a thousand and more.
    if "," in doubtful or reading.separator == ";":
        example = doubtful.get(",") or doubtful["."]
        raise DataError(f"{example} may hold a decimal mark or a thousands separator; {remedy}")
    reading.notes.append(f"took {doubtful['.']} to have a decimal point")
    return "."


def type_columns(columns: Columns, reading: Reading) -> Columns:
    """Converts each column to int64, float64 or text, by one set of rules for all file formats.

    An array of objects is read through its text. A number among them keeps its value.
    """
    written = {
        name: pd.factorize(values)
        for name, values in columns.items()
        if name in reading.verbatim
        or values.dtype.kind not in "iuf"
        or (values.dtype == np.uint64 and values.max() >= 2**63)
    }
    free = {name: levels for name, (_, levels) in written.items() if name not in reading.verbatim}
    reading.decimal = reading.decimal or decimal_mark(free, reading)
    if reading.decimal == ",":
        reading.notes.append("decimal commas")
    typed = {}
    for name, values in columns.items():
        if name in written:
            cells = _Cells(name, written[name], reading)
            values = cells.as_text() if name in reading.verbatim else cells.interpret()
        if values.dtype.kind == "f":
            values = values.astype(np.float64, copy=False)
            if (infinite := np.isinf(values)).any():
                raise DataError(
                    f"{reading.locate(int(infinite.argmax()), name)}: the value is infinite or too "
                    "large for float64; correct it or leave the cell empty"
                )
        is_whole = values.dtype.kind in "iu" or (
            values.dtype.kind == "f"
            and np.abs(values).max() < 2**63
            and (values == np.trunc(values)).all()
        )
        typed[name] = values.astype(np.int64, copy=False) if is_whole else values
    return typed


class _Cells:
    """A column of text, as its distinct cells and each row's index among them (-1 if missing)."""

    def __init__(self, name: str, factorized: tuple[Any, Any], reading: Reading) -> None:
        codes, values = factorized
        self.name, self.reading, self.mark = name, reading, reading.decimal or "."
        missing = NO_LABEL if name in reading.label_names else MISSING
        index: dict[str, int] = {}
        cells = (as_written(value, self.mark) for value in values)
        merged = [-1 if cell in missing else index.setdefault(cell, len(index)) for cell in cells]
        self.levels, self.codes = list(index), np.array([*merged, -1])[codes]

    def as_text(self) -> np.ndarray:
        return np.array([*self.levels, None], dtype=object)[self.codes]

    def interpret(self) -> np.ndarray:
        """Returns the column as numbers, or as text if it holds categories."""
        name, levels, note = show(self.name), self.levels, self.reading.notes.append
        counts = np.bincount(self.codes + 1, minlength=len(levels) + 1)[1:]
        parsed = {i: number for i, cell in enumerate(levels) if (number := parse(cell, self.mark))}
        has_units = parsed and all(unit for _, unit in parsed.values())
        unit = parsed[max(parsed, key=counts.__getitem__)][1] if has_units else ""
        numbers = {i: number for i, (number, found) in parsed.items() if found == unit}
        others = [i for i in range(len(levels)) if i not in numbers]
        words = [i for i in others if not is_blank(levels[i])]

        # A few recurring integers beside recurring words, as in 2, 4, "more", are categories.
        named = words + [i for i in others if levels[i].lower() == "none"]
        are_codes = (
            bool(named)
            and counts[named].min() > 1
            and len(numbers) <= min(_MOST_CODES, counts.sum() / 2)
            and all(number.lstrip("+-").isdigit() for number in numbers.values())
        )
        if not levels or (numbers and not words and not are_codes):
            if others:
                note(f"read {show(levels[others[0]])} in column {name} as missing")
            return self._as_numbers(numbers, unit)
        if numbers and not are_codes:
            self._refuse_strays(words, counts[words].sum() / counts.sum())
        if parsed or all(parse(level, _OTHER_MARK[self.mark]) for level in levels):
            note(f"read column {name} as text, although some of it looks like numbers")
        seen: dict[str, str] = {}
        for level in levels:
            key = unicodedata.normalize("NFKC", level).casefold().rstrip(".")
            if len(key) > 1 and seen.setdefault(key, level) != level:
                note(f"kept {show(seen[key])} and {show(level)} in column {name} apart")
                break
        return self.as_text()

    def _refuse_strays(self, words: list[int], share: float) -> None:
        """Raises if a mostly numeric column's words, a `share` of its cells, look like typos."""
        marked = (i for i in words if not parse(self.levels[i], self.mark))
        if (word := next((i for i in marked if is_number(self.levels[i])), None)) is not None:
            cause = f" with the decimal mark {self.mark!r}; correct it, pass --decimal"
        elif share <= 0.1 or (share < 0.5 and len(words) <= 3):
            word = words[0]
            cause = (
                ", unlike most of the column; correct it, write NA for a missing value, delete the "
                "row if it is a total, keep the column as categories with --text"
            )
        else:
            return
        where = self.reading.locate(int((self.codes == word).argmax()), self.name)
        cell = show(self.levels[word])
        raise DataError(f"{where}: {cell} is not a number{cause}, or leave it out with --drop")

    def _as_numbers(self, numbers: dict[int, str], unit: str) -> np.ndarray:
        """Builds the numeric column from `numbers`, the parsed distinct cells. Others are NaN."""
        name, note = show(self.name), self.reading.notes.append
        table = np.full(len(self.levels) + 1, np.nan)
        table[list(numbers)] = [float(number) for number in numbers.values()]
        table /= 100 if unit == "%" else 1
        if unit:
            self.reading.units[self.name] = PERCENT if unit == "%" else unit
        for level, number in numbers.items():
            if self.levels[level].replace(self.mark, ".") != number:
                read = f"{table[level]:g}" if unit == "%" else number
                read += ", without its unit" if unit not in ("", "%") else ""
                note(f"read {show(self.levels[level])} in column {name} as {read}")
                break
        values = table[self.codes]
        if unit == "%" or not EXACT_INTEGERS <= np.fmax.reduce(np.abs(table)) < np.inf:
            return values
        digits = [number.removesuffix(".0") for number in numbers.values()]
        if not all(number.lstrip("+-").isdigit() and len(number) < 400 for number in digits):
            return values
        if not np.isnan(values).any() and max(abs(int(number)) for number in digits) < 2**63:
            return np.array([*map(int, digits)], dtype=np.int64)[self.codes]
        note(f"read column {name} as text, since float64 would round its integers")
        return np.where(np.isnan(values), np.array(None), self.as_text())
