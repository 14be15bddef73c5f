"""Converting records to JSON and arrays and back, according to their type annotations.

A record is a dataclass or a named tuple. It is stored as an object with an entry for each field,
under the field's name without underscores at its ends. `metadata={"stored": "name"}` gives a field
another name, and `metadata={"stored": False}` leaves it out. A field that a file lacks takes its
default. If a record has a method `_check_loaded`, that is called once the record has been read.

| Annotation | Entry |
|---|---|
| `bool`, `int`, `float`, `str` | Itself, and infinity as "inf". No float may be NaN. |
| `np.ndarray`, `jax.Array` | An array of finite real numbers, which comes back as NumPy's |
| `tuple[A, ...]`, `tuple[A, B]`, `Sequence[A]`, `list[A]` | A list |
| `Mapping[str, A]`, `dict[str, A]` | An object |
| A union of None, scalars, one kind of list and one other type | That of the value's type |
| `Annotated[A, Variants(...)]` | {the variant's name: its entry} |
| `Annotated[A, StoredAs(B)]` | That of a `B` |
| `Certificate` | Its own JSON |
| `Any` | A pytree, whose numbers need not be finite |
| `Labels`, `RawArray`, `Json` | As described where they are defined |
"""

import dataclasses
import functools
import json
import math
import numbers
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple, get_args, get_origin

import numpy as np

from pbjax._numerics.checks import one_of
from pbjax.storage._archive import Archive

Labels = Annotated[np.ndarray, "labels"]  # a vector of different numbers or texts, with its type
RawArray = Annotated[np.ndarray, "raw"]  # an array whose numbers may be infinite, NaN or complex
Json = Annotated[Any, "json"]  # whatever JSON can hold, unchecked

_SCALARS = (bool, int, float, str)
_LISTS, _MAPPINGS = (tuple, list, Sequence), (dict, Mapping)
_UNIONS = (typing.Union, types.UnionType)
_LABEL_KINDS = "biufmMUO"


class Variants:
    """Marks a field that holds one of several classes, and gives the stored name of each."""

    def __init__(self, **classes: type) -> None:
        self.classes = classes


class StoredAs(NamedTuple):
    """Marks a field that is saved as the type `hint`, such as a placeholder for a function."""

    hint: Any


class Field(NamedTuple):
    """How a record stores one field."""

    name: str
    hint: Any
    has_default: bool


@functools.cache
def _fields_of(cls: Any) -> dict[str, Field]:
    """Map each stored field of a dataclass or named tuple to how it is stored."""
    hints = typing.get_type_hints(cls, include_extras=True)
    if hasattr(cls, "_fields"):
        return {k: Field(k.strip("_"), hints[k], k in cls._field_defaults) for k in cls._fields}
    if not dataclasses.is_dataclass(cls):
        raise TypeError(f"a field that is annotated {cls} cannot be stored")
    return {
        field.name: Field(
            field.metadata.get("stored", field.name.strip("_")),
            hints[field.name],
            not field.default is field.default_factory is dataclasses.MISSING,
        )
        for field in dataclasses.fields(cls)
        if field.init and field.metadata.get("stored", True)
    }


def encode(value: Any, hint: Any) -> Any:
    """Convert `value` to JSON values and NumPy arrays, according to its type annotation `hint`."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return _encode_marked(value, arguments[-1])
    if origin in _UNIONS:
        return None if value is None else encode(value, _option_for(value, arguments))
    if origin in _LISTS:
        return [*map(encode, value, _hints_of_entries(hint, len(value)))]
    if origin in _MAPPINGS:
        return {key: encode(entry, arguments[1]) for key, entry in value.items()}
    if hint is Any:
        from pbjax.storage._trees import encode_tree

        return encode_tree(value)
    if hint in _SCALARS:
        return str(float(value)) if hint is float and math.isinf(value) else hint(value)
    if _is_array(hint):
        return np.asarray(value)
    if hasattr(hint, "from_json"):
        return json.loads(value.to_json())
    return {f.name: encode(getattr(value, k), f.hint) for k, f in _fields_of(hint).items()}


def decode(entry: Any, hint: Any, archive: Archive, name: str = "the document") -> Any:
    """Undo `encode`, and check the value against its annotation `hint`. Errors call it `name`."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return _decode_marked(entry, arguments[-1], archive, name)
    if origin in _UNIONS:
        if entry is None and types.NoneType in arguments:
            return None
        return decode(entry, _option_for(entry, arguments), archive, name)
    if origin in _LISTS:
        hints = _hints_of_entries(hint, len(_of_type(entry, list, name)))
        values = [decode(*pair, archive, name) for pair in zip(entry, hints, strict=True)]
        return values if origin is list else tuple(values)
    if origin in _MAPPINGS:
        entries = _of_type(entry, dict, name).items()
        return {key: decode(each, arguments[1], archive, name) for key, each in entries}
    if hint is Any:
        from pbjax.storage._trees import decode_tree

        return decode_tree(entry, archive)
    if hint is float and entry in ("inf", "-inf"):
        return float(entry)
    if hint in _SCALARS:
        value = _of_type(float(entry) if (hint, type(entry)) == (float, int) else entry, hint, name)
        if hint is not str and not abs(value) < (2**63 if hint is int else math.inf):
            raise ValueError(f"{name} is out of range")
        return value
    if _is_array(hint):
        array = archive.array(_of_type(entry, dict, name))
        if array.dtype.kind == "c" or not np.isfinite(array).all():
            raise ValueError(f"{name} must hold finite real numbers")
        return array
    if hasattr(hint, "from_json"):
        return hint.from_json(json.dumps(entry))
    return _decode_record(_of_type(entry, dict, name), hint, archive)


