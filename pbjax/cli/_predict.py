"""`pbjax predict`."""

import argparse
import functools
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from pbjax.cli import _cocluster
from pbjax.cli._features import as_in_training
from pbjax.cli._printing import csv_text, safe_cell, say
from pbjax.cli._reading import reader, require_order
from pbjax.data import DataError, Table
from pbjax.data._errors import listing
from pbjax.data._limits import MAX_COLUMNS
from pbjax.data._names import fold
from pbjax.estimators import PACBayesRegressor
from pbjax.estimators._columns import as_inputs
from pbjax.models.gp import ProcessRegressor
from pbjax.storage import TableModel, table_model


def run(arguments: argparse.Namespace) -> int:
    """Print one prediction for each row, under a header."""
    saved = table_model(arguments.model)
    if arguments.std:
        return _print_with_deviations(saved, arguments)
    predict = _cocluster.predictions if saved.takes_identifiers else _predictions
    labels = [str(label) for label in predict(saved, arguments)]
    if any(safe_cell(label) != label for label in set(labels)):
        say("A label that a spreadsheet would run as a formula has ' in front.", sys.stderr)
    sys.stdout.write(csv_text([label] for label in ["prediction", *labels]))
    return 0


def _print_with_deviations(saved: TableModel, arguments: argparse.Namespace) -> int:
    if not isinstance(saved.model, PACBayesRegressor | ProcessRegressor):
        raise ValueError("--std needs a regressor from --prior origin, or a Gaussian process")
    columns = saved.model.predict(_features(saved, arguments), return_std=True)
    rows = zip(*(map(str, column.tolist()) for column in columns), strict=True)
    sys.stdout.write(csv_text([("prediction", "std"), *rows]))
    return 0


def _predictions(saved: TableModel, arguments: argparse.Namespace) -> list[Any]:
    return saved.model.predict(_features(saved, arguments)).tolist()


def _features(saved: TableModel, arguments: argparse.Namespace) -> pd.DataFrame:
    """The model's features, found among the table's columns."""
    if saved.width > MAX_COLUMNS:
        raise DataError(f"the model takes {saved.width:,} columns, which is more than a table has")
    model, names = saved.model, saved.names
    is_text = np.zeros(saved.width, bool) if saved.is_text is None else saved.is_text
    features = [str(i + 1) for i in range(len(is_text))] if names is None else list(names)
    layout = saved.layout or {"columns": features, "named": names is not None, "target": None}
    every, ignored = features, layout.get("ignored", [])
    features = [name for name in every if name not in ignored]
    texts = [name for name, text in zip(every, is_text, strict=True) if text and name in features]
    texts += [name for name in layout.get("dates", {}) if name in features]
    with reader(arguments) as read_with:
        read = functools.partial(
            read_with, expected=layout["columns"], usual_decimal=layout.get("decimal")
        )
        table = read(text=texts + [name for name in layout["columns"] if name not in features])
        by_name = table.has_header and layout["named"]
        found = _by_name(features, table) if by_name else _by_position(features, layout, table)
        # Columns that were found under other names may have been read as the wrong type.
        kept = {found[name] for name in texts} | set(table.frame) - set(found.values())
        if table._writing.verbatim & set(found.values()) != kept & set(found.values()):
            table = read(text=kept)
    blank = pd.Series(np.nan, table.frame.index)
    columns = [as_in_training(table, found[k], k, layout) if k in found else blank for k in every]
    frame = pd.concat(columns, axis=1)
    frame = frame.set_axis(range(len(every)) if names is None else names, axis=1)
    # Only a table without numbers leaves it in doubt whether the first row is a header.
    is_in_doubt = arguments.header is None and not table.has_header and is_text.all()
    if is_in_doubt and np.all(model._encoder().unseen(as_inputs(frame.head(1), is_text))):
        raise DataError(
            "the first row holds neither the model's column names nor any category that it knows: "
            "rename the columns if it is a header, or pass --no-header"
        )

    say(f"Read {arguments.file}: {'; '.join(table.notes)}.", sys.stderr)
    if not by_name:
        used = listing(list(found.values()))
        say(f"Matched by position: columns {used} stand for {listing(features)}.", sys.stderr)
    if saved.is_text is None:  # such a model would not say which column holds text
        frame = frame.set_axis(list(found.values()), axis=1)
        frame = pd.DataFrame(as_inputs(frame, is_text).numbers, columns=names)
    return frame


def _by_name(features: list[str], table: Table) -> dict[str, str]:
    """The table's column for each feature. Case and spaces may differ."""
    folded = {fold(name): name for name in table.frame}
    found = {name: name if name in table.frame else folded.get(fold(name), "") for name in features}
    if missing := [name for name in features if not found[name]]:
        raise DataError(f"the model needs columns that the file lacks: {listing(missing)}")
    return found


def _by_position(features: list[str], layout: Mapping[str, Any], table: Table) -> dict[str, str]:
    """The table's column for each feature, in the training file's order.

    The table may lack that file's target, its dropped columns, or both.
    """
    require_order(table, "this model knows no names, so give every line all of its keys")
    present, columns, target = list(table.frame), layout["columns"], layout["target"]
    layouts = [
        [name for name in columns if name in kept]
        for base in (
            {*columns},
            {*features, *layout.get("ignored", ()), target},
            {*features, target},
        )
        for kept in (base, base - {target})
    ]
    readings = {
        tuple(present[candidate.index(name)] for name in features)
        for candidate in layouts
        if len(candidate) == len(present)
    }
    if len(readings) > 1:
        raise DataError(
            f"the file's {len(present)} columns may lack the target or the dropped columns: give "
            f"all {len(columns)} columns, or only the {len(features)} features"
        )
    if not readings:
        sizes = " or ".join(map(str, sorted(set(map(len, layouts)))))
        raise DataError(
            f"the file has {len(present)} columns to match by position, and needs {sizes}"
        )
    return dict(zip(features, readings.pop(), strict=True))
