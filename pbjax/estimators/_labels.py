"""Labels and targets, checked."""

from typing import Any

import numpy as np
from sklearn.utils.validation import column_or_1d

from pbjax._numerics.checks import FINITE, require, unmasked
from pbjax.certificates._groups import column

MOST_CLASSES = 1000


def one_column(y: Any, rows: int) -> np.ndarray:
    """A value for each row, none of them missing."""
    if y is None:
        raise ValueError("fit requires y to be passed, but the target y is None")
    if unmasked("y", y).ndim != 1:
        y = column_or_1d(y, warn=True)
    return column("y", y, rows)


def numbered(y: Any, rows: int, declared: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """The sorted classes, and each row's position among them."""
    y = one_column(y, rows)
    if y.dtype == object:
        texts = sum(isinstance(label, str) for label in y)
        if 0 < texts < len(y):
            raise ValueError("y mixes text and numbers: make all labels one or the other")
        y = y if texts else np.array(y.tolist())
    if y.dtype.kind == "f":
        require("y", y, FINITE)
        if np.any(y % 1):
            raise ValueError("Unknown label type: y is continuous, and a classifier needs classes")
    classes, labels = np.unique(y, return_inverse=True)
    if len(classes) < 2:
        raise ValueError(f"y holds one class, {classes.tolist()[0]!r}, and at least two are needed")
    if declared is not None:
        if strangers := sorted(set(classes.tolist()) - set(declared.tolist())):
            raise ValueError(f"y holds {strangers[0]!r}, which is not among the declared classes")
        classes, labels = declared, np.searchsorted(declared, classes)[labels]
    if len(classes) > MOST_CLASSES:
        raise ValueError(f"y holds {len(classes):,} classes, past the limit of {MOST_CLASSES:,}")
    return classes, labels
