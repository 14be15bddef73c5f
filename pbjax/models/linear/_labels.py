"""Two classes, as signs."""

from typing import Any

import numpy as np

from pbjax.certificates._groups import column


def signed(y: Any, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The two labels in order, and for each row −1 for the first or +1 for the second."""
    classes, codes = np.unique(column("y", y, rows), return_inverse=True)
    if len(classes) != 2:
        remedy = ": PACBayesClassifier takes more" if len(classes) > 2 else ""
        raise ValueError(f"y must hold two classes, got {len(classes)}{remedy}")
    return classes, 2.0 * codes - 1
