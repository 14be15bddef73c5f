"""The command `pbjax select`: choose among models by their losses or lm-evaluation-harness logs."""

import argparse
import dataclasses
import json
import re

import numpy as np
import pandas as pd

from pbjax._numerics.checks import interval
from pbjax._numerics.rounding import digits
from pbjax.cli import _columns
from pbjax.cli._output import Report, write_csv
from pbjax.data import Table
from pbjax.data._cells import is_number
from pbjax.data._errors import DataError, counted, listing, show
from pbjax.data._text_formats import about_samples
from pbjax.models.finite import select

# Each row's loss or score under each candidate, the rows' groups, whether all values were written
# as True or False, and the names of the columns that were left out, under the reason.
Candidates = tuple[pd.DataFrame, pd.Series | None, bool, dict[str, list[str]]]

_SHOWN = 10
_MANY = 20  # fewer different values are more like categories than examples
_EXAMPLE = re.compile(
    r"(?i)(.*[\W_])?(question|prompt|query|problem|item|example|input)([\W_]text)?"
)
_FAILED = "but a model that failed needs the worst value, and a column that is no model's, --drop"


def run(a: argparse.Namespace) -> None:
    """Weights the table's models, and prints the certificate of the mixture or the single best."""
    if not (a.scores or a.losses):
        raise ValueError("pass --scores if higher is better, or --losses if lower is better")
    ends, report = interval("--range", a.range), Report(a)
    aside = [*a.drop, *([] if a.group is None else [a.group])]
    with _columns.reader(a) as read:
        table = read(text=aside)
    groups = None if a.group is None else _columns.complete(table.frame[table.column(a.group)])
    names = [name for name in table.frame if name not in map(table.column, aside)]
    are_metrics = bool(about_samples(table.frame))
    find = _metrics if are_metrics else _models
    values, groups, are_truths, left_out = find(table, names, groups, a)
    options = {"delta": a.delta, "bound": a.bound, "scores": a.scores, "loss_range": ends}
    options["zero_one"] = a.zero_one or (are_truths and ends == (0, 1))
    options["groups"] = "independent" if a.independent else groups
    found = select(values.to_numpy(float), **options)
    if a.weights is not None:
        weights = zip(values, found.weights.tolist(), strict=True)
        write_csv(a.weights, [("model", "weight"), *weights])

    row, column = ("question", "metric") if are_metrics else ("row", "model")
    left = "".join(f" Left out as {why}: {listing(x)}." for why, x in left_out.items() if x)
    size = f"{counted(len(values), row)}, {counted(values.shape[1], column)}."
    report.say(_columns.how_read(a.file, table), size + left, "")
    report.say(f"  weight {'mean score' if a.scores else 'mean loss':>10}  {column}", wrap=False)
    for k in np.argsort(-found.weights, kind="stable")[:_SHOWN]:
        losses = values.iloc[:, k]
        report.say(f"{found.weights[k]:8.4f} {losses.mean():10.4g}  {losses.name}", wrap=False)
    if values.shape[1] > _SHOWN:
        report.say(f"  and {values.shape[1] - _SHOWN:,} more; --weights writes them all")
    best = values.columns[found.best]
    mixed = "drawing a model by these weights for every prediction", found.certificate
    single = f"the single best {column}, {show(best)}", found.best_certificate
    is_single = a.single or are_metrics  # nobody draws a metric at random
    (about, certificate), (other, second) = (single, mixed) if is_single else (mixed, single)
    comparison = (
        f"{'Without' if a.single else 'With'} --single it would be for {other}, with the bound "
        f"{digits(second.bound, up=not a.scores)}. To take the better of the two costs both δ."
    )
    if are_metrics:
        said = f"A row is one question, with the mean of {best!r} over its lines."
        certificate = dataclasses.replace(certificate, assumptions=(*certificate.assumptions, said))
    report.say("", f"The certificate is for {about}.")
    report.conclude(certificate, None if are_metrics else comparison)


