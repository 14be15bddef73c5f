"""A certificate as an entry of another JSON document."""

import json
from typing import Any

from pbjax._numerics.checks import NON_NEGATIVE, scalar
from pbjax.certificates._certificate import Certificate


def embedded(certificate: Certificate | None) -> Any:
    return certificate and json.loads(certificate.to_json())


def extracted(entry: Any) -> Certificate:
    return Certificate.from_json(json.dumps(entry))


def guarantees(fields: dict[str, Any]) -> tuple[Certificate, Any, Any]:
    """A saved model's "certificate", "untrained_bound" and "holdout". The last two may be null."""
    untrained, holdout = fields["untrained_bound"], fields["holdout"]
    if untrained is not None:
        untrained = scalar("untrained_bound", untrained, NON_NEGATIVE)
    holdout = None if holdout is None else extracted(holdout)
    return extracted(fields["certificate"]), untrained, holdout
