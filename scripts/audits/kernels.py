"""SVMs certified on their training rows, selection by the bound, kernel ridge and ranking."""

import dataclasses
import re
from typing import Any
from unittest import mock

import numpy as np
from scipy.special import ndtr
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC

from audits import _problems as problems
from audits._worlds import Outcomes, Procedure, Sample, called
from audits.case import DELTA, Trials
from pbjax.models.linear import certify_svm, kernel_ranker, kernel_ridge, svm_grid
from pbjax.models.linear._svm_learners import Learner

_LISTS = {"sigma": [1, 3], "C": [1, 100]}
_GIBBS_RANKERS = 100


def searched_svm(sample: Sample) -> Outcomes:
    X, y = sample.X, sample.y
    search = GridSearchCV(SVC(), {"gamma": [0.03, 0.1, 0.3], "C": [0.1, 1]}, cv=2).fit(X, y)
    certificate = certify_svm(search, X, y, **sample.given)
    yield "`certify_svm` of a `GridSearchCV`", sample.judge(certificate, search.predict)


def logistic(sample: Sample) -> Outcomes:
    model = LogisticRegression().fit(sample.X, sample.y)
    certificate = certify_svm(model, sample.X, sample.y, **sample.given)
    yield "`certify_svm` of a `LogisticRegression`", sample.judge(certificate, model.predict)


def gibbs_svm(sample: Sample) -> Outcomes:
    """The risk, in closed form, of the predictor that the certificate describes. κ(x, x) is 1."""
    model = SVC(gamma=0.3).fit(sample.X, sample.y)
    options = {"delta": DELTA, "predictor": "gibbs", "groups": sample.groups}
    certificate = certify_svm(model, sample.X, sample.y, **options)
    noise = re.search(r"deviation (\S+)·√\(κ\(x, x\) \+ (\S+)\)", " ".join(certificate.assumptions))
    spread = float(noise[1]) * np.sqrt(1 + float(noise[2]))
    scores = model.decision_function(sample.world.inputs) / spread
    truth = np.vdot(sample.world.joint, ndtr(np.outer(scores, [1, -1])))
    yield "`certify_svm(predictor='gibbs')` of an `SVC`", Trials.of(certificate, truth)


def selected(learner: str, **options: Any) -> Procedure:
    def procedure(sample: Sample) -> Outcomes:
        lists = _LISTS | {"C": None} if learner == "kl" else _LISTS
        effort = {"restarts": 1, "landmarks": 16, "random_state": sample.seed()}
        grid = svm_grid(
            sample.X, sample.y, learner=learner, groups=sample.groups, **lists, **effort
        )
        model = grid.select(delta=DELTA, **options)
        name = called(f"svm_grid({learner=}).select", options)
        yield name, sample.judge(model.certificate, model.predict)

    return procedure


def transductive(sample: Sample) -> Outcomes:
    """The sample is the pool. All its inputs set the scale, and two thirds of it are labelled."""
    X, y, cut = sample.X / sample.X.std(), sample.y, 2 * len(sample.y) // 3
    grid = svm_grid(X[:cut], y[:cut], **_LISTS, groups=sample.groups, random_state=sample.seed())
    options = {"predictor": "gibbs", "unlabelled": len(y) - cut, "mu": [2, 4, 8]}
    model = grid.select(delta=DELTA, **options)
    rest = dataclasses.replace(sample, world=problems.binary("the rest", X[cut:], y[cut:]))
    yield called("svm_grid().select", options), rest.judge(model.certificate, model.predict)


def ridge(**options: Any) -> Procedure:
    def procedure(sample: Sample) -> Outcomes:
        model = kernel_ridge(
            sample.X, sample.y, sigma=[0.5, 1], landmarks=32, **sample.given, **options
        )
        yield called("kernel_ridge", options), sample.judge(model.certificate, model.predict)

    return procedure


def ranker(**options: Any) -> Procedure:
    def procedure(sample: Sample) -> Outcomes:
        model = kernel_ranker(sample.X, sample.y, landmarks=8, **sample.given, **options)
        calls = _GIBBS_RANKERS if model.certificate.predictor == "gibbs" else 1
        with sample.seeding():
            scores = np.array([model.predict(sample.world.inputs) for _ in range(calls)])
        misranked = (1 + np.sign(scores[:, :, None] - scores[:, None])).mean(axis=0) / 2
        low, high = (sample.world.joint / sample.world.joint.sum(axis=0)).T
        yield called("kernel_ranker", options), Trials.of(model.certificate, low @ misranked @ high)

    return procedure


def prior_svm_of_all_rows(sample: Sample) -> Outcomes:
    with mock.patch.object(Learner, "priors", Learner.posteriors):
        ((_, trials),) = selected("svm", prior="learned", predictor="gibbs")(sample)
    yield "`select` with a prior SVM that was fitted on the bound's rows too", trials


CASES = [
    problems.OVERLAP.case(100, gibbs_svm, repetitions=300),
    problems.OVERLAP.case(
        200,
        searched_svm,
        selected("svm"),
        selected("svm", prior="expectation", predictor="gibbs"),
        selected("eta-prior-svm", prior="learned", tau=[1, 50]),
        selected("kl", predictor="gibbs"),
        selected("probit", prior="learned", predictor="gibbs"),
        repetitions=20,
    ),
    problems.OVERLAP.case(300, transductive, repetitions=100),
    problems.SEPARABLE.case(60, logistic, repetitions=100),
    problems.COPIES.case(50, gibbs_svm, repetitions=40),
    problems.NOISE.case(
        100,
        selected("svm", prior="learned", predictor="gibbs"),
        selected("prior-svm", prior="learned", predictor="gibbs"),
        repetitions=100,
    ),
    problems.CURVE.case(
        300,
        ridge(target_range=(-2, 2)),
        ridge(target_range=(-2, 2), predictor="gibbs"),
        repetitions=100,
    ),
    problems.IMBALANCE.case(
        240,
        ranker(kernel="linear"),
        ranker(sigma=[1, 3], predictor="gibbs"),
        repetitions=40,
    ),
    problems.NOISE.case(120, prior_svm_of_all_rows, repetitions=20, planted=True),
]
