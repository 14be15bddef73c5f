"""What a classifier's certificate is worth beside a constant prediction."""

import dataclasses
from typing import Any

import numpy as np

from pbjax.certificates._certificate import Certificate
from pbjax.certificates._display import FOR_COMPARISON


def beside_constant(certificate: Certificate, labels: Any, weights: np.ndarray) -> Certificate:
    """The certificate of an error rate, with a remark if a constant does nearly as well.

    `weights` says what each of the labelled rows counts for, and totals 1.
    """
    totals: dict[Any, float] = {}
    for label, weight in zip(np.asarray(labels).tolist(), weights.tolist(), strict=True):
        totals[label] = totals.get(label, 0) + weight
    error = max(0.0, 1 - max(totals.values()))
    if certificate.bound < 0.9 * error:
        return certificate
    remark = (
        f"{FOR_COMPARISON}a constant does as well as this bound, or nearly: always predicting the "
        f"commonest class errs on {error:.2%} of these rows."
    )
    return dataclasses.replace(certificate, assumptions=(*certificate.assumptions, remark))
