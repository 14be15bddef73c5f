"""Checking data columns for missing values, infinities and overflow, and reading their names."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from pbjax._numerics.arrays import is_key
from pbjax._numerics.checks import array_without_mask, is_traced
from pbjax._numerics.precision import is_narrow
from pbjax._numerics.reduction import blocks

_AT_ONCE = 2**20  # numbers


def column(name: str, values: Any, rows: int | None = None) -> np.ndarray:
    """Convert `values` to a vector with one entry per row. Raise if any is missing."""
    array = array_without_mask(name, values)
    if is_narrow(array, than=np.float32):
        array = array.astype(np.float32)  # NumPy does not count bfloat16 as a number
    if array.dtype.kind in "US" and not isinstance(values, np.ndarray):
        array = np.asarray(values, dtype=object)  # NumPy would turn NaN among strings into "nan"
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1 or len(array) != (len(array) if rows is None else rows):
        expected = "each row" if rows is None else f"each of the {rows} rows"
        is_wide = array.ndim == 2 and array.dtype.kind in "bf"
        remedy = ": for scores or one-hot labels, take argmax(axis=1)" * is_wide
        raise ValueError(
            f"{name} must hold one value for {expected}, got shape {array.shape}{remedy}"
        )
    missing = [_is_missing(v) for v in array] if array.dtype == object else array != array
    if np.any(missing):
        raise ValueError(f"{name} is missing (NaN) at index {np.argmax(missing)}")
    return array


def _is_missing(value: Any) -> bool:
    equals_itself = value == value  # pandas.NA answers with NA, which is neither true nor false
    return value is None or not (isinstance(equals_itself, bool | np.bool_) and equals_itself)


def numeric(name: str, given: Any) -> Any:
    """Convert `given` to an array of finite numbers, or raise. Keys and tracers pass unchanged.

    Without 64-bit types JAX would wrap whole numbers beyond 32 bits, so those become floats.
    """
    if is_traced(given) or is_key(given):
        return given
    array = array_without_mask(name, given)
    array = np.array(array.tolist()) if array.dtype == object else array  # a table of mixed types
    if array.dtype.kind in "OSUMm":
        raise TypeError(f"{name} must hold only numbers, and none may be missing")
    if not (array.ndim and array.size) or array.dtype.kind == "b":
        return array
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    if array.dtype.kind in "iu":
        low, high = int(array.min()), int(array.max())
        if np.iinfo(narrow).min <= low and high <= np.iinfo(narrow).max:
            return array
        if max(-low, high) > 2**53:
            raise ValueError(
                f"{name} holds {max(low, high, key=abs)}, which overflows {narrow} and has no "
                "exact float: number identifiers from 0, and give times in a coarser unit"
            )
        return array.astype(np.float64)
    for block in blocks(len(array), max(1, _AT_ONCE // array[0].size)):  # it may be on disk
        with np.errstate(over="ignore"):
            is_finite = np.isfinite(array[block].astype(narrow, copy=False))
        if not is_finite.all():
            break
    else:
        return array
    row, value = block.start + np.argwhere(~is_finite)[0, 0], array[block][~is_finite][0]
    if np.isfinite(value):
        raise ValueError(f"{name} holds {value} in row {row}, which overflows {narrow}: rescale it")
    raise ValueError(
        f"{name} holds {'NaN' if value != value else value} in row {row}, and must be finite: a "
        "comparison would score the NaN that follows as no loss. Fill it in, and mark it in a "
        "column of its own if that matters"
    )


def column_names(table: Any) -> tuple[str, ...] | None:
    """Return a table's column names, or None unless they are all distinct strings."""
    names = tuple(getattr(table, "columns", ()))
    are_names = all(isinstance(name, str) for name in names) and len(set(names)) == len(names)
    return names if names and are_names else None


def in_order(X: Any, names: Sequence[str] | None) -> Any:
    """Select the columns `names` of `X`, in that order. If either has no names, return `X`."""
    if names is None or (given := column_names(X)) is None:
        return X
    if missing := [name for name in names if name not in given]:
        raise ValueError(f"X lacks the column {missing[0]!r}, which the model was fitted on")
    return X[list(names)]
