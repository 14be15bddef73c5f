"""A table, parted into features, labels and groups as the user asked."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pbjax._rows import Rows
from pbjax.certificates import Certificate
from pbjax.cli._features import as_days, date_format
from pbjax.cli._reading import equal_as_numbers, labels_as_written, require_fractions, require_order
from pbjax.data import DataError, Table
from pbjax.data._errors import counted, listing, show
from pbjax.data._numbers import parse

_FEW_CLASSES = 20


@dataclasses.dataclass(frozen=True)
class Dataset:
    """What `pbjax certify` trains on.

    Attributes:
        layout: What `pbjax predict` must know of the table, to read another in the same way.
    """

    features: pd.DataFrame
    labels: pd.Series
    groups: pd.Series | None
    unlabelled: int
    target_range: tuple[float, float] | None
    layout: dict[str, Any]

    @classmethod
    def of(
        cls,
        table: Table,
        target: str | None,
        group: str | None,
        drop: Sequence[str],
        target_range: tuple[float, float] | None = None,
        text: Sequence[str] = (),
    ) -> "Dataset":
        """A range means regression. The columns in `text` are categories, whatever they hold."""
        name, others = target_and_features(table, target, group, drop)
        if target_range is not None and np.isfinite(target_range).all():
            require_fractions(table, name, "--range", target_range)
        labels = table.frame[name]
        labels = labels_as_written(labels) if name in table._writing.verbatim else labels.dropna()
        frame = table.frame if len(labels) == len(table.frame) else table.frame.loc[labels.index]
        groups = None if group is None else without_gaps(frame[table.column(group)], "the group")
        labels = _classes(labels) if target_range is None else within_range(labels, *target_range)

        free = [column for column in others if column not in map(table.column, text)]
        dates = {column: form for column in free if (form := date_format(frame[column]))}
        features = frame[others].copy(deep=False)
        for column, form in dates.items():
            features[column] = as_days(frame[column], form)
        layout = {
            "columns": list(table.frame),
            "named": table.has_header,
            "target": name,
            "ignored": [k for k in others if _teaches_nothing(features[k])],
            "units": {k: unit for k, unit in table._writing.units.items() if k in features},
            "dates": dates,
            "decimal": table._writing.decimal,
        }
        unlabelled = len(table.frame) - len(labels)
        return cls(features, labels, groups, unlabelled, target_range, layout)

    def summary(self) -> str:
        """The size of the task, in a sentence."""
        grouped = ""
        if self.groups is not None:
            grouped = f" in {counted(self.groups.nunique(), 'group')}"
        texts = sum(dtype.kind == "O" for dtype in self.features.dtypes)
        if self.target_range is None:
            classes = [str(label) for label in np.unique(self.labels)]
            values = f"has {len(classes):,} classes: {listing(classes, 6)}"
        else:
            values = f"runs from {self.labels.min():g} to {self.labels.max():g}"
        dates = f" The dates in {listing([*self.layout['dates']])} count as days."
        return (
            f"{counted(len(self.labels), 'row')}{grouped}, "
            f"{counted(self.features.shape[1], 'feature')}"
            f"{f' ({texts:,} of them text)' if texts else ''}. The target {show(self.labels.name)} "
            f"{values}.{dates if self.layout['dates'] else ''}"
        )

    def commonest_error(self) -> float:
        """The error on these rows of always guessing the commonest class."""
        if self.groups is None:
            return float(1 - self.labels.value_counts(normalize=True).max())
        weights = 1 / self.groups.map(self.groups.value_counts())
        return float(1 - weights.groupby(self.labels).sum().max() / weights.sum())

    def constant_error(self, power: int) -> float:
        """The mean error on these rows, to this power, of always predicting the best constant."""
        weights = Rows.labelled((), self.labels, groups=self.groups).weights
        median = np.quantile(self.labels, 0.5, weights=weights, method="inverted_cdf")
        constant = median if power == 1 else weights @ self.labels
        return float(weights @ abs(self.labels - constant) ** power)

    def constant_loss(self, loss: Callable[[np.ndarray], np.ndarray]) -> float:
        """The least mean `loss(errors)` on these rows of always predicting one percentile."""
        weights, y = Rows.labelled((), self.labels, groups=self.groups).weights, self.labels
        constants = np.quantile(y, np.linspace(0, 1, 101))
        with np.errstate(over="ignore"):
            return min(float(weights @ loss(y.to_numpy() - constant)) for constant in constants)

    def notes(self) -> Iterator[str]:
        """Signs that the guarantee may not mean what the user hopes."""
        for name in self.layout["ignored"]:
            if self.features[name].isna().all():
                yield f"Column {show(name)} is empty, so the model cannot use it."
        if self.target_range is None and (pair := equal_as_numbers(self.labels)):
            yield (
                f"The labels {show(pair[0])} and {show(pair[1])} are two classes, although they "
                "are equal as numbers. If they are one, write them alike."
            )
        for name, column in self.features.items():
            if _repeats(column, self.labels):
                yield (
                    f"Column {show(name)} repeats the target. Unless it is known when a prediction "
                    "is made, leave it out with --drop."
                )


def target_and_features(
    table: Table, target: str | None, group: str | None, drop: Sequence[str]
) -> tuple[str, list[str]]:
    """Their names. By default the target is the last column with no other role."""
    set_aside = {*map(table.column, [*drop, *([] if group is None else [group])])}
    names = [name for name in table.frame.columns if name not in set_aside]
    if target is not None and table.column(target) in set_aside:
        raise DataError(f"the target {show(target)} is also given to --drop or --group")
    if len(names) < 2:
        raise DataError("there must be at least one column of features beside the target")
    if target is None:
        require_order(table, "name the column to predict with --target")
    name = names[-1] if target is None else table.column(target)
    return name, [other for other in names if other != name]


def note_left_out(model: Any, rows: int, lacking: str) -> None:
    """Have a fitted estimator's certificates say that rows without a label were left out."""
    said = (
        f"Only rows that have a {lacking} matter: the guarantee leaves out the "
        f"{counted(rows, 'row')} without one, and new rows like them."
    )

    def noted(value: Any) -> Any:
        if isinstance(value, Certificate):
            return dataclasses.replace(value, assumptions=(*value.assumptions, said))
        names = {"certificate", "holdout", "process"} & vars(value).keys()
        parts = {name: noted(part) for name in names if (part := getattr(value, name))}
        return dataclasses.replace(value, **parts)

    if rows:
        trained = model._trained = noted(model._trained)
        model.certificate_, model.holdout_ = trained.certificate, trained.holdout


