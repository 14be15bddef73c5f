"""Columns that number a table's rows. Where the file is sorted, they give its labels away."""

import warnings

import numpy as np
import pandas as pd

from pbjax._rows.repeats import firsts
from pbjax._rows.splitting import row_hashes
from pbjax.models._encoding import Inputs

_FEW_VALUES = 20
_EXPECTED_TIES = 14  # independent draws then have none with a chance below 1e-6


def numbering_columns(
    inputs: Inputs, names: pd.Index, labels: np.ndarray, groups: np.ndarray | None
) -> list[int]:
    """The positions of such columns among the numeric ones. Each is named in a warning.

    One holds whole numbers that lie too close together never to tie, in any order. Or it is sorted,
    in a table that is sorted by label too. A group or a copied row counts once. A table's only
    column has nothing to tell a copy from a tie, so it must be sorted and never repeat.
    """
    if is_alone := inputs.numbers.shape[1] + inputs.texts.shape[1] == 1:
        once = np.full(len(labels), _is_sorted(inputs.numbers.ravel()))
    else:
        once = firsts(row_hashes([inputs.numbers, inputs.texts]) if groups is None else groups)
    by_label = not is_alone and (_is_sorted(labels) or _is_in_blocks(labels))
    found = []
    for k, column in enumerate(inputs.numbers.T):
        values = column[once & ~np.isnan(column)]
        if len(values) <= _FEW_VALUES:
            continue
        if _is_serial(values) or (by_label and _ascends(values)):
            found.append(k)
            verdict = "numbers the rows, so it could give their labels away. It is left out"
        elif _ascends(values) and not is_alone:
            verdict = "is sorted. It is used as a measurement: if it is a time, leave it out"
        else:
            continue
        warnings.warn(f"Column {names[k]!r} {verdict}.", stacklevel=4)
    return found


def _is_serial(values: np.ndarray) -> bool:
    if np.any(values % 1) or len(distinct := np.unique(values)) < len(values):
        return False
    places = (distinct[-1] / 2 - distinct[0] / 2) / np.diff(distinct / 2).min() + 1
    return bool(len(values) * (len(values) - 1) / 2 / _EXPECTED_TIES > places)


def _ascends(values: np.ndarray) -> bool:
    """Or descends, and mostly without ties."""
    return _is_sorted(values) and len(np.unique(values)) > len(values) / 2


def _is_sorted(values: np.ndarray) -> bool:
    return bool(np.all(values[1:] >= values[:-1]) or np.all(values[1:] <= values[:-1]))


def _is_in_blocks(labels: np.ndarray) -> bool:
    runs = 1 + np.count_nonzero(labels[1:] != labels[:-1])
    return runs == len(np.unique(labels)) <= len(labels) / 10
