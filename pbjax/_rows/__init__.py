"""The data container `Rows`, with the input checks, groups, duplicate detection and splits."""

from pbjax._rows.columns import column, column_names, in_order, numeric
from pbjax._rows.repeats import GROUPS_ASSUMPTION, ROWS_ASSUMPTION, Counted
from pbjax._rows.rows import Rows, of_outputs, unpacked

__all__ = [
    "GROUPS_ASSUMPTION",
    "ROWS_ASSUMPTION",
    "Counted",
    "Rows",
    "column",
    "column_names",
    "in_order",
    "numeric",
    "of_outputs",
    "unpacked",
]
