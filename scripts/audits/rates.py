"""Exact tails that share one δ: a disagreement, subgroups, and a held-out confusion matrix."""

from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.neighbors import KNeighborsClassifier

import pbjax as pb
from audits._adversary import jointly
from audits._problems import OVERLAP, UNEVEN_GROUPS
from audits._worlds import Outcomes, Sample
from audits.case import DELTA, Case, Trials, repeated
from pbjax.posteriors import Categorical

_BY_DISAGREEMENT = "`certify_by_disagreement`"
_THRESHOLDS = np.linspace(-2, 2, 17)


def _below(edge: float) -> Any:
    """On uniform inputs whose label is always False, this errs with the probability `edge`."""
    return lambda x: x < edge


def _no_slack(rng: np.random.Generator) -> dict[str, Trials]:
    """The model errs exactly where the reference errs or the two disagree, and never both."""
    X, new, reference = rng.random(200), rng.random(200), _below(0.15)
    pair = reference, pb.certify_holdout(reference, X, X < 0, delta=DELTA / 2)
    found = pb.certify_by_disagreement(_below(0.3), pair, new, delta=DELTA / 2)
    copied = rng.permutation(np.tile(new[:80], 5))
    on_copies = pb.certify_by_disagreement(_below(0.3), pair, copied, delta=DELTA / 2)
    return {
        _BY_DISAGREEMENT: Trials.of(found, 0.3),
        f"{_BY_DISAGREEMENT}, on copied inputs": Trials.of(on_copies, 0.3),
    }


def _imitation(rng: np.random.Generator) -> dict[str, Trials]:
    """A function hides that the model learned the reference's answers to these inputs by heart."""
    X, new, reference = rng.random(200), rng.random(200), _below(0.15)
    pair = reference, pb.certify_holdout(reference, X, X < 0, delta=DELTA / 2)
    found = pb.certify_by_disagreement(
        lambda x: np.where(np.isin(x, new), reference(x), x < 0.3), pair, new, delta=DELTA / 2
    )
    return {f"{_BY_DISAGREEMENT} on inputs that the model saw": Trials.of(found, 0.3)}


def _stump(h: Any, x: Any) -> Any:
    return 1 * (x[0] > jnp.asarray(_THRESHOLDS)[h])


def _errs(h: Any, row: Any) -> Any:
    return _stump(h, row[0]) != row[1]


def _neighbour(sample: Sample, reference: Any, name: str) -> Outcomes:
    """The model knows the reference's rows by heart."""
    model = KNeighborsClassifier(1).fit(sample.X, sample.y)
    new = sample.world.draw(sample.rng, 200)
    found = pb.certify_by_disagreement(model, reference, new.X, delta=DELTA / 2, groups=new.groups)
    yield f"{_BY_DISAGREEMENT}, {name}", sample.judge(found, model.predict)


def through_gibbs(sample: Sample) -> Outcomes:
    given: Any = {"delta": DELTA / 2, "groups": sample.groups, "quantity": "error rate"}
    prior = Categorical.uniform(len(_THRESHOLDS))
    problem = pb.Problem(_errs, (sample.X, sample.y), prior, predict=_stump, **given)
    errors = np.sum((sample.X[:, :1] > _THRESHOLDS) != sample.y[:, None], axis=0)
    key = jax.random.key(sample.seed())
    reference = problem.certified(Categorical(-0.3 * errors), key=key, draws=4000)
    with mock.patch("secrets.randbits", return_value=sample.seed()):  # its draws follow the seed
        yield from _neighbour(sample, reference, "through a Gibbs reference")


def through_holdout(sample: Sample) -> Outcomes:
    def line(X: np.ndarray) -> np.ndarray:
        return 1 * (X[:, 0] > 0)

    found = pb.certify_holdout(line, sample.X, sample.y, delta=DELTA / 2, groups=sample.groups)
    yield from _neighbour(sample, (line, found), "through a hold-out bound")


def _subgroups(rng: np.random.Generator, *, is_charged: bool = True) -> dict[str, Trials]:
    """Each subgroup has a third as many rows as the last, so the smallest is often absent."""
    shares, errors = 3.0 ** -np.arange(6), np.linspace(0.2, 0.45, 6)
    by = rng.choice(6, 300, p=shares / shares.sum())
    X, y = rng.random(300) < errors[by], np.zeros(300, bool)
    given: Any = {"delta": DELTA, "groups": "independent"}
    if is_charged:
        name = "`certify_holdout(by=…)`"
        parts = pb.certify_holdout(np.copy, X, y, by=by, **given).parts
    else:
        name = "`certify_holdout` on each subgroup, uncharged"
        parts = {
            str(k): pb.certify_holdout(np.copy, X[by == k], y[by == k], **given) for k in {*by}
        }
    return {name: jointly(*(Trials.of(part, errors[int(k)]) for k, part in parts.items()))}


def _held_out(rng: np.random.Generator) -> dict[str, Trials]:
    cells = np.array([[0.8, 0.1], [0.03, 0.07]])
    hits, rows, columns = np.diag(cells), cells.sum(axis=1), cells.sum(axis=0)
    truths = np.r_[1 - hits / rows, hits / rows, hits / columns, 2 * hits / (rows + columns)]
    matrix = rng.multinomial(600, cells.ravel()).reshape(2, 2)

    def judged(**options: Any) -> Trials:
        found = pb.certify_confusion(matrix, delta=DELTA, held_out=True, **options)
        every = found.error + found.recall + found.precision + found.f1
        return jointly(*map(Trials.of, every, truths))

    return {
        "`certify_confusion`, held out": judged(),
        "`certify_confusion`, held out, recall alone": judged(rates=["recall"]),
    }


_NO_SLACK, _SIX = "A model that errs wherever it may, n = 200", "Six uneven subgroups, n = 300"
CASES = [
    Case(_NO_SLACK, repeated(_no_slack), 300, quick=20),
    Case(_NO_SLACK, repeated(_imitation), 30, planted=True),
    OVERLAP.case(200, through_gibbs, repetitions=50),
    UNEVEN_GROUPS.case(100, through_gibbs, through_holdout, repetitions=30),
    Case(_SIX, repeated(_subgroups), 300),
    Case(_SIX, repeated(lambda rng: _subgroups(rng, is_charged=False)), 100, planted=True),
    Case("One classifier, and a class of one row in ten, n = 600", repeated(_held_out), 300),
]
