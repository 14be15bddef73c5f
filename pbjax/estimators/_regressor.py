"""`PACBayesRegressor`, a scikit-learn regressor with a certificate on its mean loss.

Under a learned prior, targets are mapped to [0, 1]. A hypothesis w then predicts
clip(prior(x) + noise·⟨w, φ(x)⟩/‖φ(x)‖), and the prior on w is N(0, I). The regressor predicts the
posterior's mean of that, so by Jensen's inequality a bound on the Gibbs loss covers it with no
factor. Under the origin prior, the model is a Gaussian process of `models.gp`.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Annotated, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from sklearn.base import RegressorMixin

from pbjax import bounds
from pbjax._numerics.checks import FINITE, OPEN_UNIT, interval, one_of, require, scalar, within
from pbjax._numerics.precision import float64
from pbjax._numerics.reduction import capacity
from pbjax._numerics.special import at_most, safe_sqrt
from pbjax._rows import Counted, Rows
from pbjax.certificates import PRODUCTS, Certificate, Claim, Evidence, Ledger
from pbjax.estimators._base import EstimatorFile, TableEstimator
from pbjax.estimators._columns import as_frame, one_column, text_columns
from pbjax.models import _regression
from pbjax.models._encoding import Encoder, Inputs
from pbjax.models._fitting import pad_to
from pbjax.models._kernels import KERNELS, SCHEMA
from pbjax.models._regression import POWERS, best_stake, certify_bet, clipped_mean, error_moment
from pbjax.models.gp._losses import REGRESSION_LOSSES, Loss
from pbjax.models.gp._models import ProcessRegressor, UncertifiedRegressor, declared_range
from pbjax.models.gp._training import certify, train
from pbjax.models.linear import _ridge
from pbjax.models.linear._expansion import Expansion
from pbjax.predictors import Predictor
from pbjax.problems import Certified
from pbjax.storage import Variants

_NOISE = 0.05  # as a share of a learned prior's expected error
_TRAINING_ROWS = 8192  # for the posterior around a learned prior
_MOST_SHOWN = 20_000  # rows from which the scales of a process are learned


@dataclasses.dataclass(frozen=True)
class Regression:
    """A trained regression posterior, with certificates if the target's range was declared.

    Attributes:
        prior: With `offset`, the prior's mean prediction.
        shift: The posterior's mean.
        untrained_bound: The bound if the posterior had stayed equal to the prior.
        holdout: The bound of the prior's mean prediction, with all of δ.
    """

    prior: Expansion
    shift: Expansion
    offset: float
    noise: float
    target_range: Sequence[float]
    certificate: Certificate | None = None
    untrained_bound: float | None = None
    holdout: Certificate | None = None

    def predict(self, inputs: Inputs) -> np.ndarray:
        low, high = self.target_range
        centres = self.offset + self.prior.scores(inputs)[:, 0]
        centres += self.noise * self.shift.scores(inputs, standard=True)[:, 0]
        return np.clip(low + (high - low) * clipped_mean(centres, self.noise), low, high)


@dataclasses.dataclass(frozen=True)
class TableProcess:
    """A Gaussian process regressor, with the encoder from a table's rows to its inputs."""

    encoder: Encoder
    process: Annotated[
        ProcessRegressor | UncertifiedRegressor,
        Variants(certified=ProcessRegressor, uncertified=UncertifiedRegressor),
    ]

    holdout = untrained_bound = None  # no prior was learned

    @property
    def certificate(self) -> Certificate | None:
        return self.process.certificate

    def predict(self, inputs: Inputs, *, return_std: bool = False) -> Any:
        return self.process.predict(_points(self.encoder, inputs), return_std=return_std)


