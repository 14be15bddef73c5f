"""The command `pbjax certify`: train a model on a table, and bound its true error."""

import argparse
import re
import warnings
from typing import Any

import numpy as np
import pandas as pd

from pbjax._numerics.checks import POSITIVE, interval, scalar
from pbjax.cli import _columns
from pbjax.cli._output import Report
from pbjax.data import Table, load_example
from pbjax.data._cells import PERCENT, is_blank, is_number, parse
from pbjax.data._errors import DataError, counted, listing, show
from pbjax.estimators import PACBayesClassifier, PACBayesRegressor

_FEW_CLASSES = 20
_SPREADSHEET_ERROR = r"#(DIV/0!|NAME\?|NULL!|NUM!|REF!|VALUE!)"


def run(a: argparse.Namespace) -> None:
    """Trains a model on a table, saves it and prints its certificate."""
    model, report, table = _model(a), Report(a), _table(a)
    target, names = _target_and_features(table, a)
    labels, units = table.frame[target].dropna(), table._reading.units
    if a.task == "regression":
        labels = _columns.within(table, labels, a.range or (-np.inf, np.inf), "--range")
        if (a.band or 0) >= 1 and units.get(target) == PERCENT:
            raise DataError("the target holds percentages, so 5% is 0.05: give --band so too")
        about = f"runs from {labels.min():g} to {labels.max():g}"
    else:
        labels = _classes(labels)
        about = f"has {labels.nunique():,} classes: {listing([*map(str, np.unique(labels))], 6)}"
    frame = table.frame if len(labels) == len(table.frame) else table.frame.loc[labels.index]
    groups = None if a.group is None else _columns.complete(frame[table.column(a.group)])
    if groups is None and not a.independent:
        subjects = _columns.identifiers(table.frame.drop(columns=target))
        _columns.refuse_repeats(subjects, _columns.GROUP_IT)
    free = [name for name in names if name not in map(table.column, a.text)]
    dates = {name: form for name in free if (form := _columns.date_format(frame[name]))}
    features = frame[names].copy(deep=False)
    for name, form in dates.items():
        features[name] = _columns.as_days(frame[name], form)

    grouped = "" if groups is None else f" in {counted(groups.nunique(), 'group')}"
    texts = f" ({count:,} of them text)" if (count := sum(features.dtypes == "object")) else ""
    size = f"{counted(len(labels), 'row')}{grouped}, {counted(len(names), 'feature')}{texts}"
    as_days = f" The dates in {listing([*dates])} count as days." if dates else ""
    summary = f"{size}. The target {show(target)} {about}.{as_days}"
    report.say(_columns.how_read(a.file or a.example, table), summary, "")
    useless = _useless_columns(features, labels)

    model.fit(features, labels, groups="independent" if a.independent else groups)
    _columns.note_left_out(model, len(table.frame) - len(labels), "label")
    if a.save is not None:
        model._table_layout = {  # what `pbjax predict` needs to read another file in the same way
            "columns": list(table.frame),
            "named": table.has_header,
            "target": target,
            "ignored": [*useless, *features.columns[~model._is_text][list(model._left_out)]],
            "units": {name: unit for name, unit in units.items() if name in features},
            "dates": dates,
            "decimal": table._reading.decimal,
        }
        model.save(a.save)
    report.conclude(model.certificate_, _advice(model, labels, groups))


def _model(a: argparse.Namespace) -> Any:
    """Returns the estimator that the options describe."""
    predictor = a.predictor or ("gibbs" if a.prior == "sequential" else "deterministic")
    shared = {"delta": a.delta, "kernel": a.kernel, "prior": a.prior, "predictor": predictor}
    if a.task == "classification":
        if stray := [k for k in ("range", "band", "loss", "bound") if getattr(a, k) is not None]:
            raise ValueError(f"--{stray[0]} needs --task regression")
        return PACBayesClassifier(**shared, random_state=a.seed)
    loss = a.loss or ("absolute" if a.band is None else "band")
    if (loss in ("absolute", "squared")) != (a.band is None):
        fault = "needs --band WIDTH, in the target's units" if a.band is None else "takes no --band"
        raise ValueError(f"--loss {loss} {fault}")
    if a.range is None and a.band is None:
        raise ValueError(
            "--task regression needs --range LO HI: the lowest and highest target that can occur, "
            "known without looking at these rows. Or give --prior origin and --band WIDTH"
        )
    if a.prior == "sequential":
        raise ValueError("--task regression has a learned prior, or else --prior origin")
    if a.prior == "learned" and (a.band is not None or predictor == "gibbs"):
        flag = "--predictor gibbs" if a.band is None else "--band"
        raise ValueError(f"with --task regression, {flag} needs --prior origin")
    shared["band"] = None if a.band is None else scalar("--band", a.band, POSITIVE)
    shared["target_range"] = a.range and interval("--range", a.range)
    return PACBayesRegressor(**shared, loss=loss, bound=a.bound or "best", random_state=a.seed)


def _table(a: argparse.Namespace) -> Table:
    """Reads the table, with its class labels as they were written."""
    if a.example is not None:
        if a.text:
            raise ValueError("--text is for a file")
        return load_example(a.example)
    text = [*a.drop, *a.text, *([] if a.group is None else [a.group])]
    with _columns.reader(a) as read:
        if a.task == "regression" or a.target is not None:
            return read(text=text, labels=[] if a.task == "regression" else [a.target])
        table = read(text=text, last_is_label=True)
        target, _ = _target_and_features(table, a)
        # The guess is wrong if the last column went to --text, or was empty and left out.
        return table if target in table._reading.label_names else read(text=text, labels=[target])


