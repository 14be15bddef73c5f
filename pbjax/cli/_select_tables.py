"""The tables of `pbjax select`: a column for each model, or lm-evaluation-harness's samples."""

import argparse
import json
from typing import NamedTuple

import pandas as pd

from pbjax.cli._dataset import within_range, without_gaps
from pbjax.cli._identifiers import (
    REMEDY,
    is_count,
    repeated_example,
)
from pbjax.cli._reading import require_fractions, truths_as_numbers
from pbjax.data import DataError, Table
from pbjax.data._errors import listing, show
from pbjax.data._json_lines import about_samples
from pbjax.data._numbers import is_number
from pbjax.estimators._numbering import is_identifier

_FAILED = "give a model that failed the worst value, and delete only rows that are no examples"


class Candidates(NamedTuple):
    """What `pbjax select` chooses among.

    Attributes:
        values: A row for each example, and a column of losses or scores for each candidate.
        are_truths: Whether all of them were written as True or False.
        left_out: The names of the file's other columns, under the reason.
        are_metrics: Whether the candidates are ways to score one model.
    """

    values: pd.DataFrame
    groups: pd.Series | None
    are_truths: bool
    left_out: dict[str, list[str]]
    are_metrics: bool = False


def candidates(table: Table, a: argparse.Namespace, ends: tuple[float, float]) -> Candidates:
    """Check every column, and that no example is counted twice."""
    frame = table.frame
    groups = None if a.group is None else without_gaps(frame[table.column(a.group)], "the group")
    if about := about_samples(frame.columns):
        aside = {*about, *table._writing.verbatim, *map(table.column, a.drop)}
        return _metrics(frame, [name for name in frame if name not in aside], groups, ends)
    aside = {*map(table.column, a.drop if groups is None else [*a.drop, a.group])}
    kept = {*map(table.column, a.keep)}
    names = [name for name in frame if name not in aside]
    identifiers = [name for name in names if is_identifier(name) and name not in kept]
    columns = {name: _numbers(frame[name]) for name in names if name not in identifiers}
    models = {name: column for name, column in columns.items() if column is not None}
    for name, column in models.items():
        _require_complete(column)
        require_fractions(table, name, "--range", ends)
        try:
            within_range(column, *ends)
        except DataError as error:
            raise DataError(f"{error} (a column that is no model's needs --drop)") from None
        if name not in kept and (column.nunique() == 1 or is_count(column)):
            sign = "never changes, like a setting" if column.nunique() == 1 else "counts the rows"
            raise DataError(
                f"column {show(name)} {sign}: pass it to --drop, or to --keep if it is a model's"
            )
    if not models:
        raise DataError("there must be a column of losses for at least one model")
    if groups is None and not a.independent:
        if repeat := repeated_example(frame.drop(columns=[*models])):
            raise DataError(f"{repeat}: {REMEDY}")
        if table._writing.index_repeats:
            raise DataError(f"the unnamed row index repeats: give it a name and {REMEDY}")
    left_out = {
        "as identifiers": identifiers,
        "as text": [name for name in columns if name not in models],
    }
    are_truths = all(frame[name].dtype.kind == "O" for name in models)
    return Candidates(pd.DataFrame(models), groups, are_truths, left_out)


def _metrics(
    frame: pd.DataFrame, names: list[str], groups: pd.Series | None, ends: tuple[float, float]
) -> Candidates:
    """A row for each question, and a column for each metric under each filter."""
    if "metrics" in frame:  # older versions do not list them
        listed = " ".join(frame["metrics"].dropna().unique())
        names = [name for name in names if json.dumps(name, ensure_ascii=False) in listed]
    columns = {name: _numbers(frame[name]) for name in names}
    numbers = {name: column for name, column in columns.items() if column is not None}
    scores = {name: x for name, x in numbers.items() if x.dropna().between(*ends).all()}
    # Each task numbers its questions from 0, so only their content tells them apart.
    content = [k for k in frame if k.partition(".")[0] in ("doc", "doc_hash")] or ["doc_id"]
    questions = frame.groupby(content, sort=False, dropna=False).ngroup()
    filters = frame.get("filter", pd.Series("", frame.index)).fillna("")
    values = {}
    for name, column in scores.items():
        for label, lines in column.groupby(filters, sort=False):
            if lines.notna().any():
                _require_complete(lines)
                key = f"{name},{label}" if filters.nunique() > 1 else name
                values[key] = lines.groupby(questions).mean()
                if (lacking := ~questions.isin(questions[lines.index])).any():
                    raise DataError(
                        f"the question in data row {lacking.idxmax() + 1} has no line for the "
                        f"filter {show(label)}: give the whole file of one task"
                    )
    if not values:
        raise DataError(
            f"no metric gives each question a number within --range {ends[0]:g} {ends[1]:g}"
            + f": the file has {listing(names)}" * bool(names)
        )
    left_out = {
        "as not one number for each question": [name for name in names if name not in numbers],
        "as outside --range": [name for name in numbers if name not in scores],
    }
    are_truths = all(frame[name].dtype.kind == "O" for name in scores)
    are_truths &= not pd.concat([questions, filters], axis=1).duplicated().any()
    groups = None if groups is None else groups.groupby(questions).first()
    return Candidates(pd.DataFrame(values), groups, are_truths, left_out, are_metrics=True)


def _numbers(column: pd.Series) -> pd.Series | None:
    """A column as numbers, or None for one of text, such as prompts."""
    if column.dtype.kind != "O":
        return column
    if (flags := truths_as_numbers(column)) is not None:
        return flags
    # To leave out a model because it sometimes failed would shorten the list for free.
    cells = column.dropna().head(1000).str.lower()
    if (cells.isin(["true", "false"]) | cells.map(is_number)).mean() > 0.1:
        raise DataError(
            f"column {show(column.name)} mixes values with words: give a model that failed a "
            "value too, or pass --drop if the column is no model's"
        )
    return None


def _require_complete(column: pd.Series) -> None:
    try:
        without_gaps(column, "the value of")
    except DataError as error:
        raise DataError(f"{error}: {_FAILED}. A column that is no model's needs --drop") from None
