"""Size limits. Each is checked before the memory that it protects is allocated."""

from pbjax.data._errors import DataError

MAX_BYTES = 2 * 1024**3
MAX_ROWS = 10_000_000
MAX_COLUMNS = 50_000
MAX_CELLS = 100_000_000
MAX_LINES = 2 * MAX_ROWS
MAX_LINE_LENGTH = 4_000_000


def check_bytes(size: int) -> None:
    """Refuses content that is too large once decompressed."""
    if size > MAX_BYTES:
        raise DataError(f"the content exceeds the limit of {MAX_BYTES:,} bytes, uncompressed")


def check_shape(rows: int, columns: int) -> None:
    """Refuses a table with too many rows, columns or cells."""
    if rows > MAX_ROWS:
        raise DataError(f"the table exceeds the limit of {MAX_ROWS:,} rows")
    if columns > MAX_COLUMNS:
        raise DataError(f"{columns:,} columns exceed the limit of {MAX_COLUMNS:,} columns")
    if rows * columns > MAX_CELLS:
        raise DataError(
            f"{rows:,} rows of {columns:,} columns exceed the limit of {MAX_CELLS:,} cells"
        )


def check_line(number: int, length: int) -> None:
    """Refuses a line that is too long or too far down. Empty lines count."""
    if number > MAX_LINES:
        raise DataError(f"the file exceeds the limit of {MAX_LINES:,} lines")
    if length > MAX_LINE_LENGTH:
        raise DataError(f"line {number} exceeds the limit of {MAX_LINE_LENGTH:,} characters")
