"""Columns that number a table's rows. Where the file is sorted, they give its labels away."""

import re
import warnings

import numpy as np
import pandas as pd
from scipy.special import pdtr

from pbjax._rows.repeats import firsts
from pbjax._rows.splitting import row_hashes
from pbjax.models._encoding import Inputs

_FEW_VALUES = 20
_IDENTIFIER = re.compile(r"(?i:(.*[\W_])?(u?u?id|qid|idx|hash)|index)|.*[a-z](Id|ID)")


def is_identifier(name: object) -> bool:
    """Whether a column is named like id, doc_id or userId."""
    return isinstance(name, str) and bool(_IDENTIFIER.fullmatch(name))


def numbering_columns(
    inputs: Inputs, names: pd.Index, labels: np.ndarray, groups: np.ndarray | None
) -> list[int]:
    """The positions, among the numeric columns, of those that number the rows. Each is warned of.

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
    """Whether the values are whole numbers that tie far less than uniform draws would."""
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
