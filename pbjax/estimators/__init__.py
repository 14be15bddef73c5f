"""scikit-learn estimators that split and preprocess the data so as to keep certificates valid."""

from typing import TYPE_CHECKING

from pbjax._lazy import on_first_use

if TYPE_CHECKING:
    from pbjax.estimators._classifier import PACBayesClassifier
    from pbjax.estimators._coclustering import CoClustering, GraphClustering
    from pbjax.estimators._regressor import PACBayesRegressor
    from pbjax.estimators._votes import (
        DirichletStumpsClassifier,
        KLBoostClassifier,
        MinCqClassifier,
        SampleCompressionClassifier,
    )

__all__ = [
    "CoClustering",
    "DirichletStumpsClassifier",
    "GraphClustering",
    "KLBoostClassifier",
    "MinCqClassifier",
    "PACBayesClassifier",
    "PACBayesRegressor",
    "SampleCompressionClassifier",
]

__getattr__, __dir__ = on_first_use(
    __name__,
    dict.fromkeys(__all__, "_votes")
    | dict.fromkeys(("CoClustering", "GraphClustering"), "_coclustering")
    | {"PACBayesClassifier": "_classifier", "PACBayesRegressor": "_regressor"},
)
