"""Training and certifying Dirichlet votes. Most samples share one shape, and so one compilation."""

from unittest import mock

import exact
import mpmath
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier

import pbjax as pb
from pbjax.estimators import DirichletStumpsClassifier
from pbjax.models.vote import DirichletVote, certify_dirichlet

pytestmark = pytest.mark.slow

ERRORS = np.array([0.1, 0.15, 0.2, 0.2, 0.5, 0.7])  # of six independent voters
SHORT = {"concentration": [4, 64], "margin": [0.03, 0.06, 0.12]}


def draw(n, seed, classes=2):
    rng = np.random.default_rng(seed)
    y = rng.integers(classes, size=n)
    slips = (rng.random((n, 6)) < ERRORS) * rng.integers(1, classes, size=(n, 6))
    return (y[:, None] + slips) % classes, y


VOTES, Y = draw(600, 0)


@pytest.fixture(scope="module")
def gibbs():
    return certify_dirichlet("precomputed", VOTES, Y, predictor="gibbs")


@pytest.fixture(scope="module")
def mean_vote():
    return certify_dirichlet("precomputed", VOTES, Y, choices={"voters": 5}, **SHORT)


def alpha_of(vote):
    return np.exp(vote.posterior.log_concentration)


def misses(vote, votes, y, margin=0):
    is_right, alpha = votes == y[:, None], alpha_of(vote)
    return special.betainc(is_right @ alpha, ~is_right @ alpha, 0.5 + margin)


def kl_by_entropy(alpha, total):
    beta = total / len(alpha)
    mean_logs = special.digamma(alpha) - special.digamma(alpha.sum())
    normaliser = special.gammaln(total) - len(alpha) * special.gammaln(beta)
    return -stats.dirichlet.entropy(alpha) - normaliser - (beta - 1) * mean_logs.sum()


def seeger(risk, kl, n, delta):
    return float(exact.kl_inverse(risk, (kl + mpmath.log(exact.xi(n) / delta)) / n))


def test_the_gibbs_certificate_is_rebuilt_from_the_posterior(gibbs):
    kl = min(kl_by_entropy(alpha_of(gibbs), 4.0**k) for k in range(9))
    expected = seeger(misses(gibbs, VOTES, Y).mean(), kl, 600, 0.05 / 9)
    assert expected <= gibbs.certificate.bound <= expected * (1 + 1e-5)
    assert gibbs.certificate.predictor == "gibbs" and gibbs.certificate.verify()


def test_the_mean_votes_certificate_is_rebuilt_with_every_list_charged(mean_vote):
    c, alpha = mean_vote.certificate, alpha_of(mean_vote)
    assert c.ledger.choices == {"voters": 5, "concentration": 2, "margin": 3}
    margin = c.parameters["margin"]
    assert margin in SHORT["margin"]
    kl = min(kl_by_entropy(alpha, total) for total in SHORT["concentration"])
    expected = seeger(misses(mean_vote, VOTES, Y, margin).mean(), kl, 600, 0.05 / 30)
    expected /= special.betainc(alpha.sum() / 2, alpha.sum() / 2, 0.5 + margin)
    assert expected <= c.bound <= expected * (1 + 1e-5)
    assert c.predictor == "vote" and c.verify().status == "verified"


def test_training_drops_the_bad_voters_and_the_bounds_hold(gibbs, mean_vote):
    votes, y = draw(50_000, 1)
    for vote in (gibbs, mean_vote):
        assert vote.weights[4:].sum() < 0.12 and vote.weights.sum() == pytest.approx(1)
        error = np.mean(vote.predict(votes) != y)
        assert error < vote.certificate.bound < 0.75 * vote.untrained_bound
    assert mean_vote.certificate.bound < 1.6 * gibbs.certificate.bound
    np.testing.assert_array_equal(mean_vote.predict(votes), votes @ mean_vote.weights > 0.5)


