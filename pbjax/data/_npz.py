"""NumPy's npz archives. Nothing is ever unpickled."""

import math
import sys
import zipfile
from typing import IO

import numpy as np
from numpy.lib import format as npy

from pbjax.data._columns import type_columns
from pbjax.data._errors import DataError, counted, listing, reading, show
from pbjax.data._limits import check_bytes, check_shape
from pbjax.data._names import LABEL, positions, unique_names
from pbjax.data._options import Options
from pbjax.data._table import Table, make_table

Shapes = dict[str, tuple[int, ...]]

# The names of features and of their labels, in order of preference and in any case.
_PAIRS = (
    ("x", "y"),
    ("x_train", "y_train"),
    ("data", "target"),
    ("features", "labels"),
    ("images", "labels"),
    ("x_test", "y_test"),
    ("arr_0", "arr_1"),
)


def read_npz(file: IO[bytes], options: Options, notes: list[str]) -> Table:
    """Reads features and their labels, features alone, or 1-D arrays as named columns."""
    notes.append("npz")
    with reading("npz"), zipfile.ZipFile(file) as archive:
        shapes = {
            name.removesuffix(".npy"): _shape(archive, name)
            for name in archive.namelist()
            if name.endswith(".npy")
        }
        features, label = _choose(shapes)
        used = [*features, label] if label else features
        _check(shapes, used, label)
        arrays = {name: _load(archive, name) for name in used}
    notes.append(f"arrays {listing(used)}")
    if unused := [name for name in shapes if name not in used]:
        notes.append(f"did not read {listing(unused)}")

    has_header = arrays[features[0]].ndim == 1
    if has_header:
        names, values = features, [arrays[name] for name in features]
    else:
        matrix = arrays[features[0]]
        values = list(matrix.reshape(len(matrix), -1).T)
        names = positions(len(values))
        if matrix.ndim > 2:
            notes.append(f"flattened {' × '.join(map(str, matrix.shape[1:]))} values to a row")
    if label:
        names, values = [*names, LABEL], [*values, arrays[label].ravel()]
    columns = dict(zip(unique_names(names, notes), values, strict=True))
    return make_table(type_columns(columns, options, notes), has_header, notes)


def _shape(archive: zipfile.ZipFile, name: str) -> tuple[int, ...]:
    """Reads an array's shape from its header, without allocating it."""
    with archive.open(name) as stream:
        is_old = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
    check_bytes(math.prod(shape) * dtype.itemsize)
    return shape


def _choose(shapes: Shapes) -> tuple[list[str], str | None]:
    """Returns the arrays that hold features, and the one that holds labels."""
    spelled = {name.lower(): name for name in shapes}
    vectors = [name for name, shape in shapes.items() if len(shape) == 1]
    matrices = [name for name, shape in shapes.items() if len(shape) > 1]
    if {"indptr", "format"} <= set(shapes) or {"row", "col", "format"} <= set(shapes):
        raise DataError("the archive holds a SciPy sparse matrix; save it dense, or as LIBSVM")
    for x, y in _PAIRS:
        if y in spelled and spelled.get(x) in matrices:
            return [spelled[x]], spelled[y]
    if len(matrices) == 1 and len(vectors) <= 1:
        return matrices, next(iter(vectors), None)
    if vectors and not matrices:
        customary = (spelled.get(name) for name in (LABEL, "labels", "target", "y"))
        label = next((name for name in customary if name in vectors and len(vectors) > 1), None)
        return [name for name in vectors if name != label], label
    raise DataError(
        f"cannot tell the features from the labels among the arrays {listing(list(shapes))}; "
        "save them as X and y"
    )


def _check(shapes: Shapes, used: list[str], label: str | None) -> None:
    rows = shapes[used[0]][0]
    for name in used:
        if shapes[name][:1] != (rows,):
            raise DataError(
                f"array {show(name)} has shape {shapes[name]}, but {show(used[0])} has "
                f"{counted(rows, 'row')}"
            )
        if 0 in shapes[name]:
            raise DataError(f"array {show(name)} is empty")
    if label and math.prod(shapes[label]) != rows:
        raise DataError(f"array {show(label)} has shape {shapes[label]}; give one label per row")
    check_shape(rows, sum(math.prod(shapes[name][1:]) for name in used))


def _load(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(f"{name}.npy") as stream:
        try:
            values = npy.read_array(stream, allow_pickle=False)
        except ValueError as error:
            if "allow_pickle" not in str(error):
                raise
            raise DataError(
                f"array {show(name)} holds pickled objects, which are never loaded; save it as "
                "numbers or with astype(str)"
            ) from None
        if values.dtype.kind not in "biufUSM":
            raise DataError(f"array {show(name)} has type {values.dtype}, not real numbers or text")
        values = values.astype(values.dtype.newbyteorder("="), copy=False)
        if values.dtype.kind == "U" and (values.ravel().view(np.uint32) > sys.maxunicode).any():
            raise DataError(f"array {show(name)} is damaged: its text is not Unicode")
        return values.astype(object) if values.dtype.kind in "US" else values
