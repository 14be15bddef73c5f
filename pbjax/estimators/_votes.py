"""Votes of simple voters, for two classes: Dirichlet, boosting, MinCq and sample compression."""

import dataclasses
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from scipy.special import rel_entr, softmax
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if

from pbjax import bounds
from pbjax._numerics.checks import POSITIVE, Domain, check_list, one_of, scalar
from pbjax._numerics.reduction import blocks
from pbjax._rows import Rows, of_outputs
from pbjax.certificates import Certificate, Evidence, Ledger, beside_constant, error_rate
from pbjax.estimators._base import EstimatorFile, TableEstimator
from pbjax.estimators._columns import as_frame, encode_labels, text_columns
from pbjax.models._encoding import Encoder, Inputs
from pbjax.models._kernels import SCHEMA, Kernel
from pbjax.models.vote._dirichlet import drawn_winners, tune_dirichlet
from pbjax.models.vote._signed_weights import (
    AlignedWeights,
    MarginLoss,
    Precomputed,
    Similarities,
    Stumps,
    boost,
)
from pbjax.posteriors import Dirichlet
from pbjax.problems import Certified, Problem
from pbjax.storage import Labels, Variants, require_match

_GAMMAS, _WIDTHS, _LANDMARKS = (0.25, 0.5, 1.0, 2.0), (0.125, 0.5, 2.0), 511
_GAMMA = Domain("finite and at least 0.02", lambda x: (x >= 0.02) & (x < np.inf))
_TWO_CLASSES = "The label takes only these two values."
_APART = "The unlabelled rows, on which the stumps were cut, are independent of the labelled ones."
_UNSEEN = "No voter was trained, tuned or put on the list with these rows."
_ALIGNED = (
    "The posterior gives each voter and its negation together what the prior gives them, so no KL "
    "is charged."
)

# Sets of voters, each with its certified weights. The ledger has paid for the choice among them.
_Candidates = Iterator[tuple[Any, Certified]]


@dataclasses.dataclass(frozen=True)
class _VoteFile(EstimatorFile):
    certificate_: Certificate
    classes_: Labels
    _voters: Annotated[
        Any, Variants(precomputed=Precomputed, stumps=Stumps, similarities=Similarities)
    ]
    weights_: np.ndarray

    def _check_loaded(self) -> None:
        super()._check_loaded()
        fits = self._voters(self.blank_row()).shape == (1, *self.weights_.shape)
        require_match(fits and len(self.classes_) == 2, "classes, voters and weights")


