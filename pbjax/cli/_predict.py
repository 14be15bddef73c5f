"""`pbjax predict`."""

import argparse
import csv
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from pbjax.cli import _cocluster
from pbjax.cli._arguments import reading_options
from pbjax.cli._printing import cell, say
from pbjax.data import DataError, Table, read_table
from pbjax.data._errors import listing
from pbjax.data._names import fold
from pbjax.estimators import PACBayesClassifier, PACBayesRegressor, _storage
from pbjax.estimators._columns import as_inputs


def run(arguments: argparse.Namespace) -> int:
    """Print one prediction for each row, under a header."""
    if _storage.kind_of(arguments.model) == "clustering":
        return _print(_cocluster.predictions(arguments))
    model, layout = read_model(arguments.model)
    names = getattr(model, "feature_names_in_", None)
    features = [str(i + 1) for i in range(model.n_features_in_)] if names is None else list(names)
    layout = layout or {"columns": features, "named": names is not None, "target": None}
    texts = [name for name, is_text in zip(features, model._is_text, strict=True) if is_text]

    def read(text: list[str]) -> Table:
        options = reading_options(arguments)
        return read_table(arguments.file, text=text, expected=layout["columns"], **options)

    table = read(texts + [name for name in layout["columns"] if name not in features])
    by_name = table.has_header and layout["named"]
    found = _by_name(features, table) if by_name else _by_position(features, layout, table)
    if any(found[name] != name for name in found) and (texts or _has_text(table, found)):
        others = [name for name in table.frame if name not in found.values()]
        table = read([found[name] for name in texts] + others)
    frame = table.frame[list(found.values())]
    frame = frame.set_axis(range(len(found)) if names is None else names, axis=1)
    if arguments.header is None and not table.has_header and _starts_with_names(frame, model):
        raise DataError(
            "the first row holds neither the model's column names nor any category that it knows: "
            "rename the columns if it is a header, or pass --no-header"
        )

    say(f"Read {arguments.file}: {'; '.join(table.notes)}.", sys.stderr)
    if not by_name:
        used = listing(list(found.values()))
        say(f"Matched by position: columns {used} stand for {listing(features)}.", sys.stderr)
    if any("empty row" in note for note in table.notes):
        say("Empty rows get no line of output. To predict one, write NA in it.", sys.stderr)
    return _print(model.predict(frame).tolist())


def _print(predictions: list[Any]) -> int:
    labels = [str(label) for label in predictions]
    if any(cell(label) != label for label in set(labels)):
        say("A label that a spreadsheet would run as a formula has ' in front.", sys.stderr)
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerows([cell(label)] for label in ["prediction", *labels])
    return 0


def read_model(path: str) -> tuple[Any, dict[str, Any] | None]:
    """A saved model of any kind, and the layout of the table that it was trained on."""
    if (kind := _storage.kind_of(path)) == "clustering":
        return _cocluster.read_model(path)
    return _storage.read(PACBayesRegressor if kind == "regressor" else PACBayesClassifier, path)


def _has_text(table: Table, found: Mapping[str, str]) -> bool:
    return any(table.frame[name].dtype.kind == "O" for name in found.values())


def _starts_with_names(frame: pd.DataFrame, model: Any) -> bool:
    """Whether the first row may be a header. Only a table without numbers leaves that in doubt."""
    encoder = model._encoder()
    first = as_inputs(frame.head(1), model._is_text)
    return bool(np.all(model._is_text) and np.all(encoder.unseen(first)))


def _by_name(features: list[str], table: Table) -> dict[str, str]:
    """The table's column for each feature. Case and spaces may differ."""
    folded = {fold(name): name for name in table.frame}
    found = {name: name if name in table.frame else folded.get(fold(name), "") for name in features}
    if missing := [name for name in features if not found[name]]:
        raise DataError(f"the model needs columns that the file lacks: {listing(missing)}")
    return found


def _by_position(features: list[str], layout: Mapping[str, Any], table: Table) -> dict[str, str]:
    """The same for the training file's columns, with or without its target and dropped ones."""
    present, columns, target = list(table.frame), layout["columns"], layout["target"]
    layouts = [
        [name for name in columns if name in kept]
        for kept in ({*columns}, {*columns} - {target}, {*features, target}, {*features})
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
