"""`save` and `load` for a fitted model, from a table of the names under which its parts are stored.

A model inherits `Storable`, and one call of `store_as` describes its file. Every stored name is
part of a format, and must stay. The attribute that it fills may be renamed freely.
"""

import dataclasses
import numbers
import zipfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from pbjax._numerics.checks import (
    FINITE,
    NON_NEGATIVE,
    POSITIVE,
    Domain,
    count,
    one_of,
    require,
    scalar,
)
from pbjax.certificates._certificate import from_entry, to_entry
from pbjax.models._encoding import Encoder
from pbjax.storage import TableModel
from pbjax.storage._archive import ArrayReader, FilePath, Format, Kind, register

_TYPES = {float: (np.float32, np.float64), int: (np.int64,), bool: (np.bool_,)}


class Reader(NamedTuple):
    """What a codec knows while it decodes one entry of a document.

    Attributes:
        name: The entry's stored name, for messages.
        array: Reads the array that an entry refers to.
        sizes: The length of each named axis that has been met in the same record.
        model_class: The class on which `load` was called.
    """

    name: str
    array: ArrayReader
    sizes: dict[str, int]
    model_class: Any


class Codec(NamedTuple):
    """`encode` puts a value in terms of JSON and arrays. `decode` checks that, and undoes it.

    An entry that is not required counts as null where a record lacks it.
    """

    encode: Callable[[Any], Any]
    decode: Callable[[Any, Reader], Any]
    is_required: bool = True


def number(domain: Domain = FINITE) -> Codec:
    return Codec(float, lambda entry, reader: scalar(reader.name, entry, domain))


def exactly(*types: type) -> Codec:
    """A value of JSON that has one of these types."""

    def decode(entry: Any, reader: Reader) -> Any:
        if type(entry) not in types:
            raise ValueError(f"{reader.name} must be of type {types[0].__name__}, got {entry!r}")
        return entry

    return Codec(lambda value: value, decode)


def array(*axes: str, of: type = float, domain: Domain = FINITE, more_axes: bool = False) -> Codec:
    """An array of floats, ints or bools. Within a record, axes of one name have one length."""

    def decode(entry: Any, reader: Reader) -> np.ndarray:
        values = reader.array(entry)
        has_axes = values.ndim >= len(axes) if more_axes else values.ndim == len(axes)
        if values.dtype not in _TYPES[of] or not has_axes:
            raise ValueError(f"{reader.name} cannot be {values.dtype} of shape {values.shape}")
        for axis, length in zip(axes, values.shape, strict=False):
            if (expected := reader.sizes.setdefault(axis, length)) != length:
                raise ValueError(
                    f"{reader.name} has {length} {axis}, which do not match {expected}"
                )
        require(reader.name, values, domain)
        return values

    return Codec(lambda values: np.asarray(values, np.int64 if of is int else None), decode)


def labels(length: int | None = None) -> Codec:
    """A NumPy list of different labels, which are numbers or text, with its type."""

    def encode(values: np.ndarray) -> Any:
        kind, listed = values.dtype.kind, values.tolist()
        are_plain = all(isinstance(label, str | numbers.Real | np.bool_) for label in listed)
        if kind not in "biufUO" or not are_plain:
            raise TypeError(f"labels like {values[0]!r} cannot be saved: use numbers or text")
        return {"values": listed, "type": kind if kind in "UO" else values.dtype.name}

    def decode(entry: Any, reader: Reader) -> np.ndarray:
        listed = sequence(exactly(str, int, float, bool)).decode(entry["values"], reader)
        dtype = np.dtype(TEXT.decode(entry["type"], reader))
        if dtype.kind not in "biufUO" or dtype.itemsize > 8:
            raise ValueError(f"{reader.name} cannot be of type {dtype}")
        values = np.array(listed, dtype)
        if not len(set(listed)) == len(listed) == (length or len(listed) or 1):
            raise ValueError(f"{reader.name} must be {length or 'some'} different labels")
        if tuple(values.tolist()) != listed:
            raise ValueError(f"{reader.name} are not of type {dtype}")
        return values

    return Codec(encode, decode)


def optional(codec: Codec) -> Codec:
    return Codec(
        lambda value: None if value is None else codec.encode(value),
        lambda entry, reader: None if entry is None else codec.decode(entry, reader),
    )


def sequence(codec: Codec) -> Codec:
    """A tuple of values, whose lengths need not match each other."""

    def decode(entry: Any, reader: Reader) -> tuple[Any, ...]:
        entries = exactly(list).decode(entry, reader)
        return tuple(codec.decode(each, reader._replace(sizes={})) for each in entries)

    return Codec(lambda values: [codec.encode(value) for value in values], decode)


def by_name(codec: Codec) -> Codec:
    """A dictionary of values."""
    return Codec(
        lambda values: {name: codec.encode(value) for name, value in values.items()},
        lambda entry, reader: {name: codec.decode(each, reader) for name, each in entry.items()},
    )


def record(
    build: Callable[..., Any],
    fields: Mapping[str, Codec],
    *,
    attributes: Mapping[str, str] | None = None,
    check: Callable[[Any], object] | None = None,
) -> Codec:
    """An object that is stored as some of its attributes.

    Args:
        build: Makes the object, from those attributes as keywords.
        fields: The codec for each stored name.
        attributes: The attribute for each stored name that differs from it.
        check: Raises if the parts of a decoded object do not fit together.
    """
    attribute = {name: name for name in fields} | dict(attributes or {})

    def encode(value: Any) -> dict[str, Any]:
        return {name: fields[name].encode(getattr(value, attribute[name])) for name in fields}

    def decode(entry: Any, reader: Reader) -> Any:
        reader, parts = reader._replace(sizes={}), {}
        for name, codec in fields.items():
            stored = entry[name] if codec.is_required else entry.get(name)
            parts[attribute[name]] = codec.decode(stored, reader._replace(name=name))
        value = build(**parts)
        if check:
            check(value)
        return value

    return Codec(encode, decode)


