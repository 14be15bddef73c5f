import dataclasses
import itertools

import jax
import numpy as np
import pandas as pd
import pytest
import sklearn
from scipy import optimize, sparse, special
from sklearn.ensemble import (
    AdaBoostClassifier,
    BaggingClassifier,
    ExtraTreesClassifier,
    RandomForestClassifier,
)
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from pbjax import bounds, kl_inverse, kl_inverse_lower, load
from pbjax.models.vote import Moments, certify_ensemble


def draw(n, seed, classes=2):
    rng = np.random.default_rng(seed)
    y = rng.integers(classes, size=n)
    return rng.normal(size=(n, 4)) + 4 * np.eye(4)[y], np.array(["a", "b", "c"])[y]


X, Y = draw(1500, 0)


def forest(**options):
    return RandomForestClassifier(8, random_state=0, **options)


def test_moments_are_the_counts_of_a_plain_loop():
    rng = np.random.default_rng(0)
    wrong, unseen = rng.random((2, 9000, 3)) < np.array([0.3, 0.6])[:, None, None]
    moments = Moments.of(wrong, unseen=unseen)
    sizes = []
    for i, j in itertools.product(range(3), repeat=2):
        a, b = wrong[unseen[:, i] & unseen[:, j]][:, [i, j]].T
        assert (moments.tandem[i, j], moments.disagreement[i, j]) == (
            np.mean(a & b),
            np.mean(a != b),
        )
        sizes.append(len(a))
    assert (moments.n, moments.pairs) == (unseen.sum(axis=0).min(), min(sizes))


def test_groups_and_named_classes_are_counted_as_in_a_plain_loop():
    rng = np.random.default_rng(0)
    votes, y, groups = rng.integers(4, size=(500, 3)), *rng.integers([[4], [60]], size=(2, 500))
    wrong = votes != y[:, None]
    moments = Moments.of(wrong, votes=votes, groups=groups)
    for i, j in itertools.product(range(3), repeat=2):
        both = wrong[:, i] & wrong[:, j]
        rows = pd.DataFrame({"both": both, "same": both & (votes[:, i] == votes[:, j])})
        expected = rows.groupby(groups).mean().mean()
        assert [moments.tandem[i, j], moments.same_error[i, j]] == pytest.approx([*expected])
    assert moments.n == moments.pairs == len(set(groups))


def test_a_vote_over_many_classes_errs_only_where_its_pair_loss_is_a_quarter():
    rng, least = np.random.default_rng(0), 1
    for votes in itertools.product(range(4), repeat=4):
        moments = Moments.of(np.array([votes]) > 0, votes=[votes])
        weights = np.vstack([rng.dirichlet(np.ones(4), 200), np.full(4, 0.25), [0.5, 0.5, 0, 0]])
        totals = weights @ np.eye(4)[list(votes)]
        pair = np.sum(weights @ (moments.tandem + moments.same_error) / 2 * weights, axis=1)
        least = pair[totals[:, 1:].max(axis=1) >= totals[:, 0]].min(initial=least)
    assert least == pytest.approx(0.25)


