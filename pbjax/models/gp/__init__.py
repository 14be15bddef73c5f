"""Gaussian processes whose posterior, inducing points and hyperparameters minimise a bound."""

from pbjax.models.gp._models import (
    ProcessClassifier,
    ProcessRegressor,
    fit_classifier,
    fit_regressor,
)
from pbjax.models.gp._process import Process, SparsePosterior

__all__ = [
    "Process",
    "ProcessClassifier",
    "ProcessRegressor",
    "SparsePosterior",
    "fit_classifier",
    "fit_regressor",
]
