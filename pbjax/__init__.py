"""PAC-Bayes bounds as differentiable JAX objectives."""

__version__ = "0.1.0"
