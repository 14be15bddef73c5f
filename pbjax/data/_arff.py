"""Weka's ARFF, dense and sparse. SciPy's reader takes neither sparse rows nor string attributes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from pbjax.data._body import Body
from pbjax.data._columns import type_columns
from pbjax.data._encoding import Lines
from pbjax.data._errors import DataError, counted, show
from pbjax.data._limits import check_shape
from pbjax.data._names import unique_names
from pbjax.data._numbers import parse
from pbjax.data._options import Options
from pbjax.data._records import CELL, Record
from pbjax.data._table import Table, make_table
from pbjax.data._text import clean, is_blank

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(\S.*)", re.IGNORECASE)
_CELL = re.compile(rf",((?:\s*+(?:\d++\s++)?(?:{_QUOTED}))?[^,]*)")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\n"}


@dataclass(frozen=True)
class _Attribute:
    name: str
    is_numeric: bool
    default: str  # the value of a cell that a sparse row leaves out


def is_arff(lines: Lines) -> bool:
    """Recognises ARFF from its first line that is neither empty nor a comment."""
    content = (line for _, line in lines if line.lstrip()[:1] not in ("", "%"))
    return next(content, "").lstrip().lower().startswith(("@relation", "@attribute"))


def read_arff(lines: Lines, options: Options, notes: list[str]) -> Table:
    """Reads ARFF. Nominal, string and date attributes are text, even if they look like numbers."""
    notes.append("ARFF")
    attributes, start = _read_header(lines)
    check_shape(0, len(attributes))
    names = unique_names([attribute.name for attribute in attributes], notes)
    declared = {name for name, a in zip(names, attributes, strict=True) if not a.is_numeric}
    text = declared | options.text_columns(names)
    body = Body(lambda: _records(lines, start, attributes), start, len(names), "line")
    parsed = body.parse({index for index, name in enumerate(names) if name in text}, ".")
    columns = dict(zip(names, parsed, strict=True))
    typed = type_columns(columns, replace(options, decimal=".", text=text), notes, body.locate)
    for name in names:
        if name not in text and typed[name].dtype == object:
            for row, cell in enumerate(typed[name]):
                if cell and not is_blank(cell) and not parse(cell, "."):
                    raise DataError(
                        f"{body.locate(row)}, column {show(name)}: {show(cell)} is not a number, "
                        "but the attribute is declared numeric"
                    )
    return make_table(typed, True, notes)


def _read_header(lines: Lines) -> tuple[list[_Attribute], int]:
    """Returns the attributes and the line after @data."""
    attributes: list[_Attribute] = []
    for number, written in lines:
        line = written.strip()
        if line.lower().startswith("@data") and attributes:
            return attributes, number + 1
        if match := _ATTRIBUTE.fullmatch(line):
            attributes.append(_attribute(number, _unquote(match[1]), match[2]))
        elif line and not line.lower().startswith(("%", "@relation", "@inputs", "@output")):
            raise DataError(f"line {number}: expected an ARFF @attribute, found {show(line)}")
    raise DataError("the ARFF file has no @data section")


def _attribute(number: int, name: str, kind: str) -> _Attribute:
    if kind.startswith("{"):
        return _Attribute(name, False, _unquote(_split(kind[1:].rsplit("}", 1)[0])[0]))
    if kind.lower().startswith(("numeric", "real", "integer")):
        return _Attribute(name, True, "0")
    if kind.lower().startswith(("string", "date")):
        return _Attribute(name, False, "?")
    raise DataError(f"line {number}: the ARFF type {show(kind)} is not supported")


def _records(lines: Lines, start: int, attributes: list[_Attribute]) -> Iterator[Record]:
    for number, written in lines:
        line = written.strip()
        if number < start or not line or line.startswith("%"):
            continue
        if line.startswith("{"):
            cells = _expand(number, line, attributes)
        else:
            cells = [_unquote(cell) for cell in _split(line)]
        if len(cells) != len(attributes):
            raise DataError(
                f"line {number} has {counted(len(cells), 'value')} where the header declares "
                f"{counted(len(attributes), 'attribute')}"
            )
        yield number, CELL.join(cells)


def _expand(number: int, line: str, attributes: list[_Attribute]) -> list[str]:
    """Fills in a sparse row such as {0 1.5, 3 yes}."""
    if not line.endswith("}"):
        raise DataError(f"line {number}: the sparse row does not end with '}}'")
    cells = [attribute.default for attribute in attributes]
    for entry in filter(str.strip, _split(line[1:-1])):
        match = re.fullmatch(r"(\d{1,9})\s+([^{}]+|['\"].+)", entry.strip())
        if not match or int(match[1]) >= len(cells):
            raise DataError(f"line {number}: {show(entry)} is not an attribute's index and a value")
        cells[int(match[1])] = _unquote(match[2])
    return cells


def _split(line: str) -> list[str]:
    if "'" in line or '"' in line:
        return _CELL.findall("," + line)
    return line.split("," if "," in line else "\t")


def _unquote(cell: str) -> str:
    cell = clean(cell)
    if len(cell) > 1 and cell[0] == cell[-1] and cell[0] in "'\"":
        return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), cell[1:-1])
    return cell
