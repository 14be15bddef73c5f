"""File formats, the mixin `Stored` that adds `save` and `load` to a class, and `pbjax.load`."""

import contextlib
import dataclasses
import importlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, ClassVar, NamedTuple, Self

import numpy as np

from pbjax.storage._archive import (
    Archive,
    FilePath,
    NewerFormatError,
    require_regular,
    write_archive,
)
from pbjax.storage._codec import decode, encode
from pbjax.storage._migrations import upgrade

_MOST_CERTIFICATE_BYTES = 1 << 20
# The module whose import defines each format.
_MODULES = {
    "pbjax annealing": "problems",
    "pbjax bandit": "models.bandits",
    "pbjax boosted vote": "estimators._votes",
    "pbjax certified": "problems",
    "pbjax checkpoint": "sweeps",
    "pbjax classifier": "estimators._classifier",
    "pbjax clustering": "estimators._coclustering",
    "pbjax compressed model": "models.compression",
    "pbjax compression vote": "estimators._votes",
    "pbjax density": "models.density",
    "pbjax dirichlet stumps": "estimators._votes",
    "pbjax dirichlet vote": "models.vote",
    "pbjax kernel classifier": "models.linear._predictors",
    "pbjax kernel ranker": "models.linear._predictors",
    "pbjax kernel regressor": "models.linear._predictors",
    "pbjax mincq vote": "estimators._votes",
    "pbjax network": "models.neural",
    "pbjax policy": "models.bandits",
    "pbjax process classifier": "models.gp",
    "pbjax process regressor": "models.gp",
    "pbjax regressor": "estimators._regressor",
    "pbjax selection": "models.finite",
    "pbjax sweep": "sweeps",
    "pbjax training": "optimize",
    "pbjax vote": "models.vote",
}
_FORMATS: dict[str, "Format"] = {}


@dataclasses.dataclass(frozen=True)
class Format:
    """A named and versioned file format, which writes and reads a dataclass or a named tuple.

    Attributes:
        noun: What such a file is called. Its document is the member `{noun}.json`.
        opener: The call that opens such a file, for messages.
        model: The class that `pbjax.load` gives. A checkpoint has none.
    """

    name: str
    version: int
    noun: str
    opener: str
    model: type["Stored"] | None = None

    def __post_init__(self) -> None:
        _FORMATS[self.name] = self

    def write(self, path: FilePath, record: Any) -> None:
        """Write a dataclass or a named tuple, atomically."""
        document = {"format": self.name, "version": self.version, **encode(record, type(record))}
        write_archive(path, self.noun, document, compress=self.noun == "model")

    def read(self, path: FilePath, cls: type, then: Callable[[Any], Any] | None = None) -> Any:
        """Read a `cls` from `path`, and apply `then` if given. Damage raises `ValueError`."""
        with _opened(path, self.noun) as archive, np.errstate(all="ignore"):
            other = archive.format_name()
            if other == self.name or not re.fullmatch("pbjax [a-z ]{1,40}", other):
                upgrade(document := archive.document(self.noun, self.name, self.version))
                record = decode(document, cls, archive)
                return then(record) if then else record
        opener = _FORMATS[other].opener if other in _FORMATS else "pbjax.load"
        raise ValueError(f"{path} holds a {other}: use {opener}")


@contextlib.contextmanager
def _opened(path: FilePath, noun: str) -> Iterator[Archive]:
    """Open an archive, and turn an error in the block into a one-line report of a damaged file."""
    require_regular(path)
    with Path(path).open("rb") as file:
        try:
            with Archive(file) as archive:
                yield archive
        except NewerFormatError as error:
            raise NewerFormatError(f"{path}: {error}") from None
        except MemoryError:
            raise
        except Exception as error:  # damage can make zipfile and NumPy raise almost anything
            words = str(error) or type(error).__name__
            words = f"missing or unknown: {words}" if isinstance(error, KeyError) else words
            cause = f"{words if words.isprintable() else ascii(words):.120}"
            raise ValueError(f"{path} is not a pbjax {noun}, or is damaged ({cause})") from error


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


