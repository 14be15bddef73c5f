"""The command `pbjax cocluster`: co-cluster a table's observed entries, and bound the error."""

import argparse
import contextlib
from typing import Any

import numpy as np
import pandas as pd

from pbjax._numerics.rounding import digits
from pbjax.cli import _columns
from pbjax.cli._output import Report, write_csv
from pbjax.data._cells import MISSING
from pbjax.data._errors import DataError, counted, listing, show
from pbjax.estimators import CoClustering, GraphClustering
from pbjax.storage import replacing


def run(a: argparse.Namespace) -> None:
    """Clusters a table's rows and columns, writes the files and prints the certificate."""
    model, report = _model(a), Report(a)
    if a.plot is not None:
        if a.plot.suffix.lower() not in (".png", ".pdf", ".svg"):
            raise ValueError("--plot needs a name that ends in .png, .pdf or .svg")
        try:
            from pbjax import plot
        except ImportError as error:
            raise ValueError(str(error)) from None
    scale, wanted = sorted(model.labels), [a.row, a.column, a.value]
    is_text = isinstance(scale[0], str)
    with _columns.reader(a) as read:
        table = read(text=a.drop, labels=wanted if is_text else wanted[:2])
    if any(name.isdecimal() and name not in table.frame for name in wanted):
        _columns.require_order(table, "name them with --row, --column and --value")
    names = [table.column(name) for name in wanted]
    if len(set(names)) < len(names):
        raise DataError(f"--row, --column and --value must differ, and are {listing(names)}")
    ratings = table.frame[names[2]].dropna()
    ratings = ratings[~ratings.isin(MISSING.difference(scale))]
    if ratings.empty or (ratings.dtype == object and not is_text):
        raise DataError(
            f"column {show(names[2])} holds text, or nothing: name the values with --value, or "
            "pass --loss zero_one and list the words with --labels"
        )
    if not is_text:
        _columns.within(table, ratings, (scale[0], scale[-1]), "--labels")
    if model.loss == "zero_one":
        _columns.require(ratings, ratings.isin(scale), "which is not among --labels")
    pairs = _columns.items(table.frame.loc[ratings.index, names[:2]])
    sides = " and ".join(f"{show(k)} ({pairs[k].nunique():,} different)" for k in pairs)
    summary = f"{counted(len(ratings), 'value')} of {show(names[2])}, by {sides}."
    report.say(_columns.how_read(a.file, table), summary, "")

    model.fit(pairs, ratings, groups="independent" if a.independent else None)
    _columns.note_left_out(model, len(table.frame) - len(ratings), "value")
    if a.save is not None:
        layout = {"columns": list(table.frame), "named": table.has_header, "used": names[:2]}
        model.save(a.save, table=layout)
    if a.assignments is not None:
        lines: list[Any] = [("axis", "item", "cluster", "probability")]
        axes = ["node"] if a.graph else names
        for axis, items, rows in zip(axes, model.items_, model.assignments_, strict=False):
            found = zip(items, rows.argmax(axis=1), rows.max(axis=1), strict=True)
            lines += ((axis, item, cluster, f"{chance:.6g}") for item, cluster, chance in found)
        write_csv(a.assignments, lines)
    if a.plot is not None:
        from matplotlib.figure import Figure

        figure = Figure((8, 6), layout="constrained")
        plot.reordered(model, pairs, ratings, ax=figure.subplots())
        with replacing(a.plot) as file:
            figure.savefig(file, format=a.plot.suffix[1:].lower(), dpi=150)
    used = " × ".join(str(len(np.unique(side.argmax(axis=1)))) for side in model.assignments_)
    about = f"β is {model.beta_:.3g}, and the items' likeliest clusters number {used}."
    if model.holdout_ is not None:
        about += (
            f" At posterior = prior the bound is {digits(model.untrained_bound_, up=True)}. The "
            f"hold-out bound of the prior's predictor is {digits(model.holdout_.bound, up=True)}."
        )
    report.conclude(model.certificate_, about, _advice(model, ratings))


def _model(a: argparse.Namespace) -> Any:
    """Returns the estimator that the options describe."""
    for option in ("clusters", "shape"):
        if (given := getattr(a, option)) and len(given) != (1 if a.graph else 2):
            needed = "one number with --graph" if a.graph else "two numbers: rows and columns"
            raise ValueError(f"--{option} needs {needed}")
    model: Any = CoClustering(shape=a.shape)
    if a.graph:
        model = GraphClustering(n_nodes=a.shape and a.shape[0], directed=a.graph == "directed")
    settings = {k: getattr(a, k) for k in ("loss", "delta", "prior", "bound", "predictor")}
    settings |= {"labels": a.labels and _numbers_if_all(a.labels), "random_state": a.seed}
    settings |= {"beta": _numbers_if_all([a.beta])[0], "choose_clusters": a.choose_clusters}
    settings["n_clusters"] = a.clusters and (a.clusters[0] if a.graph else a.clusters)
    return model.set_params(**{k: v for k, v in settings.items() if v is not None})


def _numbers_if_all(words: list[str]) -> list[Any]:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return [kind(word) for word in words]
    return words


def _advice(model: Any, ratings: pd.Series) -> str | None:
    """Says what would help, if the bound is no better than the loss of the best single label."""
    power = {"absolute": 1, "squared": 2}.get(model.loss)
    losses = (abs(ratings - x) ** power if power else ratings != x for x in model.labels)
    if model.certificate_.bound < (constant := min(loss.mean() for loss in losses)):
        return None
    remedy = "More values for each item would help, or fewer clusters."
    if model.prior != "learned":
        remedy = "--prior learned is usually far tighter."
    return f"This bound is no better than predicting one label, at {constant:.4g} here. {remedy}"
