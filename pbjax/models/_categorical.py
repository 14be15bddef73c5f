"""What the models over finitely many hypotheses share."""

from pbjax.posteriors import Categorical


def certified_kl(posterior: Categorical, prior: Categorical) -> float:
    """KL(posterior‖prior), raised past its rounding error. Call it in float64."""
    return float(posterior.kl(prior)) * (1 + 1e-12) + 1e-14
