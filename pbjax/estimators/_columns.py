"""Arrays and DataFrames, checked and parted into numbers and texts."""

import numbers
import re
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
from sklearn.utils.validation import check_array

from pbjax.models._encoding import Inputs

_WHOLE = re.compile(r"(-?\d+)\.0+")


def as_frame(X: Any) -> pd.DataFrame:
    """`X` as a table with at least one row and one column."""
    if hasattr(X, "columns") and not isinstance(X, pd.DataFrame):  # Polars, and the like
        X = np.asarray(X)
    if isinstance(X, pd.DataFrame) and X.size:
        halves = {name: np.float32 for name, kind in X.dtypes.items() if _is_half(kind)}
        return X.astype(halves) if halves else X
    if _is_half(getattr(X, "dtype", None)):
        X = X.astype(np.float32)
    if np.ma.is_masked(X):
        X = X.astype(float if X.dtype.kind in "biuf" else object).filled(np.nan)
    # Left alone, NumPy would turn the numbers of a mixed list into strings.
    mixed = isinstance(X, list | tuple) and np.asarray(X).dtype.kind in "US"
    array = check_array(
        np.array(X, object) if mixed else X, dtype=None, ensure_all_finite=False, input_name="X"
    )
    return pd.DataFrame(array, dtype=object if array.dtype.kind in "OUS" else None, copy=False)


def _is_half(dtype: Any) -> bool:
    """pandas cannot work with float16, bfloat16 and their kin. float32 holds them exactly."""
    is_float = isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jnp.floating)
    return is_float and dtype.itemsize < 4


def text_columns(frame: pd.DataFrame) -> np.ndarray:
    """For each column, whether it holds categories rather than numbers."""
    return np.array([_is_text(name, column) for name, column in frame.items()])


def _is_text(name: Any, column: pd.Series) -> bool:
    if isinstance(column.dtype, pd.CategoricalDtype | pd.StringDtype):
        return True
    if column.dtype.kind in "biuf":
        return False
    if column.dtype.kind not in "OU":
        raise TypeError(f"column {name!r} holds {column.dtype}: convert it to real numbers or text")
    kinds = set(map(type, column.dropna()))
    for kind in kinds:
        if not issubclass(kind, str | numbers.Number | np.bool_) or issubclass(kind, complex):
            raise TypeError(
                f"each entry of the X argument must be a string or a real number, but column "
                f"{name!r} holds a {kind.__name__}"
            )
    return any(issubclass(kind, str) for kind in kinds)


def as_inputs(frame: pd.DataFrame, is_text: np.ndarray) -> Inputs:
    """The table's rows, with each column read as the kind that it had in training."""
    values = np.empty((len(frame), np.count_nonzero(~is_text)), order="F")
    texts = np.empty((len(frame), np.count_nonzero(is_text)), object)
    for j, position in enumerate(np.flatnonzero(~is_text)):
        values[:, j] = _numbers(frame.columns[position], frame.iloc[:, position])
    for j, position in enumerate(np.flatnonzero(is_text)):
        column = frame.iloc[:, position].astype(object)
        texts[:, j] = [
            None if gap else _level(v) for v, gap in zip(column, column.isna(), strict=True)
        ]
    return Inputs(values, texts)


def _numbers(name: Any, column: pd.Series) -> np.ndarray:
    try:
        if column.dtype.kind in "Mmc":
            raise TypeError(f"it holds {column.dtype}")
        if column.dtype.kind == "O":
            column = column.astype(object).map(_truth_as_number)
        values = column.to_numpy(np.float64, na_value=np.nan)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"column {name!r} must hold numbers: {error}") from None
    if np.isinf(values).any():
        raise ValueError(f"column {name!r} is infinite (inf) at index {np.isinf(values).argmax()}")
    return values


def _truth_as_number(value: Any) -> Any:
    return {"true": 1, "false": 0}.get(value.lower(), value) if isinstance(value, str) else value


def _level(value: Any) -> str:
    """One name for 1, 1.0 and "1.0", and for True and "TRUE": readers differ on a column's type."""
    text = str(value)
    if text.lower() in ("true", "false"):
        return text.lower()
    return whole[1] if (whole := _WHOLE.fullmatch(text)) else text
