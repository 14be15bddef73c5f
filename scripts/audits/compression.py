"""One deterministic model on all rows: Pick-to-Learn, and short messages."""

from functools import partial
from typing import Any, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.neighbors import KNeighborsClassifier

from audits import _problems as problems
from audits._mistakes import bounds
from audits._worlds import Outcomes, Procedure, Sample
from audits.case import DELTA, Case, Trials, repeated
from pbjax.models import compression


class _Box(ClassifierMixin, BaseEstimator):
    """Says 1 inside the smallest box around the rows that have that label."""

    def fit(self, X: np.ndarray, y: np.ndarray) -> Self:
        self.classes_, self.ends_ = np.arange(2), (X[y == 1].min(axis=0), X[y == 1].max(axis=0))
        return self

    def decision_function(self, X: np.ndarray) -> np.ndarray:
        return np.minimum(X - self.ends_[0], self.ends_[1] - X).min(axis=1)

    def predict(self, X: np.ndarray) -> np.ndarray:
        return 1 * (self.decision_function(X) >= 0)


def _boxed(rng: np.random.Generator) -> dict[str, Trials]:
    """Half of the rows fill a unit cube, and the others are one point far outside it.

    The box errs on the cube's volume outside it. Nearly every picked row holds up one of its faces,
    so the risk is close to the share of rows that are picked.
    """
    y = rng.integers(2, size=400)
    X = np.where(y[:, None], rng.random((400, 15)), 9)
    options: dict[str, Any] = {"start": 2, "batch": 1, "groups": "independent", "progress": False}
    found = compression.pick_to_learn(_Box(), X, y, delta=DELTA, **options)
    low, high = getattr(found.model, "ends_", (0, 0))  # a constant errs on half
    return {"`pick_to_learn` of a box": Trials.of(found.certificate, (1 - np.prod(high - low)) / 2)}


def _records(rng: np.random.Generator, repetitions: int, *, honest: bool) -> dict[str, Trials]:
    """The model is the largest of n uniform numbers in each of 20 sets, and errs above it.

    Its picked rows are those 20. The mistake is to leave them out of the count.
    """
    sizes = rng.multinomial(500, np.full(20, 0.05), repetitions)
    risks = rng.beta(1, np.maximum(sizes, 1e-9)).mean(axis=1)
    limits = bounds.pick_to_learn((sizes > 0).sum(axis=1) * honest, 500, DELTA)
    name = "`bounds.pick_to_learn`" + ", with only the errors counted" * (not honest)
    return {name: Trials.upper(limits, risks)}


def _picked(name: str, learner: Any, **options: Any) -> Procedure:
    def procedure(sample: Sample) -> Outcomes:
        found = compression.pick_to_learn(
            learner,
            sample.X,
            sample.y,
            delta=DELTA,
            groups=sample.groups,
            progress=False,
            **options,
        )
        yield f"`pick_to_learn` of {name}", sample.judge(found.certificate, found.predict)

    return procedure


def _linear(params: Any, x: Any) -> Any:
    return x @ params


def _least_squares(params: Any, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Half a step from the last round's weights."""
    return (params + np.linalg.lstsq(x, np.eye(2)[y] - 0.5)[0].astype(np.float32)) / 2


def coded(sample: Sample) -> Outcomes:
    start, key = np.zeros((sample.X.shape[1], 2), np.float32), jax.random.key(sample.seed())
    options: dict[str, Any] = {"steps": 100, "groups": sample.groups, "progress": False}
    found = compression.learn_code(
        _linear, start, sample.X, sample.y, key=key, delta=DELTA, **options
    )
    yield "`learn_code`", sample.judge(found.certificate, found.predict)


_KERNEL = _picked("a `KernelLearner`", compression.KernelLearner(), start=4)
NEIGHBOUR = _picked("a nearest neighbour", KNeighborsClassifier(1), start=2, batch=4)
_NETWORK = _picked(
    "a network",
    _least_squares,
    apply_fn=_linear,
    params=np.zeros((2, 2), np.float32),
    max_picked=16,
)
_RECORDS = "The largest number in each of 20 sets, n = 500"

CASES = [
    Case(_RECORDS, partial(_records, honest=True), 10_000, quick=1000),
    Case(_RECORDS, partial(_records, honest=False), 10_000, quick=1000, planted=True),
    Case("A box around a cube in 15 dimensions, n = 400", repeated(_boxed), 100, quick=10),
    problems.NOISE.case(60, _KERNEL, NEIGHBOUR, repetitions=50),
    problems.RARE_CLASSES.case(300, _KERNEL, NEIGHBOUR, repetitions=100),
    problems.OVERLAP.case(200, _KERNEL, _NETWORK, coded, repetitions=20),
    problems.UNEVEN_GROUPS.case(200, coded, repetitions=10),
]