@dataclasses.dataclass(frozen=True)
class _DirichletFile(EstimatorFile):
    certificate_: Certificate
    classes_: Labels
    _voters: Stumps = dataclasses.field(metadata={"stored": "stumps"})
    posterior_: Dirichlet

    def _check_loaded(self) -> None:
        super()._check_loaded()
        shape = (2 * self._voters(self.blank_row()).size,)
        fits = np.shape(self.posterior_.log_concentration) == shape
        require_match(fits and len(self.classes_) == 2, "classes, stumps and concentrations")


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class _VoteClassifier(ClassifierMixin, TableEstimator, contents=_VoteFile):
    """The base class of the vote classifiers: `fit` keeps the candidate with the least bound."""

    delta: float = 0.05
    random_state: int | np.random.RandomState | None = 0
    _CODES: ClassVar = (-1, 1)  # the numbers that stand for the two classes in training

    def fit(self, X: Any, y: Any, *, groups: Any = None) -> Self:
        """Weight the voters, and certify their vote. Each of the rows' `groups` counts once.

        `groups="independent"` vouches instead that rows are equal only by chance.
        """
        return self._fit(X, y, groups, None)

    def decision_function(self, X: Any) -> np.ndarray:
        """The weighted vote in [−1, 1], which is positive where the second class wins."""
        inputs = self._inputs(X)
        parts = blocks(len(inputs), 4096)
        # A matrix product would break exact ties by rounding that depends on the other rows.
        terms = (np.multiply(self._voters(inputs[k]), self.weights_, order="C") for k in parts)
        return np.concatenate([part.sum(axis=1) for part in terms])

    def predict(self, X: Any) -> np.ndarray:
        """The class that wins the vote."""
        leads = self.decision_function(X)
        return self.classes_[(leads > 0).astype(int)]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def _fit(self, X: Any, y: Any, groups: Any, unlabelled: Any) -> Self:
        ledger, frame = Ledger.of(self.delta), as_frame(X)
        is_text, (classes, labels) = text_columns(frame), encode_labels(y, len(frame), None)
        if (number := len(classes)) > 2:
            raise ValueError(f"Only binary classification is supported. y holds {number} classes")
        rows = self._shuffled_rows(frame, is_text, np.take(self._CODES, labels), groups)
        # Among vacuous bounds, the fit to the rows decides.
        voters, best = min(
            self._candidates(rows, self._unlabelled(unlabelled, frame, is_text, rows), ledger),
            key=lambda pair: (pair[1].certificate.bound, pair[1].certificate.empirical_risk),
        )
        self._note_columns(X, frame, is_text, rows)
        certificate = beside_constant(best.certificate, rows.data[1], rows.weights)
        self._adopt(certificate, classes, voters, best.posterior)
        return self

    def _candidates(self, rows: Rows, unlabelled: Inputs | None, ledger: Ledger) -> _Candidates:
        raise NotImplementedError

    def _adopt(self, *learned: Any) -> None:
        self.certificate_, self.classes_, self._voters, self.weights_ = learned

    def _encoder(self) -> Encoder | None:
        return self._voters.encoder


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class DirichletStumpsClassifier(
    _VoteClassifier, format="pbjax dirichlet stumps", contents=_DirichletFile
):
    """A vote of decision stumps, with the Dirichlet posterior on weights that minimises the bound.

    The stumps' thresholds and categories come from a few rows that the bound leaves out, or from
    unlabelled ones. A union bound covers the settings that `models.vote.certify_dirichlet` tries.

    Args:
        predictor: "deterministic" votes with the posterior's mean. "gibbs" draws new weights for
            each row, and has the smaller bound.
        delta: The probability that the certificate may fail.
        random_state: The seed of the split.

    Attributes:
        certificate_: The guarantee about `predict`.
        posterior_: The Dirichlet over the stumps, followed by their negations.
        weights_: Each stump's mean weight less that of its negation.
    """

    predictor: str = "deterministic"
    _CODES: ClassVar = (0, 1)

    def fit(self, X: Any, y: Any, *, groups: Any = None, unlabelled: Any = None) -> Self:
        """Weight the stumps, and certify their vote.

        Args:
            X: A table of numbers and text, with gaps.
            y: Its labels, of two classes.
            groups: For each row, the subject that it belongs to. Each group then counts once.
                "independent" vouches instead that rows are equal only by chance.
            unlabelled: The inputs of other rows, and of other groups. The stumps are cut on them,
                and the bound then counts every row of X.
        """
        return self._fit(X, y, groups, unlabelled)

    @available_if(lambda model: not model._is_drawn())
    def decision_function(self, X: Any) -> np.ndarray:
        """The vote under the mean weights, in [−1, 1]: positive where the second class wins."""
        return super().decision_function(X)

    def predict(self, X: Any) -> np.ndarray:
        """The class that wins the vote. The Gibbs predictor draws new weights for each row."""
        if not self._is_drawn():
            return super().predict(X)
        shares = (1 + np.outer([-1, 1], super().decision_function(X))).clip(0) / 2
        return self.classes_[drawn_winners(self.posterior_, shares)]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.non_deterministic = self._is_drawn()
        return tags

    def _is_drawn(self) -> bool:
        fitted = getattr(self, "certificate_", None)
        return (self.predictor if fitted is None else fitted.predictor) == "gibbs"

    def _candidates(self, rows: Rows, unlabelled: Inputs | None, ledger: Ledger) -> _Candidates:
        seen, rows = _reserved(rows) if unlabelled is None else (unlabelled, rows)
        stumps, (inputs, labels) = Stumps.learn(seen), rows.data
        says_second = stumps(inputs) > 0
        rows = rows.with_data((np.c_[says_second, ~says_second], labels))
        assumptions = [*[_APART] * (unlabelled is not None), _TWO_CLASSES, SCHEMA]
        yield stumps, tune_dirichlet(rows, ledger, assumptions, self.predictor)

    def _adopt(self, *learned: Any) -> None:
        self.certificate_, self.classes_, self._voters, self.posterior_ = learned
        self.weights_ = np.subtract(*softmax(self.posterior_.log_concentration).reshape(2, -1))


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class KLBoostClassifier(_VoteClassifier, format="pbjax boosted vote"):
    """KL-regularised boosting: the weights minimise C·Σ loss(margin) + KL.

    Args:
        loss: "exponential", exp(−margin/γ), or "quadratic", (1 − margin/γ)².
        gamma: γ, or a list from which the best is chosen, with a union bound.
        C: The weight of the loss. By default the one with the smallest bound, at no cost in δ.
        voters: "stumps", whose thresholds come from a few rows that the bound leaves out, or
            "precomputed" if each column of X is the output in [−1, 1] of a voter fixed beforehand.
        delta: The probability that the certificate may fail.
        random_state: The seed of the split.

    Attributes:
        certificate_: The guarantee about `predict`.
        weights_: Each voter's weight less that of its negation.
    """

    loss: str = "quadratic"
    gamma: Any = _GAMMAS
    C: float | None = None
    voters: str = "stumps"

    def _candidates(self, rows: Rows, unlabelled: Inputs | None, ledger: Ledger) -> _Candidates:
        one_of("loss", self.loss, ("exponential", "quadratic"))
        c = None if self.C is None else scalar("C", self.C, POSITIVE)
        gammas = check_list("gamma", self.gamma, _GAMMA).tolist()
        voters, signed = _fixed_voters(self.voters, rows)
        ledger = ledger.charging({"gamma": len(gammas)})
        for loss in (MarginLoss(self.loss, gamma) for gamma in gammas):
            yield voters, _certified(*boost(signed, loss, ledger.delta(), c), signed, ledger, loss)


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class MinCqClassifier(_VoteClassifier, format="pbjax mincq vote"):
    """MinCq: the weighted vote with the least mean squared margin at a given mean margin.

    Each voter and its negation together keep their prior weight, so the certificate, a C-bound, has
    no KL. That constraint keeps the margins small, so a useful bound needs thousands of rows.

    Args:
        margin: The mean margin. By default the one with the smallest bound, at no cost in δ.
        voters: As in `KLBoostClassifier`.
        delta: The probability that the certificate may fail.
        random_state: The seed of the split.

    Attributes:
        certificate_: The guarantee about `predict`.
        weights_: Each voter's weight less that of its negation.
    """

    margin: float | None = None
    voters: str = "stumps"

    def _candidates(self, rows: Rows, unlabelled: Inputs | None, ledger: Ledger) -> _Candidates:
        voters, signed = _fixed_voters(self.voters, rows)
        aligned = AlignedWeights(signed)
        if self.margin is None:
            found = map(aligned.towards, np.geomspace(0.5, 8, 9) * aligned.largest_margin)
        else:
            found = map(aligned.with_margin, [scalar("margin", self.margin, POSITIVE)])
        for weights in found:
            prior = 0.5 / len(weights)  # the certificate shows the KL, which its bound leaves out
            kl = rel_entr((prior + np.outer(weights, [0.5, -0.5])).clip(0), prior).sum()
            yield voters, _certified(weights, max(0.0, kl), signed, ledger, None)


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class SampleCompressionClassifier(_VoteClassifier, format="pbjax compression vote"):
    """A vote of RBF kernels that are centred on training rows, and certified on those same rows.

    A sample-compression bound on the quadratic loss of the margin pays for that reuse. The best of
    three kernel widths is chosen, with a union bound.

    Args:
        gamma: As in `KLBoostClassifier`.
        aligned: Whether each voter and its negation must together keep their prior weight. That
            removes the KL from the bound, but shrinks the margins.
        delta: The probability that the certificate may fail.
        random_state: The seed of the split, which sets a few rows aside to scale the columns.

    Attributes:
        certificate_: The guarantee about `predict`.
        weights_: Each voter's weight less that of its negation.
    """

    gamma: Any = _GAMMAS
    aligned: bool = False

    def _candidates(self, rows: Rows, unlabelled: Inputs | None, ledger: Ledger) -> _Candidates:
        gammas = check_list("gamma", self.gamma, _GAMMA).tolist()
        ledger = ledger.charging({"width": len(_WIDTHS), "gamma": len(gammas)})
        seen, rows = _reserved(rows)
        encoder = Encoder.learn(seen, "log")
        # The prior is uniform on these positions: one row from each of the first groups. A copy
        # among them is one of the originals, or a reserved row, so their bound covers it too.
        landmarks = encoder(rows.data[0][rows.members[1][:_LANDMARKS]])
        for width in _WIDTHS:
            voters = Similarities(encoder, Kernel("rbf", width, constant=0), landmarks)
            signed = _signed(voters, rows, *[_ALIGNED] * bool(self.aligned))
            aligned = AlignedWeights(signed) if self.aligned else None
            for loss in (MarginLoss("quadratic", gamma, size=1) for gamma in gammas):
                if aligned:
                    weights, kl = aligned.towards(loss.gamma), 0.0
                else:
                    weights, kl = boost(signed, loss, ledger.delta(), None)
                yield voters, _certified(weights, kl, signed, ledger, loss)


