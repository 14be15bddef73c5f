"""The model file of a co-clustering or a graph clustering."""

import zipfile
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from pbjax._numerics.checks import NON_NEGATIVE, UNIT, require, scalar
from pbjax.certificates._certificate import guarantees_in, to_entry
from pbjax.estimators._identifiers import distinct_items, identifier_columns
from pbjax.estimators._storage import check_table, settings_of
from pbjax.models.coclustering._clustering import require_predictor
from pbjax.models.coclustering._estimator import ClusterPredictor, FittedClustering
from pbjax.models.coclustering._ratings import Scale
from pbjax.storage import TableModel
from pbjax.storage._archive import ArrayReader, FilePath, Format, Kind, register

Model = TypeVar("Model")

_FORMAT = Format("pbjax clustering", 2, "model", zipfile.ZIP_DEFLATED)


def register_classes(*classes: type[Any]) -> None:
    """Let `pbjax.load` and the commands open a file as whichever of these classes wrote it."""

    def load(path: FilePath) -> Any:
        return read(classes, path)[0]

    def for_tables(path: FilePath) -> TableModel:
        model, layout = read(classes, path)
        return TableModel(model, names=model._names, layout=layout, takes_identifiers=True)

    register(
        Kind(
            _FORMAT,
            opener=" or ".join(f"{cls.__name__}.load" for cls in classes),
            load=load,
            certificates=lambda path: {"certificate_": load(path).certificate_},
            for_tables=for_tables,
        )
    )


def write(model: Any, path: FilePath, table: Mapping[str, Any] | None = None) -> None:
    """Save a fitted model. `table` describes the file that it was trained on, if there was one."""
    trained = model._trained
    document = {
        "settings": settings_of(model),
        "items": [items.tolist() for items in model.items_],
        "names": list(model._names or ()),
        "assignments": trained.predictor.assignments,
        "cells": trained.predictor.cells,
        "labels": trained.predictor.scale.labels,
        "loss": trained.predictor.scale.loss,
        "beta": trained.beta,
        "certificate": to_entry(trained.certificate),
        "untrained_bound": trained.untrained_bound,
        "holdout": to_entry(trained.holdout),
        "table": table,
    }
    _FORMAT.write(path, document)


def read(classes: Sequence[type[Model]], path: FilePath) -> tuple[Model, dict[str, Any] | None]:
    """The model, as the one of `classes` that has its settings, and the `table` saved with it."""

    def build(document: dict[str, Any], array: ArrayReader) -> tuple[Model, Any]:
        settings = document["settings"]
        blanks: list[Any] = [cls() for cls in classes]
        fitting = [blank for blank in blanks if set(settings) <= set(blank.get_params())]
        if not fitting:
            raise ValueError(f"its settings are not those of a {classes[0].__name__}")
        items = tuple(map(_items, document["items"]))
        trained = _trained(document, array, [len(known) for known in items])
        names = tuple(map(str, document.get("names", []))) or None
        if (table := document["table"]) is not None:
            check_table(table, table["used"])
        return fitting[0].set_params(**settings)._adopt(trained, items, names), table

    return _FORMAT.read(path, build)


def _items(saved: list[Any]) -> np.ndarray:
    (items,) = distinct_items(identifier_columns([[item] for item in saved], 1), shared=False)
    if items.tolist() != saved:
        raise ValueError("its identifiers are not ascending")
    return items


def _trained(document: dict[str, Any], array: ArrayReader, counts: list[int]) -> FittedClustering:
    scale = Scale.of(document["labels"], document["loss"])
    *sides, cells = (array(entry) for entry in [*document["assignments"], document["cells"]])
    for rows in (*sides, cells):
        require("a probability", rows, UNIT)
        if not np.allclose(rows.sum(axis=-1), 1):
            raise ValueError("its probabilities do not sum to 1")
    clusters = [side.shape[1] for side in sides] * (2 if len(sides) == 1 else 1)
    if cells.shape != (*clusters, len(scale.labels)) or [len(s) - 1 for s in sides] != counts:
        raise ValueError("its items, clusters and labels do not match")
    certificate, untrained, holdout = guarantees_in(document)
    require_predictor(certificate.predictor, scale)
    beta = scalar("beta", document["beta"], NON_NEGATIVE)
    return FittedClustering(
        ClusterPredictor(tuple(sides), cells, scale), beta, certificate, untrained, holdout
    )
