"""The files of the estimators that are votes."""

from typing import Any

from pbjax._numerics.checks import NON_NEGATIVE, one_of, require
from pbjax.estimators._base import TableEstimator
from pbjax.estimators._storage import Document, store_estimator
from pbjax.models import _model_file as file
from pbjax.models._encoding import Inputs
from pbjax.models.linear._file import KERNEL
from pbjax.models.vote._classifiers import Precomputed, Similarities, Stumps
from pbjax.models.vote._file import DIRICHLET, require_certified

_STUMPS = file.record(
    Stumps,
    {
        "encoder": file.ENCODER,
        "columns": file.array("stumps", of=int, domain=NON_NEGATIVE),
        "thresholds": file.array("stumps"),
    },
)
_DIRICHLET_VOTE = file.record(
    dict,
    {
        "certificate": file.CERTIFICATE,
        "classes": file.labels(2),
        "stumps": _STUMPS,
        "posterior": DIRICHLET,
    },
    attributes={
        "certificate": "certificate_",
        "classes": "classes_",
        "stumps": "_voters",
        "posterior": "posterior_",
    },
)


def _restore_dirichlet(model: Any, document: Document, reader: file.Reader, blank: Inputs) -> None:
    """Put what a `DirichletStumpsClassifier` learned into a new one."""
    certificate, classes, stumps, posterior = _DIRICHLET_VOTE.decode(document, reader).values()
    if 2 * stumps(blank).size != len(posterior.log_concentration):
        raise ValueError("its columns, stumps and concentrations do not match")
    require_certified(posterior, certificate)
    model._adopt(certificate, classes, stumps, posterior)


def _check_similarities(voters: Similarities) -> None:
    one_of("kernel", voters.kernel.name, ["rbf"])
    require("gamma", voters.kernel.gamma, file.MODERATE)


_SIMILARITIES = {
    "encoder": file.ENCODER,
    "kernel": KERNEL,
    "landmarks": file.array("landmarks", "columns", domain=file.MODERATE),
}
_VOTERS = {
    "precomputed": (Precomputed, file.record(Precomputed, {})),
    "stumps": (Stumps, _STUMPS),
    "similarities": (
        Similarities,
        file.record(Similarities, _SIMILARITIES, check=_check_similarities),
    ),
}
_WEIGHTED = file.record(
    dict,
    {
        "certificate": file.CERTIFICATE,
        "classes": file.labels(2),
        "voters": file.either(_VOTERS),
        "weights": file.array("voters"),
    },
    attributes={
        "certificate": "certificate_",
        "classes": "classes_",
        "voters": "_voters",
        "weights": "weights_",
    },
)


def _restore_weighted(model: Any, document: Document, reader: file.Reader, blank: Inputs) -> None:
    vars(model).update(_WEIGHTED.decode(document, reader))
    if model._voters(blank).shape != (1, len(model.weights_)):
        raise ValueError("its columns, voters and weights do not match")
    if abs(model.weights_).sum() > 1 + 1e-6:
        raise ValueError("its weights total more than 1")


def store_dirichlet(cls: type[TableEstimator]) -> None:
    """Give `DirichletStumpsClassifier` its file."""
    store_estimator(cls, "pbjax dirichlet stumps", _DIRICHLET_VOTE.encode, _restore_dirichlet)


def store_weighted(cls: type[TableEstimator], name: str) -> None:
    """Give a vote with one weight for each voter a file, whose format has this name."""
    store_estimator(cls, name, _WEIGHTED.encode, _restore_weighted)
