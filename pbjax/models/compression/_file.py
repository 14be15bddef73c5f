"""The file of a compressed model. A scikit-learn estimator is stored by a fingerprint."""

import dataclasses
from typing import Any

import numpy as np

from pbjax._numerics.checks import NON_NEGATIVE, one_of
from pbjax.models import _model_file as file
from pbjax.models.compression._result import CompressedModel, Constant, FixedNetwork, KernelMachine
from pbjax.models.linear._file import KERNEL
from pbjax.models.neural._result import TABLES, StoredWeights
from pbjax.models.vote._ensemble import ListedVoters
from pbjax.models.vote._file import FINGERPRINTS, Fingerprints

_NEEDS = {StoredWeights: ("apply_fn", "params"), Fingerprints: ("model", "X")}


def _detach(found: CompressedModel, X: Any) -> CompressedModel:
    classifier = found._classifier
    if isinstance(classifier, Constant | KernelMachine):
        return found
    if isinstance(classifier, FixedNetwork):
        stored: Any = StoredWeights.of(classifier.network, classifier.probe)
    elif X is None:
        raise ValueError(
            "a scikit-learn estimator cannot be stored. Pass some rows as X=: the file then holds "
            "a fingerprint of its predictions, and load takes it and them again, as model= and X="
        )
    else:
        stored = Fingerprints.of(ListedVoters([classifier]), X)
    return dataclasses.replace(found, _classifier=stored)


def _attach(found: CompressedModel, **given: Any) -> CompressedModel:
    stored = found._classifier
    needed = _NEEDS.get(type(stored), ())
    if {name for name, value in given.items() if value is not None} != set(needed):
        names = " and ".join(f"{name}=" for name in needed)
        raise ValueError(f"in Python, load must be given {names or 'nothing'} beside this file")
    if isinstance(stored, StoredWeights):
        network = stored.restore(given["apply_fn"], given["params"], "the file")
        return dataclasses.replace(found, _classifier=FixedNetwork(network, stored.probe))
    if isinstance(stored, Fingerprints):
        if Fingerprints.of(ListedVoters([given["model"]]), given["X"]) != stored:
            raise ValueError("model does not predict on X as the saved one did")
        return dataclasses.replace(found, _classifier=given["model"])
    return found


def _check(found: CompressedModel) -> None:
    certificate, picked = found.certificate, found.picked
    one_of("the certificate's predictor", certificate.predictor, ("deterministic",))
    counted = round(certificate.empirical_risk * certificate.n)
    if picked is not None and (
        len(np.unique(picked)) != len(picked) or min(len(picked), certificate.n) > counted
    ):
        raise ValueError("its picked rows and its certificate do not match")


def _check_machine(machine: KernelMachine) -> None:
    if machine.coefficients.shape[1] != len(machine.classes_) or not machine.landmarks.size:
        raise ValueError("its landmarks, coefficients and classes do not match")


def _for_tables(found: CompressedModel) -> file.TableModel:
    if not isinstance(found._classifier, KernelMachine):
        raise ValueError("only the compressed model of a KernelLearner predicts from a table")
    (names,) = found._columns or (None,)
    return file.TableModel(found, len(found._classifier.centre), names)


_MACHINE = file.record(
    KernelMachine,
    {
        "kernel": KERNEL,
        "centre": file.array("columns"),
        "landmarks": file.array("landmarks", "columns"),
        "coefficients": file.array("landmarks", "classes", domain=file.MODERATE),
        "classes": file.labels(),
    },
    attributes={"classes": "classes_"},
    check=_check_machine,
)
_CONSTANT = file.record(Constant, {"classes": file.labels(1)}, attributes={"classes": "classes_"})
_WEIGHTS = file.Codec(StoredWeights.fields, lambda entry, r: StoredWeights.read(entry, r.array))
_CLASSIFIERS = {
    "constant": (Constant, _CONSTANT),
    "fingerprint": (Fingerprints, FINGERPRINTS),
    "kernel": (KernelMachine, _MACHINE),
    "network": (StoredWeights, _WEIGHTS),
}
_MODEL = file.record(
    CompressedModel,
    {
        "certificate": file.CERTIFICATE,
        "picked": file.optional(file.array("picked", of=int, domain=NON_NEGATIVE)),
        "classifier": file.either(_CLASSIFIERS),
        "columns": TABLES,
    },
    attributes={"classifier": "_classifier", "columns": "_columns"},
    check=_check,
)
file.store_as(
    CompressedModel,
    "pbjax compressed model",
    _MODEL,
    for_tables=_for_tables,
    detach=_detach,
    attach=_attach,
)
