"""What an estimator is given: X, checked and parted into numbers and texts, and the labels y."""

import numbers
import re
from typing import Any

import numpy as np
import pandas as pd
from sklearn.utils.validation import check_array, column_or_1d

from pbjax._numerics.checks import FINITE, array_without_mask, require
from pbjax._numerics.precision import is_narrow
from pbjax._rows import columns
from pbjax.models._encoding import Inputs

MOST_CLASSES = 1000
ABOUT_SINGLES = (
    "Write amounts as plain numbers and dates like 2024-01-31, and turn free text into numbers, "
    "such as embeddings"
)
_WHOLE = re.compile(r"(-?\d+)\.0+")


def as_frame(X: Any) -> pd.DataFrame:
    """`X` as a table with at least one row and one column."""
    if hasattr(X, "columns") and not isinstance(X, pd.DataFrame):  # Polars, and the like
        X = np.asarray(X)
    # pandas cannot work with float16, bfloat16 and their kin. float32 holds them exactly.
    if isinstance(X, pd.DataFrame) and X.size:
        widened = {
            name: np.float32 for name, kind in X.dtypes.items() if is_narrow(kind, than=np.float32)
        }
        return X.astype(widened) if widened else X
    if is_narrow(getattr(X, "dtype", None), than=np.float32):
        X = X.astype(np.float32)
    if np.ma.is_masked(X):
        X = X.astype(float if X.dtype.kind in "biuf" else object).filled(np.nan)
    # Left alone, NumPy would turn the numbers of a mixed list into strings.
    mixed = isinstance(X, list | tuple) and np.asarray(X).dtype.kind in "US"
    array = check_array(
        np.array(X, object) if mixed else X, dtype=None, ensure_all_finite=False, input_name="X"
    )
    return pd.DataFrame(array, dtype=object if array.dtype.kind in "OUS" else None, copy=False)


def text_columns(frame: pd.DataFrame) -> np.ndarray:
    """For each column, whether it holds categories rather than numbers."""
    return np.array([_is_text(name, column) for name, column in frame.items()])


def _is_text(name: Any, column: pd.Series) -> bool:
    if isinstance(column.dtype, pd.CategoricalDtype | pd.StringDtype):
        return True
    if column.dtype.kind in "biufM":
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
            None if gap else _category_name(v) for v, gap in zip(column, column.isna(), strict=True)
        ]
    return Inputs(values, texts)


def _numbers(name: Any, column: pd.Series) -> np.ndarray:
    try:
        if column.dtype.kind == "M":
            return days(column).to_numpy()
        if column.dtype.kind in "mc":
            raise TypeError(f"it holds {column.dtype}")
        if column.dtype.kind == "O":
            column = column.astype(object).map(_truth_as_number)
        values = column.to_numpy(np.float64, na_value=np.nan)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"column {name!r} must hold numbers: {error}") from None
    if np.isinf(values).any():
        raise ValueError(f"column {name!r} is infinite (inf) at index {np.isinf(values).argmax()}")
    return values


def days(dates: pd.Series) -> pd.Series:
    """Dates as days since 1970, with NaN for a gap. A date without a zone is taken as UTC."""
    return (
        pd.to_datetime(dates, utc=True) - pd.Timestamp(0, tz="UTC").as_unit("s")
    ) / pd.Timedelta(days=1).as_unit("s")


def share_of_singles(column: pd.Series) -> float:
    """The share of a column's values that occur once. As categories, those teach nothing."""
    return float((column.value_counts() == 1).sum() / max(1, column.count()))


def _truth_as_number(value: Any) -> Any:
    return {"true": 1, "false": 0}.get(value.lower(), value) if isinstance(value, str) else value


def _category_name(value: Any) -> str:
    """One name for 1, 1.0 and "1.0", and for True and "TRUE": readers differ on a column's type."""
    text = str(value)
    if text.lower() in ("true", "false"):
        return text.lower()
    return whole[1] if (whole := _WHOLE.fullmatch(text)) else text


def one_column(y: Any, rows: int) -> np.ndarray:
    """`y` as a vector with a value for each row. Raises if any is missing."""
    if y is None:
        raise ValueError("fit requires y to be passed, but the target y is None")
    if array_without_mask("y", y).ndim != 1:
        y = column_or_1d(y, warn=True)
    return columns.column("y", y, rows)


def encode_labels(y: Any, rows: int, declared: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """The sorted classes, and each row's position among them."""
    y = one_column(y, rows)
    if y.dtype == object:
        texts = sum(isinstance(label, str) for label in y)
        if 0 < texts < len(y):
            raise ValueError("y mixes text and numbers: make all labels one or the other")
        y = y if texts else np.array(y.tolist())
    if y.dtype.kind == "f":
        require("y", y, FINITE)
        if np.any(y % 1):
            raise ValueError("Unknown label type: y is continuous, and a classifier needs classes")
    classes, labels = np.unique(y, return_inverse=True)
    if len(classes) < 2:
        raise ValueError(f"y holds one class, {classes.tolist()[0]!r}, and at least two are needed")
    if declared is not None:
        if strangers := sorted(set(classes.tolist()) - set(declared.tolist())):
            raise ValueError(f"y holds {strangers[0]!r}, which is not among the declared classes")
        classes, labels = declared, np.searchsorted(declared, classes)[labels]
    if len(classes) > MOST_CLASSES:
        raise ValueError(f"y holds {len(classes):,} classes, past the limit of {MOST_CLASSES:,}")
    return classes, labels
