"""The stored fields of a trained classifier or regressor, written out by name.

Every stored name here is part of one of the two formats, and must stay. The classes on the
other side are private, and may change.
"""

import math
from typing import Any

import numpy as np

from pbjax._numerics.checks import NON_NEGATIVE, POSITIVE
from pbjax.models import _model_file as file
from pbjax.models._encoding import Inputs
from pbjax.models.gp._tables import TABLE_PROCESS, TableProcess
from pbjax.models.linear._classifier import Classification, Component
from pbjax.models.linear._expansion import Expansion
from pbjax.models.linear._file import KERNEL, RANGE
from pbjax.models.linear._regressor import Regression
from pbjax.models.linear._spectral_file import SPECTRAL_MACHINE
from pbjax.models.linear._spectral_posterior import SpectralMachine
from pbjax.storage._archive import ArrayReader

_MACHINE = file.record(
    Expansion,
    {
        "encoder": file.ENCODER,
        "kernel": KERNEL,
        "landmarks": file.array("landmarks", "columns"),
        "coefficients": file.array("landmarks", "scores"),
    },
)


def _encode_mean(mean: Expansion | SpectralMachine) -> Any:
    if isinstance(mean, SpectralMachine):
        return {"spectral": SPECTRAL_MACHINE.encode(mean)}
    return _MACHINE.encode(mean)


def _decode_mean(entry: Any, reader: file.Reader) -> Expansion | SpectralMachine:
    if "spectral" in entry:
        return SPECTRAL_MACHINE.decode(entry["spectral"], reader)
    return _MACHINE.decode(entry, reader)


_STAGE = file.record(
    Component,
    {
        "machine": file.Codec(_encode_mean, _decode_mean),
        "classes": file.array("classes", of=int, domain=NON_NEGATIVE),
        "share": file.number(POSITIVE),
    },
    attributes={"machine": "mean"},
)
_GUARANTEES = {
    "certificate": file.CERTIFICATE,
    "untrained_bound": file.optional(file.BOUND),
    "holdout": file.optional(file.CERTIFICATE),
}
_CLASSIFIER = file.record(
    Classification,
    {"stages": file.sequence(_STAGE), **_GUARANTEES},
    attributes={"stages": "components"},
)
_REGRESSOR = file.record(
    Regression,
    {
        "prior": _MACHINE,
        "shift": _MACHINE,
        "offset": file.number(),
        "noise": file.number(POSITIVE),
        "target_range": RANGE,
        **_GUARANTEES,
        "certificate": file.optional(file.CERTIFICATE),
    },
)
of_classifier, of_regressor = _CLASSIFIER.encode, _REGRESSOR.encode


def classifier(
    fields: Any, array: ArrayReader, blank: Inputs, classes: np.ndarray
) -> Classification:
    """What `of_classifier` stored, checked on one `blank` row of its columns."""
    trained = _CLASSIFIER.decode(fields, file.Reader("trained", array, {}, None))
    for component in trained.components:
        _check(component.mean, blank, len(classes[component.classes]))
    if not math.isclose(sum(component.share for component in trained.components), 1):
        raise ValueError("it lacks a stage")
    return trained


def regressor(fields: Any, array: ArrayReader, blank: Inputs) -> Regression:
    """What `of_regressor` stored, checked on one `blank` row of its columns."""
    trained = _REGRESSOR.decode(fields, file.Reader("trained", array, {}, None))
    _check(trained.prior, blank, 1)
    _check(trained.shift, blank, 1)
    return trained


of_process = TABLE_PROCESS.encode


def process(fields: Any, array: ArrayReader, blank: Inputs) -> TableProcess:
    """What `of_process` stored, from version 2 of the regressor's format, checked likewise."""
    trained = TABLE_PROCESS.decode(fields, file.Reader("origin", array, {}, None))
    trained.predict(blank)
    return trained


def _check(mean: Expansion | SpectralMachine, blank: Inputs, scores: int) -> None:
    if mean.scores(blank).shape != (1, scores):
        raise ValueError("its columns, classes and scores do not match")
