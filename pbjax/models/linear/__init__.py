"""Gaussian posteriors over linear and kernel predictors."""

from pbjax.models.linear.fitted import certify_svm
from pbjax.models.linear.grid import SVMGrid, svm_grid
from pbjax.models.linear.loss import gibbs_risk
from pbjax.models.linear.predictors import KernelClassifier, KernelRanker, KernelRegressor
from pbjax.models.linear.ranking import kernel_ranker
from pbjax.models.linear.regression import kernel_ridge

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
