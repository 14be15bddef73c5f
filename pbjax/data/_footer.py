"""Recognising a last row that is a total or a footnote, not an observation."""

import re
from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd

from pbjax.data._errors import DataError, show

_SUMMARY = re.compile(
    r"(grand |sub)?(totals?|totale|totaal|sum|summe|somme|suma|gesamt|mean|average|合计|合計)\W*",
    re.IGNORECASE,
)
_FEWEST_ROWS = 4


def refuse_footer(columns: Mapping[str, np.ndarray], locate: Callable[[int], str]) -> None:
    """Raises if the last row sums the others, is labelled as a summary, or is a lone remark."""
    last = len(next(iter(columns.values()))) - 1
    if last + 1 < _FEWEST_ROWS:
        return
    filled = [values for values in columns.values() if not pd.isna(values[-1])]
    gaps = [v for v in columns.values() if pd.isna(v[-1]) and not pd.isna(v[:-1]).any()]
    numeric = [values for values in filled if values.dtype != object]
    novel = [v[-1] for v in filled if v.dtype == object and not (v[:-1] == v[-1]).any()]
    labels = [word for word in novel if _SUMMARY.fullmatch(word)]
    sums = sum(map(_ends_in_sum, numeric))

    if labels and (sums or gaps or any(map(_ends_in_mean, numeric))):
        kind = f"a totals row ({show(labels[0])})"
    elif sums > len(numeric) / 2 and (sums > 1 or gaps) and last >= 2 * _FEWEST_ROWS:
        kind = "a totals row (its numbers are the sums of those above)"
    elif len(filled) == len(novel) == 1 and len(gaps) > 1:
        kind = f"a footnote ({show(novel[0])})"
    else:
        return
    raise DataError(
        f"{locate(last)} looks like {kind}; delete it, or pass --keep-last if it is data"
    )


def _ends_in_sum(values: np.ndarray) -> bool:
    with np.errstate(over="ignore", invalid="ignore"):
        total = np.nansum(values[:-1], dtype=np.float64)
        return bool(np.count_nonzero(values[:-1]) > 2 and total and _is_close(values[-1], total))


def _ends_in_mean(values: np.ndarray) -> bool:
    with np.errstate(over="ignore", invalid="ignore"):
        return values[:-1].min() < values[:-1].max() and _is_close(values[-1], values[:-1].mean())


def _is_close(written: float, computed: float) -> bool:
    return bool(np.isclose(written, computed, rtol=1e-3, atol=0))
