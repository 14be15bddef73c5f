"""The command `pbjax predict`: print a saved model's prediction for each row of a table."""

import argparse
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from pbjax.cli import _columns
from pbjax.cli._output import safe_cell, say, write_csv
from pbjax.data._cells import PERCENT
from pbjax.data._errors import DataError, check_shape, counted, listing, show
from pbjax.data._table import Table, fold, positions
from pbjax.estimators import PACBayesRegressor
from pbjax.estimators._columns import as_inputs
from pbjax.models.gp import ProcessRegressor
from pbjax.storage import TableModel, table_model


def run(a: argparse.Namespace) -> None:
    """Prints a saved model's prediction for each row of a table, under a header."""
    saved = table_model(a.model)
    if a.std and not isinstance(saved.model, PACBayesRegressor | ProcessRegressor):
        raise ValueError("--std needs a regressor from --prior origin, or a Gaussian process")
    rows = (_items if saved.takes_identifiers else _features)(saved, a)
    found = saved.model.predict(rows, return_std=True) if a.std else [saved.model.predict(rows)]
    columns = [column.tolist() for column in found]
    if any(safe_cell(label) != str(label) for label in set(columns[0])):
        say("A label that a spreadsheet would run as a formula has ' in front.", sys.stderr)
    write_csv(None, [["prediction", "std"][: len(columns)], *zip(*columns, strict=True)])


def _features(saved: TableModel, a: argparse.Namespace) -> pd.DataFrame:
    """Finds the model's features among the table's columns, and reads them as in training."""
    check_shape(0, saved.width)
    is_text = np.zeros(saved.width, bool) if saved.is_text is None else saved.is_text
    every = positions(len(is_text)) if saved.names is None else list(saved.names)
    layout = saved.layout or {"columns": every, "named": saved.names is not None, "target": None}
    features = [name for name in every if name not in layout.get("ignored", [])]
    texts = {*np.array(every, object)[is_text], *layout.get("dates", {})} & {*features}
    hints = {"expected": layout["columns"], "usual_decimal": layout.get("decimal")}
    with _columns.reader(a) as read:
        table = read(text=texts | {*layout["columns"]} - {*features}, **hints)
        by_name = table.has_header and layout["named"]
        found = _by_name(features, table) if by_name else _by_position(features, layout, table)
        # Columns that were found under other names may have been read as the wrong type.
        used, kept = {*found.values()}, {found[name] for name in texts}
        if table._reading.verbatim & used != kept:
            table = read(text=kept | {*table.frame} - used, **hints)
    blank = pd.Series(np.nan, table.frame.index)
    columns = [_as_in_training(table, found[k], k, layout) if k in found else blank for k in every]
    frame = pd.concat(columns, axis=1, keys=range(len(every)) if saved.names is None else every)
    # Only a table without numbers leaves it in doubt whether the first row is a header.
    is_in_doubt = a.header is None and not table.has_header and is_text.all()
    if is_in_doubt and np.all(saved.model._encoder().unseen(as_inputs(frame.head(1), is_text))):
        raise DataError(
            "the first row holds neither the model's column names nor any category that it knows: "
            "rename the columns if it is a header, or pass --no-header"
        )
    say(_columns.how_read(a.file, table), sys.stderr)
    if not by_name:
        matched = f"columns {listing([*found.values()])} stand for {listing(features)}"
        say(f"Matched by position: {matched}.", sys.stderr)
    if saved.is_text is None:  # such a model would not say which column holds text
        inputs = as_inputs(frame.set_axis([*found.values()], axis=1), is_text)
        frame = pd.DataFrame(inputs.numbers, columns=saved.names)
    return frame


def _by_name(features: list[str], table: Table) -> dict[str, str]:
    """Finds the table's column for each feature by its name. Case and spaces may differ."""
    folded = {fold(name): name for name in table.frame}
    found = {name: name if name in table.frame else folded.get(fold(name), "") for name in features}
    if missing := [name for name in features if not found[name]]:
        raise DataError(f"the model needs columns that the file lacks: {listing(missing)}")
    return found