def _teaches_nothing(column: pd.Series) -> bool:
    """Whether a column is empty, or text of which nothing recurs, not even a gap.

    It is still given to the model, since the bound's rows must not choose the features.
    """
    return column.isna().all() or (column.dtype.kind == "O" and column.is_unique)


def _repeats(column: pd.Series, labels: pd.Series) -> bool:
    """Whether a column is the target, or names its classes in other words."""
    head = column.head(1000), labels.head(1000)  # enough to clear most columns quickly
    for own, target in head, (column, labels):
        is_renamed = len(set(zip(own, target, strict=True))) == own.nunique() == target.nunique()
        if not is_renamed or (target.nunique() > len(target) / 10 and not (own == target).all()):
            return False
    return True


def without_gaps(values: pd.Series, role: str) -> pd.Series:
    """A column with nothing missing."""
    if (gaps := values.isna()).any():
        raise DataError(f"{role} {show(values.name)} is missing in data row {gaps.idxmax() + 1}")
    return values


def within_range(values: pd.Series, low: float, high: float) -> pd.Series:
    """A column of numbers within the range that was declared."""
    if values.dtype.kind == "O" or values.empty:
        raise DataError(f"column {show(values.name)} must hold numbers")
    if (outside := ~values.between(low, high)).any():
        raise DataError(
            f"column {show(values.name)} is {values[outside].iloc[0]:g} in data row "
            f"{outside.idxmax() + 1}, outside --range {low:g} {high:g}"
        )
    return values


def _classes(labels: pd.Series) -> pd.Series:
    """The labels as whole numbers or text, if they look like classes."""
    name, count = show(labels.name), labels.nunique()
    remedy = "name the column of labels with --target"
    if count == 0:
        raise DataError(f"the target {name} is empty: {remedy}")
    if count == 1:
        raise DataError(f"the target {name} has one class, {show(str(labels.iloc[0]))}: {remedy}")
    numbers = [parse(str(label), ".") or parse(str(label), ",") for label in labels.unique()]
    fractions = all(numbers) and any(number and float(number[0]) % 1 for number in numbers)
    if count > _FEW_CLASSES and (fractions or count > len(labels) / 2):
        raise DataError(
            f"the target {name} has {count:,} different values in {len(labels):,} rows, like a "
            f"measurement or an identifier rather than classes: {remedy}, or pass "
            "--task regression"
        )
    if labels.dtype.kind != "f":
        return labels
    return labels.astype(str if fractions or labels.abs().max() > 2**53 else int)
