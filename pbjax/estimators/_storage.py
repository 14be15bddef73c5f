"""The model file."""

import dataclasses
import json
import math
import os
import zipfile
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from pbjax._archive import ArrayReader, Format
from pbjax.certificates import Certificate
from pbjax.models._encoding import Encoder, Inputs
from pbjax.models.linear._automatic.machine import Machine
from pbjax.models.linear._automatic.request import Stage, Trained
from pbjax.models.linear._kernels import KERNELS, Kernel

if TYPE_CHECKING:
    from pbjax.estimators.classifier import PACBayesClassifier

Model = TypeVar("Model", bound="PACBayesClassifier")

_FORMAT = Format("pbjax classifier", 1, "model", zipfile.ZIP_DEFLATED)


def write(
    model: "PACBayesClassifier",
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

    names = getattr(model, "feature_names_in_", None)
    document = {
        "settings": {name: _listed(value) for name, value in model.get_params().items()},
        "columns": None if names is None else names.tolist(),
        "is_text": model._is_text.tolist(),
        "classes": model.classes_.tolist(),
        "label_type": model.classes_.dtype.str,
        "trained": model._trained,
        "table": table,
    }
    _FORMAT.write(path, document, plain)


def _listed(value: Any) -> Any:
    """A setting in JSON's terms. A generator has moved on since the fit, so it is left out."""
    if isinstance(value, list | tuple | range):
        return [_listed(entry) for entry in value]
    if isinstance(value, np.random.RandomState):
        return None
    return np.asarray(value).tolist() if hasattr(value, "__array__") else value


def read(cls: type[Model], path: str | os.PathLike[str]) -> tuple[Model, dict[str, Any] | None]:
    """The model, and the `table` that was saved with it."""
    return _FORMAT.read(path, lambda doc, array: (_model(cls, doc, array), doc["table"]))


def _model(cls: type[Model], document: dict[str, Any], array: ArrayReader) -> Model:
    trained, is_text = document["trained"], np.array(document["is_text"], bool)
    classes = np.array(document["classes"], document["label_type"])
    stages = [_stage(stage, array) for stage in trained["stages"]]
    certificate, holdout = (
        trained[name] and Certificate.from_json(json.dumps(trained[name]))
        for name in ("certificate", "holdout")
    )
    blank = Inputs(np.zeros((1, np.sum(~is_text))), np.full((1, np.sum(is_text)), None))
    for stage in stages:
        if stage.machine.scores(blank).shape != (1, len(classes[stage.classes])):
            raise ValueError("its classes and scores do not match")
    if not certificate or not math.isclose(sum(stage.share for stage in stages), 1):
        raise ValueError("it lacks its certificate or a stage")
    model = cls(**document["settings"])
    model.n_features_in_ = len(is_text)
    if document["columns"] is not None:
        model.feature_names_in_ = np.array(document["columns"], object).reshape(is_text.shape)
    untrained = float(trained["untrained_bound"])
    return model._adopt(Trained(stages, certificate, untrained, holdout), classes, is_text)


def _stage(stage: dict[str, Any], array: ArrayReader) -> Stage:
    def loaded(fields: dict[str, Any]) -> dict[str, Any]:
        names = [name for name, v in fields.items() if isinstance(v, dict) and "array" in v]
        return fields | {name: _finite(array(fields[name])) for name in names}

    machine = loaded(stage["machine"])
    encoder = loaded(machine["encoder"])
    encoder["levels"] = tuple(map(tuple, encoder["levels"]))
    machine["encoder"] = Encoder(**encoder)
    machine["kernel"] = Kernel(**machine["kernel"])
    if machine["kernel"].name not in KERNELS:
        raise ValueError(f"there is no kernel {machine['kernel'].name!r}")
    return Stage(Machine(**machine), loaded(stage)["classes"], stage["share"])


def _finite(array: np.ndarray) -> np.ndarray:
    if not np.isfinite(array).all():
        raise ValueError("an array is not finite")
    return array