class Stored:
    """Gives a dataclass `save` and `load`, as in `class Vote(Stored, format="pbjax vote")`.

    The file's layout follows from the annotations of the fields. Other keywords of the class are
    `version`, `noun` and `contents`. The last is the record that stands in the file for a class
    that is no dataclass: `_detach` must then make that record, and `_from_contents` undo it.

    A class may define `_check_loaded(self)`, to try one prediction or compare shapes after loading,
    and `_table_model(self)`, which gives a `TableModel` to `pbjax predict`.
    """

    _format: ClassVar[Format]
    _contents: ClassVar[type | None] = None

    def __init_subclass__(
        cls,
        *,
        format: str | None = None,
        version: int = 1,
        noun: str = "model",
        contents: type | None = None,
        **others: Any,
    ) -> None:
        super().__init_subclass__(**others)
        cls._contents = contents or cls._contents
        if format:
            opener = "pbjax" if cls.__name__.startswith("_") else cls.__name__
            cls._format = Format(format, version, noun, f"{opener}.load", cls)

    def save(self, path: FilePath, **given: Any) -> None:
        """Write everything but code to one file, atomically.

        The file of a kernel model holds training rows, so share it only as you would the data.
        """
        self._format.write(path, self._detach(**given))

    @classmethod
    def load(cls, path: FilePath, **given: Any) -> Self:
        """Read what `save` wrote in any release so far. Anything else raises `ValueError`.

        Nothing is unpickled. Code that the saved object held is given again, by keyword.
        """
        model = cls._read(path)
        try:
            return model._attach(**given)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error

    @classmethod
    def _read(cls, path: FilePath) -> Self:
        """Read the saved object from `path`, with placeholders for any functions that it held."""
        return cls._format.read(path, cls._contents or cls, cls._from_contents)

    def _detach(self) -> Any:
        """Return what `save` writes, given its keywords, with placeholders for any functions."""
        return self

    @classmethod
    def _from_contents(cls, contents: Any) -> Self:
        """Build the object from a loaded record. If this raises, the file counts as damaged."""
        return contents

    def _attach(self, *_: Any, **given: Any) -> Self:
        """Return the loaded object with the unsaved parts put back, from the keywords of `load`."""
        if given:
            raise TypeError(f"loading a {self._format.name} takes no {min(given)}")
        return self

    def _certificates_by_name(self) -> dict[str, Any]:
        """The certificates that `pbjax verify` checks. One that is None is skipped."""
        return {name: getattr(self, name, None) for name in ("certificate", "certificate_")}


def require_match(is_match: Any, parts: str) -> None:
    """Raise a `ValueError` that says a loaded file's `parts` do not match, unless `is_match`."""
    if not is_match:
        raise ValueError(f"its {parts} do not match")


def load(path: FilePath, **given: Any) -> Any:
    """Open a saved model, bandit, sweep or certificate, as its own class's `load` would.

    Args:
        path: A file from any release so far. One that is damaged raises `ValueError`.
        **given: What a file cannot hold, because it is code: `apply_fn` and `params` for a network,
            `kernel` for a kernel that is a function, and `model` and `X` for a vote whose voters
            are not decision trees, or for an estimator that `pick_to_learn` fitted. A `Certified`
            takes `predict`, and any `frozen` weights. `like` is an example of your own containers,
            such as a named tuple or a flax module, which would otherwise come back as dictionaries.
    """
    require_regular(path)
    with Path(path).open("rb") as file:
        certificate = read_certificate(file, path)
    if certificate is not None:
        if given:
            raise TypeError(f"{path} holds a certificate, which takes no {min(given)}")
        return certificate
    if (found := format_of(path)).model is None:
        raise ValueError(f"{path} holds a {found.name}: use {found.opener}")
    return found.model.load(path, **given)


def read_certificate(file: IO[bytes], path: FilePath) -> Any:
    """The `Certificate` or `ClassCertificates` in a file of JSON, or None for an archive."""
    content = file.read((most := _MOST_CERTIFICATE_BYTES) + 1)
    if content.startswith(b"PK"):
        return None
    if len(content) > most:
        raise ValueError(f"{path}: this is not a certificate: it exceeds {most:,} bytes")
    kind = "ClassCertificates" if b'"pbjax class certificates"' in content else "Certificate"
    try:
        return getattr(importlib.import_module("pbjax.certificates"), kind).from_json(content)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def format_of(path: FilePath, noun: str = "file") -> Format:
    """Return the `Format` of the archive at `path`, or raise. Errors call the file a `noun`."""
    with _opened(path, noun) as archive:
        name = archive.format_name()
    if name in _MODULES:
        importlib.import_module(f"pbjax.{_MODULES[name]}")
    if name not in _FORMATS:
        raise ValueError(f"{path} has the unknown format {name!r:.60}: a newer pbjax may read it")
    return _FORMATS[name]


def certificates_in(path: FilePath) -> dict[str, Any]:
    """The certificates in an archive, by name. None of the model's code is needed."""
    found = format_of(path, "model")
    named = found.model._read(path)._certificates_by_name() if found.model else {}
    if not any(named.values()):
        raise ValueError(f"{path} holds a {found.name}, which has no certificate")
    return {name: certificate for name, certificate in named.items() if certificate}


def table_model(path: FilePath) -> TableModel:
    """Load the model at `path` with its input columns. Raise if it cannot predict from a table."""
    found = format_of(path, "model")
    if found.model is None or not hasattr(found.model, "_table_model"):
        raise ValueError(
            f"{path} holds a {found.name}, which does not predict from a table: "
            f"in Python, use {found.opener}"
        )
    model: Any = found.model.load(path)
    return model._table_model()