@pytest.mark.parametrize("total", [1e-4, 3, 300])
def test_the_gibbs_vote_errs_as_often_as_its_risk_says(gibbs, total):
    posterior = pb.posteriors.Dirichlet(np.log(total * gibbs.weights))
    vote = DirichletVote(
        **{k: x for k, x in vars(gibbs).items() if k != "weights"} | {"posterior": posterior}
    )
    votes, y = np.array([*np.ndindex((2,) * 6)])[1:-1], np.ones(62, int)
    with mock.patch.object(np.random, "default_rng", return_value=np.random.default_rng(0)):
        errors = vote.predict(np.tile(votes, (4000, 1))).reshape(4000, 62) != y
    np.testing.assert_allclose(errors.mean(axis=0), misses(vote, votes, y), atol=0.035)


def test_a_group_counts_once():
    sizes = np.where(VOTES[:200, 0] == Y[:200], 4, 1)  # the easy rows have copies
    groups = np.repeat(np.arange(200), sizes)
    options = {"concentration": 16, "margin": 0.1, "groups": groups}
    vote = certify_dirichlet("precomputed", VOTES[groups], Y[groups], **options)
    c = vote.certificate
    assert (c.n, c.quantity, c.ledger.choices) == (200, "error rate per group", {})
    assert c.empirical_risk == pytest.approx(misses(vote, VOTES[:200], Y[:200], 0.1).mean())


def test_copies_show_in_the_rows_and_not_in_their_votes():
    rows = np.tile(np.c_[VOTES[:200], np.random.default_rng(0).random(200)], (3, 1))
    voters, y = [lambda x, k=k: x[:, k] for k in range(6)], np.tile(Y[:200], 3)
    vote = certify_dirichlet(voters, rows, y, concentration=16, margin=0.1)
    alpha, risk = alpha_of(vote), misses(vote, VOTES[:200], Y[:200], 0.1).mean()
    expected = seeger(risk, kl_by_entropy(alpha, 16), 200, 0.05)
    expected /= special.betainc(alpha.sum() / 2, alpha.sum() / 2, 0.6)
    assert (vote.certificate.n, vote.certificate.bound) == (200, pytest.approx(expected, rel=1e-5))
    votes = pd.DataFrame(rows[:, :6], columns=[*"abcdef"])
    vote = certify_dirichlet("precomputed", votes, y, concentration=16, margin=0.1)
    assert vote.certificate.n == 600
    np.testing.assert_array_equal(vote.predict(votes[[*"fedcba"]]), vote.predict(votes))


def test_known_classes_let_rivals_be_met_singly_at_a_charge():
    names, (votes, y), (new, truth) = np.array([*"abcde"]), draw(600, 0, 5), draw(20_000, 1, 5)
    pooled = certify_dirichlet("precomputed", names[votes], names[y], **SHORT)
    singly = certify_dirichlet("precomputed", names[votes], names[y], classes=names, **SHORT)
    assert singly.certificate.ledger.combinations == 2 * pooled.certificate.ledger.combinations
    assert [v.certificate.parameters["classes"] for v in (pooled, singly)] == [2, 5]
    error = np.mean(singly.predict(names[new]) != names[truth])
    assert error < singly.certificate.bound < pooled.certificate.bound
    with pytest.raises(ValueError, match="name 'z', which is not among the classes"):
        singly.predict([[*"aaaaaz"]])


def test_a_forest_is_certified_on_new_rows_only_and_saved_with_its_trees(tmp_path):
    (old, labels), path = draw(300, 2), tmp_path / "vote"
    forest = RandomForestClassifier(6, random_state=0).fit(
        old + np.arange(300)[:, None] / 1e3, labels
    )
    vote = certify_dirichlet(forest, VOTES, Y, **SHORT)
    votes = np.transpose([tree.predict(VOTES) for tree in forest.estimators_])
    np.testing.assert_array_equal(vote.predict(VOTES), votes @ vote.weights > 0.5)
    vote.save(path)
    np.testing.assert_array_equal(pb.load(path).predict(VOTES), vote.predict(VOTES))
    with pytest.raises(ValueError, match="can name 0, which is not among the classes"):
        certify_dirichlet(forest, np.ones((9, 6)), np.ones(9, int), classes=[1, 2])
    with pytest.raises(ValueError, match="trained on these rows"):
        certify_dirichlet(forest, old + np.arange(300)[:, None] / 1e3, labels)


