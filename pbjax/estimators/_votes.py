"""Votes of simple voters, for two classes: Dirichlet, boosting, MinCq and sample compression."""

import dataclasses
from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from scipy.special import softmax
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if

from pbjax import bounds
from pbjax._numerics.checks import POSITIVE, check_list, one_of, scalar
from pbjax._numerics.reduction import blocks
from pbjax._rows import Counted, of_outputs
from pbjax.bounds._margins import GAMMA
from pbjax.certificates import Certificate, Ledger
from pbjax.certificates._baseline import beside_constant
from pbjax.certificates._claim import PRODUCTS, Claim, Evidence
from pbjax.certificates._theorems import ALIGNED, Bound
from pbjax.estimators._base import EstimatorFile, TableEstimator
from pbjax.estimators._columns import as_frame, encode_labels, text_columns
from pbjax.models._encoding import Encoder
from pbjax.models._sample import Sample
from pbjax.models.linear._kernels import SCHEMA, Kernel
from pbjax.models.vote._classifiers import (
    LOSSES,
    AlignedWeights,
    MarginLoss,
    Precomputed,
    Similarities,
    Stumps,
    Voters,
    boost,
)
from pbjax.models.vote._dirichlet import drawn_winners
from pbjax.models.vote._dirichlet_training import Lists, Training
from pbjax.posteriors import Dirichlet
from pbjax.predictors import Predictor
from pbjax.storage import (
    Labels,
    Variants,
    require_match,
)

_GAMMAS = (0.25, 0.5, 1.0, 2.0)
_WIDTHS, _LANDMARKS = (0.125, 0.5, 2.0), 511
_TWO_CLASSES = "The label takes only these two values."
_APART = "The unlabelled rows, on which the stumps were cut, are independent of the labelled ones."
_UNSEEN = "No voter was trained, tuned or put on the list with these rows."


class _Candidate(NamedTuple):
    """One certified vote, of those from which `fit` picks."""

    certificate: Certificate
    voters: Voters
    weights: np.ndarray


