"""Signs that a table's rows are not independent draws, or that a column gives their order away."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from pbjax.certificates._groups import number_groups

_MANY_DUPLICATES, _FEW_ROWS = 0.05, 20


def check_sampling(frame: pd.DataFrame, is_text: np.ndarray, groups: Any) -> None:
    """Warn of copied rows, and of columns like a row number."""
    groups = None if groups is None else number_groups(groups, len(frame))
    share = _duplicates(frame, groups)
    if share >= _MANY_DUPLICATES and share >= 1.5 * _duplicates(_by_chance(frame), groups):
        warnings.warn(
            f"{share:.0%} of the rows are duplicates of others. The guarantee needs independent "
            "rows: chance repeats are fine, but copies need groups= or --group.",
            stacklevel=3,
        )
    if len(frame) > _FEW_ROWS:
        for (name, values), text in zip(frame.items(), is_text, strict=True):
            if not text and _counts_rows(values):
                warnings.warn(
                    f"Column {name!r} follows the order of the rows, like a row number or a time, "
                    "and may give that order away. If so, leave it out, as --drop does.",
                    stacklevel=3,
                )


def _duplicates(frame: pd.DataFrame, groups: np.ndarray | None) -> float:
    """The share of rows that repeat one in another group."""
    rows = pd.util.hash_pandas_object(frame, index=False).to_frame()
    within = 0 if groups is None else rows.assign(group=groups).duplicated().sum()
    return float(rows.duplicated().sum() - within) / len(rows)


def _by_chance(frame: pd.DataFrame) -> pd.DataFrame:
    """With each column shuffled, which shows the repeats that few levels alone cause."""
    rng = np.random.default_rng(0)
    return frame.apply(lambda column: rng.permutation(column.to_numpy()))


def _counts_rows(values: pd.Series) -> bool:
    is_sorted = values.is_monotonic_increasing or values.is_monotonic_decreasing
    return bool(is_sorted and values.nunique() > len(values) / 2)
