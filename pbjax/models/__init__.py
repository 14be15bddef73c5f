"""Models: each supplies an empirical risk and a KL to the shared bounds, `minimize` and ledger."""
