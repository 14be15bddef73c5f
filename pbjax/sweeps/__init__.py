"""Grids of bounds, with δ divided among the priors and choices."""

from pbjax.sweeps._driver import sweep
from pbjax.sweeps._result import Best, Sweep

__all__ = ["Best", "Sweep", "sweep"]
