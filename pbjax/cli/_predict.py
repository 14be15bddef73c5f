"""`pbjax predict`."""

import argparse
import csv
import sys
from collections.abc import Mapping
from typing import Any

import pandas as pd

from pbjax.cli._arguments import reading_options
from pbjax.cli._printing import cell, say
from pbjax.data import DataError, Table, read_table
from pbjax.data._errors import listing
from pbjax.data._names import fold
from pbjax.estimators import PACBayesClassifier, _storage


def run(arguments: argparse.Namespace) -> int:
    """Print one label for each row, under a header."""
    model, layout = _storage.read(PACBayesClassifier, arguments.model)
    names = getattr(model, "feature_names_in_", None)
    features = [str(i + 1) for i in range(model.n_features_in_)] if names is None else list(names)
    layout = layout or {"columns": features, "named": names is not None, "target": None}
    texts = [name for name, is_text in zip(features, model._is_text, strict=True) if is_text]

    def read(text: list[str]) -> Table:
        options = reading_options(arguments)
        return read_table(arguments.file, text=text, expected=layout["columns"], **options)

    table = read(texts + [name for name in layout["columns"] if name not in features])
    found = _locate(features, layout, table)
    if any(found[name] != name for name in found) and (texts or _has_text(table, found)):
        others = [name for name in table.frame if name not in found.values()]
        table = read([found[name] for name in texts] + others)
    say(f"Read {arguments.file}: {'; '.join(table.notes)}.", sys.stderr)

    frame: pd.DataFrame = table.frame[list(found.values())]
    labels = model.predict(frame.set_axis(range(len(found)) if names is None else names, axis=1))
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerows([cell(label)] for label in ["prediction", *labels.tolist()])
    return 0


def _has_text(table: Table, found: Mapping[str, str]) -> bool:
    return any(table.frame[name].dtype.kind == "O" for name in found.values())


def _locate(features: list[str], layout: Mapping[str, Any], table: Table) -> dict[str, str]:
    """The table's column for each feature: by name if both files have names, else by position."""
    present = list(table.frame)
    if table.has_header and layout["named"]:
        by_name = {fold(name): name for name in present}
        found = {
            name: name if name in present else by_name.get(fold(name), "") for name in features
        }
        if missing := [name for name in features if not found[name]]:
            raise DataError(f"the model needs columns that the file lacks: {listing(missing)}")
        return found
    unlabelled = [name for name in layout["columns"] if name != layout["target"]]
    for columns in (layout["columns"], unlabelled, features):
        if len(columns) == len(present):
            by_position = dict(zip(columns, present, strict=True))
            return {name: by_position[name] for name in features}
    sizes = " or ".join(map(str, sorted({len(features), len(unlabelled), len(layout["columns"])})))
    raise DataError(f"the file has {len(present)} columns to match by position, and needs {sizes}")