def _target_and_features(table: Table, a: argparse.Namespace) -> tuple[str, list[str]]:
    """Names the target and the features. The default target is the last column not set aside."""
    aside = {*map(table.column, [*a.drop, *([] if a.group is None else [a.group])])}
    names = [name for name in table.frame if name not in aside]
    if a.target is None:
        _columns.require_order(table, "name the column to predict with --target")
    elif table.column(a.target) in aside:
        raise DataError(f"the target {show(a.target)} is also given to --drop or --group")
    if len(names) < 2:
        raise DataError("there must be at least one column of features beside the target")
    target = names[-1] if a.target is None else table.column(a.target)
    return target, [name for name in names if name != target]


def _classes(labels: pd.Series) -> pd.Series:
    """Returns class labels as written, or as integers if they all print back as they came."""
    labels = labels.astype(str)
    errors = [label for label in labels.unique() if re.fullmatch(_SPREADSHEET_ERROR, label)]
    counts = _columns.require(labels, ~labels.isin(errors), "which is no label").value_counts()
    # Among numbers, a dash or the like is a missing label.
    blanks = [x for x, n in counts.items() if is_blank(x) and not (x.lower() == "none" and n > 1)]
    if len(others := counts.index.difference(blanks)) and all(map(is_number, others)):
        labels = labels[~labels.isin(blanks)]
    classes, name = sorted(labels.unique()), show(labels.name)
    remedy = "name the column of labels with --target"
    if len(classes) < 2:
        fault = f"has one class, {show(classes[0])}" if classes else "is empty"
        raise DataError(f"the target {name} {fault}: {remedy}")
    spellings: dict[tuple[float, str], list[str]] = {}
    for label in classes:
        if number := parse(label, ".") or parse(label, ","):
            spellings.setdefault((float(number[0]), number[1]), []).append(label)
    are_measured = all(map(is_number, classes)) and any(value % 1 for value, _ in spellings)
    if len(classes) > _FEW_CLASSES and (are_measured or len(classes) > len(labels) / 2):
        raise DataError(
            f"the target {name} has {len(classes):,} different values in {len(labels):,} rows, "
            f"like a measurement or an identifier: {remedy}, or pass --task regression"
        )
    if alike := next((group for group in spellings.values() if len(group) > 1), None):
        pair = f"The labels {show(alike[0])} and {show(alike[1])}"
        warnings.warn(f"{pair} are two classes, although they are equal as numbers.", stacklevel=1)
    are_integers = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", label) for label in classes)
    return labels.astype("int64" if are_integers else object)


def _useless_columns(features: pd.DataFrame, labels: pd.Series) -> list[str]:
    """Names the columns that are empty or text that never recurs, and warns of a leaked target.

    The model still gets such columns, since the bound's rows must not choose the features.
    """

    def is_renamed_target(column: pd.Series, target: pd.Series) -> bool:
        pairs, classes = len(set(zip(column, target, strict=True))), target.nunique()
        is_telling = classes <= len(target) / 10 or (column == target).all()
        return pairs == column.nunique() == classes and is_telling

    for name, column in features.items():
        # The first rows clear most columns quickly.
        if all(is_renamed_target(column.head(n), labels.head(n)) for n in (1000, len(labels))):
            advice = "Unless it is known when a prediction is made, leave it out with --drop."
            warnings.warn(f"Column {show(name)} repeats the target. {advice}", stacklevel=1)
        if column.isna().all():
            warnings.warn(f"Column {show(name)} is empty, so it is of no use.", stacklevel=1)
    return [k for k, x in features.items() if x.isna().all() or (x.dtype == object and x.is_unique)]


def _advice(model: Any, labels: pd.Series, groups: pd.Series | None) -> str | None:
    """Says what would help, if the bound is no better than the loss of the best constant."""
    certificate, said = model.certificate_, ""  # a classifier's certificate makes the comparison
    weights = np.ones(len(labels)) if groups is None else 1 / groups.map(groups.value_counts())
    weights = pd.Series(weights / weights.sum(), labels.index)
    if isinstance(model, PACBayesClassifier):
        constant = 1 - weights.groupby(labels).sum().max()
        luck = 2 * (constant * (1 - constant) / certificate.n) ** 0.5  # two standard errors
    else:
        loss: Any = {
            "absolute": abs,
            "squared": np.square,
            "band": lambda errors: abs(errors) > model.band,
            "inverted_gaussian": lambda errors: -np.expm1(-((errors / model.band) ** 2)),
        }[model.loss]
        guesses = [weights @ labels, *np.quantile(labels, np.linspace(0, 1, 101))]
        with np.errstate(over="ignore"):
            constant, luck = min(weights @ loss(labels - guess) for guess in guesses), 0
        said = f"This bound is no better than predicting a constant, at {constant:.4g} here. "
    if certificate.bound < constant:
        return None
    if certificate.empirical_risk >= min(0.9 * constant, constant - luck) and certificate.n >= 50:
        return f"{said}The model learned little, so more informative columns would help most."
    draws = "rows" if groups is None else "groups"
    return f"{said}More {draws} would help: four times as many halve the gap to the empirical risk."
