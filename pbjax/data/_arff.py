"""Weka's ARFF, dense and sparse. SciPy's reader takes neither sparse rows nor string attributes."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from pbjax.data._body import Body
from pbjax.data._columns import type_columns
from pbjax.data._encoding import Lines
from pbjax.data._errors import DataError, counted, listing, show
from pbjax.data._limits import check_shape
from pbjax.data._names import unique_names
from pbjax.data._numbers import parse
from pbjax.data._options import Options
from pbjax.data._records import CELL, Record
from pbjax.data._table import Table, Typed, make_table
from pbjax.data._text import MISSING, NO_LABEL, clean, is_blank

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(\S.*)", re.IGNORECASE)
_CELL = re.compile(rf",((?:\s*+(?:\d++\s++)?(?:{_QUOTED}))?[^,]*)")
_COMMENT = re.compile(rf"({_QUOTED})|(?<!\S)%.*")
_TOKEN = re.compile(rf"{_QUOTED}|%.*|[^\s,%]+")
_IN_DOUBT = re.compile(r",\s*,|\d \d{3},|,\d+ \d{3}\b")  # an empty cell, or 1 000 between commas
_ESCAPES = {"n": "\n", "t": "\t", "r": "\n"}


@dataclass
class _Attribute:
    """A declared column. Text is parsed as codes, so that a declared value such as NA survives."""

    name: str
    kind: str  # "numeric", "nominal" or "string"
    default: str  # the value of a cell that a sparse row leaves out
    codes: dict[str, int] = field(default_factory=dict)

    def encode(self, number: int, cell: str) -> str:
        """Returns a numeric cell as it is, and the code of any other (-1 if missing)."""
        if self.kind == "numeric":
            return cell or "?"
        if not cell or (cell in MISSING and cell not in self.codes):
            return "-1"
        if self.kind == "nominal" and cell not in self.codes:
            raise DataError(
                f"line {number}, column {show(self.name)}: {show(cell)} is not among the declared "
                f"values ({listing(list(self.codes))})"
            )
        return str(self.codes.setdefault(cell, len(self.codes)))

    def decode(self, codes: np.ndarray) -> np.ndarray:
        return np.array([*self.codes, None], dtype=object)[codes]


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
    named = dict(zip(names, attributes, strict=True))
    forced = options.text_columns(names)
    checked = forced - replace(options, last_is_label=False).text_columns(names)
    for name in options.label_columns(names):
        if named[name].kind == "string":
            named[name].codes = {word: k for k, word in enumerate(MISSING - NO_LABEL)}
    for name in forced:
        if name not in checked or named[name].kind == "numeric":  # labels must still be declared
            named[name].kind = "string"
    body = Body(lambda: _records(lines, start, attributes), start, len(names), "line")
    columns = dict(zip(names, body.parse(set(), "."), strict=True))
    settled = replace(options, decimal=".", text=(), labels=(), last_is_label=False)
    columns, writing = type_columns(columns, settled, notes, body.locate)
    for name, attribute in named.items():
        if attribute.kind != "numeric":
            columns[name] = attribute.decode(columns[name])
        elif columns[name].dtype == object:
            for row, cell in enumerate(columns[name]):
                if cell and not is_blank(cell) and not parse(cell, "."):
                    raise DataError(
                        f"{body.locate(row)}, column {show(name)}: {show(cell)} is not a number, "
                        "but the attribute is declared numeric"
                    )
    return make_table(Typed(columns, replace(writing, verbatim=frozenset(forced))), True, notes)


def _read_header(lines: Lines) -> tuple[list[_Attribute], int]:
    """Returns the attributes and the line after @data."""
    attributes: list[_Attribute] = []
    for number, written in lines:
        line = _uncomment(written)
        if line.lower().startswith("@data") and attributes:
            return attributes, number + 1
        if match := _ATTRIBUTE.fullmatch(line):
            attributes.append(_attribute(number, _unquote(match[1]), match[2]))
        elif line and not line.lower().startswith(("@relation", "@inputs", "@output")):
            raise DataError(f"line {number}: expected an ARFF @attribute, found {show(line)}")
    raise DataError("the ARFF file has no @data section")


def _attribute(number: int, name: str, kind: str) -> _Attribute:
    if kind.startswith("{"):
        listed = kind[1:].rsplit("}", 1)[0]
        entries = _split(listed) if "," in listed or "\t" in listed else _TOKEN.findall(listed)
        if len(entries) != 1 and len(_split(listed)) == 1:  # it may be one value with spaces in it
            entries = [*entries, listed]
        values = list(dict.fromkeys(map(_unquote, entries)))
        return _Attribute(name, "nominal", values[0], {value: i for i, value in enumerate(values)})
    if kind.lower().startswith(("numeric", "real", "integer")):
        return _Attribute(name, "numeric", "0")
    if kind.lower().startswith(("string", "date")):
        return _Attribute(name, "string", "?")
    raise DataError(f"line {number}: the ARFF type {show(kind)} is not supported")


def _records(lines: Lines, start: int, attributes: list[_Attribute]) -> Iterator[Record]:
    for number, written in lines:
        line = _uncomment(written)
        if number < start or not line:
            continue
        if line.startswith("{"):
            cells = _expand(number, line, attributes)
        else:
            cells = [*map(_value, _split(line))]
            if not _fits(cells, attributes) and not _IN_DOUBT.search(line):
                cells = spaced if _fits(spaced := _weka_values(line), attributes) else cells
        if len(cells) != len(attributes):
            raise DataError(
                f"line {number} has {counted(len(cells), 'value')} where the header declares "
                f"{counted(len(attributes), 'attribute')}"
            )
        yield number, CELL.join(a.encode(number, c) for a, c in zip(attributes, cells, strict=True))


def _fits(cells: list[str], attributes: list[_Attribute]) -> bool:
    """Whether there is a value for each attribute, and no comment hangs on the last."""
    if len(cells) != len(attributes):
        return False
    return (
        "%" not in cells[-1] or cells[-1] in attributes[-1].codes or attributes[-1].kind == "string"
    )


def _weka_values(line: str) -> list[str]:
    """As Weka splits a row: spaces separate values too, and any unquoted % starts a comment."""
    return [_value(token) for token in _TOKEN.findall(line) if not token.startswith("%")]


def _value(cell: str) -> str:
    """A cell's text, which is empty for a bare ?. In quotes that is a value, if it is declared."""
    return "" if cell.strip() == "?" else _unquote(cell)


