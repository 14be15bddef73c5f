"""Gaussian processes, whose prior, inducing points and posterior are all chosen with the rows."""

from collections.abc import Callable
from typing import Any

import numpy as np

from audits import _problems as problems
from audits._worlds import Outcomes, Procedure, Sample, World, called, fitted
from audits.case import DELTA
from pbjax.estimators import PACBayesRegressor
from pbjax.models.gp import fit_classifier, fit_regressor

_BAND = 0.4


class _Banded(World):
    """A world that also knows the two losses with a band."""

    @classmethod
    def of(cls, world: World) -> World:
        return cls(world.name, world.inputs, world.chances, world.labels, world.sizes)

    def risk(self, predictions: Any, quantity: str = "error rate") -> float:
        errors = (np.reshape(predictions, (-1, len(self.joint), 1)) - self.labels) / _BAND
        if quantity.startswith("miss rate"):
            return float(np.vdot(self.joint, np.mean(abs(errors) > 1, axis=0)))
        if quantity.startswith("mean loss"):
            return float(np.vdot(self.joint, np.mean(1 - np.exp(-(errors**2)), axis=0)))
        return super().risk(predictions, quantity)


def process(fit: Callable[..., Any], **options: Any) -> Procedure:
    def procedure(sample: Sample) -> Outcomes:
        model = fit(sample.X, sample.y, delta=DELTA, groups=sample.groups, **options)
        yield called(f"gp.{fit.__name__}", options), sample.judge(model.certificate, model.predict)

    return procedure


def with_unlabelled_rows(sample: Sample) -> Outcomes:
    options = {"prior": "origin", "loss": "band", "band": _BAND, "predictor": "gibbs"}
    model = PACBayesRegressor(delta=DELTA, random_state=sample.seed(), **options)
    others = sample.world.draw(sample.rng, 20).X
    model.fit(sample.X, sample.y, groups=sample.groups, unlabelled=others)
    name = f"{called('PACBayesRegressor', options)} with `unlabelled`"
    yield name, sample.judge(model.certificate_, model.predict)


def groups_as_rows(sample: Sample) -> Outcomes:
    model = fit_classifier(sample.X, sample.y, delta=DELTA, learn=["length"], groups="independent")
    yield "`gp.fit_classifier` without `groups`", sample.judge(model.certificate, model.predict)


_SMOOTH = {"loss": "inverted_gaussian", "band": _BAND, "predictor": "deterministic"}
CASES = [
    problems.COPIES.case(40, process(fit_classifier), repetitions=20),
    problems.OVERLAP.case(
        200,
        process(fit_classifier, inducing=4, predictor="deterministic"),
        repetitions=20,
    ),
    _Banded.of(problems.CURVE).case(
        200, process(fit_regressor, inducing=8, **_SMOOTH), repetitions=20
    ),
    _Banded.of(problems.NOISE).case(60, with_unlabelled_rows, repetitions=20),
    problems.OUTLIERS.case(
        60,
        fitted(PACBayesRegressor, prior="origin", loss="squared", target_range=(-2, 50)),
        repetitions=20,
    ),
    problems.COPIES.case(40, groups_as_rows, repetitions=12, planted=True),
]
