"""Gaussian posteriors over linear and kernel predictors."""

from typing import TYPE_CHECKING

from pbjax._lazy import on_first_use

if TYPE_CHECKING:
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

# `gibbs_risk` needs only JAX, so scikit-learn is not loaded until another name is used.
_HOMES = {
    "_certify_svm": "certify_svm",
    "_losses": "gibbs_risk",
    "_predictors": "KernelClassifier KernelRanker KernelRegressor",
    "_ridge_and_ranker": "kernel_ranker kernel_ridge",
    "_svm_grid": "SVMGrid svm_grid",
}
__getattr__, __dir__ = on_first_use(
    __name__, {name: home for home, names in _HOMES.items() for name in names.split()}
)