def _expand(number: int, line: str, attributes: list[_Attribute]) -> list[str]:
    """Fills in a sparse row such as {0 1.5, 3 yes}."""
    if not line.endswith("}"):
        raise DataError(f"line {number}: the sparse row does not end with '}}'")
    given: dict[int, str] = {}
    for entry in filter(str.strip, _split(line[1:-1])):
        match = re.fullmatch(r"(\d{1,9})\s+([^{}]+|['\"].+)", entry.strip())
        if not match or int(match[1]) >= len(attributes):
            raise DataError(f"line {number}: {show(entry)} is not an attribute's index and a value")
        if (index := int(match[1])) in given:
            raise DataError(f"line {number}: the index {index} appears twice")
        given[index] = _value(match[2])
    return [given.get(index, attribute.default) for index, attribute in enumerate(attributes)]


def _uncomment(line: str) -> str:
    """Removes a comment, which starts at an unquoted % that does not continue a word."""
    if "%" in line:
        line = _COMMENT.sub(lambda match: match[1] or "", line)
    return line.strip()


def _split(line: str) -> list[str]:
    if "'" in line or '"' in line:
        return _CELL.findall("," + line)
    return line.split("," if "," in line else "\t")


def _unquote(cell: str) -> str:
    cell = clean(cell)
    if len(cell) > 1 and cell[0] == cell[-1] and cell[0] in "'\"":
        return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), cell[1:-1])
    return cell