def _decode_record(entry: dict[str, Any], cls: Any, archive: Archive) -> Any:
    parts = {
        attribute: decode(entry[field.name], field.hint, archive, field.name)
        for attribute, field in _fields_of(cls).items()
        if field.name in entry or not field.has_default
    }
    record = cls(**parts)
    if hasattr(record, "_check_loaded"):
        record._check_loaded()
    return record


def _encode_marked(value: Any, mark: Any) -> Any:
    if isinstance(mark, StoredAs):
        return encode(value, mark.hint)
    if isinstance(mark, Variants):
        for variant, cls in mark.classes.items():
            if isinstance(value, cls):
                return {variant: encode(value, cls)}
        raise TypeError(f"a {type(value).__name__} cannot be saved")
    if mark == "labels":
        kind, listed = value.dtype.kind, value.tolist()
        are_plain = all(isinstance(label, str | numbers.Real | np.bool_) for label in listed)
        if kind not in _LABEL_KINDS or not are_plain:
            raise TypeError(f"labels like {value[0]!r} cannot be saved: use numbers or text")
        return {"values": listed, "type": kind if kind in "UO" else value.dtype.name}
    return np.asarray(value) if mark == "raw" else value


def _decode_marked(entry: Any, mark: Any, archive: Archive, name: str) -> Any:
    if isinstance(mark, StoredAs):
        return decode(entry, mark.hint, archive, name)
    if isinstance(mark, Variants):
        (variant,) = _of_type(entry, dict, name)
        one_of(name, variant, mark.classes)
        return decode(entry[variant], mark.classes[variant], archive, name)
    if mark == "labels":
        listed, dtype = entry["values"], np.dtype(_of_type(entry["type"], str, name))
        if dtype.kind not in _LABEL_KINDS or dtype.itemsize > 8:
            raise ValueError(f"{name} cannot be of type {dtype}")
        labels = np.array(listed, dtype)
        are_plain = all(type(label) in _SCALARS and label == label for label in listed)
        if not (are_plain and labels.tolist() == listed and 0 < len(set(listed)) == len(listed)):
            raise ValueError(f"{name} must be different labels of type {entry['type']}")
        return labels
    return archive.array(entry) if mark == "raw" else entry


def _option_for(value: Any, options: tuple[Any, ...]) -> Any:
    """Pick the type among a union's `options` that fits a value, or the value's stored form."""
    options = tuple(option for option in options if option is not types.NoneType)
    lists = [option for option in options if get_origin(option) in _LISTS]
    if type(value) in _SCALARS and type(value) in options:
        return type(value)
    if isinstance(value, list | tuple) and lists:
        return lists[0]
    if float in options and not isinstance(value, dict) and np.ndim(value) == 0:
        return float
    return next((option for option in options if option not in _SCALARS), options[0])


def _hints_of_entries(hint: Any, length: int) -> Sequence[Any]:
    arguments = get_args(hint)
    is_fixed = get_origin(hint) is tuple and arguments[-1] is not ...
    return arguments if is_fixed else arguments[:1] * length


def _is_array(hint: Any) -> bool:
    """Whether an annotation is an array type. JAX's is matched by name, to avoid importing JAX."""
    return hint is np.ndarray or getattr(hint, "__name__", "").split(".")[-1] == "Array"


def _of_type(entry: Any, cls: type, name: str) -> Any:
    if type(entry) is not cls:
        raise ValueError(f"{name} must be of type {cls.__name__}, got {entry!r:.40}")
    return entry
