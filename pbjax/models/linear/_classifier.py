"""The training of `PACBayesClassifier` with learned priors, and what all of its priors share.

A prior is learned from some rows, and a posterior is trained on a block of others, under Catoni's
bound. With one block, the prior's own test-set bound competes with the posterior's bound. With
more, the predictor is a mixture, and nearly every row serves both to learn and to certify.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from jax import Array
from scipy.special import betainccinv

from pbjax import bounds, predictors
from pbjax._numerics.precision import float64
from pbjax._numerics.special import at_most
from pbjax._rows import Counted, Rows
from pbjax._rows.splitting import row_hashes
from pbjax.certificates import (
    PRODUCTS,
    Certificate,
    Claim,
    Evidence,
    Ledger,
    error_rate,
    holdout_of_mistakes,
)
from pbjax.divergences import kl_inverse
from pbjax.models._encoding import Encoder, Inputs
from pbjax.models._kernels import SCHEMA
from pbjax.models.linear import _ridge
from pbjax.models.linear._expansion import Expansion
from pbjax.models.linear._losses import leads, margin_losses, predictor_at, row_losses
from pbjax.models.linear._spectrum import SpectralMachine
from pbjax.problems import Certified
from pbjax.storage import Variants

_DECLARED = "The declared scales and classes were known beforehand, not read off these rows."
_UNLABELLED = "The unlabelled rows are other rows than these, and independent of them."
_KNOWN_CLASSES = "The list of classes in y was known beforehand: any sample would give the same."

# A learned prior's typical lead, in standard deviations of its noise, and the margin θ. A long
# prior makes a wide margin cheap, and Φ(3.3) is 0.9995. A Gibbs predictor needs no margin.
_LENGTH_AND_MARGIN = {"deterministic": (3000.0, 3.3), "gibbs": (100.0, 0.0)}
_TRAINING_ROWS = 4096
_FRACTIONS = (0.6, 0.7, 0.8)  # of the rows, that a prior may learn from in place of half
_WORTH_A_FIT = 0.98  # of the bound that is expected without one
_FIRST_BLOCK, _GROWTH, _RETUNE_AFTER = 0.2, 1.2, 1.6


class ClassifierSettings(NamedTuple):
    """The validated settings of a `PACBayesClassifier`.

    Attributes:
        ranges: The lowest and highest value of each numeric column, if they were declared.
        classes: The numbers of the classes, ascending, if they were declared.
        unlabelled: Other rows' inputs, in a random order, if any were given.
    """

    delta: float
    kernel: str
    predictor: str
    ranges: tuple[np.ndarray, np.ndarray] | None
    classes: np.ndarray | None
    unlabelled: Inputs | None = None

    def encoders(self, seen: Inputs, scalings: Sequence[str]) -> list[Encoder]:
        """An encoder for each scaling of the `seen` rows, or else one for the declared ranges."""
        if self.ranges is not None:
            return [Encoder.from_ranges(*self.ranges)]
        return [Encoder.learn(seen, scaling) for scaling in scalings]

    def known_classes(self, seen: np.ndarray) -> np.ndarray:
        """The classes that can be predicted: those declared, or else the labels in `seen`.

        Rows of any other class always count as errors.
        """
        return np.unique(seen) if self.classes is None else self.classes

    def wording(self, rows: Rows, margin: Any) -> dict[str, Any]:
        """The predictor, the quantity and the further assumptions of a certificate on `rows`."""
        said = [SCHEMA, *[_DECLARED] * (self.ranges is not None or self.classes is not None)]
        if self.unlabelled is not None:
            said += [_UNLABELLED, *[_KNOWN_CLASSES] * (self.classes is None)]
        return {
            "predictor": predictor_at(margin, self.predictor),
            "quantity": error_rate("" if rows.groups is None else "per group"),
            "assumptions": said,
        }


@dataclasses.dataclass(frozen=True)
class Component:
    """One Gaussian of a mixture posterior, with its classes and its mixture weight."""

    mean: Annotated[
        Expansion | SpectralMachine, Variants(expansion=Expansion, spectral=SpectralMachine)
    ]
    classes: np.ndarray
    share: float


@dataclasses.dataclass(frozen=True)
class Classification:
    """A posterior with its certificate.

    Attributes:
        components: The Gaussians of which the posterior is a mixture. Mostly there is one.
        untrained_bound: The bound if the posterior had stayed equal to the prior.
        holdout: The test-set bound of a learned prior's mean.
    """

    components: Sequence[Component]
    certificate: Certificate
    untrained_bound: float
    holdout: Certificate | None

    @classmethod
    def of(cls, components: Any, kept: Certified, holdout: Certificate | None = None) -> Self:
        """Build the result from the posterior's Gaussians, with the bounds that `kept` holds."""
        assert kept.untrained_bound is not None
        return cls(components, kept.certificate, kept.untrained_bound, holdout)


