"""Models: each supplies an empirical risk and a KL to the shared bounds, `minimize` and ledger."""

from pbjax.models import finite, linear, vote

__all__ = ["finite", "linear", "vote"]
