"""Readers for JSON Lines, Weka's ARFF and LIBSVM's sparse format."""

import json
import math
import re
import sys
from array import array
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np

from pbjax.data._cells import MISSING, NO_LABEL, is_blank, type_columns
from pbjax.data._delimited import Line, Lines
from pbjax.data._errors import DataError, check_shape, counted, listing, show
from pbjax.data._table import LABEL, Columns, Reading, clean

_REMARKS = ("#", "//", "```")
_JSON = json.JSONDecoder(
    parse_float=Decimal,  # only a column's role tells whether 3.10 is 3.1
    parse_constant={"Infinity": math.inf, "-Infinity": -math.inf}.get,
)
# What lm-evaluation-harness logs about a question, beside a key for each metric.
_ABOUT_A_SAMPLE = re.compile(
    r"(doc|target|arguments)(\..*)?|doc_id|(filtered_)?resps|filter|metrics|(doc|prompt|target)_hash",
    re.DOTALL,
)
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_ATTRIBUTE = re.compile(
    rf"(?i)@attribute\s+({_QUOTED}|[^\s{{]++)\s*(?:\{{(.*)\}}|(numeric|real|integer)|string|date).*"
)
_COMMENT = re.compile(rf"({_QUOTED})|(?<!\S)%.*")
_BETWEEN_COMMAS = re.compile(rf",((?:\s*+(?:\d++\s++)?(?:{_QUOTED}))?[^,]*)")
_BETWEEN_SPACES = re.compile(rf"{_QUOTED}|\S+")
_LIBSVM_ROW = re.compile(r"(?:[^\s:;]+\s+)?(?:qid:\d+\s+)?\d+:[^\s:,;]+(?:\s+\d+:[^\s:,;]+)*")
_TIME = re.compile(r"[0-2]?\d:[0-5]\d")


def reader_of(
    lines: Iterator[Line], head: list[Line], reading: Reading
) -> Callable[[Lines, Reading], Columns] | None:
    """Returns the reader for JSON Lines, ARFF or LIBSVM if the first lines fit one, else None."""
    if re.match(r'\s*\{\s*["}]', next((x for _, x in head if not x.startswith(_REMARKS)), "")):
        return _read_json_lines
    first = next((line for _, line in lines if line.lstrip()[:1] not in ("", "%")), "")
    if first.lstrip().lower().startswith(("@relation", "@attribute")):
        return _read_arff
    rows = [line.partition("#")[0].strip() for _, line in head]
    pairs = [row for row in rows if _LIBSVM_ROW.fullmatch(row)]
    others = [row for row in rows if row not in pairs and not re.fullmatch(r"[-+.\d]*", row)]
    # 10:30 is a time of day below a row of names, or where no row has a label.
    are_times = all(_TIME.fullmatch(cell) for row in pairs for cell in row.split() if ":" in cell)
    are_times &= rows[0] in others or all(":" in row.split()[0] for row in pairs)
    is_libsvm = len(pairs) > len(others) and not are_times and reading.separator is None
    return _read_libsvm if is_libsvm else None


def about_samples(names: Collection[str]) -> list[str]:
    """Returns the non-metric columns of an lm-evaluation-harness log, or [] for other tables."""
    is_samples = "doc_id" in names and ("resps" in names or "filtered_resps" in names)
    return [*filter(_ABOUT_A_SAMPLE.fullmatch, names)] if is_samples else []


def _read_json_lines(lines: Lines, reading: Reading) -> Columns:
    """Reads a column for each key. A key within an object is named like `scores.small`."""

    def records() -> Iterator[Line]:
        return (line for line in lines() if line[1].strip() and not line[1].startswith(_REMARKS))

    reading.notes.append("JSON Lines")
    reading.lines = array("q", (number for number, _ in records()))
    check_shape(rows := len(reading.lines), 1)
    found: dict[tuple[str, ...], np.ndarray] = {}
    orders = set()
    for row, (number, line) in enumerate(records()):
        try:
            cells = dict(_json_cells(_JSON.decode(line), ()))
            if "\\ud" in line.lower():
                json.dumps([*cells.items()], ensure_ascii=False, default=str).encode()
        except UnicodeEncodeError:
            raise DataError(f"line {number} holds a lone surrogate, which is no text") from None
        except (ValueError, ArithmeticError, AttributeError, RecursionError):
            remedy = "save the table as JSON Lines or CSV"
            raise DataError(f"line {number} is not one whole JSON object; {remedy}") from None
        orders.add(hash(tuple(cells)))
        for key, value in cells.items():
            if key not in found:
                check_shape(rows, len(found) + 1)
                found[key] = np.full(rows, None)
            found[key][row] = value
    if not found:
        raise DataError("the table has no columns")
    reading.is_ordered = len(orders) == 1
    columns = dict(zip(reading.name_columns([*map(".".join, found)]), found.values(), strict=True))
    reading.verbatim.update(about_samples(columns))
    for name, values in columns.items():
        # In quotes, a leading zero marks a code: "02134" is not "2134".
        is_code = any(isinstance(v, str) and re.fullmatch(r"0\d+", v) for v in set(values))
        if is_code or name in reading.verbatim:
            reading.verbatim.add(name)
            values[:] = [value if value is None else str(value) for value in values]
    return type_columns(columns, reading)


