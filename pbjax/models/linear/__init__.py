"""Gaussian posteriors over linear and kernel predictors."""

from pbjax.models.linear._fitted import certify_svm
from pbjax.models.linear._grid import SVMGrid, svm_grid
from pbjax.models.linear._loss import gibbs_risk
from pbjax.models.linear._predictors import KernelClassifier, KernelRanker, KernelRegressor
from pbjax.models.linear._ranking import kernel_ranker
from pbjax.models.linear._regression import kernel_ridge

__all__ = [
    "KernelClassifier",
    "KernelRanker",
    "KernelRegressor",
    "SVMGrid",
    "certify_svm",
    "gibbs_risk",
    "kernel_ranker",
    "kernel_ridge",
    "svm_grid",
]
