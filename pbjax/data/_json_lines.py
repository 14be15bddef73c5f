"""JSON Lines: an object on each line, as the evaluations of language models are written."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from pbjax.data._columns import type_columns
from pbjax.data._encoding import Line, Lines
from pbjax.data._errors import DataError
from pbjax.data._limits import check_shape
from pbjax.data._names import unique_names
from pbjax.data._options import Options
from pbjax.data._table import Table, Typed, make_table

_CONSTANTS = {"NaN": None, "Infinity": "inf", "-Infinity": "-inf"}
_REMARKS = ("#", "//", "```")
# What lm-evaluation-harness logs about a question, beside a key for each metric.
_ABOUT_A_SAMPLE = re.compile(
    r"(doc|target|arguments)(\..*)?|doc_id|(filtered_)?resps|filter|metrics|(doc|prompt|target)_hash",
    re.DOTALL,
)


def is_json_lines(head: list[Line]) -> bool:
    """Recognises an object on the first line that is no comment, nor a fence of Markdown."""
    first = next((line for _, line in head if not line.startswith(_REMARKS)), "")
    return bool(re.match(r'\s*\{\s*["}]', first))


def about_samples(names: Collection[str]) -> list[str]:
    """In a samples file of lm-evaluation-harness, the columns that are no metrics. Else none."""
    is_samples = "doc_id" in names and ("resps" in names or "filtered_resps" in names)
    return [*filter(_ABOUT_A_SAMPLE.fullmatch, names)] if is_samples else []


def read_json_lines(lines: Lines, options: Options, notes: list[str]) -> Table:
    """Reads a column for each key. A key within an object is named like `scores.small`."""
    notes.append("JSON Lines")
    rows: dict[int, dict[str, Any]] = {}
    keys: dict[str, Any] = {}
    for number, line in lines:
        if line.strip() and not line.startswith(_REMARKS):
            rows[number] = _row(number, line)
            keys |= rows[number]
            check_shape(len(rows), len(keys))
    if not keys:
        raise DataError("the table has no columns")
    values = (np.array([row.get(key) for row in rows.values()], object) for key in keys)
    columns, numbers = dict(zip(unique_names([*keys], notes), values, strict=True)), [*rows]
    settled = replace(options, decimal=".", text=[*options.text, *about_samples(columns)])
    columns, writing = type_columns(columns, settled, notes, lambda k: f"line {numbers[k]}")
    order = [*keys]
    is_ordered = all([*row] == order for row in rows.values())
    return make_table(Typed(columns, replace(writing, is_ordered=is_ordered)), True, notes)


def _row(number: int, line: str) -> dict[str, Any]:
    """Numbers stay as written, since only a column's role tells whether 3.10 is 3.1."""
    try:
        found = json.loads(line, parse_float=str, parse_int=str, parse_constant=_CONSTANTS.get)
        if isinstance(found, dict):
            return dict(_cells(found, ""))
    except (ValueError, RecursionError):
        pass
    raise DataError(
        f"line {number} is not one whole JSON object; save the table as JSON Lines or CSV"
    )


def _cells(entries: dict[str, Any], prefix: str) -> Iterator[tuple[str, str | None]]:
    for key, value in entries.items():
        if isinstance(value, dict):
            yield from _cells(value, f"{prefix}{key}.")
        else:
            is_plain = value is None or isinstance(value, str)
            yield prefix + key, value if is_plain else json.dumps(value, ensure_ascii=False)
