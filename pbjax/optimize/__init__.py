"""A compiled optax loop that says how it ended."""

from pbjax.optimize.driver import minimize
from pbjax.optimize.result import Fit

__all__ = ["Fit", "minimize"]