def _models(
    table: Table, names: list[str], groups: pd.Series | None, a: argparse.Namespace
) -> Candidates:
    """Reads each numeric column as one model's losses, and raises if an example occurs twice."""
    frame, kept = table.frame, {*map(table.column, a.keep)}
    identifiers = [name for name in names if _columns.is_identifier(name) and name not in kept]
    models = _numeric(frame, [name for name in names if name not in identifiers])
    for name, column in models.items():
        _columns.require(column, column.notna(), _FAILED)
        try:
            _columns.within(table, column, a.range, "--range")
        except DataError as error:
            raise DataError(f"{error} (a column that is no model's needs --drop)") from None
        is_count = _is_even(column) and (np.diff(np.unique(column)) == 1).all()
        if name not in kept and (is_count or column.nunique() == 1):
            sign = "counts the rows" if is_count else "never changes, like a setting"
            remedy = "pass it to --drop, or to --keep if it is a model's"
            raise DataError(f"column {show(name)} {sign}: {remedy}")
    if not models:
        raise DataError("there must be a column of losses for at least one model")
    if groups is None and not a.independent:
        _columns.refuse_repeats(_examples(frame.drop(columns=[*models])), _columns.GROUP_IT)
        if table._reading.index_repeats:
            remedy = f"name it and {_columns.GROUP_IT}, or pass --independent"
            raise DataError(f"the unnamed row index repeats: {remedy}")
    texts = [name for name in names if name not in models and name not in identifiers]
    are_truths = all(frame[name].dtype == object for name in models)
    return pd.DataFrame(models), groups, are_truths, {"identifiers": identifiers, "text": texts}


def _examples(frame: pd.DataFrame) -> pd.DataFrame:
    """Returns the columns that may identify an example, since equal losses do not prove a copy."""

    def is_varied(values: pd.Series) -> bool:
        is_measured = (pd.to_numeric(values, errors="coerce") % 1 > 0).any()
        return not is_measured and values.nunique() >= max(_MANY, len(values) ** 0.5)

    named = [k for k in frame if _columns.is_identifier(k) or _EXAMPLE.fullmatch(k)]
    # Beside a column that tells all rows apart, one of few values is a category.
    least = _columns.FEWEST_SUBJECTS if any(frame[k].is_unique for k in named) else 3
    named = [k for k in named if frame[k].nunique() >= least]
    is_asked_once = any(_EXAMPLE.fullmatch(k) and frame[k].is_unique for k in named)
    even = [k for k in frame if _is_even(frame[k]) and not is_asked_once]
    return frame[[*(named or (k for k in frame if is_varied(frame[k]))), *even]]


def _is_even(values: pd.Series) -> bool:
    """Tells whether a column has at least 20 distinct values, all equally frequent."""
    return values.nunique() >= _MANY and values.value_counts().nunique() == 1


def _metrics(
    table: Table, names: list[str], groups: pd.Series | None, a: argparse.Namespace
) -> Candidates:
    """Reshapes an lm-evaluation-harness log: a row per question, a column per metric and filter."""
    frame, about = table.frame, about_samples(table.frame)
    names = [name for name in names if name not in about]
    if "metrics" in frame:  # older versions do not list them
        listed = " ".join(frame["metrics"].dropna().unique())
        names = [name for name in names if json.dumps(name, ensure_ascii=False) in listed]
    numbers = _numeric(frame, names)
    scores = {name: x for name, x in numbers.items() if x.dropna().between(*a.range).all()}
    # Each task numbers its questions from 0, so only their content tells them apart.
    content = [k for k in frame if k.partition(".")[0] in ("doc", "doc_hash")] or ["doc_id"]
    questions = frame.groupby(content, sort=False, dropna=False).ngroup()
    filters = frame.get("filter", pd.Series("", frame.index)).fillna("")
    values = {}
    for name, column in scores.items():
        for label, lines in column.groupby(filters, sort=False):
            if lines.notna().any():
                key = f"{name},{label}" if filters.nunique() > 1 else name
                _columns.require(lines, lines.notna(), _FAILED)
                fault = f"which has no line for the filter {show(label)}: give the whole log"
                _columns.require(frame["doc_id"], questions.isin(questions[lines.index]), fault)
                values[key] = lines.groupby(questions).mean()
    if not values:
        raise DataError(f"no metric among [{listing(names)}] is a number within --range")
    left_out = {
        "not one number for each question": [name for name in names if name not in numbers],
        "outside --range": [name for name in numbers if name not in scores],
    }
    are_truths = all(frame[name].dtype == object for name in scores)
    are_truths &= not pd.concat([questions, filters], axis=1).duplicated().any()
    groups = None if groups is None else groups.groupby(questions).first()
    return pd.DataFrame(values), groups, are_truths, left_out


def _numeric(frame: pd.DataFrame, names: list[str]) -> dict[str, pd.Series]:
    """Returns the named columns that hold numbers or booleans, and leaves out those of text."""
    found = {}
    for name in names:
        try:
            found[name] = _columns.numbers(frame[name])
        except DataError:
            # To leave out a model because it sometimes failed would shorten the list for free.
            cells = frame[name].dropna().head(1000).str.lower()
            if (cells.isin(["true", "false"]) | cells.map(is_number)).mean() > 0.1:
                raise DataError(f"column {show(name)} mixes values with words, {_FAILED}") from None
    return found
