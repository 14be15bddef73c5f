"""Columns that name a row's subject. Where one repeats, the rows may not be separate draws."""

import re

import pandas as pd

from pbjax.data._errors import show
from pbjax.estimators._numbering import is_identifier

REMEDY = (
    "pass it to --group, so that each counts once, or pass --independent if the rows are separate "
    "draws all the same"
)
_EXAMPLE = re.compile(
    r"(.*[\W_])?(question|prompt|query|problem|item|example|input)([\W_]text)?", re.I
)
_MANY = 20  # fewer different values are more like categories
_FEWEST_SUBJECTS = 8


def is_count(values: pd.Series) -> bool:
    """Whether numbers run 1, 2, 3 and so on, in any order, and each as often as the others."""
    counts = values.value_counts().sort_index()
    return _are_even(counts) and bool((counts.index.diff()[1:] == 1).all())


def repeated_identifier(columns: pd.DataFrame) -> str | None:
    """Says which column is named like an identifier, and repeats among enough values to group."""
    named = [k for k in columns if is_identifier(k) and columns[k].nunique() >= _FEWEST_SUBJECTS]
    return _repeat(columns[named])


def repeated_example(columns: pd.DataFrame) -> str | None:
    """The same beside losses, where nothing else can show a copy, so that any name may do."""
    named = [k for k in columns if is_identifier(k) or _EXAMPLE.fullmatch(k)]
    # Beside a column that tells all rows apart, one of few values is a category.
    least = _FEWEST_SUBJECTS if any(columns[k].is_unique for k in named) else 3
    named = [k for k in named if columns[k].nunique() >= least]
    is_asked_once = any(_EXAMPLE.fullmatch(k) and columns[k].is_unique for k in named)
    even = [k for k in columns if _are_even(columns[k].value_counts()) and not is_asked_once]
    return _repeat(columns[[*(named or (k for k in columns if _is_varied(columns[k]))), *even]])


def _are_even(counts: pd.Series) -> bool:
    return len(counts) >= _MANY and counts.nunique() == 1


def _is_varied(values: pd.Series) -> bool:
    is_measured = (pd.to_numeric(values, errors="coerce") % 1 > 0).any()
    return not is_measured and values.nunique() >= max(_MANY, len(values) ** 0.5)


def _repeat(columns: pd.DataFrame) -> str | None:
    for name, values in columns.items():
        if (again := values.duplicated() & values.notna()).any():
            first = (values == values[again.idxmax()]).idxmax()
            return (
                f"column {show(name)} looks like an identifier, and is the same in data rows "
                f"{first + 1} and {again.idxmax() + 1}"
            )
    return None