class _Goal(NamedTuple):
    """Catoni's bound on the margin loss, to train on. Omitted rows add a fixed `other_risk`."""

    margin: Any
    c: Any
    other_risk: Any = 0.0

    def bound(self) -> Any:
        return functools.partial(bounds.catoni, c=self.c)

    def evidence(self, shifts: Array, scores: Array, labels: Array, shares: Array) -> Evidence:
        losses = margin_losses(scores + shifts, labels, self.margin)
        return Evidence(at_most(self.other_risk + shares @ losses, 1))


class _Stage(NamedTuple):
    """A Gaussian prior or posterior, with scores and losses on some rows, and KL to the prior."""

    component: Component
    scores: np.ndarray
    losses: np.ndarray
    kl: float


def train_learned(rows: Rows, settings: ClassifierSettings) -> Classification:
    """Learn a prior on part of the rows, and certify it or a better posterior on the rest."""
    ledger, (cut, learned) = Ledger.of(settings.delta), _prior_and_cut(rows, settings)
    (for_prior, for_posterior), rows = ledger.keeping_prior(), rows.examples(cut)
    length, margin = _LENGTH_AND_MARGIN[settings.predictor]
    goal = _Goal(margin, _catoni_c(learned.left_out_error, rows.n, for_posterior.delta()))
    rows = numbered(rows, learned.classes)
    first = Component(learned.mean.times(length), learned.classes, 1.0)
    prior, posterior = _train_block(first, rows, goal, for_posterior.delta())
    claim = _claim(settings, rows, goal)
    trained = claim.certify_losses(posterior.losses, posterior.kl, rows, for_posterior)

    (inputs, labels), drawn = rows.data, prior.scores
    if settings.predictor == "gibbs":  # it is drawn once for each row, as in use
        rng = np.random.default_rng(row_hashes([inputs.numbers, inputs.texts])[:1000])
        drawn = drawn + rng.standard_normal(drawn.shape)
    claim = claim.but(predictor=predictors.Predictor(settings.predictor))
    untrained = claim.certify_mistakes(drawn.argmax(axis=1) != labels, rows, for_prior)
    kept = Certified(certificate=trained, posterior=[posterior.component]).unless(
        Certified(certificate=untrained, posterior=[first])
    )
    mistakes = prior.scores.argmax(axis=1) != labels
    holdout = holdout_of_mistakes(mistakes, rows, ledger, "prior's deterministic")
    return Classification.of(kept.posterior, kept, holdout)


def train_sequential(rows: Rows, settings: ClassifierSettings) -> Classification:
    """Train and certify a mixture, relearning the prior whenever the data grow by a fifth."""
    cuts = [min(math.ceil(_FIRST_BLOCK * rows.n), _ridge.MOST_ROWS)]
    while (cut := math.ceil(_GROWTH * cuts[-1])) < min(0.95 * rows.n, _ridge.MOST_ROWS):
        cuts.append(cut)
    cuts, later, ledger = [*cuts, rows.n], rows.examples(cuts[0]), Ledger.of(settings.delta)
    (length, margin), originals = _LENGTH_AND_MARGIN["gibbs"], later.countings[-1]
    examples = cuts[0] + _ridge.groups_of(later)[originals.rows]
    shares = np.histogram(examples, cuts, weights=originals.weights)[0]
    pairs: list[tuple[_Stage, _Stage]] = []
    tuned_at, setting = 0, None
    for (start, stop), share in zip(itertools.pairwise(cuts), shares.tolist(), strict=True):
        if start > _RETUNE_AFTER * tuned_at:
            tuned_at, setting = start, None
        mean, classes, setting, error, _ = _learn(rows.examples(0, start), settings, setting)
        if not pairs:  # C may depend on the first block alone
            goal = _Goal(margin, _catoni_c(error, later.n, ledger.delta()))
        prior, block = Component(mean.times(length), classes, share), rows.examples(start, stop)
        pairs.append(_train_block(prior, numbered(block, classes), goal, ledger.delta()))
    claim = _claim(settings, later, goal)

    def certified(stages: Sequence[_Stage]) -> Certified:
        losses, kl = np.concatenate([s.losses for s in stages]), sum(s.kl for s in stages)

        def certify(counted: Counted) -> Certificate:
            # All rows certify a mixture with other shares, and the largest ratio covers ours.
            ratio = float(max(shares * counted.n / np.diff(cuts))) * (1 + PRODUCTS.relative)
            predictor = predictors.Predictor(factor=ratio if counted.n > originals.n else 1.0)
            own = claim.but(n=counted.n, predictor=predictor)
            return own.certify(Evidence(counted.mean(losses), kl), ledger)

        used = [stage.component for stage in stages if stage.component.share]
        return Certified(certificate=later.certified(certify), posterior=used)

    untrained, trained = map(certified, zip(*pairs, strict=True))
    kept = trained.unless(untrained)
    return Classification.of(kept.posterior, kept)


