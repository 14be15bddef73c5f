"""Columns that name a row's subject. Where one repeats, the rows may not be separate draws."""

import re

import pandas as pd

from pbjax.data._errors import show

REMEDY = (
    "pass it to --group, so that each counts once, or pass --independent if the rows are separate "
    "draws all the same"
)
_IDENTIFIER = re.compile(r"(?i:(.*[\W_])?(u?u?id|qid|idx|hash)|index)|.*[a-z](Id|ID)")
_EXAMPLE = re.compile(r"(.*[\W_])?(question|prompt|query|problem|item|example|input)", re.I)
_MANY = 20  # fewer different values are more like categories
_FEWEST_SUBJECTS = 8


def is_identifier(name: str) -> bool:
    """Whether a column is named like id, doc_id or userId."""
    return bool(_IDENTIFIER.fullmatch(name))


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
    named = [k for k in named if columns[k].nunique() > 2]
    even = [k for k in columns if _are_even(columns[k].value_counts())]
    return _repeat(columns[[*(named or (k for k in columns if _is_varied(columns[k]))), *even]])


def _are_even(counts: pd.Series) -> bool:
    return len(counts) >= _MANY and counts.nunique() == 1


def _is_varied(values: pd.Series) -> bool:
    return values.nunique() >= max(_MANY, len(values) ** 0.5)


def _repeat(columns: pd.DataFrame) -> str | None:
    for name, values in columns.items():
        if (again := values.duplicated() & values.notna()).any():
            first = (values == values[again.idxmax()]).idxmax()
            return (
                f"column {show(name)} looks like an identifier, and is the same in data rows "
                f"{first + 1} and {again.idxmax() + 1}"
            )
    return None
