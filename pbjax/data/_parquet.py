"""Parquet, through pyarrow."""

from dataclasses import replace
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pbjax.data._columns import EXACT_INTEGERS, type_columns
from pbjax.data._errors import DataError, reading, show
from pbjax.data._limits import check_bytes, check_shape
from pbjax.data._names import unique_names
from pbjax.data._options import Options
from pbjax.data._table import Table, Typed, make_table


def read_parquet(file: IO[bytes], options: Options, notes: list[str]) -> Table:
    """Reads Parquet. A named pandas index comes first, as in CSV; an unnamed one is left out."""
    notes.append("Parquet")
    with reading("Parquet"):
        parquet = pq.ParquetFile(file, pre_buffer=False)
        schema, metadata = parquet.schema_arrow, parquet.metadata
        check_shape(metadata.num_rows, len(schema))
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        check_bytes(sum(group.total_byte_size for group in groups))
        for field in schema:
            if pa.types.is_nested(field.type):
                raise DataError(f"column {show(field.name)} holds lists or records, not values")
        # Text stays a dictionary, or one long value repeated in every row would fill the memory.
        text = [field.name for field in schema if "string" in str(field.type)]
        table = pq.ParquetFile(
            file, pre_buffer=False, read_dictionary=text, page_checksum_verification=True
        ).read(use_threads=False)
        table.validate(full=True)
        index = (schema.pandas_metadata or {}).get("index_columns", [])
        kept = [i for i, name in enumerate(schema.names) if not name.startswith("__index_level_")]
        kept.sort(key=lambda i: schema.names[i] not in index)
        if not kept or not table.num_rows:
            raise DataError("the table has no data rows")
        ranges = _named_ranges(index, table.num_rows)
        values = [*ranges.values(), *(_to_numpy(table.column(i)) for i in kept)]
        names = unique_names([*ranges, *(schema.names[i] for i in kept)], notes)
        unnamed = table.select([i for i in range(len(schema)) if i not in kept])
        index_repeats = unnamed.to_pandas(ignore_metadata=True).duplicated().any()
    if len(kept) < len(schema):
        notes.append("left out the unnamed row index")
    columns, writing = type_columns(dict(zip(names, values, strict=True)), options, notes)
    return make_table(Typed(columns, replace(writing, index_repeats=index_repeats)), True, notes)


def _named_ranges(index: list[Any], rows: int) -> dict[str, np.ndarray]:
    """Restores a named index of evenly spaced integers, which pandas saves as metadata only."""
    ranges = {
        str(level["name"]): range(level["start"], level["stop"], level["step"])
        for level in index
        if isinstance(level, dict) and level["name"] is not None
    }
    return {name: np.array(values) for name, values in ranges.items() if len(values) == rows}


def _to_numpy(column: Any) -> np.ndarray:
    series = column.to_pandas(ignore_metadata=True)
    if pa.types.is_decimal(column.type) and column.type.scale:
        return np.array(series, float)  # as text, its point could be taken for a separator
    integers_with_gaps = series.dtype.kind == "f" and "int" in str(column.type)
    if integers_with_gaps and series.abs().max() >= EXACT_INTEGERS:
        return np.array(column.to_pylist(), dtype=object)  # floats would round them
    return np.array(series, dtype=None if series.dtype.kind in "iuf" else object)
