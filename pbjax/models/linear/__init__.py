"""Gaussian posteriors over linear and kernel predictors."""

from pbjax.models.linear._certify_svm import certify_svm
from pbjax.models.linear._losses import gibbs_risk
from pbjax.models.linear._predictors import KernelClassifier, KernelRanker, KernelRegressor
from pbjax.models.linear._ridge_and_ranker import kernel_ranker, kernel_ridge
from pbjax.models.linear._svm_grid import SVMGrid, svm_grid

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
