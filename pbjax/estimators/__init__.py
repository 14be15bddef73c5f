"""scikit-learn estimators that own the data flow, so that the easy way is the valid way."""

from pbjax.estimators.classifier import PACBayesClassifier
from pbjax.estimators.coclustering import CoClustering, GraphClustering
from pbjax.estimators.regressor import PACBayesRegressor
from pbjax.estimators.votes import KLBoostClassifier, MinCqClassifier, SampleCompressionClassifier

__all__ = [
    "CoClustering",
    "GraphClustering",
    "KLBoostClassifier",
    "MinCqClassifier",
    "PACBayesClassifier",
    "PACBayesRegressor",
    "SampleCompressionClassifier",
]