@dataclasses.dataclass(frozen=True)
class _File(EstimatorFile):
    _trained: Annotated[
        Regression | TableProcess, Variants(learned=Regression, origin=TableProcess)
    ]

    def _check_loaded(self) -> None:
        super()._check_loaded()
        require("a trial prediction", self._trained.predict(self.blank_row()).item(), FINITE)


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class PACBayesRegressor(
    RegressorMixin, TableEstimator, format="pbjax regressor", version=4, contents=_File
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

    target_range: tuple[float, float] | None = None
    loss: str = "absolute"
    band: float | None = None
    delta: float = 0.05
    bound: str = "best"
    kernel: str = "rbf"
    prior: str = "learned"
    predictor: str = "deterministic"
    random_state: int | np.random.RandomState | None = 0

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
            trained = _train_learned(rows, ends, self)
        else:
            others = self._unlabelled(unlabelled, frame, is_text, rows)
            trained = _train_process(rows, others, ends, self)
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
        one_of("loss", self.loss, REGRESSION_LOSSES)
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
        if self.bound not in ("best", "seeger") and self.loss not in POWERS:
            raise ValueError(f"bound={self.bound!r} is for the absolute and squared losses")

    def _adopt(self, trained: Regression | TableProcess) -> Self:
        self._trained, self.untrained_bound_ = trained, trained.untrained_bound
        self.certificate_, self.holdout_ = trained.certificate, trained.holdout
        return self

    def _encoder(self) -> Encoder | None:
        trained = self._trained
        return trained.encoder if isinstance(trained, TableProcess) else trained.prior.encoder


# A learned prior


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Goal:
    """A bound on the mean |error|^`power`, to train on. `theorem="best"` selects `fixed_stake`."""

    noise: Any
    stake: Any
    power: int = dataclasses.field(metadata={"static": True})
    theorem: str = dataclasses.field(metadata={"static": True})

    def bound(self) -> Any:
        if self.theorem == "best":
            return functools.partial(bounds.fixed_stake, lam=self.stake)
        return getattr(bounds, self.theorem)

    @jax.jit
    def evidence(
        self, shifts: Array, centres: Array, targets: Array, groups: Array, shares: Array
    ) -> Evidence:
        """The Gibbs risk, and an upper bound on the mean squared loss or on the sample variance.

        Mean predictions are `centres` + noise·`shifts`. The row weights `shares` total 1 per group.
        """
        centres, n = centres + self.noise * shifts[:, 0], shares.sum()
        first, second = (error_moment(centres, self.noise, targets, k * self.power) for k in (1, 2))
        # Minkowski's inequality bounds a group's second moment, and Jensen's the squared mean.
        roots = jax.ops.segment_sum(shares * safe_sqrt(second), groups, len(groups))
        risk, square = at_most(shares @ first / n, 1), at_most(roots @ roots / n, 1)
        variance = at_most(jax.nn.relu(square - risk**2) * n / jnp.maximum(1, n - 1), 1)
        statistics = {"best": {"curvature": square}, "seeger": {}}
        return Evidence(risk, statistics=statistics.get(self.theorem, {"variance": variance}))


def _train_learned(rows: Rows, ends: Any, settings: PACBayesRegressor) -> Regression:
    """Learn the prior on half of the rows, and train and certify the posterior on the rest.

    `ends` is the target's range, or None. The "best" bound is `fixed_stake`, with its bet size
    tuned on the prior's leave-one-out losses. The prior is then certified separately, and is kept
    unless the posterior's bound is lower.
    """
    whole, loss, bound = Ledger.of(settings.delta), settings.loss, settings.bound
    cut, power, (inputs, y) = min(rows.n // 2, _ridge.MOST_ROWS), POWERS[loss], rows.data
    low, high = ends or _regression.seen_range(rows.examples(0, cut).data[1])
    rows = rows.with_data((inputs, (np.clip(y, low, high) - low) / (high - low)), checked=False)
    seen, rows = rows.examples(0, cut).thinned(_ridge.MOST_ROWS), rows.examples(cut)
    prior, offset, left_out = _ridge.fit_regressor(seen, power, settings.kernel)
    noise = float(np.clip(_NOISE * left_out.mean() ** (1 / power), 1e-6, 0.05))
    expected, (inputs, targets) = np.minimum(left_out, 1), rows.data
    for_prior, ledger = whole.keeping_prior() if bound == "best" else (whole, whole)
    goal = _Goal(noise, best_stake(expected, rows.n, ledger.delta(), by_squares=True), power, bound)
    centres = offset + prior.scores(inputs)[:, 0]
    claim = Claim(
        n=rows.n,
        predictor=Predictor("deterministic", uses="average"),
        quantity=_regression.mean_error(loss, high - low, rows.groups is not None),
        assumptions=[*rows.assumptions, SCHEMA, *declared_range((low, high))],
        rounding=PRODUCTS,
    )

    def columns(part: Rows, at: Any) -> list[np.ndarray]:
        return [centres[at], targets[at], _ridge.groups_of(part), part.weights * part.n]

    def of_posterior(shift: Expansion) -> Certified:
        shifts, kl = shift.scores(inputs, standard=True), shift.kl()

        def on_rows(counted: Counted) -> Certificate:
            arrays = shifts[counted.rows], *columns(rows.counting(counted), counted.rows)
            with float64():
                evidence = goal.evidence(*(pad_to(x, capacity(len(x), 512)) for x in arrays))
            # The variance is a second moment, right to 1e-11, less risk². The errors of both stay
            # when they cancel, and grow by n/(n − 1) ≤ 2.
            slack = 2 * (PRODUCTS.relative * float(evidence.risk) ** 2 + 1e-11)
            rounding = PRODUCTS._replace(absolute=slack)
            own = claim.but(n=counted.n, bound=goal.bound(), rounding=rounding)
            return own.certify(dataclasses.replace(evidence, kl=kl), ledger)

        return Certified(certificate=rows.certified(on_rows), posterior=shift)

    def of_prior(predictor: str, ledger: Ledger) -> Certificate:
        errors = abs(clipped_mean(centres, noise) - targets) ** power
        own = claim.but(predictor=Predictor(predictor))
        return certify_bet(own, errors, rows, expected, ledger)

    few = rows.take(head := slice(_TRAINING_ROWS))
    shift = _ridge.best_shift(prior, inputs[head], columns(few, head), goal, few.n, ledger.delta())
    if bound == "best":
        certificate = of_prior("deterministic", for_prior)
        untrained = Certified(certificate=certificate, posterior=shift.times(0))
    else:
        untrained = of_posterior(shift.times(0))
    kept = of_posterior(shift).unless(untrained)
    model = prior, kept.posterior, offset, noise, (low, high)
    if ends is None:  # those bounds were on the error against a clipped target
        return Regression(*model)
    holdout = of_prior("prior's deterministic", whole)
    return Regression(*model, kept.certificate, kept.untrained_bound, holdout)


# The origin prior


def _train_process(
    rows: Rows, unlabelled: Inputs | None, ends: Any, settings: PACBayesRegressor
) -> TableProcess:
    """Fit a process to shuffled rows of (Inputs, y), with the target's range `ends` or None.

    Unlabelled rows, or else a few reserved ones, give the columns' scales and categories. A loss
    that lacks its range trains on the range of the reserved targets, and gets no certificate.
    """
    loss, bound, predictor = settings.loss, settings.bound, settings.predictor
    ledger, assumptions = Ledger.of(settings.delta), [SCHEMA, *declared_range(ends)]
    lacks_range, middle = loss in POWERS and ends is None, {}
    if unlabelled is None or lacks_range:
        # A twentieth of the examples, but 32 if that is no more than a fifth.
        cut = min(1000, max(1, rows.n // 20, min(32, rows.n // 5)))
        reserved, rows = rows.examples(0, cut), rows.examples(cut)
        ends = _regression.seen_range(reserved.data[1]) if lacks_range else ends
        middle = {"mean": np.quantile(reserved.data[1], 0.5, method="lower")}
        shown = reserved.thinned(_MOST_SHOWN).data[0]
    if unlabelled is not None:
        shown = unlabelled[:_MOST_SHOWN]
        assumptions.append("The unlabelled rows are independent of the labelled ones.")

    # Numbers get a standard deviation of 1, which is the scale of a warp. Indicators are 0 or 1.
    sized, encoder = Loss.of_regression(loss, settings.band, ends), Encoder.learn(shown, "standard")
    encoder = dataclasses.replace(encoder, gain=encoder.gain / encoder.indicator, indicator=1.0)
    (inputs, y), variance = rows.data, max(1.0, _points(encoder, shown).var(axis=0).sum())
    rows = rows.with_data((_points(encoder, inputs), np.clip(y, *ends) if ends else y))
    prior = dataclasses.replace(sized.default_prior(settings.kernel, variance), **middle)
    posterior, ledger = train(rows, sized, prior, ledger, predictor)
    if lacks_range and ends:
        return TableProcess(encoder, UncertifiedRegressor(posterior, ends, predictor))
    certificate = certify(posterior, rows, sized, ledger, predictor, assumptions, bound)
    return TableProcess(encoder, ProcessRegressor(certificate, posterior, ends))


def _points(encoder: Encoder, inputs: Inputs) -> np.ndarray:
    """Encode the rows, or return a column of zeros if the encoder yields no features."""
    points = encoder(inputs)
    return points if points.shape[1] else np.zeros((len(inputs), 1))
