"""The training of `PACBayesClassifier` with learned priors, and what all of its priors share.

A prior is learned from some rows, and a posterior is trained on a block of others, under Catoni's
bound. With one block, the prior's own test-set bound competes with that. With more, the predictor
is a mixture, and nearly every row serves both to learn and to certify.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
from jax import Array
from jax.tree_util import Partial

from pbjax import bounds
from pbjax._numerics.precision import float64
from pbjax._numerics.reduction import capacity
from pbjax._numerics.special import at_most
from pbjax._rows import Counted
from pbjax._rows.splitting import row_hashes
from pbjax.certificates import Certificate, Ledger
from pbjax.certificates._claim import PRODUCTS, Claim, Evidence
from pbjax.certificates._holdout import holdout_of_mistakes
from pbjax.certificates._theorems import Bound
from pbjax.divergences import kl_inverse
from pbjax.models._encoding import Encoder, Inputs
from pbjax.models._fitting import pad_to
from pbjax.models._learned import best_cut, certify_losses, for_posterior, for_prior
from pbjax.models._sample import Sample
from pbjax.models.linear import _ridge
from pbjax.models.linear._descent import descend
from pbjax.models.linear._expansion import Basis, Expansion
from pbjax.models.linear._kernels import SCHEMA, encoders_to_try, kernels_to_try
from pbjax.models.linear._losses import leads, margin_losses, row_losses
from pbjax.models.linear._selection import claimed_margin
from pbjax.models.linear._spectral_posterior import SpectralMachine
from pbjax.predictors import Predictor
from pbjax.storage import (
    Variants,
)

_DECLARED = "The declared scales and classes were known beforehand, not read off these rows."

# A learned prior's typical lead, in standard deviations of its noise, and the margin θ. A long
# prior makes a wide margin cheap, and Φ(3.3) is 0.9995. A Gibbs predictor needs no margin.
_LENGTH_AND_MARGIN = {"deterministic": (3000.0, 3.3), "gibbs": (100.0, 0.0)}
_TRAINING_ROWS, _TRAINING_LANDMARKS = 4096, 256
_FIRST_BLOCK, _GROWTH, _RETUNE_AFTER = 0.2, 1.2, 1.6


@dataclasses.dataclass(frozen=True)
class ClassifierSettings:
    """The user's settings, checked.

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

    def encoders(self, seen: Inputs) -> list[Encoder]:
        """The scalings to choose from."""
        if self.ranges is not None:
            return [Encoder.from_ranges(*self.ranges)]
        return encoders_to_try(self.kernel, seen)

    def known_classes(self, seen: np.ndarray) -> np.ndarray:
        """The classes that can be predicted. Rows of any other always count as errors."""
        return np.unique(seen) if self.classes is None else self.classes

    def claim(self, bound: Bound, sample: Sample, margin: float) -> Claim:
        """What is guaranteed of a posterior whose loss at `margin` is measured on `sample`."""
        is_declared = self.ranges is not None or self.classes is not None
        return Claim(
            bound=bound,
            n=sample.n,
            predictor=Predictor(self.predictor, margin=claimed_margin(margin, self.predictor)),
            quantity=sample.quantity,
            assumptions=[*sample.rows.assumptions, SCHEMA, *([_DECLARED] if is_declared else [])],
            rounding=PRODUCTS,
        )


@dataclasses.dataclass(frozen=True)
class Component:
    """One Gaussian of a posterior, the classes that it scores, and the chance that it is used."""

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


class _Goal(NamedTuple):
    """Catoni's bound on the loss at a margin."""

    n: int
    delta: float
    margin: float
    c: float


class _Rows(NamedTuple):
    """The rows to train on, with the prior's scores. Training takes `other_risk` as constant."""

    scores: Any
    labels: Any
    weights: Any
    other_risk: float = 0.0


class _Prior(NamedTuple):
    """A learned mean, the classes that it scores, how it was tuned, and its errors."""

    mean: Expansion
    classes: np.ndarray
    setting: _ridge.Setting
    errors: _ridge.Errors


class _Block(NamedTuple):
    """A learned prior and its posterior, with the losses of each on their block, and the KL."""

    prior: Component
    posterior: Component
    before: np.ndarray
    after: np.ndarray
    kl: float
    prior_scores: np.ndarray


