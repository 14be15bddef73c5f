"""Grids of bounds, with δ divided among the priors and choices.

A *cell* is one entry of each axis. The cells that share their entries of all static axes form a
*subgrid*, which is traced once. A subgrid is evaluated in *chunks*, and a chunk is cut into a
*block* for each device. Cells that compete for being the best form a *slice*: there is one for each
δ and each entry of `over`.
"""

from pbjax.sweeps._grid import static
from pbjax.sweeps._result import Best, Sweep
from pbjax.sweeps._sweep import sweep

__all__ = ["Best", "Sweep", "static", "sweep"]
