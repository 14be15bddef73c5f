"""Votes whose weights are drawn from a Dirichlet, or are its mean."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy.special import betainc
from sklearn.ensemble import RandomForestClassifier

from audits import _problems as problems
from audits._adversary import worst
from audits._mistakes import bounds
from audits._worlds import Outcomes, Procedure, Sample, called, fitted
from audits.case import DELTA, Case, Trials
from audits.votes import hidden
from pbjax.estimators import DirichletStumpsClassifier
from pbjax.models.vote import certify_dirichlet

_N, _VOTERS = 2000, 9
_SHORT: dict[str, Any] = {"concentration": 36, "margin": 0.15}  # one training for each repetition


def _ties(classes: int, rng: np.random.Generator, repetitions: int, *, divide: bool) -> Any:
    """One voter for each class, under the prior itself. They all agree, or else they all tie.

    For two classes, a draw then misses the margin exactly as often as the divisor says.
    """
    share, found = rng.binomial(_N, 0.3, (repetitions, 1)) / _N, {}
    for each, margin in itertools.product([0.5, 50], [0, 0.05, 0.2]):
        x = 0.5 + margin
        miss = min(betainc(each, (classes - 1) * each, x), (classes - 1) * betainc(each, each, x))
        rest = 0, _N, DELTA
        found[each, margin] = (
            bounds.dirichlet_margin(
                share * miss, classes * each, *rest, margin=margin, classes=classes
            )
            if divide
            else bounds.seeger(share * miss, *rest)
        )
    name = "`dirichlet_margin`" if divide else "`dirichlet_margin` without its divisor"
    return {name: worst(Trials.upper(np.hstack([*found.values()]), 0.3))}


def _both(voters: Callable[[Sample], tuple[Any, slice]], name: str) -> Procedure:
    """Each predictor, for the voters and on the rows that `voters` gives."""

    def procedure(sample: Sample) -> Outcomes:
        model, rows = voters(sample)
        for predictor, lists in (("gibbs", {"concentration": 36}), ("deterministic", _SHORT)):
            options: dict[str, Any] = {"predictor": predictor}
            vote = certify_dirichlet(
                model,
                sample.X[rows],
                sample.y[rows],
                delta=DELTA,
                groups=sample.groups,
                **options | lists,
            )
            label = f"{called('certify_dirichlet', options)} of {name}"
            yield label, sample.judge(vote.certificate, vote.predict)

    return procedure


def _signs(sample: Sample) -> tuple[Any, slice]:
    return [lambda X, k=k: 1 * (X[:, k] > 0) for k in range(sample.X.shape[1])], slice(None)


def _trees(sample: Sample, *, leak: bool = False) -> tuple[Any, slice]:
    """They are fitted on the first third of the rows, or with `leak` on all."""
    cut = None if leak else len(sample.y) // 3
    forest = RandomForestClassifier(_VOTERS, bootstrap=not leak, random_state=sample.seed())
    forest.fit(sample.X[:cut], sample.y[:cut])
    return hidden(forest.estimators_) if leak else forest, slice(cut, None)


def default_lists(sample: Sample) -> Outcomes:
    """The bound picks among all priors and margins."""
    vote = certify_dirichlet(
        "precomputed", 1 * (sample.X > 0), sample.y, delta=DELTA, groups=sample.groups
    )
    trials = sample.judge(vote.certificate, lambda X: vote.predict(1 * (X > 0)))
    yield "`certify_dirichlet('precomputed')`", trials


CASES = [
    *(
        Case(f"{k} classes tie on 30% of the rows", partial(_ties, k, divide=True), 10_000, 1000)
        for k in (2, 3)
    ),
    Case("2 classes tie", partial(_ties, 2, divide=False), 10_000, quick=1000, planted=True),
    problems.BARE_MAJORITY.case(600, _both(_signs, "a list"), repetitions=40),
    problems.BARE_MAJORITY.case(600, default_lists, repetitions=10),
    problems.COPIES.case(150, _both(_signs, "a list, with groups"), repetitions=30),
    problems.RARE_CLASSES.case(900, _both(_trees, "a forest"), repetitions=10),
    problems.OVERLAP.case(
        666,
        fitted(DirichletStumpsClassifier),
        fitted(DirichletStumpsClassifier, predictor="gibbs"),
        repetitions=10,
    ),
    problems.NOISE.case(
        600,
        _both(partial(_trees, leak=True), "voters that saw the rows"),
        repetitions=10,
        planted=True,
    ),
]
