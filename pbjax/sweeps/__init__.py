"""Grids of bounds, with δ divided among the priors and choices."""

from pbjax.sweeps.driver import sweep
from pbjax.sweeps.result import Best, Sweep

__all__ = ["Best", "Sweep", "sweep"]
