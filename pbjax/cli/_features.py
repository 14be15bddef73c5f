"""How a training file wrote its features, and reading a later file's in the same way.

A model's layout holds that under "units", "dates" and "decimal". Older models have none of them.
"""

import contextlib
import warnings
from collections.abc import Mapping
from typing import Any

import pandas as pd

from pbjax.data import DataError, Table
from pbjax.data._errors import show
from pbjax.data._table import PERCENT
from pbjax.estimators._columns import days

_ISO = "ISO8601"
_ISO_DAY = r"\d{4}-\d\d-\d\d([T ].*)?"
# pandas alone would also read 1/2/2024, and choose an order without a word.
_DAYS = (
    "%Y/%m/%d",
    "%d.%m.%Y",
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d-%m-%Y",
    "%m-%d-%Y",
    "%d %b %Y",
    "%b %d, %Y",
)
_OTHER_FORMATS = [day + time for day in _DAYS for time in ("", " %H:%M", " %H:%M:%S")]


def date_format(column: pd.Series) -> str | None:
    """The one format in which a column of text is all dates, if there is just one."""
    texts = column.dropna()
    if column.dtype.kind != "O" or texts.empty or not any(map(str.isdigit, texts.iloc[0])):
        return None

    def fits(form: str) -> bool:
        return all(as_days(part, form).notna().all() for part in (texts.head(1), texts))

    if fits(_ISO):
        return _ISO
    fitting = [*filter(fits, _OTHER_FORMATS)]
    return fitting[0] if len(fitting) == 1 else None


def as_days(column: pd.Series, form: str) -> pd.Series:
    """Text as days since 1970, or NaN. A date in ISO's order is understood beside any format."""
    is_iso = column.str.fullmatch(_ISO_DAY).eq(True)
    found = pd.Series(float("nan"), column.index, name=column.name)
    for rows, own in (is_iso, _ISO), (~is_iso & (form != _ISO), form):
        with contextlib.suppress(OverflowError), warnings.catch_warnings(action="ignore"):
            found[rows] = days(pd.to_datetime(column[rows], format=own, errors="coerce", utc=True))
    return found


def as_in_training(table: Table, found: str, feature: str, layout: Mapping[str, Any]) -> pd.Series:
    """The table's column `found`, on the scale that `feature` had in the training file."""
    column, name = table.frame[found], show(found)
    if form := layout.get("dates", {}).get(feature):
        numbers = as_days(column, form)
        if (is_bad := numbers.isna() & column.notna()).any():
            raise DataError(
                f"column {name} is {show(column[is_bad].iloc[0])} in data row "
                f"{is_bad.idxmax() + 1}, which is no date as in training: write it like 2024-01-31"
            )
        return numbers
    if column.dtype.kind == "O":
        return column
    now = table._writing.units.get(found)
    if "units" not in layout:
        if now == PERCENT:
            raise DataError(
                f"column {name} holds percentages, and the model does not say whether it took 40% "
                "as 40 or as 0.4: write them as the bare numbers that it was trained on"
            )
        return column
    before = layout["units"].get(feature)
    if (before, now) == ("%", PERCENT):  # a model that was trained with 40% as 40
        return column * 100
    if now is None and before in ("%", PERCENT):
        sizes = abs(column[column.fillna(0) != 0])
        if len(sizes) and (sizes.quantile(0.75) <= 1) != (before == PERCENT):
            raise DataError(
                f"column {name} held percentages in training, and its bare numbers may be "
                "fractions or percentages: write them with %"
            )
    if now not in (before, None):
        was = "had no unit" if before is None else f"was in {show(_plain(before))}"
        raise DataError(
            f"column {name} is in {show(_plain(now))}, but {was} in training: convert it"
        )
    return column


def _plain(unit: Any) -> str:
    return "%" if unit == PERCENT else unit
