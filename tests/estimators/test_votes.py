import itertools
import math

import exact
import numpy as np
import pytest
from scipy import optimize, special, stats
from sklearn.utils.estimator_checks import parametrize_with_checks

from pbjax import bounds
from pbjax.estimators import (
    DirichletStumpsClassifier,
    KLBoostClassifier,
    MinCqClassifier,
    SampleCompressionClassifier,
)


def draw(n, seed):
    rng = np.random.default_rng(seed)
    y = rng.choice([-1, 1], n)
    return rng.normal(size=(n, 3)) + y[:, None] * [2.5, 1.5, 1], y


X, Y = draw(500, 0)
OUTPUTS = np.tanh(X)


@pytest.mark.slow
@pytest.mark.filterwarnings("default::UserWarning")
@parametrize_with_checks(
    [KLBoostClassifier(gamma=1), MinCqClassifier(), SampleCompressionClassifier(gamma=1)]
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("name", "coefficients"),
    [
        ("exponential", [1 / (math.factorial(k) * 0.7**k) for k in range(1, 9)]),
        ("quadratic", [2 / 0.7, 1 / 0.49]),
    ],
)
def test_the_bound_is_the_kl_bound_of_products_of_voters(x64, name, coefficients):
    """Enumerate every product of two voters, with its loss and its share of the KL."""
    outputs, rho = (Y[:, None] * OUTPUTS)[:, :2], np.array([0.8, 0.2])
    total, risk, kl = sum(coefficients), 0, 0
    for k, a in enumerate(coefficients, 1):
        for voters in map(list, itertools.product(range(2), repeat=k)):
            chance = a / total * rho[voters].prod()
            risk += chance * np.mean(1 + np.prod(-outputs[:, voters], axis=1)) / 2
            kl += chance * np.log((2 * rho[voters]).prod())
    expected = 1 + total * (2 * float(bounds.seeger(risk, kl, 500, 0.05)) - 1)
    scaled = outputs @ rho / 0.7
    loss = np.mean(np.exp(-scaled) if name == "exponential" else (1 - scaled) ** 2)
    found = getattr(bounds, f"{name}_loss")(
        loss, special.rel_entr(rho, 0.5).sum(), 500, 0.05, gamma=0.7
    )
    assert float(found) == pytest.approx(expected, abs=2e-4)


def test_alignment_needs_no_kl_for_the_best_of_many_coins(x64):
    """The worst aligned posterior gives each pair's weight to its luckier member."""
    errors = np.arange(41)
    luckiest = stats.binom.pmf(errors, 40, 0.5) @ np.minimum(errors, 40 - errors) / 40
    assert luckiest < 0.44 and bounds.aligned(luckiest, 40, 0.99) > 0.5


def test_compression_leaves_out_a_hypothesis_own_examples(x64):
    xi = np.sqrt(np.pi * 45) * np.exp(1 / 1080) + 2 / 3
    expected = exact.kl_inverse(9 / 90, (3 + np.log(xi / 0.05)) / 90)
    assert float(bounds.sample_compression(0.09, 3, 100, 0.05, size=10)) == pytest.approx(
        float(expected)
    )
    assert bounds.sample_compression(0, 0, 5, 0.05, size=5) == 1


@pytest.mark.parametrize("kind", [KLBoostClassifier, MinCqClassifier])
@pytest.mark.slow
def test_copies_of_rows_in_groups_earn_nothing(kind):
    model, copies = kind(voters="precomputed"), np.repeat(np.arange(500), 1 + 2 * (Y > 0))
    once = model.fit(OUTPUTS, Y).certificate_
    grouped = model.fit(OUTPUTS[copies], Y[copies], groups=copies).certificate_
    assert (grouped.n, grouped.bound) == (500, pytest.approx(once.bound, rel=1e-3))


def test_sample_compression_takes_one_landmark_from_each_group():
    model, copies = SampleCompressionClassifier(gamma=1), np.repeat(np.arange(200), 3)
    found = model.fit(X[copies], Y[copies], groups=copies).certificate_
    assert found.n == len(model.weights_) - 1 == 180 and "per group" in found.quantity


