"""The model file."""

import dataclasses
import json
import math
import os
import zipfile
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
from sklearn.base import RegressorMixin

from pbjax._archive import ArrayReader, Format
from pbjax._numerics.checks import FINITE, POSITIVE, interval, scalar
from pbjax.certificates import Certificate
from pbjax.estimators._base import TableEstimator
from pbjax.models._encoding import Encoder, Inputs
from pbjax.models.linear._automatic.machine import Machine
from pbjax.models.linear._automatic.regressor import Regression
from pbjax.models.linear._automatic.request import Stage, Trained
from pbjax.models.linear._kernels import KERNELS, Kernel

Model = TypeVar("Model", bound=TableEstimator)

FORMATS = {
    kind: Format(f"pbjax {kind}", 1, "model", zipfile.ZIP_DEFLATED)
    for kind in ("classifier", "clustering", "regressor")
}


def kind_of(path: str | os.PathLike[str]) -> str:
    """Whether a file holds a "regressor", a "clustering" or else, if anything, a "classifier"."""
    return next((kind for kind, format in FORMATS.items() if format.names(path)), "classifier")


def write(
    model: Any,
    path: str | os.PathLike[str],
    table: Mapping[str, Any] | None = None,
) -> None:
    """Save a fitted model. `table` describes the file that it was trained on, if there was one."""

    def plain(value: Any) -> Any:
        if isinstance(value, Certificate):
            return json.loads(value.to_json())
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
        if document["columns"] is not None:
            model.feature_names_in_ = np.array(document["columns"], object).reshape(is_text.shape)
        blank = Inputs(np.zeros((1, np.sum(~is_text))), np.full((1, np.sum(is_text)), None))
        parts = _classifier if kind == "classifier" else _regressor
        return model._adopt(*parts(document, array, blank)), document["table"]

    return FORMATS[kind].read(path, build)


def _kind(cls: type) -> str:
    return "regressor" if issubclass(cls, RegressorMixin) else "classifier"


def _classifier(document: dict[str, Any], array: ArrayReader, blank: Inputs) -> tuple[Any, ...]:
    trained, classes = document["trained"], np.array(document["classes"], document["label_type"])
    stages = [
        Stage(_machine(stage["machine"], array), _loaded(stage, array)["classes"], stage["share"])
        for stage in trained["stages"]
    ]
    for stage in stages:
        if stage.machine.scores(blank).shape != (1, len(classes[stage.classes])):
            raise ValueError("its classes and scores do not match")
    if not math.isclose(sum(stage.share for stage in stages), 1):
        raise ValueError("it lacks a stage")
    return Trained(stages, *_guarantees(trained)), classes


def _regressor(document: dict[str, Any], array: ArrayReader, blank: Inputs) -> tuple[Any, ...]:
    trained = document["trained"]
    prior, shift = (_machine(trained[name], array) for name in ("prior", "shift"))
    offset, noise = (
        scalar("offset", trained["offset"], FINITE),
        scalar("noise", trained["noise"], POSITIVE),
    )
    ends = interval("target_range", trained["target_range"])
    regression = Regression(prior, shift, offset, noise, ends, *_guarantees(trained))
    regression.predict(blank)
    return (regression,)


def _guarantees(trained: dict[str, Any]) -> tuple[Certificate, float, Any]:
    holdout = trained["holdout"] and Certificate.from_json(json.dumps(trained["holdout"]))
    certificate = Certificate.from_json(json.dumps(trained["certificate"]))
    return certificate, float(trained["untrained_bound"]), holdout


def _machine(fields: dict[str, Any], array: ArrayReader) -> Machine:
    machine = _loaded(fields, array)
    encoder = _loaded(machine["encoder"], array)
    encoder["levels"] = tuple(map(tuple, encoder["levels"]))
    machine["encoder"] = Encoder(**encoder)
    machine["kernel"] = Kernel(**machine["kernel"])
    if machine["kernel"].name not in KERNELS:
        raise ValueError(f"there is no kernel {machine['kernel'].name!r}")
    return Machine(**machine)


def _loaded(fields: dict[str, Any], array: ArrayReader) -> dict[str, Any]:
    names = [name for name, v in fields.items() if isinstance(v, dict) and "array" in v]
    return fields | {name: _finite(array(fields[name])) for name in names}


def _finite(array: np.ndarray) -> np.ndarray:
    if not np.isfinite(array).all():
        raise ValueError("an array is not finite")
    return array