def _by_position(features: list[str], layout: Mapping[str, Any], table: Table) -> dict[str, str]:
    """Finds the table's column for each feature by the order of the training file.

    The table may lack that file's target, its dropped columns, or both.
    """
    _columns.require_order(table, "this model knows no names, so give every line all of its keys")
    present, columns, target = list(table.frame), layout["columns"], {layout["target"]}
    bases = {*columns}, {*features, *layout.get("ignored", ())}, {*features}
    subsets = [kept for base in bases for kept in (base | target, base - target)]
    orders = [[name for name in columns if name in kept] for kept in subsets]
    fitting = {tuple(map(order.index, features)) for order in orders if len(order) == len(present)}
    if len(fitting) > 1:
        raise DataError(
            f"the file's {len(present)} columns may lack the target or the dropped columns: give "
            f"all {len(columns)} columns, or only the {len(features)} features"
        )
    if not fitting:
        sizes = " or ".join(map(str, sorted(set(map(len, orders)))))
        raise DataError(f"the file has {len(present)} columns to match by position, not {sizes}")
    return {name: present[k] for name, k in zip(features, fitting.pop(), strict=True)}


def _as_in_training(table: Table, found: str, feature: str, layout: Mapping[str, Any]) -> pd.Series:
    """Returns the table's column `found`, on the scale that `feature` had in the training file."""
    column = table.frame[found]
    if form := layout.get("dates", {}).get(feature):
        own = _columns.date_format(column) if form == _columns.UNAMBIGUOUS else None
        days = _columns.as_days(column, own or form)
        fault = "which is no date, or could be two: write it like 2024-01-31"
        _columns.require(column, days.notna() | column.isna(), fault)
        return days
    if column.dtype == object:
        return column
    before, now = layout.get("units", {}).get(feature), table._reading.units.get(found)
    if (before, now) == ("%", PERCENT):  # this model was trained with 40% as 40
        return column * 100
    fault = ""
    if "units" not in layout:
        if now == PERCENT:
            fault = "holds percentages, which the model took as 40 or as 0.4: write bare numbers"
    elif now is None and before in ("%", PERCENT):
        sizes = abs(column[column.fillna(0) != 0])
        if len(sizes) and (sizes.quantile(0.75) <= 1) != (before == PERCENT):
            fault = "held percentages in training, and its numbers may not: write them with %"
    elif now is not None and now != before:
        was = "had no unit" if before is None else f"was in {show(before)}"
        fault = f"is in {show(now)}, but {was} in training: convert it".replace(PERCENT, "%")
    if fault:
        raise DataError(f"column {show(found)} {fault}")
    return column


def _items(saved: TableModel, a: argparse.Namespace) -> pd.DataFrame:
    """Reads the columns of item identifiers that a clustering model is to predict for.

    They are found by name, else by their positions in the training file, else as the first ones.
    """
    first = positions(saved.model.cells_.ndim - 1)
    layout = saved.layout or {"columns": [], "named": False, "used": first}
    columns, wanted = layout["columns"], layout["used"]
    with _columns.reader(a) as read:
        table = read(expected=columns, labels=wanted)
        if not (table.has_header and layout["named"]):
            _columns.require_order(table, "this model knows no names, so keep to one set of keys")
            is_whole = table.frame.shape[1] == len(columns)
            wanted = [str(columns.index(name) + 1) for name in wanted] if is_whole else first
            table = table if wanted == layout["used"] else read(expected=columns, labels=wanted)
    pairs, is_new = _columns.items(table.frame[[*map(table.column, wanted)]]), False
    for axis, name in enumerate(pairs):
        known = saved.model.items_[axis % len(saved.model.items_)]
        if known.dtype != object:
            is_whole = pairs[name].str.fullmatch(r"[+-]?[0-9]{1,18}").eq(True)
            fault = "but the model knows whole numbers"
            pairs[name] = _columns.require(pairs[name], is_whole, fault).astype(np.int64)
        is_new |= ~pairs[name].isin(known)
    say(_columns.how_read(a.file, table), sys.stderr)
    if new := int(np.sum(is_new)):
        say(f"{counted(new, 'row')} with an item that is new to the model.", sys.stderr)
    return pairs.set_axis(range(len(first)), axis=1)
