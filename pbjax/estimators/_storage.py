"""The model file."""

import dataclasses
import math
import os
import zipfile
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
from sklearn.base import RegressorMixin

from pbjax._archive import ArrayReader, Format, format_of
from pbjax._numerics.checks import FINITE, POSITIVE, interval, one_of, require, scalar
from pbjax.certificates import Certificate
from pbjax.certificates._embedding import embedded, guarantees
from pbjax.estimators._base import TableEstimator
from pbjax.models._encoding import Inputs
from pbjax.models.linear._automatic.machine import Machine
from pbjax.models.linear._automatic.regressor import Regression
from pbjax.models.linear._automatic.request import Stage, Trained
from pbjax.models.linear._kernels import KERNELS

Model = TypeVar("Model", bound=TableEstimator)

FORMATS = {
    kind: Format(f"pbjax {kind}", 1, "model", zipfile.ZIP_DEFLATED)
    for kind in ("classifier", "clustering", "regressor")
}


def kind_of(path: str | os.PathLike[str]) -> str:
    """Whether a file holds a "regressor", a "clustering" or else, if anything, a "classifier"."""
    kinds = {format.name: kind for kind, format in FORMATS.items()}
    return kinds.get(format_of(path) or "", "classifier")


def write(
    model: Any,
    path: str | os.PathLike[str],
    table: Mapping[str, Any] | None = None,
) -> None:
    """Save a fitted model. `table` describes the file that it was trained on, if there was one."""

    def plain(value: Any) -> Any:
        if isinstance(value, Certificate):
            return embedded(value)
        if dataclasses.is_dataclass(value):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        raise TypeError(f"a {type(value).__name__} among the labels or settings cannot be saved")

    names, kind = getattr(model, "feature_names_in_", None), _kind(type(model))
    document = {
        "settings": {name: listed_setting(value) for name, value in model.get_params().items()},
        "columns": None if names is None else names.tolist(),
        "is_text": model._is_text.tolist(),
        "trained": model._trained,
        "table": table,
    }
    if kind == "classifier":
        document |= {"classes": model.classes_.tolist(), "label_type": model.classes_.dtype.str}
    FORMATS[kind].write(path, document, plain)


def listed_setting(value: Any) -> Any:
    """A setting in JSON's terms. A generator has moved on since the fit, so it is left out."""
    if isinstance(value, list | tuple | range):
        return [listed_setting(entry) for entry in value]
    if isinstance(value, np.random.RandomState):
        return None
    return np.asarray(value).tolist() if hasattr(value, "__array__") else value


def read(cls: type[Model], path: str | os.PathLike[str]) -> tuple[Model, dict[str, Any] | None]:
    """The model, and the `table` that was saved with it."""
    kind = _kind(cls)

    def build(document: dict[str, Any], array: ArrayReader) -> tuple[Model, Any]:
        model: Any = cls(**document["settings"])
        is_text = model._is_text = np.array(document["is_text"], bool)
        model.n_features_in_ = len(is_text)
        if (names := document["columns"]) is not None:
            model.feature_names_in_ = np.array(_texts(names), object).reshape(is_text.shape)
        blank = Inputs(np.zeros((1, np.sum(~is_text))), np.full((1, np.sum(is_text)), None))
        parts = _classifier if kind == "classifier" else _regressor
        table = document["table"]
        if table is not None:
            check_table(table, [*names, table["target"]])
        return model._adopt(*parts(document, array, blank)), table

    return FORMATS[kind].read(path, build)


def check_table(table: Mapping[str, Any], used: Iterable[str]) -> None:
    """Raise unless this describes a file that has the columns which a model used."""
    if not isinstance(table["named"], bool) or not set(used) <= set(_texts(table["columns"])):
        raise ValueError("its columns are not those of its table")


def _texts(names: list[str]) -> list[str]:
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError("the names of its columns are not text")
    return names


def _kind(cls: type) -> str:
    return "regressor" if issubclass(cls, RegressorMixin) else "classifier"


def _classifier(document: dict[str, Any], array: ArrayReader, blank: Inputs) -> tuple[Any, ...]:
    trained, classes = document["trained"], np.array(document["classes"], document["label_type"])
    stages = [_record(Stage, stage, array) for stage in trained["stages"]]
    for stage in stages:
        _check(stage.machine, blank, len(classes[stage.classes]))
    if not math.isclose(sum(stage.share for stage in stages), 1):
        raise ValueError("it lacks a stage")
    return Trained(stages, *guarantees(trained)), classes


def _regressor(document: dict[str, Any], array: ArrayReader, blank: Inputs) -> tuple[Any, ...]:
    trained = document["trained"]
    prior, shift = (_record(Machine, trained[name], array) for name in ("prior", "shift"))
    for machine in (prior, shift):
        _check(machine, blank, 1)
    offset, noise = (
        scalar("offset", trained["offset"], FINITE),
        scalar("noise", trained["noise"], POSITIVE),
    )
    ends = interval("target_range", trained["target_range"])
    return (Regression(prior, shift, offset, noise, ends, *guarantees(trained)),)


def _record(cls: Any, fields: Mapping[str, Any], array: ArrayReader) -> Any:
    """A dataclass of a machine, with every field present and of its declared type."""

    def value(name: str, kind: Any) -> Any:
        entry = fields[name]
        if dataclasses.is_dataclass(kind):
            return _record(kind, entry, array)
        if kind is np.ndarray:
            require(name, entry := array(entry), FINITE)
        elif kind in (float, int):
            scalar(name, entry, FINITE)
        return tuple(map(tuple, entry)) if name == "levels" else entry

    return cls(**{field.name: value(field.name, field.type) for field in dataclasses.fields(cls)})


def _check(machine: Machine, blank: Inputs, n_scores: int) -> None:
    one_of("kernel", machine.kernel.name, KERNELS)
    shapes = machine.scores(blank, normalised=False).shape, machine.encoder.rare.shape
    if shapes != ((1, n_scores), blank.texts.shape[1:]):
        raise ValueError("its columns, classes and scores do not match")