def _json_cells(entries: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yields each value of a JSON object with its path of keys. Lists and booleans become text."""
    for key, value in entries.items():
        if isinstance(value, dict):
            yield from _json_cells(value, (*path, key))
        elif isinstance(value, list | bool):
            yield (*path, key), json.dumps(value, ensure_ascii=False, default=float)
        else:
            yield (*path, key), value


def _read_arff(lines: Lines, reading: Reading) -> Columns:
    """Reads dense or sparse ARFF. SciPy's reader takes neither sparse rows nor strings."""
    reading.notes.append("ARFF")
    bare = ((n, _COMMENT.sub(r"\1", line) if "%" in line else line) for n, line in lines())
    content = ((number, line.strip()) for number, line in bare if line.strip())
    declarations: list[re.Match[str]] = []
    for number, line in content:
        if line.lower().startswith("@data") and declarations:
            break
        if match := _ATTRIBUTE.fullmatch(line):
            declarations.append(match)
        elif not line.lower().startswith(("@relation", "@inputs", "@output")):
            raise DataError(f"line {number}: {show(line)} is no ARFF attribute of a supported type")
    names = reading.name_columns([_unquote(match[1]) for match in declarations])
    attributes = [_Attribute(*pair, reading) for pair in zip(names, declarations, strict=True)]
    defaults = [attribute.default for attribute in attributes]
    numbers = reading.lines = array("q")
    for number, line in content:
        cells = _sparse_row(number, line, defaults) if line[0] == "{" else _arff_cells(line)
        if len(cells) < len(names) or any(cells[len(names) :]):
            raise DataError(
                f"line {number} has {counted(len(cells), 'value')} where the header declares "
                f"{counted(len(names), 'attribute')}; put one comma between values"
            )
        numbers.append(number)
        check_shape(len(numbers), len(names))
        for attribute, cell in zip(attributes, cells, strict=False):
            attribute.values.append(attribute.read(number, cell))
    if not numbers:
        raise DataError("the table has column names but no data rows")
    columns = {x.name: np.array(x.values, float if x.is_numeric else object) for x in attributes}
    return columns | type_columns({k: v for k, v in columns.items() if v.dtype != object}, reading)


class _Attribute:
    """A column that an ARFF file declares, and the values that have been read for it."""

    def __init__(self, name: str, declaration: re.Match[str], reading: Reading) -> None:
        listed, is_label = _arff_cells(declaration[2] or ""), name in reading.label_names
        self.name, self.is_numeric = name, bool(declaration[3]) and name not in reading.verbatim
        self.default = "0" if declaration[3] else [*listed, "?"][0]  # in a sparse row
        declared = {*map(_unquote, listed)}
        self.allowed = declared if is_label or name not in reading.verbatim else set()
        self.missing = (NO_LABEL if is_label and not declared else MISSING) - declared
        self.values: Any = array("d") if self.is_numeric else []

    def read(self, number: int, cell: str) -> float | str | None:
        """Returns a cell's value. A declared value such as NA is kept, and a bare ? never is."""
        value = _unquote(cell)
        if self.is_numeric:
            with suppress(ValueError):
                return math.nan if is_blank(value) else float(value)
        elif cell.strip() == "?" or value in self.missing:
            return None
        elif not self.allowed or value in self.allowed:
            return sys.intern(value)
        declared = f"among the declared values ({listing(sorted(self.allowed))})"
        wanted = "a number" if self.is_numeric else declared
        raise DataError(f"line {number}, column {show(self.name)}: {show(value)} is not {wanted}")


def _arff_cells(line: str) -> list[str]:
    """Splits values at commas or, if there are none outside quotes, at tabs or else at spaces."""
    cells = _BETWEEN_COMMAS.findall("," + line)
    if len(cells) > 1:
        return cells
    return line.split("\t") if "\t" in line else _BETWEEN_SPACES.findall(line)


def _sparse_row(number: int, line: str, defaults: list[str]) -> list[str]:
    """Expands a sparse ARFF row such as {0 1.5, 3 yes} to all its cells, using `defaults`."""
    given: dict[int, str] = {}
    for entry in filter(str.strip, _BETWEEN_COMMAS.findall("," + line[1:].removesuffix("}"))):
        match = re.fullmatch(r"(\d{1,9})\s+([^{}]+|['\"].+)", entry.strip())
        if not match or int(match[1]) >= len(defaults) or int(match[1]) in given:
            raise DataError(f"line {number}: {show(entry)} is not a new index and its value")
        given[int(match[1])] = match[2]
    if not line.endswith("}"):
        raise DataError(f"line {number}: the sparse row does not end with '}}'")
    return [given.get(index, default) for index, default in enumerate(defaults)]


def _unquote(cell: str) -> str:
    cell = clean(cell)
    if len(cell) > 1 and cell[0] == cell[-1] and cell[0] in "'\"":
        escapes = {"n": "\n", "t": "\t", "r": "\n"}
        return re.sub(r"\\(.)", lambda match: escapes.get(match[1], match[1]), cell[1:-1])
    return cell


def _read_libsvm(lines: Lines, reading: Reading) -> Columns:
    """Reads LIBSVM into dense columns, named by their indices, with the label last.

    scikit-learn's reader names no line in its errors, and does not keep labels as written.
    """
    reading.notes.append("LIBSVM")
    labels: list[str | None] = []
    numbers, rows, indices, values = array("q"), array("i"), array("i"), array("d")
    highest = 0
    for number, line in lines():
        if not (tokens := line.partition("#")[0].split()):
            continue
        labels.append(label := None if ":" in tokens[0] else tokens.pop(0))
        if label and "," in label:
            raise DataError(f"line {number} has several labels ({show(label)}); give each row one")
        if tokens and tokens[0].startswith("qid:"):
            del tokens[0]
            reading.notes.append("left out qid")
        row = _libsvm_pairs(number, tokens)
        check_shape(len(labels), (highest := max([highest, *row])) + 1)
        rows.extend([len(numbers)] * len(row))
        numbers.append(number)
        indices.extend(row)
        values.extend(row.values())

    # A saved model knows where its indices start, and those that this file does not reach.
    features = [name for name in reading.expected if name != LABEL]
    known = [int(name) for name in features if name.isdecimal() and len(name) < 10]
    first = 0 if 0 in indices or 0 in known else 1
    if features and len(known) == len(features) and first not in (1, *known):
        raise DataError("the file has a feature with index 0, but the model's features start at 1")
    span = range(first, max(highest, first + len(features) - 1, *known) + 1)
    check_shape(len(labels), len(span) + 1)
    dense = np.zeros((len(span), len(labels)))
    dense[np.asarray(indices) - first, rows] = values
    if first == 0:
        reading.notes.append("indices from 0")
        is_full = 2 <= len(labels) <= highest and len(values) == dense.size
        if is_full and (dense[0] == np.arange(len(labels)) + 1).all():
            raise DataError(
                "this is LIBSVM's precomputed kernel, whose index 0 numbers the rows; give the "
                'features themselves, or in Python the matrix to svm_grid(kernel="precomputed")'
            )
    columns = dict(zip(map(str, span), dense, strict=True))
    if any(labels):
        columns[LABEL] = np.array(labels, dtype=object)
    reading.lines, reading.has_header = numbers, False
    reading.name_columns([*columns])
    return type_columns(columns, reading)


def _libsvm_pairs(number: int, tokens: list[str]) -> dict[int, float]:
    row: dict[int, float] = {}
    for token in tokens:
        key, _, written = token.partition(":")
        try:
            index, value = int(key), math.nan if written in ("?", "NA") else float(written)
        except ValueError:
            index = -1
        if index < 0 or index in row or "_" in token:
            raise DataError(
                f"line {number}: {show(token)} is not a LIBSVM pair of a new index and its value; "
                "correct it, or pass --separator if the file is not LIBSVM"
            )
        row[index] = value
    return row