def test_functions_vote_as_their_matrix_does_and_are_recognised_on_loading(mean_vote, tmp_path):
    voters, path = [lambda x, k=k: x[:, k] for k in range(6)], tmp_path / "vote"
    vote = certify_dirichlet(voters, VOTES, Y, choices={"voters": 5}, **SHORT)
    assert vote.certificate == mean_vote.certificate
    vote.save(path, X=VOTES)
    assert pb.load(path, model=voters, X=VOTES).certificate == vote.certificate
    with pytest.raises(ValueError, match="voter 0 does not vote"):
        pb.load(path, model=voters[::-1], X=VOTES)


def test_a_vote_of_columns_comes_back_whole(gibbs, mean_vote, tmp_path):
    for vote in (gibbs, mean_vote):
        vote.save(tmp_path / "vote")
        loaded = pb.load(tmp_path / "vote")
        assert type(loaded) is DirichletVote and loaded.certificate == vote.certificate
        np.testing.assert_array_equal(alpha_of(loaded), alpha_of(vote))
    np.testing.assert_array_equal(loaded.predict(VOTES), vote.predict(VOTES), strict=True)
    with pytest.raises(ValueError, match="5 features"):
        loaded.predict(VOTES[:, :5])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": "matrix"}, "model must be one of 'precomputed'"),
        ({"X": VOTES[0]}, "rows × voters"),
        ({"X": VOTES * 0.9 + 0.05}, "label|class"),
        ({"X": np.where(VOTES, np.nan, 0)}, "voter 0"),
        ({"X": VOTES.astype(str)}, "text|label"),
        ({"y": Y[:-1]}, "^y "),
        ({"classes": [0, 2]}, "name 1, which is not among the classes"),
        ({"classes": 2}, "classes must list"),
        ({"predictor": "mean"}, "predictor must be"),
        ({"predictor": "gibbs", "margin": 0.1}, "margin is for the deterministic"),
        ({"margin": [0.1, 0.5]}, "margin must be"),
        ({"concentration": 0}, "concentration must be"),
        ({"groups": [1, 2]}, "groups"),
        ({"delta": 1}, "delta must be"),
    ],
)
def test_bad_input_is_named(change, cause):
    with pytest.raises(ValueError, match=cause):
        certify_dirichlet(**{"model": "precomputed", "X": VOTES, "y": Y} | change)


def table(n, seed):
    """One column of text, which errs a tenth of the time."""
    votes, y = draw(n, seed)
    return pd.DataFrame(np.array(["no", "yes"])[votes[:, :1]], columns=["first"]), np.array(
        ["a", "b"]
    )[y]


def test_stumps_are_cut_on_rows_that_the_bound_leaves_out():
    (X, y), (new, truth) = table(666, 0), table(20_000, 1)
    model = DirichletStumpsClassifier().fit(X, y)
    c = model.certificate_
    assert c.n == 600 and c.ledger.choices == {"concentration": 9, "margin": 16} and c.verify()
    assert 1 - model.score(new, truth) < c.bound < 0.25
    np.testing.assert_array_equal(model.decision_function(new) > 0, new["first"] == "yes")
    assert clone(model).fit(X[:600], y[:600], unlabelled=new[:100]).certificate_.n == 600


def test_gibbs_stumps_err_as_often_as_their_certificate_measured():
    X, y = table(600, 0)
    model = DirichletStumpsClassifier(predictor="gibbs").fit(X, y, unlabelled=table(100, 1)[0])
    with mock.patch.object(np.random, "default_rng", return_value=np.random.default_rng(0)):
        error = 1 - model.score(pd.concat([X] * 100), np.tile(y, 100))
    assert error == pytest.approx(model.certificate_.empirical_risk, abs=0.002)
    assert not hasattr(model, "decision_function")
    with pytest.raises(ValueError, match="Only binary"):
        model.fit(X, np.arange(600) % 3)
