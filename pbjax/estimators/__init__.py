"""scikit-learn estimators that come with a certificate."""

from pbjax.estimators.classifier import PACBayesClassifier

__all__ = ["PACBayesClassifier"]