@dataclasses.dataclass(frozen=True)
class _VoteFile(EstimatorFile):
    certificate_: Certificate
    classes_: Labels
    _voters: Annotated[
        Voters, Variants(precomputed=Precomputed, stumps=Stumps, similarities=Similarities)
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


class _VoteClassifier(ClassifierMixin, TableEstimator, contents=_VoteFile):
    """Fits candidates, and keeps the one with the smallest bound."""

    delta: float

    def fit(self, X: Any, y: Any, *, groups: Any = None) -> Self:
        """Weight the voters, and certify their vote. Each of the rows' `groups` counts once.

        `groups="independent"` vouches instead that rows are equal only by chance.
        """
        ledger = Ledger.of(self.delta)
        frame = as_frame(X)
        is_text, (classes, labels) = text_columns(frame), _two_classes(y, len(frame))
        sample = self._shuffled(frame, is_text, 2 * labels - 1, groups)
        candidates = self._candidates(sample, ledger)
        # Among vacuous bounds, the fit to the rows decides.
        best = min(candidates, key=lambda c: (c.certificate.bound, c.certificate.empirical_risk))
        self._note_columns(X, frame, is_text, sample)
        certificate = beside_constant(best.certificate, sample.labels, sample.weights)
        self._adopt(certificate, classes, best.voters, best.weights)
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """The vote's lead for the second class, in [−1, 1]."""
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

    def _adopt(
        self, certificate: Certificate, classes: np.ndarray, voters: Any, weights: Any
    ) -> None:
        self.certificate_, self.classes_ = certificate, classes
        self._voters, self.weights_ = voters, weights

    def _encoder(self) -> Encoder | None:
        return self._voters.encoder

    def _candidates(self, sample: Sample, ledger: Ledger) -> Iterator[_Candidate]:
        raise NotImplementedError


class DirichletStumpsClassifier(
    _VoteClassifier, format="pbjax dirichlet stumps", contents=_DirichletFile
):
    """A vote of stumps, whose weights have the Dirichlet posterior that minimises its bound.

    The thresholds and the levels come from a few rows that the bound leaves out, or from
    unlabelled ones. The lists of `pbjax.models.vote.certify_dirichlet` are charged.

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

    def __init__(
        self,
        *,
        predictor: str = "deterministic",
        delta: float = 0.05,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.predictor = predictor
        self.delta = delta
        self.random_state = random_state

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
        ledger, lists = Ledger.of(self.delta), Lists.checked(self.predictor, None, None)
        frame = as_frame(X)
        is_text, (classes, labels) = text_columns(frame), _two_classes(y, len(frame))
        sample = self._shuffled(frame, is_text, labels, groups)
        if (seen := self._unlabelled(unlabelled, frame, is_text, sample)) is None:
            reserved, sample = _reserve_rows(sample)
            seen = reserved.inputs
        stumps = Stumps.learn(seen)
        says_second = stumps(sample.inputs) > 0
        posterior, certificate, _ = Training(
            votes=np.c_[says_second, ~says_second],
            y=sample.labels,
            rows=sample.rows,
            n_classes=2,
            lists=lists,
            ledger=ledger,
            assumptions=[*[_APART] * (unlabelled is not None), _TWO_CLASSES, SCHEMA],
        ).run()
        self._note_columns(X, frame, is_text, sample)
        certificate = beside_constant(certificate, sample.labels, sample.weights)
        self._adopt(certificate, classes, stumps, posterior)
        return self

    @available_if(lambda model: not model._is_drawn())
    def decision_function(self, X: Any) -> np.ndarray:
        """The deterministic vote's lead for the second class, in [−1, 1]."""
        return super().decision_function(X)

    def predict(self, X: Any) -> np.ndarray:
        """The class that wins the vote. The Gibbs predictor draws new weights for each row."""
        if not self._is_drawn():
            return super().predict(X)
        leads = super().decision_function(X)
        total = np.exp(self.posterior_.log_concentration).sum()
        return self.classes_[drawn_winners(total * (1 + np.outer([-1, 1], leads)).clip(0) / 2)]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.non_deterministic = self._is_drawn()
        return tags

    def _is_drawn(self) -> bool:
        fitted = getattr(self, "certificate_", None)
        return (self.predictor if fitted is None else fitted.predictor) == "gibbs"

    def _adopt(
        self, certificate: Certificate, classes: np.ndarray, stumps: Stumps, posterior: Dirichlet
    ) -> None:
        self.certificate_, self.classes_, self.posterior_ = certificate, classes, posterior
        self._voters = stumps
        self.weights_ = np.subtract(*softmax(posterior.log_concentration).reshape(2, -1))


class KLBoostClassifier(_VoteClassifier, format="pbjax boosted vote"):
    """KL-regularised boosting: the weights minimise C·Σ loss(margin) + KL.

    Args:
        loss: "exponential", exp(−margin/γ), or "quadratic", (1 − margin/γ)².
        gamma: γ, or a list from which the bound chooses, which is charged.
        C: The weight of the loss. By default it is the one with the smallest bound, which is free.
        voters: "stumps", whose thresholds come from a few rows that the bound leaves out, or
            "precomputed" if each column of X is the output in [−1, 1] of a voter fixed beforehand.
        delta: The probability that the certificate may fail.
        random_state: The seed of the split.

    Attributes:
        certificate_: The guarantee about `predict`.
        weights_: Each voter's weight less that of its negation.
    """

    def __init__(
        self,
        *,
        loss: str = "quadratic",
        gamma: Any = _GAMMAS,
        C: float | None = None,
        voters: str = "stumps",
        delta: float = 0.05,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.loss = loss
        self.gamma = gamma
        self.C = C
        self.voters = voters
        self.delta = delta
        self.random_state = random_state

    def _candidates(self, sample: Sample, ledger: Ledger) -> Iterator[_Candidate]:
        one_of("loss", self.loss, LOSSES)
        c = None if self.C is None else scalar("C", self.C, POSITIVE)
        gammas = check_list("gamma", self.gamma, GAMMA).tolist()
        voters, signed, sample, assumptions = _fixed_voters(self.voters, sample)
        ledger = ledger.charging({"gamma": len(gammas)})
        for loss in (MarginLoss(self.loss, gamma) for gamma in gammas):
            weights, kl = boost(signed, sample.n * sample.weights, loss, ledger.delta(), c)
            claim = _claim(loss.bound, sample, assumptions)
            found = _certified(claim, sample, ledger, kl, loss(signed @ weights))
            yield _Candidate(found, voters, weights)


class MinCqClassifier(_VoteClassifier, format="pbjax mincq vote"):
    """MinCq: the aligned posterior with the least mean squared margin, at a given mean margin.

    Its certificate is the C-bound, with no KL. Alignment keeps the margins small, so that it needs
    thousands of rows to say anything.

    Args:
        margin: The mean margin. By default it is the one with the smallest bound, which is free.
        voters: As in `KLBoostClassifier`.
        delta: The probability that the certificate may fail.
        random_state: The seed of the split.

    Attributes:
        certificate_: The guarantee about `predict`.
        weights_: Each voter's weight less that of its negation.
    """

    def __init__(
        self,
        *,
        margin: float | None = None,
        voters: str = "stumps",
        delta: float = 0.05,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.margin = margin
        self.voters = voters
        self.delta = delta
        self.random_state = random_state

    def _candidates(self, sample: Sample, ledger: Ledger) -> Iterator[_Candidate]:
        voters, signed, sample, assumptions = _fixed_voters(self.voters, sample)
        aligned = AlignedWeights(signed, sample.weights)
        if self.margin is None:
            found = map(aligned.towards, np.geomspace(0.5, 8, 9) * aligned.largest_margin)
        else:
            found = map(aligned.with_margin, [scalar("margin", self.margin, POSITIVE)])
        claim = _claim(bounds.aligned_c_bound, sample, [*assumptions, ALIGNED])
        for weights in found:
            margins, kl = signed @ weights, aligned.kl(weights)
            risks, splits = (1 - margins) / 2, (1 - margins**2) / 2
            certificate = _certified(claim, sample, ledger, kl, risks, disagreement=splits)
            yield _Candidate(certificate, voters, weights)


class SampleCompressionClassifier(_VoteClassifier, format="pbjax compression vote"):
    """A vote of RBF kernels, each centred on one of the very rows that certify it.

    The sample-compression bound pays for that reuse. It is on the quadratic loss of the margin, and
    chooses among three kernel widths, which are charged.

    Args:
        gamma: As in `KLBoostClassifier`.
        aligned: Whether to keep the posterior aligned, which drops the KL but shrinks the margins.
        delta: The probability that the certificate may fail.
        random_state: The seed of the split, which sets a few rows aside to scale the columns.

    Attributes:
        certificate_: The guarantee about `predict`.
        weights_: Each voter's weight less that of its negation.
    """

    def __init__(
        self,
        *,
        gamma: Any = _GAMMAS,
        aligned: bool = False,
        delta: float = 0.05,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.gamma = gamma
        self.aligned = aligned
        self.delta = delta
        self.random_state = random_state

    def _candidates(self, sample: Sample, ledger: Ledger) -> Iterator[_Candidate]:
        gammas = check_list("gamma", self.gamma, GAMMA).tolist()
        seen, sample = _reserve_rows(sample)
        assumptions = [f"{ALIGNED} So no KL is charged."] if self.aligned else []
        ledger = ledger.charging({"width": len(_WIDTHS), "gamma": len(gammas)})
        encoder = Encoder.learn(seen.inputs, "log")
        # The prior is uniform on these positions: one row from each of the first groups. A copy
        # among them is one of the originals, or a reserved row, so their bound covers it too.
        firsts = np.searchsorted(sample.groups, np.arange(min(sample.n, _LANDMARKS)))
        landmarks, shares = encoder(sample.inputs[firsts]), sample.n * sample.weights
        for width in _WIDTHS:
            voters = Similarities(encoder, Kernel("rbf", width, constant=0), landmarks)
            signed = sample.labels[:, None] * voters(sample.inputs)
            aligned = AlignedWeights(signed, sample.weights) if self.aligned else None
            for loss in (MarginLoss("quadratic", gamma, size=1) for gamma in gammas):
                kl: float = 0
                if aligned:
                    weights = aligned.towards(loss.gamma)
                else:
                    weights, kl = boost(signed, shares, loss, ledger.delta(), None)
                claim = _claim(loss.bound, sample, assumptions)
                found = _certified(claim, sample, ledger, kl, loss(signed @ weights))
                yield _Candidate(found, voters, weights)


def _two_classes(y: Any, rows: int) -> tuple[np.ndarray, np.ndarray]:
    classes, labels = encode_labels(y, rows, None)
    if len(classes) > 2:
        raise ValueError(f"Only binary classification is supported. y holds {len(classes)} classes")
    return classes, labels


def _reserve_rows(sample: Sample) -> tuple[Sample, Sample]:
    """The rows from which voters are made, a tenth within reason, and those that certify them."""
    return sample.cut(min(max(sample.n // 10, 20), 500, sample.n // 2))


def _fixed_voters(kind: str, sample: Sample) -> tuple[Voters, np.ndarray, Sample, list[str]]:
    """The voters, their outputs times the labels, the bound's rows, and what that assumes."""
    one_of("voters", kind, ("stumps", "precomputed"))
    voters: Voters
    if kind == "stumps":
        seen, sample = _reserve_rows(sample)
        voters, assumptions = Stumps.learn(seen.inputs), []
    else:
        voters, assumptions = Precomputed(), [_UNSEEN]
        sample = dataclasses.replace(sample, rows=of_outputs(sample.rows, voters(sample.inputs)))
    return voters, sample.labels[:, None] * voters(sample.inputs), sample, assumptions


def _certified(
    claim: Claim, sample: Sample, ledger: Ledger, kl: float, losses: np.ndarray, **terms: np.ndarray
) -> Certificate:
    """From each row's loss, and its term in any statistic."""

    def certify(counted: Counted) -> Certificate:
        statistics = {name: counted.mean(values) for name, values in terms.items()}
        evidence = Evidence(counted.mean(losses), kl, statistics)
        return claim.but(n=counted.n).certify(evidence, ledger)

    return sample.rows.certified(certify)


def _claim(bound: Bound, sample: Sample, further: list[str]) -> Claim:
    return Claim(
        n=sample.n,
        bound=bound,
        predictor=Predictor("vote"),
        quantity=sample.quantity,
        assumptions=(*sample.rows.assumptions, _TWO_CLASSES, SCHEMA, *further),
        rounding=PRODUCTS,
    )
