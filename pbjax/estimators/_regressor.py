"""`PACBayesRegressor`, a scikit-learn regressor with a certificate on its mean loss."""

import dataclasses
from typing import Annotated, Any, Self

import numpy as np
from sklearn.base import RegressorMixin

from pbjax._numerics.checks import FINITE, OPEN_UNIT, interval, one_of, require, scalar, within
from pbjax.estimators._base import EstimatorFile, TableEstimator
from pbjax.estimators._columns import as_frame, one_column, text_columns
from pbjax.models._encoding import Encoder
from pbjax.models._kernels import KERNELS
from pbjax.models._regression import POWERS, RegressorSettings
from pbjax.models.gp._models import TableProcess, train_process
from pbjax.models.linear._regressor import Regression, train_regressor
from pbjax.storage import Variants


@dataclasses.dataclass(frozen=True)
class _File(EstimatorFile):
    _trained: Annotated[
        Regression | TableProcess, Variants(learned=Regression, origin=TableProcess)
    ]

    def _check_loaded(self) -> None:
        super()._check_loaded()
        require("a trial prediction", self._trained.predict(self.blank_row()).item(), FINITE)


class PACBayesRegressor(
    RegressorMixin,
    RegressorSettings,
    TableEstimator,
    format="pbjax regressor",
    version=4,
    contents=_File,
):
    """A kernel or linear regressor that is trained by minimising a bound on its true mean error.

    Like `PACBayesClassifier` it takes raw columns, and needs no tuning.

    Args:
        target_range: The lowest and highest value that the target can take, known beforehand.
            Without it the model fits and predicts, but a mean error has no bound: one rare target
            could be any distance away.
        loss: "absolute" or "squared". With the "origin" prior it may also be "band", which is 1 for
            an error beyond ±`band`, or "inverted_gaussian", which is 1 − exp(−(error/band)²). Those
            two need no `target_range`.
        band: Their width in the target's units, fixed without looking at the rows.
        delta: The probability that the certificate may fail.
        bound: "kl_variance", "empirical_bernstein", "seeger" or "best". With a learned prior the
            best is `fixed_stake`, and otherwise `kl_variance`. A loss with a band has "seeger".
        kernel: "rbf", "linear" or "poly" (cubic).
        prior: "learned" learns the prior on a random half of the rows, and certifies on the rest.
            "origin" fits a Gaussian process, and reserves only a few rows for the scales.
        predictor: What `predict` does, and so what is certified. "deterministic" is the posterior's
            mean. "gibbs" draws a function for each row and call, and needs the "origin" prior.
        random_state: The seed of the split. It does not fix the Gibbs predictor's draws.

    Attributes:
        certificate_: The guarantee about `predict`, in the units of the loss. It is None for an
            absolute or squared loss without `target_range`, and so are the next two.
        holdout_: For comparison, the bound of a learned prior's mean with all of δ, or None. To
            rely on both costs both δ.
        untrained_bound_: The bound that a learned prior itself would have had, or None.

    Example:
        >>> X = np.random.default_rng(0).normal(size=(600, 1))
        >>> model = PACBayesRegressor(target_range=(-1, 1), random_state=0).fit(X, np.sin(X[:, 0]))
        >>> model.certificate_.bound < 0.1
        True
    """

    def fit(self, X: Any, y: Any, *, groups: Any = None, unlabelled: Any = None) -> Self:
        """Train the posterior and certify it.

        Args:
            X: An array or a DataFrame. Columns of text or of category type are categories.
            y: The targets.
            groups: For each row, the subject that it belongs to, as in `PACBayesClassifier`.
            unlabelled: For the "origin" prior, the inputs of other rows, and of other groups. They
                give the scales, so no row is reserved unless the loss lacks its `target_range`.
        """
        self._check_settings(has_unlabelled=unlabelled is not None)
        ends = None if self.target_range is None else interval("target_range", self.target_range)
        frame = as_frame(X)
        is_text, y = text_columns(frame), one_column(y, len(frame))
        y = np.array(y.tolist()) if y.dtype == object else y
        require("y", y, FINITE if ends is None else within("target_range", *ends))
        rows = self._shuffled_rows(frame, is_text, y.astype(np.float64), groups)
        trained: Regression | TableProcess
        if self.prior == "learned":
            trained = train_regressor(rows, ends, self)
        else:
            others = self._unlabelled(unlabelled, frame, is_text, rows)
            trained = train_process(rows, others, ends, self)
        self._note_columns(X, frame, is_text, rows)
        return self._adopt(trained)

    def predict(self, X: Any, *, return_std: bool = False) -> Any:
        """Predict each row's target by the certified predictor, clipped to any target range.

        With `return_std`, which needs the "origin" prior, also the posterior's standard deviation
        of the function there. That is before any clipping, and leaves out the noise of a target.
        """
        inputs = self._inputs(X)
        if isinstance(self._trained, TableProcess):
            return self._trained.predict(inputs, return_std=return_std)
        if return_std:
            raise ValueError("return_std needs a model that was fitted with the 'origin' prior")
        return self._trained.predict(inputs)

    def _check_settings(self, *, has_unlabelled: bool) -> None:
        scalar("delta", self.delta, OPEN_UNIT)
        one_of("loss", self.loss, (*POWERS, "band", "inverted_gaussian"))
        one_of("bound", self.bound, ("best", "seeger", "kl_variance", "empirical_bernstein"))
        one_of("kernel", self.kernel, KERNELS)
        one_of("prior", self.prior, ("learned", "origin"))
        one_of("predictor", self.predictor, ("deterministic", "gibbs"))
        needs_origin = {
            f"loss={self.loss!r}": self.loss not in POWERS,
            "band": self.band is not None,
            "predictor='gibbs'": self.predictor == "gibbs",
            "unlabelled": has_unlabelled,
        }
        for setting, is_given in needs_origin.items():
            if is_given and self.prior != "origin":
                raise ValueError(f"{setting} needs prior='origin'")

    def _adopt(self, trained: Regression | TableProcess) -> Self:
        self._trained, self.untrained_bound_ = trained, trained.untrained_bound
        self.certificate_, self.holdout_ = trained.certificate, trained.holdout
        return self

    def _encoder(self) -> Encoder | None:
        trained = self._trained
        return trained.encoder if isinstance(trained, TableProcess) else trained.prior.encoder
