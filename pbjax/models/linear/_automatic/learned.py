"""Posteriors near learned priors, certified by Catoni's bound.

The sample is cut into blocks. Each block but the first has a prior learned from the blocks before
it, and a posterior trained on the block itself. One cut gives the usual learned prior. With more,
the predictor is a mixture, and nearly every row serves both to learn and to certify.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from pbjax import bounds
from pbjax._numerics.precision import float64
from pbjax.certificates import Certificate, Ledger
from pbjax.certificates._holdout import holdout
from pbjax.divergences import kl_inverse
from pbjax.models._sample import Sample
from pbjax.models.linear._automatic import ridge
from pbjax.models.linear._automatic.descent import (
    Rows,
    Terms,
    best_shift,
    empirical_risk,
    row_losses,
)
from pbjax.models.linear._automatic.machine import Machine, leads
from pbjax.models.linear._automatic.request import Request, Stage, Trained
from pbjax.models.linear._kernels import Basis

# The prior's typical lead, in standard deviations of its noise, and the margin θ. A long prior
# makes a wide margin cheap, and Φ(3.3) is 0.9995. A Gibbs predictor needs no margin.
_LENGTH_AND_MARGIN = {"deterministic": (3000.0, 3.3), "gibbs": (100.0, 0.0)}
_TRAINING_ROWS = 4096
_TRAINING_LANDMARKS = 256
_FIRST_BLOCK, _GROWTH = 0.2, 1.2
_RETUNE_AFTER = 1.6


@dataclasses.dataclass(frozen=True)
class _Prior:
    machine: Machine
    classes: np.ndarray
    error: float


@dataclasses.dataclass(frozen=True)
class _Outcome:
    stage: Stage
    risk: float
    kl: float
    prior_risk: float
    prior_mistakes: np.ndarray


def train_learned(sample: Sample, request: Request) -> Trained:
    """Learn the prior on half of the sample, and train and certify the posterior on the rest."""
    return _train(sample, request, [min(sample.n // 2, ridge.MOST_ROWS), sample.n])


def train_sequential(sample: Sample, request: Request) -> Trained:
    """Learn a new prior whenever the rows seen have grown by a fifth."""
    cuts = [min(math.ceil(_FIRST_BLOCK * sample.n), ridge.MOST_ROWS)]
    while (cut := math.ceil(_GROWTH * cuts[-1])) < min(0.95 * sample.n, ridge.MOST_ROWS):
        cuts.append(cut)
    return _train(sample, request, [*cuts, sample.n])


def _train(sample: Sample, request: Request, cuts: Sequence[int]) -> Trained:
    certified = sample.draws(cuts[0], cuts[-1])
    ledger = Ledger.of(request.delta)
    length, margin = _LENGTH_AND_MARGIN[request.predictor]
    outcomes: list[_Outcome] = []
    for cut, prior in zip(itertools.pairwise(cuts), _priors(sample, request, cuts), strict=True):
        if not outcomes:  # C may depend on the first block alone
            c = _catoni_c(prior.error, certified.n, ledger.delta())
        block = sample.draws(*cut).numbered_by(prior.classes)
        stage = Stage(prior.machine.times(length), prior.classes, block.n / certified.n)
        outcomes.append(_improved(stage, block, Terms(block.n, ledger.delta(), margin, c)))

    def certificate(risks: list[float], kl: float) -> Certificate:
        risk = min(1.0, math.fsum(o.stage.share * r for o, r in zip(outcomes, risks, strict=True)))
        bound = functools.partial(bounds.catoni, c=c)
        return request.issue(bound, risk, kl, certified, ledger, margin)

    test_set = None
    if len(outcomes) == 1:
        groups = certified.groups if certified.grouped else None
        mistakes = outcomes[0].prior_mistakes
        test_set = holdout(mistakes, groups, ledger, "prior's deterministic", sample.split)
    return Trained(
        stages=[outcome.stage for outcome in outcomes],
        certificate=certificate([o.risk for o in outcomes], sum(o.kl for o in outcomes)),
        untrained_bound=certificate([o.prior_risk for o in outcomes], 0).bound,
        holdout=test_set,
    )


def _priors(sample: Sample, request: Request, cuts: Sequence[int]) -> Iterator[_Prior]:
    """For each cut but the last, a prior that has seen nothing beyond it."""
    tuned_at = 0
    for cut in cuts[:-1]:
        seen = sample.draws(0, cut).thinned(ridge.MOST_ROWS)
        classes = request.known_classes(seen.labels)
        seen = seen.numbered_by(classes)
        if cut > _RETUNE_AFTER * tuned_at:
            encoders = request.encoders(seen.thinned(ridge.LANDMARKS).inputs)
            setting, tuned_at = ridge.tune(seen, len(classes), encoders, request.kernels()), cut
        machine, error = ridge.fit(seen, len(classes), setting)
        yield _Prior(machine, classes, error)


def _catoni_c(risk: float, n: int, delta: float) -> float:
    """The C that would be best if the empirical risk turned out as expected."""
    with float64():
        bound = min(float(kl_inverse(risk, -math.log(delta) / n)), 1 - (1 - risk) / 100)
    return max(1e-6, math.log(bound / risk) + math.log((1 - risk) / (1 - bound)))


def _improved(prior: Stage, block: Sample, terms: Terms) -> _Outcome:
    """Train a posterior on the block, starting from the prior."""
    scores = prior.machine.scores(block.inputs)
    prior_risk = empirical_risk(scores, block, terms.margin)
    unmoved = _Outcome(prior, prior_risk, 0.0, prior_risk, scores.argmax(axis=1) != block.labels)
    if len(prior.classes) == 1:
        return unmoved
    shift = _shift(prior.machine, scores, block, terms)
    risk, kl = empirical_risk(scores + shift.scores(block.inputs), block, terms.margin), shift.kl()
    if not terms.c * terms.n * (prior_risk - risk) > kl:
        return unmoved
    posterior = dataclasses.replace(prior, machine=prior.machine.plus(shift))
    return dataclasses.replace(unmoved, stage=posterior, risk=risk, kl=kl)


def _shift(prior: Machine, scores: np.ndarray, block: Sample, terms: Terms) -> Machine:
    """Posterior minus prior. Only the rows nearest the margin have a slope, and they span it."""
    distance = abs(leads(scores, block.labels) - math.sqrt(2) * terms.margin)
    near, far = np.split(np.argsort(distance), [_TRAINING_ROWS])
    points = prior.encoder(block.inputs[near])
    basis = Basis.spanning(prior.kernel, points[:_TRAINING_LANDMARKS])
    features = basis.coordinates(points) / prior.kernel.norms(points)[:, None]
    weights = block.weights
    other_risk = weights[far] @ row_losses(scores[far], block.labels[far], terms.margin)
    rows = Rows(features, scores[near], block.labels[near], weights[near], other_risk)
    shift, _ = best_shift(rows, terms, np.zeros((features.shape[1], scores.shape[1])))
    return Machine(prior.encoder, prior.kernel, basis.landmarks, basis.coefficients(shift))