def test_boosting_minimises_its_regularised_loss():
    settings = {"loss": "exponential", "gamma": 0.5, "C": 0.05, "voters": "precomputed"}
    model, signed = KLBoostClassifier(**settings).fit(OUTPUTS, Y), Y[:, None] * OUTPUTS

    def cost(logits):
        rho = special.softmax(logits)
        loss = np.exp(-signed @ (rho[:3] - rho[3:]) / 0.5).sum()
        return (0.05 * loss + special.rel_entr(rho, 1 / 6).sum()) / 25

    rho = special.softmax(optimize.minimize(cost, np.zeros(6), tol=1e-9).x)
    np.testing.assert_allclose(model.weights_, rho[:3] - rho[3:], atol=2e-3)
    c = model.certificate_
    assert c.kl == pytest.approx(special.rel_entr(rho, 1 / 6).sum(), abs=0.01) and c.n == 500
    assert c.empirical_risk == pytest.approx(np.exp(-signed @ model.weights_ / 0.5).mean())


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        DirichletStumpsClassifier(predictor="gibbs"),
        KLBoostClassifier(gamma=1),
        SampleCompressionClassifier(gamma=1),
    ],
)
def test_a_copied_row_counts_once_and_not_if_it_was_reserved(model):
    found = model.fit(np.tile(X[:200], (3, 1)), np.tile(Y[:200], 3)).certificate_
    assert 140 <= found.n <= 180 and found.verify()  # 60 rows were reserved


def test_mincq_counts_copied_rows_once_but_not_equal_votes():
    rows, y = np.tile(OUTPUTS, (2, 1)), np.tile(Y, 2)
    assert 400 <= MinCqClassifier().fit(rows, y).certificate_.n <= 450  # 100 were reserved
    assert MinCqClassifier(voters="precomputed").fit(rows, y).certificate_.n == 500
    assert MinCqClassifier(voters="precomputed").fit(np.sign(rows), y).certificate_.n == 1000


def test_mincq_solves_its_quadratic_program():
    model, signed = (
        MinCqClassifier(margin=0.5, voters="precomputed").fit(OUTPUTS, Y),
        Y[:, None] * OUTPUTS,
    )
    reference = optimize.minimize(
        lambda w: np.mean((signed @ w) ** 2),
        np.zeros(3),
        bounds=[(-1 / 3, 1 / 3)] * 3,
        constraints={"type": "eq", "fun": lambda w: np.mean(signed @ w) - 0.5},
        tol=1e-12,
    )
    np.testing.assert_allclose(model.weights_, reference.x, atol=1e-4)
    assert model.certificate_.empirical_risk == pytest.approx(0.25, abs=1e-5)
    with pytest.raises(ValueError, match="margin must be at most"):
        model.set_params(margin=0.99).fit(OUTPUTS, Y)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "choices", "most"),
    [
        (KLBoostClassifier(), {"gamma": 4}, 0.8),
        (MinCqClassifier(), {}, 0.9),
        (SampleCompressionClassifier(gamma=1), {"width": 3}, 0.9),
        (SampleCompressionClassifier(aligned=True), {"width": 3, "gamma": 4}, 1),
    ],
)
def test_the_certificate_covers_predict_and_not_noise(model, choices, most):
    c = model.set_params(random_state=0).fit(X, Y).certificate_
    assert (
        1 - model.score(*draw(5000, 1)) < 0.05 < c.bound <= most
        and abs(model.weights_).sum() < 1 + 1e-12
    )
    assert c.verify() and (c.n, c.ledger.choices, c.predictor) == (450, choices, "vote")
    assert model.fit(X, np.random.default_rng(0).permutation(Y)).certificate_.vacuous


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (KLBoostClassifier(voters="precomputed"), "a voter's output"),
        (KLBoostClassifier(gamma=[]), "gamma must be one number or a list"),
        (KLBoostClassifier(gamma=0), "gamma must be"),
        (MinCqClassifier(voters="trees"), "voters must be one of"),
    ],
)
def test_bad_input(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, Y)