def train_learned(sample: Sample, settings: ClassifierSettings) -> Classification:
    """Learn the prior on at least half of the sample. Keep it, or a posterior that beats it."""
    ledger, (cut, prior) = Ledger.of(settings.delta), _prior_and_cut(sample, settings)
    rows = sample.draws(cut, sample.n).numbered_by(prior.classes)
    length, margin = _LENGTH_AND_MARGIN[settings.predictor]
    delta = for_posterior(ledger).delta()
    goal = _Goal(rows.n, delta, margin, _catoni_c(prior.errors.left_out, rows.n, delta))
    block = _train_block(Component(prior.mean.times(length), prior.classes, 1.0), rows, goal)
    claim = settings.claim(functools.partial(bounds.catoni, c=goal.c), rows, margin)
    trained = certify_losses(claim, block.after, block.kl, rows.rows, for_posterior(ledger))
    untrained = _test_set(block.prior_scores, rows, settings, for_prior(ledger))
    kept, certificate = block.prior, untrained
    if trained.bound < untrained.bound:
        kept, certificate = block.posterior, trained
    mistakes = block.prior_scores.argmax(axis=1) != rows.labels
    beside = holdout_of_mistakes(mistakes, rows.rows, ledger, "prior's deterministic")
    return Classification([kept], certificate, untrained.bound, beside)


def train_sequential(sample: Sample, settings: ClassifierSettings) -> Classification:
    """Learn a new prior whenever the rows seen have grown by a fifth."""
    cuts = [min(math.ceil(_FIRST_BLOCK * sample.n), _ridge.MOST_ROWS)]
    while (cut := math.ceil(_GROWTH * cuts[-1])) < min(0.95 * sample.n, _ridge.MOST_ROWS):
        cuts.append(cut)
    certified, ledger = sample.draws(cuts[0], sample.n), Ledger.of(settings.delta)
    length, margin = _LENGTH_AND_MARGIN[settings.predictor]
    fewer = certified.rows.countings[-1]
    shares = np.histogram(
        cuts[0] + certified.groups[fewer.rows], [*cuts, sample.n], weights=fewer.weights
    )[0]
    blocks: list[_Block] = []
    tuned_at, setting = 0, None
    for start, stop in itertools.pairwise([*cuts, sample.n]):
        if start > _RETUNE_AFTER * tuned_at:
            tuned_at, setting = start, None
        mean, classes, setting, errors = _learn(sample.draws(0, start), settings, setting)
        if not blocks:  # C may depend on the first block alone
            c = _catoni_c(errors.left_out, certified.n, ledger.delta())
        rows = sample.draws(start, stop).numbered_by(classes)
        prior = Component(mean.times(length), classes, share=float(shares[len(blocks)]))
        blocks.append(_train_block(prior, rows, _Goal(rows.n, ledger.delta(), margin, c)))
    claim = settings.claim(functools.partial(bounds.catoni, c=c), certified, margin)

    def certify(losses: list[np.ndarray], kl: float) -> Certificate:
        def on(counted: Counted) -> Certificate:
            own = claim.but(n=counted.n)
            if counted.n > fewer.n:
                # All rows certify a mixture with other shares, and the largest ratio covers ours.
                ratios = shares * counted.n / np.diff([*cuts, sample.n])
                own = own.but(
                    predictor=dataclasses.replace(
                        own.predictor, factor=float(ratios.max()) * (1 + PRODUCTS.relative)
                    )
                )
            return own.certify(Evidence(counted.mean(np.concatenate(losses)), kl), ledger)

        return certified.rows.certified(on)

    components = [b.posterior for b in blocks]
    certificate = certify([b.after for b in blocks], sum(b.kl for b in blocks))
    untrained = certify([b.before for b in blocks], 0)
    if untrained.bound < certificate.bound:  # the gain was smaller than the rounding
        components, certificate = [b.prior for b in blocks], untrained
    used = [component for component in components if component.share]
    return Classification(used, certificate, untrained.bound, holdout=None)