def test_copies_of_rows_in_groups_earn_nothing():
    model, (rows, labels) = forest().fit(X, Y), draw(400, 5)
    once = certify_ensemble(model, rows, labels, held_out=True).certificate
    copies = np.repeat(np.arange(400), 1 + np.arange(400) % 3)
    given = model, rows[copies], labels[copies]
    grouped = certify_ensemble(*given, held_out=True, groups=copies).certificate
    assert (grouped.n, grouped.bound) == (400, pytest.approx(once.bound, rel=1e-4))
    with pytest.raises(ValueError, match="part the rows of a group"):
        certify_ensemble(model, X, Y, groups=np.arange(1500) // 2)


@pytest.mark.parametrize(("risk", "tandem"), [(0.1, 0.03), (0.3, 0.1), (0.2, 0.18), (0.6, 0.4)])
def test_the_bounds_are_their_definitions(x64, risk, tandem):
    def radius(kl, n, delta):
        return (kl + np.log((np.sqrt(np.pi * n / 2) * np.exp(1 / (12 * n)) + 2 / 3) / delta)) / n

    low, high = (float(f(risk, radius(1, 9000, 0.025))) for f in (kl_inverse_lower, kl_inverse))
    second, mu = float(kl_inverse(tandem, radius(2, 3000, 0.025))), np.linspace(-9, 0.499, 10**6)
    searched = np.min((second - 2 * mu * np.where(mu >= 0, low, high) + mu**2) / (0.5 - mu) ** 2)
    found = bounds.chebyshev_cantelli(risk, tandem, 1, 9000, 0.05, pairs=3000)
    assert min(1, float(found)) == pytest.approx(min(1, searched), rel=1e-4)
    split = 2 * (risk - tandem)
    square = 1 - 2 * float(kl_inverse_lower(split, radius(2, 3000, 0.025)))
    expected = 1 - max(0, 1 - 2 * high) ** 2 / square
    assert float(bounds.c_bound(risk, split, 1, 9000, 0.05, pairs=3000)) == pytest.approx(expected)
    expected = 4 * float(kl_inverse(tandem, radius(2, 3000, 0.05)))
    assert float(bounds.tandem(tandem, 1, 3000, 0.05)) == pytest.approx(expected)


def test_the_bounds_are_sharp_and_safe_on_a_vote_of_known_error(x64):
    """Each example misleads just over half of the weight, or else a fifth of it."""
    wrong, chance = np.array([0.5, 0.2]), np.array([0.1, 0.9])
    risk, tandem, rest = chance @ wrong, chance @ wrong**2, (0, 1e14, 0.05)
    for bound in (
        bounds.chebyshev_cantelli(risk, tandem, *rest),
        bounds.c_bound(risk, 2 * (risk - tandem), *rest),
    ):
        assert 0.1 <= bound < 0.1001


@pytest.mark.parametrize(
    ("model", "classes", "bound"),
    [
        (forest(), 2, "c_bound"),
        (forest(class_weight="balanced_subsample", max_depth=4), 3, "tandem"),
        (ExtraTreesClassifier(8, bootstrap=True, random_state=0), 3, "first_order"),
        (BaggingClassifier(n_estimators=8, max_features=3, random_state=0), 2, "tandem"),
        (BaggingClassifier(make_pipeline(SVC()), 8, max_samples=0.1, random_state=0), 3, "tandem"),
    ],
)
def test_the_certificate_covers_predict(model, classes, bound):
    (X, y), (fresh, labels) = draw(1500, 1, classes), draw(5000, 2, classes)
    vote = certify_ensemble(model.fit(X, y), X, y, bound=bound)
    certificate = vote.certificate
    assert np.mean(vote.predict(fresh) != labels) < certificate.bound <= vote.untrained_bound < 0.5
    assert certificate.verify() and certificate.predictor == "vote" and certificate.theorem == bound


def test_the_statistics_are_those_of_the_weights_out_of_bag():
    model = forest(max_depth=2).fit(X, Y)
    vote = certify_ensemble(model, X, Y, choices={"depth": 3})
    wrong = [model.classes_[tree.predict(X).astype(int)] != Y for tree in model.estimators_]
    outside = [~np.isin(np.arange(1500), bag) for bag in model.estimators_samples_]
    pairs = [
        [(a & b)[s & t] for b, t in zip(wrong, outside, strict=True)]
        for a, s in zip(wrong, outside, strict=True)
    ]
    tandem = np.array([[both.mean() for both in row] for row in pairs])
    c, n = vote.certificate, min(len(both) for row in pairs for both in row)
    assert (c.n, c.empirical_risk) == (n, pytest.approx(vote.weights @ tandem @ vote.weights))
    assert c.kl == pytest.approx(special.rel_entr(vote.weights, 1 / 8).sum())

    def figures(logits):
        w = special.softmax(logits)
        return w @ tandem @ w, special.rel_entr(w, 1 / 8).sum().clip(0), n, 0.05 / 3

    with jax.enable_x64(True):
        compiled = jax.jit(bounds.tandem)
        best = optimize.minimize(lambda x: float(compiled(*figures(x))), np.zeros(8))
        assert c.bound == pytest.approx(float(bounds.tandem(*figures(best.x), grid=True)), rel=1e-3)
    lead = vote.weights @ [2 * tree.predict(X) - 1 for tree in model.estimators_]
    np.testing.assert_array_equal(vote.predict(X), np.where(lead > 0, "b", "a"))


def test_pure_noise_is_not_certified_although_the_trees_know_it_by_heart():
    noise = np.random.default_rng(0).permutation(Y)
    assert certify_ensemble(forest().fit(X, noise), X, noise).certificate.vacuous


@pytest.mark.parametrize("form", [sparse.csr_array, lambda X: pd.DataFrame(X, columns=[*"pqrs"])])
def test_sparse_and_named_inputs(form):
    vote = certify_ensemble(forest().fit(form(X), Y), form(X), Y)
    assert np.mean(vote.predict(form(np.tile(X, (44, 1)))) != np.tile(Y, 44)) < 0.01


def test_any_voters_on_rows_that_they_never_saw():
    fresh, labels = draw(1000, 3)
    voters = [SVC().fit(X, Y), *[lambda X: np.where(X[:, 3] > 0, "a", "b")] * 7]
    vote = certify_ensemble(voters, fresh, labels)
    assert vote.weights[0] > 0.8 and vote.certificate.n == 1000 and vote.certificate.bound < 0.15
    unbagged = certify_ensemble(forest(bootstrap=False).fit(X, Y), fresh, labels, held_out=True)
    assert unbagged.certificate.n == 1000 and np.mean(unbagged.predict(X) != Y) < 0.01


def flipped(y):
    return np.where(np.arange(len(y)) == 7, np.where(y == "a", "b", "a"), y)


@pytest.mark.parametrize(
    ("model", "rows", "options", "message"),
    [
        (forest(class_weight="balanced"), (X, Y), {}, "class_weight makes the bags"),
        (
            BaggingClassifier(DecisionTreeClassifier(class_weight="balanced")),
            (X, Y),
            {},
            "class_weight",
        ),
        (BaggingClassifier(SVC(), 2), (X, Y), {}, "SVC was shown the rows outside"),
        (ExtraTreesClassifier(3), (X, Y), {}, "bootstrap=True"),
        (AdaBoostClassifier(n_estimators=2), (X, Y), {}, "got AdaBoostClassifier"),
        (forest(), (X[:-1], Y[:-1]), {}, "fitted on 1,500 rows"),
        (forest(), (X[::-1], Y[::-1]), {}, "not the ensemble's training rows"),
        (forest(), (X, flipped(Y)), {}, "not the ensemble's training rows"),
        (forest(), draw(1500, 9), {}, "not the ensemble's training rows"),
        (
            BaggingClassifier(make_pipeline(SVC()), 2, max_samples=9, random_state=0),
            draw(1500, 9),
            {},
            "fitted again",
        ),
        (forest(), (X, Y), {"held_out": True}, "trained on these rows"),
        (forest(class_weight="balanced"), (X, Y), {"held_out": True}, "trained on these rows"),
        (forest(), draw(99, 1, 3), {"held_out": True, "bound": "c_bound"}, "for two classes"),
    ],
)
def test_refusals(model, rows, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        certify_ensemble(model.fit(X, Y), *rows, **options)


def test_fitting_a_listed_voter_again_does_not_change_the_vote():
    voters = [make_pipeline(LogisticRegression()).fit(X, Y), SVC().fit(X, Y)]
    vote = certify_ensemble([voters[0], voters[1].predict], *draw(300, 1))
    for voter in voters:
        voter.fit(-X, Y)
    assert np.mean(vote.predict(X) != Y) < 0.02


def test_weighted_rows_are_refused():
    model = forest().fit(X, Y, sample_weight=1 + (Y == "a"))
    with pytest.raises(ValueError, match=r"sample_weight makes the bags|not the ensemble's"):
        certify_ensemble(model, X, Y)


def test_new_rows_as_many_as_the_training_rows_are_not_refused():
    assert certify_ensemble(forest().fit(X, Y), *draw(1500, 5), held_out=True).certificate.n == 1500
    model = BaggingClassifier(SVC(), 8, max_samples=0.1).fit(X, Y)
    assert certify_ensemble(model, *draw(1500, 5), held_out=True).certificate.n == 1500


def test_a_list_with_one_voter_that_saw_the_rows_is_refused():
    trees = forest(max_depth=2).fit(*draw(300, 1)).estimators_ * 2
    with pytest.raises(ValueError, match="trained on these rows"):
        certify_ensemble([*trees, SVC().fit(X, Y == "a").predict], X, Y == "a")


def test_a_copied_row_is_out_of_a_bag_only_with_all_its_copies():
    draws = np.random.default_rng(0).permutation(np.arange(1500) % 750)
    rows, noise = X[draws], np.random.default_rng(1).integers(2, size=750)[draws]
    model = forest(max_samples=0.5).fit(rows, noise)
    vote = certify_ensemble(model, rows, noise, bound="first_order")
    outside = [np.setdiff1d(draws, draws[bag]) for bag in model.estimators_samples_]
    wrong = [tree.predict(rows) != noise for tree in model.estimators_]
    risks = [w[np.isin(draws, own)].mean() for w, own in zip(wrong, outside, strict=True)]
    c = vote.certificate
    assert (c.n, c.empirical_risk) == (min(map(len, outside)), pytest.approx(vote.weights @ risks))
    assert c.vacuous and "750 distinct" in c.assumptions[0]
    vouched = certify_ensemble(model, rows, noise, bound="first_order", groups="independent")
    assert vouched.certificate.bound < 0.95
    with pytest.raises(ValueError, match="no row whose copies are all outside"):
        certify_ensemble(forest().fit(X[draws % 50], Y[draws % 50]), X[draws % 50], Y[draws % 50])


def test_copies_of_new_rows_earn_nothing():
    voters, (rows, labels) = [SVC().fit(X, Y), LogisticRegression().fit(X, Y)], draw(200, 5)
    once = certify_ensemble(voters, rows, labels).certificate
    copied = certify_ensemble(voters, np.tile(rows, (3, 1)), np.tile(labels, 3)).certificate
    assert (copied.n, copied.bound) == (200, pytest.approx(once.bound, rel=1e-4))


@pytest.mark.filterwarnings("ignore:X has feature names")
@pytest.mark.parametrize("kind", ["forest", "list", "fitted on an array"])
def test_columns_are_matched_by_name(kind, tmp_path):
    old, new = (pd.DataFrame(x, columns=[*"pqrs"]) for x in (X, draw(300, 5)[0]))
    model = forest().fit(X if kind == "fitted on an array" else old, Y)
    model = [DecisionTreeClassifier().fit(old, Y)] if kind == "list" else model
    given, labels = new if kind == "fitted on an array" else new[[*"srqp"]], draw(300, 5)[1]
    vote = certify_ensemble(model, given, labels, held_out=True)
    vote.save(tmp_path / "vote")
    for each in (vote, load(tmp_path / "vote")):
        assert np.mean(each.predict(new[[*"qpsr"]]) != labels) < 0.05
        with pytest.raises(ValueError, match="lacks the column 'p'"):
            each.predict(new.rename(columns={"p": "t"}))


def test_metadata_routing_changes_what_a_voter_is_shown():
    y = np.where(np.arange(1500) == 0, "0", Y)  # a class that some bags lack
    with sklearn.config_context(enable_metadata_routing=True):
        trees = BaggingClassifier(n_estimators=8, random_state=0).fit(X, y)
        weighted = make_pipeline(LogisticRegression().set_fit_request(sample_weight=True))
        shown_all = BaggingClassifier(weighted, 2).fit(X, Y)
    assert certify_ensemble(trees, X, y).certificate.bound < 0.5
    with pytest.raises(ValueError, match="Pipeline was shown the rows outside"):
        certify_ensemble(shown_all, X, Y)


def test_a_tie_is_broken_alike_whatever_other_rows_are_predicted():
    voters = [lambda x: x[:, 0] > 0, lambda x: x[:, 0] <= 0]
    rows = np.random.default_rng(0).normal(size=(200, 1))
    vote = certify_ensemble(voters, rows, rows[:, 0] > 0)
    tied = dataclasses.replace(vote, weights=np.full(2, 0.5))
    assert [tied.predict(row[None])[0] for row in rows] == tied.predict(rows).tolist()
