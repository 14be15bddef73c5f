"""The JSON form of a certificate."""

import json
import math
from collections.abc import Callable
from typing import Any

from pbjax.certificates._ledger import Ledger
from pbjax.certificates._record import MOST_LEVELS
from pbjax.storage import NewerFormatError, parse_document

FORMAT, VERSION = "pbjax certificate", 4
_LEDGER, _LEDGER_EXTRAS = {"shares", "choices"}, {"weights", "compared"}


def _number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e308


def _count(value: Any) -> bool:
    return type(value) is int and 1 <= value < 1e308


def _text(value: Any) -> bool:
    return isinstance(value, str)


def _table(value: Any, entry: Callable[[Any], bool]) -> bool:
    return isinstance(value, dict) and all(map(entry, value.values()))


def _end(value: Any) -> bool:
    return _number(value) or value in ("inf", "-inf")


def _range(value: Any) -> bool:
    is_pair = isinstance(value, list) and [*map(_end, value)] == [True] * 2
    return is_pair and float(value[0]) < float(value[1])


_FIELDS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "bound": ('a number, or "inf"', lambda v: v == "inf" or _number(v)),
    "delta": ("a number strictly between 0 and 1", lambda v: _number(v) and 0 < v < 1),
    "n": ("a whole number, at least 1", _count),
    "empirical_risk": ("a number", _number),
    "kl": ('a number, at least 0, or "inf"', lambda v: v == "inf" or (_number(v) and v >= 0)),
    "predictor": ("text", _text),
    "quantity": ("text", _text),
    "units": ("text", _text),
    "side": ('"upper" or "lower"', lambda v: v in ("upper", "lower")),
    "theorem": ("text", _text),
    "parameters": (
        "numbers or text by name",
        lambda v: _table(v, lambda x: _number(x) or _text(x)),
    ),
    "draws": ("null or a whole number, at least 1", lambda v: v is None or _count(v)),
    "margin": ("null or a number, at least 0", lambda v: v is None or (_number(v) and v >= 0)),
    "factor": ("a number, at least 1", lambda v: _number(v) and v >= 1),
    "ledger": (
        'numbers by name under "shares" and "choices", and perhaps "weights" and "compared"',
        lambda v: (
            _table(v, lambda part: _table(part, _number)) and set(v) - _LEDGER_EXTRAS == _LEDGER
        ),
    ),
    "assumptions": ("a list of texts", lambda v: isinstance(v, list) and all(map(_text, v))),
    "vacuous": ("true or false", lambda v: isinstance(v, bool)),
    "statistics": ("numbers by name", lambda v: _table(v, _number)),
    "loss_range": ('two numbers or "-inf" or "inf", the lower first', _range),
    "averaged": ("true or false", lambda v: isinstance(v, bool)),
    "parts": ("certificates by name", lambda v: _table(v, lambda part: isinstance(part, dict))),
    "is_error_rate": ("true or false", lambda v: isinstance(v, bool)),
}


def dumps(fields: dict[str, Any]) -> str:
    """Strict JSON, which has no word for infinity."""
    record = {"format": FORMAT, "version": VERSION, **_plain(fields)}
    return json.dumps(record, indent=2, allow_nan=False)


def _plain(fields: dict[str, Any]) -> dict[str, Any]:
    kl, bound, *ends = (
        str(x) if math.isinf(x) else x
        for x in (fields["kl"], fields["bound"], *fields["loss_range"])
    )
    ledger = {name: part for name, part in fields["ledger"].items() if part or name in _LEDGER}
    parts = {name: _plain(part) for name, part in fields["parts"].items()}
    return fields | {"kl": kl, "bound": bound, "loss_range": ends, "ledger": ledger, "parts": parts}


def loads(text: str | bytes) -> dict[str, Any]:
    """The checked fields of a certificate."""
    try:
        record = parse_document(text, FORMAT, VERSION)
    except NewerFormatError:
        raise
    except ValueError as error:
        raise ValueError(f"this is not a certificate: {error}") from None
    del record["format"]
    return _checked(record, record.pop("version"))


def _upgraded(record: dict[str, Any], version: int) -> dict[str, Any]:
    """The record with the fields that later versions added."""
    if version < 2:
        record = {"statistics": {}, "loss_range": [0.0, 1.0], "averaged": False} | record
    if version < 3:
        record = {"parts": {}} | record
    if version < 4:  # the name of the quantity stood for this flag
        record = {"is_error_rate": str(record.get("quantity")).startswith("error rate")} | record
    return record


def _checked(record: dict[str, Any], version: int, level: int = 0) -> dict[str, Any]:
    if level > MOST_LEVELS:
        raise ValueError(f"the certificate's parts go more than {MOST_LEVELS} levels deep")
    record = _upgraded(record, version)
    if unknown := sorted(set(record) - set(_FIELDS)):
        raise ValueError(f"the certificate has an unknown field {unknown[0]!r}")
    for name, (description, valid) in _FIELDS.items():
        if name not in record:
            raise ValueError(f"the certificate lacks the field {name!r}")
        if not valid(record[name]):
            raise ValueError(f"the field {name!r} must be {description}, got {record[name]!r:.60}")
    low, high = map(float, record["loss_range"])
    record = record | {"bound": float(record["bound"]), "loss_range": (low, high)}
    for name in ("bound", "empirical_risk"):
        if not low <= record[name] <= high:
            raise ValueError(
                f"the field {name!r} must be in [{low:g}, {high:g}], got {record[name]}"
            )
    parts = {name: _checked(part, version, level + 1) for name, part in record["parts"].items()}
    return record | {
        "kl": float(record["kl"]),
        "ledger": Ledger(**record["ledger"]),
        "parts": parts,
    }