def _prior_and_cut(sample: Sample, settings: ClassifierSettings) -> tuple[int, _Prior]:
    """The number of examples that the prior gets, which its first half decides, and that prior."""
    half = min(sample.n // 2, _ridge.MOST_ROWS)
    prior = _learn(sample.draws(0, half), settings)
    error = prior.errors.left_out
    # The true and the training error lie about equally far above and below their limit.
    excess = (error - prior.errors.fitted) / 2
    if half > 1 and best_cut(sample.n, half, error, excess, settings.delta) > half:
        # Memorised noise opens that gap too, so the error must also have been seen to fall.
        earlier = _learn(sample.draws(0, half // 2), settings, prior.setting).errors.left_out
        excess = min(excess, earlier - error - math.sqrt(error / half))
    cut = min(best_cut(sample.n, half, error, excess, settings.delta), _ridge.MOST_ROWS)
    return cut, prior if cut == half else _learn(sample.draws(0, cut), settings, prior.setting)


def _learn(
    seen: Sample, settings: ClassifierSettings, tuned: _ridge.Setting | None = None
) -> _Prior:
    """A prior from these rows. Unless its setting is given, that is tuned on them too."""
    seen = seen.thinned(_ridge.MOST_ROWS)
    classes = settings.known_classes(seen.labels)
    seen = seen.numbered_by(classes)
    if tuned is None:
        encoders = settings.encoders(seen.thinned(_ridge.LANDMARKS).inputs)
        kernels = kernels_to_try(settings.kernel)
        tuned = _ridge.tune_classifier(seen, len(classes), encoders, kernels)
    mean, errors = _ridge.fit_classifier(seen, len(classes), tuned)
    return _Prior(mean, classes, tuned, errors)


def _test_set(
    scores: np.ndarray, rows: Sample, settings: ClassifierSettings, ledger: Ledger
) -> Certificate:
    """For a predictor that never saw these rows. A Gibbs one is drawn once for each, as in use."""
    if settings.predictor == "gibbs":
        rng = np.random.default_rng(row_hashes([rows.inputs.numbers, rows.inputs.texts])[:1000])
        scores = scores + rng.standard_normal(scores.shape)
    mistakes = scores.argmax(axis=1) != rows.labels
    claim = settings.claim(bounds.test_set, rows, margin=0.0).but(
        predictor=Predictor(settings.predictor)
    )
    return claim.certify_mistakes(mistakes, rows.rows, ledger)


def _catoni_c(risk: float, n: int, delta: float) -> float:
    """The C that would be best if the empirical risk turned out as expected."""
    with float64():
        bound = min(float(kl_inverse(risk, -math.log(delta) / n)), 1 - (1 - risk) / 100)
    return max(1e-6, math.log(bound / risk) + math.log((1 - risk) / (1 - bound)))


def _train_block(prior: Component, sample: Sample, goal: _Goal) -> _Block:
    """Train a posterior on the block, starting from the prior. It moves only if that pays."""
    assert isinstance(prior.mean, Expansion)
    scores = prior.mean.scores(sample.inputs, standard=True)
    before = row_losses(scores, sample.labels, goal.margin)
    unmoved = _Block(prior, prior, before, before, 0, scores)
    if len(prior.classes) == 1:
        return unmoved
    shift = _shift_from_prior(prior.mean, scores, sample, goal)
    moved = scores + shift.scores(sample.inputs, standard=True)
    after, kl = row_losses(moved, sample.labels, goal.margin), shift.kl()
    if not goal.c * goal.n * (sample.weights @ (before - after)) > kl:
        return unmoved
    posterior = dataclasses.replace(prior, mean=prior.mean.plus(shift))
    return unmoved._replace(posterior=posterior, after=after, kl=kl)


def _shift_from_prior(
    prior: Expansion, scores: np.ndarray, sample: Sample, goal: _Goal
) -> Expansion:
    """Posterior minus prior. Only the rows nearest the margin have a slope, and they span it."""
    distance = abs(leads(scores, sample.labels) - math.sqrt(2) * goal.margin)
    near, far = np.split(np.argsort(distance), [_TRAINING_ROWS])
    points, weights = prior.points(sample.inputs[near]), sample.weights
    basis = Basis.spanning(prior.kernel, points[:_TRAINING_LANDMARKS], prior.encoder)
    other_risk = weights[far] @ row_losses(scores[far], sample.labels[far], goal.margin)
    tall, wide = capacity(len(near), 512), capacity(len(basis), 64)
    scores, labels, weights = (pad_to(x[near], tall) for x in (scores, sample.labels, weights))
    rows = _Rows(scores, labels, weights, float(other_risk))  # padding weighs nothing
    with float64():
        shifts, _ = descend(
            Partial(_objective, rows, goal),
            basis,
            pad_to(basis.standard_coordinates(points), tall, wide),
            np.zeros((1, wide, scores.shape[1])),
            steps=150,
            tol=1e-4,
        )
    return shifts.pick(0)


def _objective(rows: _Rows, goal: _Goal, shifts: Array, kl: Array) -> Array:
    losses = margin_losses(rows.scores + shifts, rows.labels, goal.margin)
    risk = at_most(rows.other_risk + rows.weights @ losses, 1)
    bound = functools.partial(bounds.catoni, c=goal.c)
    return Claim(bound=bound, n=goal.n).objective(Evidence(risk, kl), goal.delta)
