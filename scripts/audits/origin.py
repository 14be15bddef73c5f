"""`PACBayesClassifier(prior="origin")`, with reserved rows, with unlabelled ones and with none."""

from functools import partial

from audits import _problems as problems
from audits._worlds import Outcomes, Sample, called, fitted
from audits.case import DELTA
from pbjax.estimators import PACBayesClassifier

origin = partial(fitted, PACBayesClassifier, prior="origin")
_DECLARED = {"scales": (-5, 5), "classes": [0, 1]}


def with_unlabelled_rows(sample: Sample) -> Outcomes:
    others = sample.world.draw(sample.rng, 40).X
    others += 1e-6 * sample.rng.normal(size=others.shape)  # so that none is taken for a row of X
    model = PACBayesClassifier(prior="origin", delta=DELTA, random_state=sample.seed())
    model.fit(sample.X, sample.y, groups=sample.groups, unlabelled=others)
    name = called("PACBayesClassifier", {"prior": "origin"}) + " with `unlabelled`"
    yield name, sample.judge(model.certificate_, model.predict)


CASES = [
    problems.NOISE.case(80, origin(), origin(predictor="gibbs"), repetitions=30),
    problems.NOISE.case(80, origin(predictor="gibbs", **_DECLARED), repetitions=100),
    problems.OVERLAP.case(200, origin(), with_unlabelled_rows, repetitions=20),
    problems.OVERLAP.case(200, origin(kernel="linear", **_DECLARED), repetitions=200),
    problems.SEPARABLE.case(100, origin(kernel="linear"), repetitions=100),
    problems.RARE_CLASSES.case(200, origin(kernel="linear", predictor="gibbs"), repetitions=10),
    problems.COPIES.case(60, origin(kernel="poly", predictor="gibbs"), repetitions=50),
]
