"""`minimize`: a compiled training loop for any optax optimiser, which reports how it ended."""

from pbjax.optimize._checkpoint import checkpoint_notes
from pbjax.optimize._execution import Fit
from pbjax.optimize._minimize import minimize
from pbjax.optimize._views import on_views, use_of_paths

__all__ = ["Fit", "checkpoint_notes", "minimize", "on_views", "use_of_paths"]
