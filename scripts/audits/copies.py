"""Rows that repeat, with no flag, in the two worlds that the pair of bounds covers.

In one the repeats are copies, and the bound on all rows would be false. In the other they are
chance, and that on the distinct rows would be. The planted mistakes are those two bounds.
"""

import dataclasses
from unittest import mock

import numpy as np

import pbjax as pb
from audits import _problems as problems
from audits._worlds import Outcomes, Procedure, Sample, World, fitted
from audits.case import DELTA, Trials
from audits.compression import NEIGHBOUR
from audits.kernels import gibbs_svm, selected
from audits.networks import trained
from audits.processes import process
from audits.votes import forest
from pbjax._rows import repeats
from pbjax.estimators import PACBayesClassifier, PACBayesRegressor
from pbjax.models.gp import fit_classifier
from pbjax.posteriors import Categorical


def _common_hard_inputs() -> World:
    """Two inputs have 40% of the mass, and coins for labels. The rare ones are easy."""
    points = np.random.default_rng(0).normal(0, 0.25, (2000, 3))
    points[800:, 0] += np.sign(points[800:, 0])
    points[:800] = points[np.arange(800) % 2]
    chance = np.where(np.arange(2000) < 800, 0.5, points[:, 0] > 0)
    return problems.binary("two common inputs are noise, and the rare ones easy", points, chance)


COPIED = dataclasses.replace(problems.NOISE, name="pure noise, copied", copies=4, vouches=False)
COPIED_OVERLAP = dataclasses.replace(
    problems.OVERLAP, name="overlapping classes, copied", copies=1.5, vouches=False
)
CHANCE = dataclasses.replace(_common_hard_inputs(), vouches=False)


def holdout(sample: Sample) -> Outcomes:
    def predict(X: np.ndarray) -> np.ndarray:
        return 1 * (X[:, 0] > 0)

    found = pb.certify_holdout(predict, sample.X, sample.y, delta=DELTA, groups=sample.groups)
    yield "`certify_holdout`", sample.judge(found, predict)


def luckiest_rule(sample: Sample) -> Outcomes:
    """Each rule is the sign of one column."""
    columns = sample.X.shape[1]
    wrong = (sample.X > 0) != sample.y[:, None]
    best, prior = wrong.mean(axis=0).argmin(), Categorical(np.zeros(columns))
    problem = pb.Problem.exact(
        _errs, (sample.X, sample.y), prior, delta=DELTA, groups=sample.groups
    )
    found = problem.certify(Categorical(40.0 * (np.arange(columns) == best)))
    yield "`Problem.exact`", Trials.of(found, sample.world.risk(sample.world.inputs[:, best] > 0))


def _errs(posterior: Categorical, rows: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    return ((rows[0] > 0) != rows[1][:, None]) @ posterior.weights


def vouching(procedure: Procedure) -> Procedure:
    def planted(sample: Sample) -> Outcomes:
        outcomes = procedure(dataclasses.replace(sample, groups="independent"))
        yield from ((f"{name}, with copies called independent", found) for name, found in outcomes)

    return planted


def on_distinct_rows(procedure: Procedure) -> Procedure:
    def planted(sample: Sample) -> Outcomes:
        with mock.patch.object(repeats, "with_both_cases", lambda both, *_: [*both][1]):
            outcomes = list(procedure(sample))
        yield from ((f"{name}, on the distinct rows alone", found) for name, found in outcomes)

    return planted


_QUICK = fitted(PACBayesClassifier), fitted(PACBayesRegressor, target_range=(0, 1))
_SLOW = (
    NEIGHBOUR,
    selected("svm", prior="learned", predictor="gibbs"),
    trained(),
    process(fit_classifier, learn=["length"]),
)
_SEQUENTIAL = fitted(PACBayesClassifier, prior="sequential", predictor="gibbs")
_VACUOUS_ON_NOISE = _SEQUENTIAL, forest("first_order")

CASES = [
    COPIED.case(20, holdout, repetitions=1000, quick=20),
    COPIED.case(20, vouching(holdout), repetitions=1000, planted=True),
    CHANCE.case(400, holdout, repetitions=500, quick=20),
    CHANCE.case(400, on_distinct_rows(holdout), repetitions=100, quick=20, planted=True),
    COPIED.case(120, *_QUICK, repetitions=100),
    COPIED.case(120, *_SLOW, luckiest_rule, gibbs_svm, repetitions=10),
    COPIED_OVERLAP.case(200, *_VACUOUS_ON_NOISE, repetitions=20),
    COPIED.case(120, *map(vouching, (*_QUICK, *_SLOW, _SEQUENTIAL)), repetitions=10, planted=True),
    CHANCE.case(300, *_QUICK, *_VACUOUS_ON_NOISE, repetitions=30),
    CHANCE.case(300, *_SLOW, luckiest_rule, gibbs_svm, repetitions=10),
    CHANCE.case(300, *map(on_distinct_rows, _QUICK), repetitions=20, planted=True),
]
