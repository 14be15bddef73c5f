"""Gaussian posteriors over linear and kernel classifiers."""

from pbjax.models.linear.loss import gibbs_risk

__all__ = ["gibbs_risk"]
