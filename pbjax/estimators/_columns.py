"""Validation of an estimator's data: X is split into numbers and text, and y is encoded."""

import numbers
import re
import warnings
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import pdtr
from sklearn.utils.validation import check_array, column_or_1d

from pbjax._numerics.checks import FINITE, array_without_mask, require
from pbjax._numerics.precision import is_narrow
from pbjax._rows import columns
from pbjax._rows.repeats import firsts
from pbjax._rows.splitting import row_hashes
from pbjax.models._encoding import Inputs

MOST_CLASSES = 1000
_WHOLE = re.compile(r"(-?\d+)\.0+")
_FEW_VALUES, _MANY_SINGLES = 20, 0.6
_IDENTIFIER = re.compile(r"(?i:(.*[\W_])?(u?u?id|qid|idx|hash)|index)|.*[a-z](Id|ID)")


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
    """Convert `frame` to `Inputs`, reading the `is_text` columns as text and others as numbers."""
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


def warn_of_singles(texts: pd.DataFrame) -> None:
    """Warn of each column in which most values occur only once, and so are no categories."""
    for name, values in texts.items():
        singles = (values.value_counts() == 1).sum()
        if values.count() > _FEW_VALUES and singles > _MANY_SINGLES * values.count():
            warnings.warn(
                f"Column {name!r} is text that seldom recurs, so the model can hardly use it. "
                "Write amounts as plain numbers and dates like 2024-01-31, and turn free text into "
                "numbers, such as embeddings. In pandas, to_numeric and to_datetime convert a "
                "column.",
                stacklevel=4,
            )


def _truth_as_number(value: Any) -> Any:
    return {"true": 1, "false": 0}.get(value.lower(), value) if isinstance(value, str) else value


def _category_name(value: Any) -> str:
    """Normalise a category's name, so that 1, 1.0 and "1.0" match, as do True and "TRUE".

    File readers differ on the type that they give a column.
    """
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


def is_identifier(name: object) -> bool:
    """Whether a column is named like id, doc_id or userId."""
    return isinstance(name, str) and bool(_IDENTIFIER.fullmatch(name))


def numbering_columns(
    inputs: Inputs, names: pd.Index, labels: np.ndarray, groups: np.ndarray | None
) -> list[int]:
    """Find and warn of row-ID columns. Return their positions among the numeric columns.

    Such a column is named like an id and holds many whole numbers, or its whole numbers tie too
    seldom for their range, or it is sorted and so are the labels. A group or a copied row counts
    once. A table of one column cannot tell a copy from a tie, so that column must be sorted.
    """
    if is_alone := inputs.numbers.shape[1] + inputs.texts.shape[1] == 1:
        once = np.full(len(labels), _is_sorted(inputs.numbers.ravel()))
    else:
        arrays = [inputs.numbers, inputs.texts, labels]
        once = firsts(row_hashes(arrays) if groups is None else groups)
        once |= groups is None and once.mean() < 1 / 4  # so few different rows are categories
    by_label = not is_alone and (_is_sorted(labels) or _is_in_blocks(labels))
    found = []
    for k, column in enumerate(inputs.numbers.T):
        values = column[once & ~np.isnan(column)]
        if len(values) <= _FEW_VALUES:
            continue
        is_named = is_identifier(names[k]) and not np.any(values % 1)
        is_named = is_named and len(np.unique(values)) > max(_FEW_VALUES, len(values) / 10)
        if is_named or _is_serial(values) or (by_label and _ascends(values)):
            found.append(k)
            verdict = "numbers the rows, so it could give their labels away. It is left out"
            verdict += ". To keep a measurement, give it as fractions, in shuffled rows"
        elif _ascends(values) and not is_alone:
            verdict = "is sorted. It is used as a measurement: if it is a time, leave it out"
        else:
            continue
        warnings.warn(f"Column {names[k]!r} {verdict}.", stacklevel=4)
    return found


def _is_serial(values: np.ndarray) -> bool:
    """Whether the values look like serial numbers: integers with far fewer repeats than chance."""
    if np.any(values % 1) or len((found := np.unique_counts(values)).values) < 2:
        return False
    distinct, ties = np.sort(found.values) / 2, np.sum(found.counts * (found.counts - 1)) / 2
    expected = (
        len(values) * (len(values) - 1) / 2 / (np.ptp(distinct) / np.diff(distinct).min() + 1)
    )
    return bool(ties < expected / 10 and pdtr(ties, expected) < 1e-6)


def _ascends(values: np.ndarray) -> bool:
    """Whether the values are sorted, either way, and mostly distinct."""
    return _is_sorted(values) and len(np.unique(values)) > len(values) / 2


def _is_sorted(values: np.ndarray) -> bool:
    return bool(np.all(values[1:] >= values[:-1]) or np.all(values[1:] <= values[:-1]))


def _is_in_blocks(labels: np.ndarray) -> bool:
    """Whether equal labels stand together far more than they would in shuffled rows."""
    runs = 1 + np.count_nonzero(labels[1:] != labels[:-1])
    sizes = np.unique(labels, return_counts=True)[1]
    by_chance = len(labels) - np.sum(sizes**2) / len(labels)
    return bool(len(sizes) <= len(labels) / 10 and runs <= len(sizes) + by_chance / 20)
