"""`PACBayesClassifier`, a scikit-learn classifier with a certificate on its error rate."""

import dataclasses
import math
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.metaestimators import available_if

from pbjax._numerics.checks import FINITE, OPEN_UNIT, one_of, require, scalar
from pbjax._rows import column
from pbjax.certificates import beside_constant
from pbjax.estimators._base import EstimatorFile, TableEstimator
from pbjax.estimators._columns import as_frame, encode_labels, text_columns
from pbjax.models._encoding import Encoder
from pbjax.models._kernels import KERNELS
from pbjax.models.linear._classifier import (
    Classification,
    ClassifierSettings,
    train_learned,
    train_sequential,
)
from pbjax.models.linear._origin import train_from_origin
from pbjax.storage import Labels, require_match

PRIORS = {"learned": train_learned, "origin": train_from_origin, "sequential": train_sequential}


@dataclasses.dataclass(frozen=True)
class _File(EstimatorFile):
    _trained: Classification
    classes_: Labels

    def _check_loaded(self) -> None:
        super()._check_loaded()
        components = self._trained.components
        require_match(math.isclose(sum(abs(each.share) for each in components), 1), "stages")
        for component in components:
            scores = component.mean.scores(self.blank_row(), standard=True)
            require("a trial score", scores, FINITE)
            labels = self.classes_[component.classes]
            require_match(scores.shape == (1, *labels.shape), "classes and scores")


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class PACBayesClassifier(
    ClassifierMixin, TableEstimator, format="pbjax classifier", version=3, contents=_File
):
    """A kernel or linear classifier that is trained by minimising a bound on its true error.

    It needs no tuning and no preprocessing. Give it raw columns, with categories and missing
    values: a scaler that was fitted on the same rows, as in a pipeline, voids the certificate. So
    does picking the best of several fits, as a grid search does.

    Args:
        delta: The probability that the certificate may fail.
        kernel: "rbf", "linear" or "poly" (cubic).
        prior: "learned" learns the prior on a random half of the rows, and certifies on the rest.
            "sequential" relearns it block by block, which is tighter and needs the Gibbs
            predictor. "origin" learns nothing from labels: it is centred on 0, and favours smooth
            functions of a tenth of the rows' inputs. The posterior learns from all the others.
        predictor: What `predict` does, and so what is certified. "deterministic" is one
            classifier: the posterior's mean, or under the "origin" prior an annealed draw. "gibbs"
            draws a classifier from the posterior for each row and call.
        scales: `(low, high)`, the ranges of the columns if they are known beforehand: two numbers,
            or two lists with an entry for each column.
        classes: The labels that can occur, if they are known beforehand. Given this and `scales`,
            the "origin" prior reserves no rows, and is the kernel's own Gaussian process.
        random_state: The seed of the split. It does not fix the Gibbs predictor's draws.

    Attributes:
        certificate_: The guarantee about `predict`.
        holdout_: For comparison, the test-set bound of a learned prior's mean, or None. It is about
            another classifier than `predict`, and to rely on both costs both δ.
        untrained_bound_: The bound that the prior itself would have had.
        classes_: The labels. One that the prior's rows lacked is never predicted.

    Example:
        >>> from sklearn.datasets import load_breast_cancer
        >>> model = PACBayesClassifier(random_state=0).fit(*load_breast_cancer(return_X_y=True))
        >>> model.certificate_.n, model.certificate_.bound < 0.1
        (285, True)
    """

    delta: float = 0.05
    kernel: str = "rbf"
    prior: str = "learned"
    predictor: str = "deterministic"
    scales: tuple[Any, Any] | None = None
    classes: Any = None
    random_state: int | np.random.RandomState | None = 0

    def fit(self, X: Any, y: Any, *, groups: Any = None, unlabelled: Any = None) -> Self:
        """Train the posterior and certify it.

        Args:
            X: An array or a DataFrame. Columns of text or of category type are categories.
            y: The labels.
            groups: For each row, the subject that it belongs to. A group stays on one side of every
                split and counts once, with the mean loss of its rows. "independent" vouches that
                equal rows are no copies, as in `Rows`.
            unlabelled: For the "origin" prior, the inputs of other rows, with the columns of `X`.
                They shape the prior, so that every row of `X` counts in the bound. With `groups`,
                they must come from other groups.
        """
        self._check_settings()
        if unlabelled is not None and self.prior != "origin":
            raise ValueError("unlabelled is for prior='origin': the other priors need labels")
        frame = as_frame(X)
        is_text = text_columns(frame)
        declared = None if self.classes is None else np.unique(column("classes", self.classes))
        classes, labels = encode_labels(y, len(frame), declared)
        rows = self._shuffled_rows(frame, is_text, labels, groups)
        known = None if declared is None else np.searchsorted(classes, declared)
        ranges = _ranges(self.scales, is_text)
        others = self._unlabelled(unlabelled, frame, is_text, rows)
        settings = ClassifierSettings(
            float(self.delta), self.kernel, self.predictor, ranges, known, others
        )
        trained = PRIORS[self.prior](rows, settings)
        certificate = beside_constant(trained.certificate, rows.data[1], rows.weights)
        self._note_columns(X, frame, is_text, rows)
        return self._adopt(dataclasses.replace(trained, certificate=certificate), classes)

    def predict(self, X: Any) -> np.ndarray:
        """The label of each row, by the predictor that `certificate_` is about."""
        inputs = self._inputs(X)
        # Noise that repeats would tie the rows together, so it comes from the operating system.
        rng = np.random.default_rng()
        components = self._trained.components
        chosen = rng.choice(len(components), len(inputs), p=[c.share for c in components])
        labels = np.empty(len(inputs), int)
        for number, component in enumerate(components):
            scores = component.mean.scores(inputs[chosen == number], standard=True)
            if self._is_drawn():
                scores += rng.standard_normal(scores.shape)
            labels[chosen == number] = component.classes[scores.argmax(axis=1)]
        return self.classes_[labels]

    @available_if(lambda model: not model._is_drawn())
    def decision_function(self, X: Any) -> np.ndarray:
        """The score of each class, or for two classes the second's score minus the first's."""
        inputs = self._inputs(X)
        (component,) = self._trained.components
        known = component.mean.scores(inputs, standard=True)
        scores = np.repeat(known.min(axis=1, keepdims=True) - 1, len(self.classes_), axis=1)
        scores[:, component.classes] = known
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def _check_settings(self) -> None:
        scalar("delta", self.delta, OPEN_UNIT)
        one_of("kernel", self.kernel, KERNELS)
        one_of("prior", self.prior, PRIORS)
        one_of("predictor", self.predictor, ("deterministic", "gibbs"))
        if self.prior == "sequential" and self.predictor != "gibbs":
            raise ValueError(
                "the sequential prior certifies a random choice among its stages, so the "
                "predictor must be 'gibbs'"
            )

    def _adopt(self, trained: Classification, classes: np.ndarray) -> Self:
        self._trained, self.classes_ = trained, classes
        self.certificate_, self.holdout_ = trained.certificate, trained.holdout
        self.untrained_bound_ = trained.untrained_bound
        return self

    def _encoder(self) -> Encoder | None:
        return self._trained.components[-1].mean.encoder


def _ranges(scales: Any, is_text: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    if scales is None:
        return None
    if is_text.any():
        raise ValueError("scales is for numbers alone: encode the categories, or leave it out")
    try:
        low, high = (np.broadcast_to(np.asarray(end, float), is_text.shape) for end in scales)
    except (TypeError, ValueError):
        raise ValueError(
            f"scales must be (low, high), each one number or a list of {len(is_text)}"
        ) from None
    require("scales", [low, high], FINITE)
    if not np.all(high / 2 > low / 2):
        raise ValueError(f"scales has high ≤ low for the column at index {np.argmin(high > low)}")
    return low, high
