"""Figures of sweeps, training runs, certificates and clusterings. They need the extra `plot`.

Each function draws on `ax`, or on a new figure, and returns the axes.
"""

import importlib.util

if importlib.util.find_spec("matplotlib") is None:
    raise ModuleNotFoundError(
        "pbjax.plot needs matplotlib: install it, or pbjax's plot extra", name="matplotlib"
    )

from pbjax.plot._results import certificate, reordered, trace
from pbjax.plot._sweeps import curves, heat_map

__all__ = ["certificate", "curves", "heat_map", "reordered", "trace"]