def either(variants: Mapping[str, tuple[type, Codec]]) -> Codec:
    """A value of one of several classes, stored as {the name of its variant: the value}."""

    def encode(value: Any) -> dict[str, Any]:
        for name, (cls, codec) in variants.items():
            if isinstance(value, cls):
                return {name: codec.encode(value)}
        raise TypeError(f"a {type(value).__name__} cannot be saved")

    def decode(entry: Any, reader: Reader) -> Any:
        (name,) = entry
        one_of(reader.name, name, variants)
        return variants[name][1].decode(entry[name], reader)

    return Codec(encode, decode)


def require_distributions(name: str, rows: np.ndarray) -> None:
    """Raise unless the probabilities along the last axis total 1."""
    if not rows.size or not np.allclose(rows.sum(axis=-1), 1, rtol=1e-4):
        raise ValueError(f"its {name} do not total 1")


def _check_encoder(encoder: Encoder) -> None:
    if len(encoder.levels) != len(encoder.rare):
        raise ValueError("its columns of text and their levels do not match")


MODERATE = Domain("below 1e50 in size", lambda x: abs(x) < 1e50)  # so that products stay finite
TEXT = exactly(str)
COLUMNS = optional(sequence(TEXT))._replace(is_required=False)  # the names that `X` had in fitting
COUNT = Codec(int, lambda entry, reader: count(reader.name, entry))
BOUND = number(NON_NEGATIVE)
CERTIFICATE = Codec(to_entry, lambda entry, _: from_entry(entry))
ENCODER = record(
    Encoder,
    {
        "centre": array("numbers"),
        "unit": array("numbers", domain=POSITIVE),
        "gain": array("numbers"),
        "logarithmic": exactly(bool),
        "flagged": array("numbers", of=bool),
        "levels": sequence(sequence(exactly(str, type(None)))),
        "indicator": number(MODERATE),
        "rare": array("texts"),
    },
    check=_check_encoder,
)


@dataclasses.dataclass(frozen=True)
class _ModelFile:
    format: Format
    codec: Codec
    detach: Callable[..., Any] | None
    attach: Callable[..., Any] | None

    def read(self, cls: type, path: FilePath) -> Any:
        """The model, with a stand-in for any code in it."""
        return self.format.read(
            path, lambda document, array: self.codec.decode(document, Reader("", array, {}, cls))
        )


_FILES: dict[type, _ModelFile] = {}


def store_as(
    cls: type["Storable"],
    name: str,
    codec: Codec,
    *,
    version: int = 1,
    certificates: Sequence[str] = ("certificate",),
    for_tables: Callable[[Any], TableModel] | None = None,
    detach: Callable[..., Any] | None = None,
    attach: Callable[..., Any] | None = None,
) -> None:
    """Describe a class's file to `save`, `load`, `pbjax.load` and the commands.

    Args:
        cls: The model's class.
        name: That of the format.
        codec: Of the whole model, as a dictionary.
        version: That of the format.
        certificates: The attributes that `pbjax verify` checks, where they are not None.
        for_tables: Describes a loaded model's columns, if it predicts from a table.
        detach: For a model that may hold code, gives a copy with a fingerprint in its place. It
            also takes the keywords of `save`.
        attach: Undoes that, given the copy and the keywords of `load`.
    """
    file = _ModelFile(Format(name, version, "model", zipfile.ZIP_DEFLATED), codec, detach, attach)
    _FILES[cls] = file

    def certificates_in(path: FilePath) -> dict[str, Any]:
        model = file.read(cls, path)
        return {name: found for name in certificates if (found := getattr(model, name))}

    register(
        Kind(
            file.format,
            opener=f"{cls.__name__}.load",
            load=cls.load,
            certificates=certificates_in,
            for_tables=for_tables and (lambda path: for_tables(cls.load(path))),
        )
    )


class Storable:
    """A fitted model that has a file."""

    def save(self, path: FilePath) -> None:
        """Write the model and its certificates to one file, atomically.

        The file of a kernel model holds training rows, so share it only as you would the data.
        """
        self._save(path)

    @classmethod
    def load(cls, path: FilePath) -> Self:
        """Read what `save` wrote in any release so far. Anything else raises `ValueError`."""
        return cls._load(path)

    def _save(self, path: FilePath, **given: Any) -> None:
        file = self._file()
        model = file.detach(self, **given) if file.detach else self
        file.format.write(path, file.codec.encode(model), _plain)

    @classmethod
    def _load(cls, path: FilePath, **given: Any) -> Self:
        file = cls._file()
        model = file.read(cls, path)
        try:
            return file.attach(model, **given) if file.attach else model
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error

    @classmethod
    def _file(cls) -> _ModelFile:
        return next(_FILES[base] for base in cls.__mro__ if base in _FILES)


def _plain(value: Any) -> Any:
    if isinstance(value, np.number | np.bool_):
        return value.item()
    raise TypeError(f"a {type(value).__name__} among the labels or settings cannot be saved")