def _reserved(rows: Rows) -> tuple[Inputs, Rows]:
    """Split off about a tenth of the rows to build voters. Return their inputs, and the rest."""
    cut = min(max(rows.n // 10, 20), 500, rows.n // 2)
    return rows.examples(0, cut).data[0], rows.examples(cut)


def _fixed_voters(kind: str, rows: Rows) -> tuple[Stumps | Precomputed, Rows]:
    """Return the voters (stumps or precomputed), and `Rows` of each voter's output × the label."""
    one_of("voters", kind, ("stumps", "precomputed"))
    if kind == "precomputed":
        given = Precomputed()
        return given, _signed(given, of_outputs(rows, given(rows.data[0])), _UNSEEN)
    seen, rows = _reserved(rows)
    return (stumps := Stumps.learn(seen)), _signed(stumps, rows)


def _signed(voters: Any, rows: Rows, *assumptions: str) -> Rows:
    """Replace the rows' data by each voter's output times the label, and add the assumptions."""
    inputs, labels = rows.data
    signed = rows.with_data(labels[:, None] * voters(inputs), checked=False)
    signed.assumptions = [*rows.assumptions, SCHEMA, *assumptions]
    return signed


def _certified(
    weights: np.ndarray, kl: float, signed: Rows, ledger: Ledger, loss: MarginLoss | None
) -> Certified:
    """Certify the error of the vote with these voter weights, and return it as a `Certified`.

    `signed` holds each voter's output times the label. The bound is that of `loss`, a loss of the
    margin, or without one `bounds.aligned_c_bound`.
    """

    def measure(_: Any, rows: Rows) -> Evidence:
        margins, mean = rows.data @ weights, rows.weights.dot
        if loss:
            return Evidence(mean(loss(margins)), kl)
        return Evidence(mean(1 - margins) / 2, kl, {"disagreement": mean(1 - margins**2) / 2})

    return Problem.from_statistics(
        measure,
        None,
        n=signed,
        delta=ledger,
        bound=loss.bound if loss else bounds.aligned_c_bound,
        quantity=error_rate("" if signed.groups is None else "per group"),
    ).certified(weights)
