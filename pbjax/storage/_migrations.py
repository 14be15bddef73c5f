"""How the documents of older versions are brought to today's layout, as they are read.

A version that only added a field needs nothing here, since a missing field takes its default.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

Document = dict[str, Any]


def upgrade(document: Document) -> None:
    """Change a document of any version, in place, to the layout of the newest."""
    for version, migrate in _MIGRATIONS.get(document["format"], {}).items():
        if document["version"] < version:
            migrate(document)


def _take(document: Document, *names: str) -> Document:
    return {name: document.pop(name) for name in names}


def _with_named_kernel(expansion: Document) -> Document:
    return expansion | {"kernel": {"named": expansion["kernel"]}}


def _classifier_3(document: Document) -> None:
    dtype = np.dtype(document.pop("label_type"))
    label_type = dtype.kind if dtype.kind in "UO" else dtype.name
    document["classes"] = {"values": document["classes"], "type": label_type}
    stages = document["trained"]["components"] = document["trained"].pop("stages")
    for stage in stages:
        mean = stage.pop("machine")
        stage["mean"] = mean if "spectral" in mean else {"expansion": _with_named_kernel(mean)}


def _regressor_4(document: Document) -> None:
    if origin := document.pop("origin", None):
        variant = "certified" if origin["process"]["certificate"] else "uncertified"
        document["trained"] = {"origin": origin | {"process": {variant: origin["process"]}}}
    else:
        trained = document["trained"]
        means = {name: _with_named_kernel(trained[name]) for name in ("prior", "shift")}
        document["trained"] = {"learned": trained | means}


def _kernel_machine_2(document: Document) -> None:
    (document["mean"]["landmarks"],) = document["mean"]["landmarks"].values()


def _clustering_3(document: Document) -> None:
    predictor = _take(document, "assignments", "cells")
    predictor["scale"] = _take(document, "labels", "loss")
    figures = _take(document, "beta", "certificate", "untrained_bound", "holdout")
    document["trained"] = figures | {"predictor": predictor}


def _network_2(document: Document) -> None:
    family = document.pop("family")
    document["network"] = _take(document, "params", "types", "probe")
    for role in ("posterior", "prior"):
        fields = document[role]
        for name in fields.keys() - {"index"}:
            fields[name] = {"kind": "dict", "parts": [*fields[name].items()]}
        document[role] = {"grid" if "index" in fields else family: fields}


# For each format: a version, and the function that gives its layout to the versions before it.
_MIGRATIONS: dict[str, dict[int, Callable[[Document], None]]] = {
    "pbjax classifier": {3: _classifier_3},
    "pbjax clustering": {3: _clustering_3},
    "pbjax kernel classifier": {2: _kernel_machine_2},
    "pbjax kernel ranker": {2: _kernel_machine_2},
    "pbjax kernel regressor": {2: _kernel_machine_2},
    "pbjax network": {2: _network_2},
    "pbjax regressor": {4: _regressor_4},
}
