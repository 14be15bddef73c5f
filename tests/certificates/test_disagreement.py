import dataclasses
import functools
import types

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import pbjax as pb
from pbjax import Certificate, certify_by_disagreement, certify_holdout
from pbjax.estimators import DirichletStumpsClassifier, PACBayesClassifier
from pbjax.models import compression, gp, linear, neural, vote
from pbjax.posteriors import Gaussian

POINTS, KEY = np.random.default_rng(0).normal(size=(900, 3)), jax.random.key(0)
X, NEW = POINTS[:400], POINTS[400:]
Y = 1 * (X[:, 0] > 0.1)


def line(X):
    return 1 * (np.asarray(X)[:, 0] > 0)


def tilted(X):
    return 1 * (X[:, 0] > 0.2 * X[:, 1])


def limit(wrong, delta):
    test = stats.binomtest(int(np.sum(wrong)), len(wrong), alternative="less")
    return test.proportion_ci(1 - delta).high


@pytest.fixture(scope="module")
def reference():
    return line, certify_holdout(line, X, Y, delta=0.02)


def test_the_bounds_and_their_deltas_add_up(reference):
    found = certify_by_disagreement(tilted, reference, NEW, delta=0.01, choices={"model": 4})
    expected = limit(line(X) != Y, 0.02) + limit(line(NEW) != tilted(NEW), 0.0025)
    assert found.bound == pytest.approx(expected, rel=1e-9) and found.delta == 0.03
    assert found.parts["reference"] == reference[1] and found.verify()
    assert Certificate.from_json(found.to_json()) == found
    assert "97%, the true error rate of the deterministic predictor" in str(found)
    again = certify_by_disagreement(line, (tilted, found), NEW[:100], delta=0.01)
    assert again.delta == 0.04 and again.bound > found.bound and again.verify()


def test_a_sum_beyond_one_is_vacuous_and_can_be_read_again(reference):
    found = certify_by_disagreement(lambda X: 1 - line(X), reference, NEW)
    assert (found.bound, found.empirical_risk, found.vacuous) == (1, 1, True)
    assert Certificate.from_json(found.to_json()).verify()


def test_a_changed_whole_does_not_verify(reference):
    found = certify_by_disagreement(tilted, reference, NEW)
    alone = found.parts["disagreement"]
    for changes in (
        {"bound": alone.bound},
        {"delta": 0.05, "ledger": alone.ledger},
        {"parts": {"disagreement": alone}, "bound": alone.bound},
    ):
        assert dataclasses.replace(found, **changes).verify().status == "failed"


def sign(w, x):
    return 1 * (x @ w > 0)


def certified(**options):
    prior = Gaussian.diagonal(np.array([1.0, 0, 0]), scale=0.1)
    problem = pb.Problem(
        lambda w, row: sign(w, row[0]) != row[1], (X, Y), prior, predict=sign, **options
    )
    return problem.certified(prior, key=KEY, draws=4000)


def network():
    start, sizes = np.zeros((3, 2), np.float32), {"steps": 5, "prior_steps": 200, "draws": 2000}
    return neural.train_and_certify(lambda w, x: x @ w, start, X, Y, key=KEY, **sizes)


