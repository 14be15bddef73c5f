"""Read tables as people save them, and load example data."""

from pbjax.data._errors import DataError
from pbjax.data._read import load_example, read_table
from pbjax.data._table import Table

__all__ = ["DataError", "Table", "load_example", "read_table"]
