"""`Certificate` and `ClassCertificates`, and their JSON forms."""

import dataclasses
import json
import math
from collections.abc import Callable
from typing import Any, Self

from pbjax._numerics.rounding import confidence
from pbjax.certificates._display import as_html, as_text, figure
from pbjax.certificates._record import MOST_LEVELS, Ledger, Record
from pbjax.certificates._verification import Verification, verify
from pbjax.storage import NewerFormatError, parse_document

FORMAT, VERSION = "pbjax certificate", 4
_CLASSES_FORMAT, _CLASSES_VERSION = "pbjax class certificates", 1
_HEADINGS = {"error": "error ≤", "recall": "recall ≥", "precision": "precision ≥", "f1": "F1 ≥"}
_LEDGER, _LEDGER_EXTRAS = {"shares", "choices"}, {"weights", "compared"}


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Certificate(Record):
    """A guarantee that, with probability at least 1 − `delta`, the true risk is within `bound`.

    Get one from `Problem.certify`, `certify`, `certify_holdout` or an estimator. The probability is
    over the sample and over any random split or draw made on the way.

    Attributes:
        bound: The bound on the true risk, computed in float64 and rounded so as to loosen it.
        delta: The total probability of failure, Monte-Carlo share included.
        n: The number of independent examples, or groups, that the prior never saw.
        empirical_risk: The mean loss on them that enters the theorem, before any correction.
        kl: KL(posterior‖prior), without the cost of any choice.
        predictor: What the guarantee is about, such as "gibbs" or "deterministic".
        quantity: What is bounded, such as "error rate".
        units: The units of `bound`.
        side: "upper" or "lower".
        theorem: The function in `pbjax.bounds` that was applied, or "custom: " and a name.
        parameters: The keyword arguments of that function.
        draws: The number of independent draws behind `empirical_risk`, or None if it is exact.
        margin: θ, if the theorem is applied to the Gibbs predictor's loss at margin θ.
        factor: What the theorem's bound on a Gibbs predictor is multiplied by to cover this one.
            With a margin it is 1/Φ(θ).
        ledger: Each share of δ and each union bound.
        assumptions: What must be true for the guarantee to hold, in plain words.
        vacuous: Whether the bound says nothing that the range of the loss does not.
        statistics: What else enters the theorem, such as a variance, for the loss mapped to [0, 1].
        loss_range: The lowest and highest loss. `bound` and `empirical_risk` are on this scale.
            A theorem for losses without a limit has an infinite end here.
        averaged: Whether the predictor is the posterior's mean prediction under a convex loss, so
            that its risk is at most the Gibbs risk.
        parts: If the guarantee rests on several events, the certificate of each, by name. They
            share `delta`, and `theorem` names the rule that combines them.
        is_error_rate: Whether the quantity counts mistakes, and so prints as a percentage.
    """

    def verify(self) -> Verification:
        """Recompute the bound from the recorded statistics, with independent code in SciPy.

        This checks the arithmetic and the ledger. It cannot check the statistics or assumptions.
        """
        return verify(self)

    def to_json(self) -> str:
        """The fields as one JSON object, beside the keys "format" and "version"."""
        record = {"format": FORMAT, "version": VERSION, **_plain(dataclasses.asdict(self))}
        return json.dumps(record, indent=2, allow_nan=False)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Read what `to_json` wrote in any release so far. Anything else raises `ValueError`."""
        try:
            record = parse_document(text, FORMAT, VERSION)
        except NewerFormatError:
            raise
        except ValueError as error:
            raise ValueError(f"this is not a certificate: {error}") from None
        del record["format"]
        return _read(cls, record, record.pop("version"))

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_html(self)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class ClassCertificates:
    """Certificates of each class's error rate, recall, precision and F1, all under one δ.

    Each attribute has one for each class, or is empty if that rate was not asked for.

    Attributes:
        error: Upper bounds on how often an example of the class is missed.
        recall: The same as lower bounds, on how often it is found.
        precision: Lower bounds on how often a prediction of the class is right.
        f1: Lower bounds on the harmonic mean of precision and recall.
    """

    error: tuple[Certificate, ...] = ()
    recall: tuple[Certificate, ...] = ()
    precision: tuple[Certificate, ...] = ()
    f1: tuple[Certificate, ...] = ()

    def to_json(self) -> str:
        """One JSON object, in which each rate has a list of what `Certificate.to_json` writes."""
        lists = {k: [json.loads(c.to_json()) for c in getattr(self, k)] for k in _HEADINGS}
        record = {"format": _CLASSES_FORMAT, "version": _CLASSES_VERSION, **lists}
        return json.dumps(record, indent=2)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Read what `to_json` wrote in any release so far. Anything else raises `ValueError`."""
        lists = parse_document(text, _CLASSES_FORMAT, _CLASSES_VERSION)
        del lists["format"], lists["version"]
        if set(lists) != set(_HEADINGS) or not all(type(x) is list for x in lists.values()):
            raise ValueError(f"class certificates must hold the lists {[*_HEADINGS]}, and no more")
        rates = {k: tuple(Certificate.from_json(json.dumps(c)) for c in lists[k]) for k in lists}
        if len({(len(each), c.delta) for each in rates.values() for c in each}) != 1:
            raise ValueError("class certificates must all have one δ and one number of classes")
        return cls(**rates)

    def _certificates_by_name(self) -> dict[str, Certificate]:
        return {f"{rate}[{k}]": c for rate in _HEADINGS for k, c in enumerate(getattr(self, rate))}

    def __repr__(self) -> str:
        columns = {name: each for rate, name in _HEADINGS.items() if (each := getattr(self, rate))}
        classes = [*zip(*columns.values(), strict=True)]
        rows = [("class", *columns), *((k, *map(figure, own)) for k, own in enumerate(classes))]
        heading = f"With probability at least {confidence(classes[0][0].delta)}, all of these hold:"
        lines = (f"{k:>7}" + "".join(f"{cell:>13}" for cell in cells) for k, *cells in rows)
        return "\n".join([heading, *lines])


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


def _plain(fields: dict[str, Any]) -> dict[str, Any]:
    """A certificate's fields as strict JSON takes them, with infinities written as strings."""
    kl, bound, *ends = (
        str(x) if math.isinf(x) else x
        for x in (fields["kl"], fields["bound"], *fields["loss_range"])
    )
    ledger = {name: part for name, part in fields["ledger"].items() if part or name in _LEDGER}
    parts = {name: _plain(part) for name, part in fields["parts"].items()}
    return fields | {"kl": kl, "bound": bound, "loss_range": ends, "ledger": ledger, "parts": parts}


def _upgraded(record: dict[str, Any], version: int) -> dict[str, Any]:
    """Upgrade a record of an older format version, with defaults for the fields added since."""
    if version < 2:
        record = {"statistics": {}, "loss_range": [0.0, 1.0], "averaged": False} | record
    if version < 3:
        record = {"parts": {}} | record
    if version < 4:  # the name of the quantity stood for this flag
        record = {"is_error_rate": str(record.get("quantity")).startswith("error rate")} | record
    return record


def _read(cls: type, record: dict[str, Any], version: int, level: int = 0) -> Any:
    """Check the parsed fields of a certificate and of its parts, and build it."""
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
    parts = {name: _read(cls, part, version, level + 1) for name, part in record["parts"].items()}
    record |= {"kl": float(record["kl"]), "ledger": Ledger(**record["ledger"]), "parts": parts}
    return cls(**record)
