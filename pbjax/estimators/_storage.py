"""The files of the estimators on tables: their settings, their columns and what they learned."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from pbjax.estimators import _fields
from pbjax.estimators._base import TableEstimator
from pbjax.models import _model_file as file
from pbjax.models._encoding import Inputs
from pbjax.models.gp._tables import TableProcess

Document = dict[str, Any]


def store_estimator(
    cls: type[TableEstimator],
    name: str,
    learned: Callable[[Any], Document],
    restore: Callable[[Any, Document, file.Reader, Inputs], None],
    version: int = 1,
) -> None:
    """Describe an estimator's file.

    Args:
        cls: The estimator's class.
        name: That of the format.
        learned: Gives the entries that hold what a model learned.
        restore: Puts those into a new model, and tries them on one blank row of its columns.
        version: That of the format.
    """

    def encode(model: Any) -> Document:
        check_is_fitted(model)
        return {
            "settings": settings_of(model),
            "columns": _column_names(model),
            "is_text": model._is_text.tolist(),
            "left_out": list(model._left_out),
            "table": model._table_layout,
            **learned(model),
        }

    def decode(document: Document, reader: file.Reader) -> Any:
        model = reader.model_class(**document["settings"])
        is_text = model._is_text = np.array(document["is_text"], bool)
        model.n_features_in_, numeric = len(is_text), range(np.sum(~is_text))
        model._left_out = [numeric.index(k) for k in document.get("left_out", ())]
        if (names := document["columns"]) is not None:
            model.feature_names_in_ = np.array(_texts(names), object).reshape(is_text.shape)
        if (table := document["table"]) is not None:
            check_table(table, [*names, table["target"], *_texts(table.get("ignored", []))])
            _check_writing(
                table, [name for name, text in zip(names, is_text, strict=True) if not text]
            )
        model._table_layout = table
        blank = Inputs(np.zeros((1, np.sum(~is_text))), np.full((1, np.sum(is_text)), None))
        restore(model, document, reader, blank)
        return model

    def for_tables(model: Any) -> file.TableModel:
        return file.TableModel(
            model, model.n_features_in_, _column_names(model), model._is_text, model._table_layout
        )

    file.store_as(
        cls,
        name,
        file.Codec(encode, decode),
        version=version,
        certificates=["certificate_"],
        for_tables=for_tables,
    )


def _column_names(model: Any) -> list[str] | None:
    return model.feature_names_in_.tolist() if hasattr(model, "feature_names_in_") else None


def _of_classifier(model: Any) -> Document:
    return {
        "trained": _fields.of_classifier(model._trained),
        "classes": model.classes_.tolist(),
        "label_type": model.classes_.dtype.str,
    }


def _restore_classifier(model: Any, document: Document, reader: file.Reader, blank: Inputs) -> None:
    classes = np.array(document["classes"], document["label_type"])
    model._adopt(_fields.classifier(document["trained"], reader.array, blank, classes), classes)


def _of_regressor(model: Any) -> Document:
    if isinstance(model._trained, TableProcess):
        return {"origin": _fields.of_process(model._trained)}
    return {"trained": _fields.of_regressor(model._trained)}


def _restore_regressor(model: Any, document: Document, reader: file.Reader, blank: Inputs) -> None:
    if "origin" in document:
        model._adopt(_fields.process(document["origin"], reader.array, blank))
    else:
        model._adopt(_fields.regressor(document["trained"], reader.array, blank))


def store_classifier(cls: type[TableEstimator]) -> None:
    """Give `PACBayesClassifier` its file."""
    store_estimator(cls, "pbjax classifier", _of_classifier, _restore_classifier, version=2)


def store_regressor(cls: type[TableEstimator]) -> None:
    """Give `PACBayesRegressor` its file."""
    store_estimator(cls, "pbjax regressor", _of_regressor, _restore_regressor, version=3)


def settings_of(model: Any) -> Document:
    return {name: _plain_setting(value) for name, value in model.get_params().items()}


def _plain_setting(value: Any) -> Any:
    """A setting in JSON's terms. A generator has moved on since the fit, so it is left out."""
    if isinstance(value, list | tuple | range):
        return [_plain_setting(entry) for entry in value]
    if isinstance(value, np.random.RandomState):
        return None
    return np.asarray(value).tolist() if hasattr(value, "__array__") else value


def check_table(table: Mapping[str, Any], used: Iterable[str]) -> None:
    """Raise unless this describes a file that has the columns which a model used."""
    if not isinstance(table["named"], bool) or not set(used) <= set(_texts(table["columns"])):
        raise ValueError("its columns are not those of its table")


def _check_writing(table: Mapping[str, Any], numeric: list[str]) -> None:
    """Raise unless any units, formats of dates and decimal mark of a table make sense."""
    units, dates = table.get("units", {}), table.get("dates", {})
    _texts([*units.values(), *dates.values()])
    if not set(dates) <= set(numeric) or table.get("decimal") not in (None, ".", ","):
        raise ValueError("its dates or its decimal mark are impossible")


def _texts(names: list[str]) -> list[str]:
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError("the names of its columns are not text")
    return names
