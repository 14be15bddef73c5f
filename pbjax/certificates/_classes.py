"""`ClassCertificates`: the certificates of a confusion matrix, as a table and as JSON."""

import dataclasses
import json
from typing import Self

from pbjax._numerics.rounding import confidence
from pbjax.certificates._certificate import Certificate
from pbjax.certificates._display import figure
from pbjax.storage import parse_document

FORMAT, VERSION = "pbjax class certificates", 1
_HEADINGS = {"error": "error ≤", "recall": "recall ≥", "precision": "precision ≥", "f1": "F1 ≥"}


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
        return json.dumps({"format": FORMAT, "version": VERSION, **lists}, indent=2)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Read what `to_json` wrote in any release so far. Anything else raises `ValueError`."""
        lists = parse_document(text, FORMAT, VERSION)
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
