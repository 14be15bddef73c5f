"""`pbjax.load`, which opens a file of any kind."""

import importlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from pbjax.storage._archive import KINDS, FilePath, Kind, format_of, one_line, require_regular

_MOST_BYTES = 1 << 20
_HOMES = ("pbjax.sweeps", "pbjax.estimators", "pbjax.models")


def load(path: FilePath, **given: Any) -> Any:
    """Open a saved model, bandit, sweep or certificate, as its own class's `load` would.

    Args:
        path: A file from any release so far. One that is damaged raises `ValueError`.
        **given: What a file cannot hold, because it is code: `apply_fn` and `params` for a network,
            `kernel` for a kernel that is a function, and `model` and `X` for a vote whose voters
            are not decision trees, or for an estimator that `pick_to_learn` fitted.
    """
    require_regular(path)
    with Path(path).open("rb") as file:
        certificate = read_certificate(file, path)
    if certificate is not None:
        if given:
            raise TypeError(f"{path} holds a certificate, which takes no {min(given)}")
        return certificate
    kind = kind_of(path)
    if kind.load is None:
        raise ValueError(f"{path} holds a {kind.format.name}: use {kind.opener}")
    return kind.load(path, **given)


def read_certificate(file: IO[bytes], path: FilePath) -> Any:
    """The certificate in a file of JSON, or None if the file is an archive."""
    content = file.read(_MOST_BYTES + 1)
    if content.startswith(b"PK"):
        return None
    if len(content) > _MOST_BYTES:
        raise ValueError(f"{path}: this is not a certificate: it exceeds {_MOST_BYTES:,} bytes")
    try:
        return importlib.import_module("pbjax.certificates").Certificate.from_json(content)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def kind_of(path: FilePath, noun: str = "file") -> Kind:
    """The record for an archive's format. `noun` says what was wanted, if it has none."""
    require_regular(path)
    with Path(path).open("rb") as file:
        try:
            name = format_of(file)
        except MemoryError:
            raise
        except Exception as error:  # damage can make zipfile raise almost anything
            message = f"{path} is not a pbjax {noun}, or is damaged ({one_line(error)})"
            raise ValueError(message) from error
    # A kind is registered beside its model, which is imported when its name is first used.
    for package in map(importlib.import_module, _HOMES):
        for public in package.__all__:
            if name not in KINDS:
                getattr(package, public)
        if name in KINDS:
            return KINDS[name]
    raise ValueError(f"{path} has the unknown format {name!r:.60}: a newer pbjax may read it")


class TableModel(NamedTuple):
    """A loaded model, and the columns that `pbjax predict` must give it.

    Attributes:
        width: The number of columns.
        names: Their names, if the model was fitted on named columns.
        is_text: For each, whether it holds categories. By default all hold numbers.
        layout: What the command that trained it noted about its table.
        takes_identifiers: Whether the columns name items, as for a clustering.
    """

    model: Any
    width: int = 0
    names: Sequence[str] | None = None
    is_text: np.ndarray | None = None
    layout: Mapping[str, Any] | None = None
    takes_identifiers: bool = False
