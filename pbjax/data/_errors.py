"""The one exception that reading raises, the size limits, and the wording that messages share."""

import importlib
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType

MAX_BYTES = 2 * 1024**3
MAX_ROWS = 10_000_000
MAX_COLUMNS = 50_000
MAX_CELLS = 100_000_000


class DataError(ValueError):
    """Raised if a table is unreadable or lacks a requested column. The message names the cause."""


def check_limit(count: int, limit: int, noun: str) -> None:
    """Raises `DataError` if `count`, a table's number of `noun`, exceeds `limit`."""
    if count > limit:
        raise DataError(f"the table exceeds the limit of {limit:,} {noun}")


def check_bytes(size: int) -> None:
    """Refuses content that is too large once decompressed."""
    check_limit(size, MAX_BYTES, "bytes, uncompressed")


def check_shape(rows: int, columns: int) -> None:
    """Refuses a table with too many rows, columns or cells."""
    check_limit(rows, MAX_ROWS, "rows")
    check_limit(columns, MAX_COLUMNS, "columns")
    check_limit(rows * columns, MAX_CELLS, "cells")


def show(value: str) -> str:
    """Quotes a value for a message, cut to a readable length."""
    return repr(value if len(value) <= 40 else value[:39] + "…")


def listing(values: Sequence[str], most: int = 12) -> str:
    """Quotes several values for a message. A long list keeps its start and its last entry."""
    if len(values) <= most:
        return ", ".join(map(show, values))
    return f"{listing(values[: most - 1], most)}, …, {show(values[-1])}"


def counted(count: int, noun: str) -> str:
    """Formats a count with its noun in the singular or plural, as in "1 row" or "2 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def optional(module: str, package: str, kind: str) -> ModuleType:
    """Imports an optional module for reading a format, or raises with how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        remedy = f"pip install {package}, or pbjax with the extra 'tables'"
        raise DataError(f"reading {kind} needs {package}: {remedy}") from None


@contextmanager
def reporting_damage(kind: str) -> Iterator[None]:
    """Silences another library's reader, and reports any failure of it as a damaged file."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (DataError, MemoryError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in Rust is no Exception
        detail = " ".join(str(error).split())[:120] or type(error).__name__
        raise DataError(f"the {kind} file is damaged or incomplete ({detail})") from error
