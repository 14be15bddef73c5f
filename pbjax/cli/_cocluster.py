"""`pbjax cocluster`, and `pbjax predict` for the models that it saves."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pbjax._numerics.rounding import digits
from pbjax.cli._dataset import note_left_out, without_gaps
from pbjax.cli._printing import check_destination, say, still_working_if_unread, write_csv
from pbjax.cli._reading import read_once, reader, require_fractions, require_order
from pbjax.data import DataError, Table
from pbjax.data._errors import counted, listing, show
from pbjax.data._text import MISSING
from pbjax.estimators import CoClustering, GraphClustering
from pbjax.models.coclustering._ratings import Scale
from pbjax.storage import TableModel, replacing

_IMAGES = (".png", ".pdf", ".svg")


def run(arguments: argparse.Namespace) -> int:
    """Read, train, print and save."""
    a, remarks = arguments, sys.stderr if arguments.json else sys.stdout
    model = _model(a)
    scale = Scale.of(model.labels, model.loss)
    _check_outputs(a)
    wanted = [a.row, a.column, a.value]
    is_text = isinstance(scale.labels[0], str)
    table = read_once(a, text=a.drop, labels=wanted[: 2 + is_text])
    names = _columns(table, wanted)
    if not is_text:
        require_fractions(table, names[2], "--labels", (scale.labels[0], scale.labels[-1]))
    values = table.frame[names[2]]
    frame = table.frame[values.notna() & ~values.isin(MISSING.difference(scale.labels))]
    pairs, ratings = _identifiers(frame, names[:2]), _on_scale(frame[names[2]], scale)
    sides = " and ".join(f"{show(k)} ({pairs[k].nunique():,} different)" for k in pairs)
    with still_working_if_unread(any([a.save, a.assignments, a.plot])):
        say(f"Read {a.file}: {'; '.join(table.notes)}.", remarks)
        say(f"{counted(len(ratings), 'value')} of {show(names[2])}, by {sides}.", remarks)
        print(file=remarks, flush=True)

    model.fit(pairs, ratings, groups="independent" if a.independent else None)
    note_left_out(model, len(table.frame) - len(frame), "value")
    written = []
    if a.save is not None:
        model.save(a.save, table=_layout(table, names))
        written.append(f"Saved the model to {a.save}.")
    if a.assignments is not None:
        _write_assignments(a.assignments, model, ["node"] if a.graph else names)
        written.append(f"Wrote each item's cluster to {a.assignments}.")
    if a.plot is not None:
        _draw(a.plot, model, pairs, ratings)
        written.append(f"Drew the reordered table in {a.plot}.")
    print(model.certificate_.to_json() if a.json else model.certificate_, flush=True)
    for paragraph in _remarks(model, scale, ratings):
        print(file=remarks)
        say(paragraph, remarks)
    for line in written:
        say(line, remarks)
    return 0


def predictions(saved: TableModel, arguments: argparse.Namespace) -> list[Any]:
    """A saved clustering's prediction for each row of a table."""
    model, layout = saved.model, saved.layout
    axes = model.cells_.ndim - 1
    layout = layout or {"columns": [], "named": False, "used": [str(k + 1) for k in range(axes)]}
    with reader(arguments) as read:
        table = read(expected=layout["columns"], labels=layout["used"])
        wanted = _identifier_columns(table, layout)
        if wanted != layout["used"]:
            table = read(expected=layout["columns"], labels=wanted)
    pairs = _identifiers(table.frame, [table.column(name) for name in wanted])
    for axis, name in enumerate(pairs):
        if model.items_[axis % len(model.items_)].dtype != object:
            if not pairs[name].str.fullmatch(r"[+-]?[0-9]{1,18}").all():
                raise DataError(
                    f"the model knows whole numbers, and column {show(name)} has others"
                )
            pairs[name] = pairs[name].astype(np.int64)
    say(f"Read {arguments.file}: {'; '.join(table.notes)}.", sys.stderr)
    pairs = pairs.set_axis(range(axes), axis=1)  # they were picked by name or by position above
    if new := int((model._places(pairs)[0] < 0).any(axis=1).sum()):
        say(f"{counted(new, 'row')} with an item that is new to the model.", sys.stderr)
    return model.predict(pairs).tolist()


def _identifier_columns(table: Table, layout: Mapping[str, Any]) -> list[str]:
    """The columns of identifiers: by name, or where they were in training, or else all."""
    if table.has_header and layout["named"]:
        return layout["used"]
    require_order(table, "this model knows no names, so give every line the same keys")
    if table.frame.shape[1] == len(layout["columns"]):
        return [str(layout["columns"].index(name) + 1) for name in layout["used"]]
    return [str(k + 1) for k in range(len(layout["used"]))]


def _layout(table: Table, names: Sequence[str]) -> dict[str, Any]:
    return {"columns": list(table.frame), "named": table.has_header, "used": names[:2]}