def numbered(rows: Rows, classes: np.ndarray) -> Rows:
    """Relabel `rows` by each label's index in the sorted `classes`, or −1 if it is absent."""
    inputs, labels = rows.data
    positions = np.where(np.isin(labels, classes), np.searchsorted(classes, labels), -1)
    return rows.with_data((inputs, positions), checked=False)


def _claim(settings: ClassifierSettings, rows: Rows, goal: _Goal) -> Claim:
    words = settings.wording(rows, goal.margin)
    words["assumptions"] = [*rows.assumptions, *words["assumptions"]]
    return Claim(n=rows.n, bound=goal.bound(), rounding=PRODUCTS, **words)


def _prior_and_cut(rows: Rows, settings: ClassifierSettings) -> tuple[int, _ridge.Classifier]:
    """Return how many examples to give the prior, judged on the first half, and that prior."""
    half = min(rows.n // 2, _ridge.MOST_ROWS)
    prior = _learn(rows.examples(0, half), settings)
    # The true and the training error lie about equally far above and below their limit.
    error, excess = prior.left_out_error, (prior.left_out_error - prior.training_error) / 2
    if half > 1 and best_cut(rows.n, half, error, excess, settings.delta) > half:
        # Memorised noise opens that gap too, so the error must also have been seen to fall.
        earlier = _learn(rows.examples(0, half // 2), settings, prior.setting).left_out_error
        excess = min(excess, earlier - error - math.sqrt(error / half))
    cut = min(best_cut(rows.n, half, error, excess, settings.delta), _ridge.MOST_ROWS)
    return cut, prior if cut == half else _learn(rows.examples(0, cut), settings, prior.setting)


def best_cut(n: int, cut: int, error: float, excess: float, delta: float) -> int:
    """How many of n examples a prior should learn from, if the rest give its test-set bound.

    Its true error on m examples is taken to lie c/m above its limit. On the first `cut` it is about
    `error`, of which c/`cut` is about `excess`. These estimates come from those examples alone, so
    the others stay independent of the answer, which is at least `cut` and costs no δ.
    """
    cuts = np.array([cut, *(max(cut, int(fraction * n)) for fraction in _FRACTIONS)])
    errors = (n - cuts) * (error - np.clip(excess, 0, error) * (1 - cut / cuts))
    expected = betainccinv(errors + 1, n - cuts - errors, delta)
    return int(cuts[expected.argmin()]) if expected.min() < _WORTH_A_FIT * expected[0] else cut


def _learn(
    seen: Rows, settings: ClassifierSettings, setting: _ridge.Setting | None = None
) -> _ridge.Classifier:
    """Fit the prior's mean by ridge. Its scaling, kernel and penalty are `setting`, or tuned."""
    seen = seen.thinned(_ridge.MOST_ROWS)
    seen = numbered(seen, classes := settings.known_classes(seen.data[1]))
    if setting is None:
        shown, scalings = seen.thinned(_ridge.LANDMARKS).data[0], _ridge.SCALINGS[settings.kernel]
        encoders = settings.encoders(shown, scalings)
        setting = _ridge.tune_classifier(seen, len(classes), encoders, settings.kernel)
    return _ridge.fit_classifier(seen, classes, setting)


def _catoni_c(risk: float, n: int, delta: float) -> float:
    """The C of Catoni's bound that would be best if the empirical risk turned out as expected."""
    with float64():
        bound = min(float(kl_inverse(risk, -math.log(delta) / n)), 1 - (1 - risk) / 100)
    return max(1e-6, math.log(bound / risk) + math.log((1 - risk) / (1 - bound)))


def _train_block(prior: Component, rows: Rows, goal: _Goal, delta: float) -> tuple[_Stage, _Stage]:
    """Train a posterior on `rows`. Return the prior and the posterior, each with losses and KL."""
    assert isinstance(prior.mean, Expansion)
    (inputs, labels), shares = rows.data, rows.weights
    scores = prior.mean.scores(inputs, standard=True)
    before = _Stage(prior, scores, row_losses(scores, labels, goal.margin), 0)
    if len(prior.classes) == 1:
        return before, before
    # Only the rows nearest the margin have a gradient, so they span the shift.
    distance = abs(leads(scores, labels) - math.sqrt(2) * goal.margin)
    near, far = np.split(np.argsort(distance), [_TRAINING_ROWS])
    goal = goal._replace(other_risk=float(shares[far] @ before.losses[far]))
    columns = scores[near], labels[near], shares[near]
    shift = _ridge.best_shift(prior.mean, inputs[near], columns, goal, rows.n, delta)
    scores = scores + shift.scores(inputs, standard=True)
    losses, kl = row_losses(scores, labels, goal.margin), shift.kl()
    if not goal.c * rows.n * (shares @ (before.losses - losses)) > kl:
        return before, before
    return before, _Stage(
        dataclasses.replace(prior, mean=prior.mean.plus(shift)), scores, losses, kl
    )
