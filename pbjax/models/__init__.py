"""Models: each supplies an empirical risk and a KL to the shared bounds, `minimize` and ledger."""

from pbjax.models import bandits, finite, linear, neural, vote

__all__ = ["bandits", "finite", "linear", "neural", "vote"]
