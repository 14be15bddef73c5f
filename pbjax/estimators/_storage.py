"""The model file."""

import os
import zipfile
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn, TypeVar

import numpy as np
from sklearn.base import RegressorMixin

from pbjax._archive import ArrayReader, Format, format_of
from pbjax.estimators import _fields
from pbjax.estimators._base import TableEstimator
from pbjax.models._encoding import Inputs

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
    names, kind = getattr(model, "feature_names_in_", None), _kind(type(model))
    stored = _fields.of_classifier if kind == "classifier" else _fields.of_regressor
    document = {
        "settings": {name: listed_setting(value) for name, value in model.get_params().items()},
        "columns": None if names is None else names.tolist(),
        "is_text": model._is_text.tolist(),
        "trained": stored(model._trained),
        "table": table,
    }
    if kind == "classifier":
        document |= {"classes": model.classes_.tolist(), "label_type": model.classes_.dtype.str}
    FORMATS[kind].write(path, document, _refuse)


def _refuse(value: Any) -> NoReturn:
    raise TypeError(f"a {type(value).__name__} among the labels or settings cannot be saved")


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
        table = document["table"]
        if table is not None:
            check_table(table, [*names, table["target"]])
        if kind == "regressor":
            return model._adopt(_fields.regressor(document["trained"], array, blank)), table
        classes = np.array(document["classes"], document["label_type"])
        trained = _fields.classifier(document["trained"], array, blank, classes)
        return model._adopt(trained, classes), table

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
