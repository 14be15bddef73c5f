"""`minimize`: a compiled training loop for any optax optimiser, which reports how it ended."""

from pbjax.optimize._minimize import minimize
from pbjax.optimize._result import Fit

__all__ = ["Fit", "minimize"]