def _model(a: argparse.Namespace) -> CoClustering | GraphClustering:
    settings = {"labels": a.labels and _numbers_if_all(a.labels), "random_state": a.seed}
    settings |= {
        name: getattr(a, name) for name in ("loss", "delta", "prior", "bound", "predictor")
    }
    settings |= {"beta": _numbers_if_all([a.beta])[0], "choose_clusters": a.choose_clusters}
    for option in ("clusters", "shape"):
        if (given := getattr(a, option)) and len(given) != (1 if a.graph else 2):
            needed = "one number with --graph" if a.graph else "two numbers: rows and columns"
            raise ValueError(f"--{option} needs {needed}")
    model: Any = CoClustering(shape=a.shape)
    if a.graph:
        model = GraphClustering(n_nodes=a.shape and a.shape[0], directed=a.graph == "directed")
    settings["n_clusters"] = a.clusters and (a.clusters[0] if a.graph else a.clusters)
    return model.set_params(**{k: v for k, v in settings.items() if v is not None})


def _numbers_if_all(words: Sequence[str]) -> list[Any]:
    for kind in (int, float):
        try:
            return [kind(word) for word in words]
        except ValueError:
            continue
    return list(words)


def _check_outputs(a: argparse.Namespace) -> None:
    paths = {f"--{k}": path for k in ("save", "assignments", "plot") if (path := getattr(a, k))}
    for option, path in paths.items():
        check_destination(option, path, a.file)
    if len({path.resolve() for path in paths.values()}) < len(paths):
        raise ValueError(f"{' and '.join(paths)} need different files")
    if a.plot is not None:
        if a.plot.suffix.lower() not in _IMAGES:
            raise ValueError(f"--plot needs a name that ends in {' or '.join(_IMAGES)}")
        try:
            import pbjax.plot  # noqa: F401
        except ImportError as error:
            raise ValueError(str(error)) from None


def _columns(table: Table, wanted: Sequence[str]) -> list[str]:
    if table.frame.shape[1] < len(wanted):
        raise DataError("three columns are needed: the row, the column and the value of each entry")
    if any(name.isdecimal() and name not in table.frame for name in wanted):
        require_order(table, "name them with --row, --column and --value")
    names = [table.column(name) for name in wanted]
    if len(set(names)) < len(names):
        raise DataError(f"--row, --column and --value must differ, and are {listing(names)}")
    return names


def _identifiers(frame: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    """As text. A spreadsheet may have written the whole number 7 as 7.0."""
    columns = {name: without_gaps(frame[name], "the identifier") for name in names}
    return pd.DataFrame(
        {k: x.str.replace(r"^(-?[0-9]+)\.0$", r"\1", regex=True) for k, x in columns.items()}
    )


def _on_scale(ratings: pd.Series, scale: Scale) -> pd.Series:
    if ratings.empty:
        raise DataError(f"column {show(ratings.name)} is empty: name the values with --value")
    if ratings.dtype.kind == "O" and not isinstance(scale.labels[0], str):
        raise DataError(
            f"column {show(ratings.name)} holds text: name the values with --value, or pass "
            "--loss zero_one and list the words with --labels"
        )
    low, high = scale.labels[0], scale.labels[-1]
    if (
        outside := ~(ratings.between(low, high) if scale.power else ratings.isin(scale.labels))
    ).any():
        raise DataError(
            f"column {show(ratings.name)} is {show(str(ratings[outside].iloc[0]))} in data row "
            f"{outside.idxmax() + 1}, off the scale {listing([*map(str, scale.labels)])}: declare "
            "the scale with --labels, or name the values with --value"
        )
    return ratings


def _remarks(model: Any, scale: Scale, ratings: pd.Series) -> list[str]:
    used = " × ".join(str(len(np.unique(side.argmax(axis=1)))) for side in model.assignments_)
    remarks = [f"β is {model.beta_:.3g}, and the items' likeliest clusters number {used}."]
    if model.holdout_ is not None:
        untrained, holdout = model.untrained_bound_, model.holdout_.bound
        remarks[0] += (
            f" At posterior = prior the bound is {digits(untrained, up=True)}. For comparison, the "
            f"hold-out bound of the prior's predictor is {digits(holdout, up=True)}."
        )
    constant = scale.worst * scale.constant_risk(scale.values(ratings.to_numpy()))
    if model.certificate_.bound >= constant:
        remedy = "More values for each item would help, or fewer clusters."
        if model.prior != "learned":
            remedy = "--prior learned is usually far tighter."
        elif model.certificate_.factor > 1:
            remedy = "With --predictor gibbs the bound is half as large."
        remarks.append(
            f"This bound is no better than predicting one label throughout, which errs by "
            f"{constant:.4g} on these values. {remedy}"
        )
    return remarks


def _write_assignments(path: Path, model: Any, axes: Sequence[str]) -> None:
    lines: list[list[Any]] = [["axis", "item", "cluster", "probability"]]
    for axis, items, rows in zip(axes, model.items_, model.assignments_, strict=False):
        found = zip(items, rows.argmax(axis=1), rows.max(axis=1), strict=True)
        lines += ([axis, item, cluster, f"{chance:.6g}"] for item, cluster, chance in found)
    write_csv(path, lines)


def _draw(path: Path, model: Any, pairs: pd.DataFrame, ratings: pd.Series) -> None:
    from matplotlib.figure import Figure

    from pbjax import plot

    figure = Figure((8, 6), layout="constrained")
    plot.reordered(model, pairs, ratings, ax=figure.subplots())
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=150)