REFERENCES = {
    "estimator": lambda: PACBayesClassifier().fit(X, Y),
    "stumps": lambda: DirichletStumpsClassifier(predictor="gibbs").fit(X, Y),
    "problem": lambda: certified(quantity="error rate"),
    "network": network,
    "vote": lambda: vote.certify_ensemble([line, tilted, lambda X: 0 * line(X)], X, Y),
    "compressed": lambda: compression.pick_to_learn(compression.KernelLearner(), X, Y),
    "process": lambda: gp.fit_classifier(X, Y, learn=(), inducing=200),
    "kernel": lambda: linear.svm_grid(X, Y, sigma=2, C=10, restarts=1).select(),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", REFERENCES)
def test_each_certified_classifier_can_be_the_reference(name):
    reference, model = REFERENCES[name](), LogisticRegression().fit(X, Y)
    own = getattr(reference, "certificate_", None) or reference.certificate
    found = certify_by_disagreement(model, reference, NEW, delta=0.01)
    part, rate = found.parts["disagreement"], np.mean(model.predict(NEW) != reference.predict(NEW))
    assert part.empirical_risk == pytest.approx(rate, abs=0.1 * (own.predictor == "gibbs"))
    assert found.bound == pytest.approx(own.bound + part.bound) and not found.vacuous
    assert (found.delta, found.predictor) == (0.06, "deterministic")
    assert Certificate.from_json(found.to_json()).verify()
    assert certify_holdout(reference.predict, NEW, line(NEW)).predictor == own.predictor
    if name in ("estimator", "compressed", "process", "kernel"):
        with pytest.raises(ValueError, match=r"trained on these rows.*seen by the reference"):
            certify_by_disagreement(model, reference, X)


@pytest.mark.slow
def test_inputs_that_the_reference_saw_without_labels_are_refused():
    reference = PACBayesClassifier(prior="origin").fit(X, Y, unlabelled=NEW[:200])
    with pytest.raises(ValueError, match=r"their medians.*seen by the reference"):
        certify_by_disagreement(line, reference, NEW)
    assert certify_by_disagreement(line, reference, NEW[200:]).verify()


@pytest.mark.parametrize(
    "model",
    [
        SVC(),
        RandomForestClassifier(10, random_state=0),
        make_pipeline(StandardScaler(), LogisticRegression()),
    ],
    ids=lambda model: type(model).__name__,
)
def test_inputs_that_either_was_trained_on_are_refused(model, reference):
    model.fit(X, Y)
    with pytest.raises(ValueError, match=r"trained on these rows.*seen by the model"):
        certify_by_disagreement(model, reference, X)
    with pytest.raises(ValueError, match=r"trained on these rows.*seen by the reference"):
        certify_by_disagreement(line, (model, certify_holdout(model, NEW, line(NEW))), X)
    assert certify_by_disagreement(model, reference, NEW).parts["disagreement"].n == 500


def test_copies_count_once_though_a_gibbs_reference_labels_them_differently():
    rng = np.random.default_rng(0)
    certificate = pb.certify(0.1, 2.0, 400, 0.05, quantity="error rate")
    noisy = types.SimpleNamespace(
        predict=lambda X: line(X) ^ (rng.random(len(X)) < 0.1), certificate=certificate
    )
    copied = np.tile(NEW[:60], (20, 1))
    assert certify_by_disagreement(line, noisy, copied).parts["disagreement"].n == 60
    vouched = certify_by_disagreement(line, noisy, copied, groups="independent")
    assert vouched.parts["disagreement"].n == 1200


def test_copies_of_inputs_that_were_seen_do_not_count(reference):
    mixed, model = np.vstack([NEW[:200], X[:30]]), KNeighborsClassifier(1).fit(X, line(X))
    assert certify_by_disagreement(model, reference, mixed).parts["disagreement"].n == 200
    seen, unseen = pb.Rows(np.tile(NEW[:200], (2, 1))).split(0.5, key=KEY)
    fresh = len(np.setdiff1d(unseen.index % 200, seen.index % 200))
    assert certify_by_disagreement(line, reference, unseen).parts["disagreement"].n == fresh


def test_groups_are_counted_in_both_parts_or_in_neither(reference):
    groups = np.arange(500) // 5
    grouped = line, certify_holdout(line, X, Y, groups=groups[:400])
    found = certify_by_disagreement(tilted, grouped, NEW, groups=groups)
    assert found.quantity == "error rate per group" and found.verify()
    assert [(part.theorem, part.n) for part in found.parts.values()] == [
        ("occam", 80),
        ("occam", 100),
    ]
    for per_group in (grouped, certified(quantity="error rate", groups=groups[:400])):
        with pytest.raises(ValueError, match="is per group"):
            certify_by_disagreement(tilted, per_group, NEW)
    with pytest.raises(ValueError, match="is per row"):
        certify_by_disagreement(tilted, reference, NEW, groups=groups)


def test_a_certificate_of_something_else_is_refused(reference):
    on_pool = functools.partial(pb.bounds.transductive, unlabelled=100)
    for other in (
        pb.certify(0.1, 2.0, 400, 0.05, quantity="error rate", bound=on_pool),
        pb.certify(reference[1], 2.0, 400, 0.05, quantity="error rate", bound="martingale_kl"),
        pb.certify(0.1, 2.0, 400, 0.05),
        pb.certify(0.1, 2.0, 400, 0.05, quantity="error rate", side="lower"),
        pb.certify_confusion([[90, 1], [5, 4]], held_out=True).error[0],
        certify_holdout(line, X, Y, by=Y).parts["0"],
    ):
        with pytest.raises(ValueError, match="upper bound on its error rate over all new rows"):
            certify_by_disagreement(tilted, (line, other), NEW)
    gibbs = pb.certify(0.1, 2.0, 400, 0.05, quantity="error rate")
    with pytest.raises(ValueError, match=r"about the gibbs predictor.*a deterministic one"):
        certify_by_disagreement(tilted, (line, gibbs), NEW)
    with pytest.raises(ValueError, match="does not verify"):
        certify_by_disagreement(tilted, (line, dataclasses.replace(reference[1], bound=0.01)), NEW)
    for uncertified in (line, reference[1], reference[::-1], PACBayesClassifier()):
        with pytest.raises(TypeError, match="fitted classifier with a certificate"):
            certify_by_disagreement(tilted, uncertified, NEW)


@pytest.mark.parametrize(
    ("model", "inputs", "message"),
    [
        (lambda X: X[:, 0], NEW, "fractions"),
        (lambda X: X, NEW, "take argmax"),
        (lambda X: line(X).astype(str), NEW, "labels like.*but the reference"),
        (lambda X: line(X)[:9], NEW, "each of the 9 rows"),
        (line, pd.DataFrame(NEW[:0]), "X is empty"),
        (line, pb.Rows((X, Y)), "no labels"),
    ],
)
def test_bad_inputs_and_predictions(model, inputs, message, reference):
    with pytest.raises(ValueError, match=message):
        certify_by_disagreement(model, reference, inputs)
