"""Bounds for dependent rows, for unbounded losses, and on what is no mean."""

import dataclasses
import json
from functools import partial

import exact
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special, stats

import pbjax as pb
from pbjax import Certificate, bounds, certify, certify_confusion

REST = 5.0, 1000, 0.05
SUB_GAUSSIAN = partial(bounds.sub_gamma, variance=4.0)


def verifies(certificate):
    copy = Certificate.from_json(certificate.to_json())
    return copy == certificate and copy.verify()


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda: bounds.beta_mixing(0.1, 5.0, 50, 0.05, beta=1e-4), 0.38624940),
        (lambda: bounds.u_statistic(0.1, *REST, order=3), 0.19480638),
        (lambda: bounds.sub_gamma(0.1, *REST, variance=1), 0.27273335),
        (lambda: bounds.sub_gamma(0.1, *REST, variance=1, scale=0.5), 0.28019256),
        (lambda: bounds.cvar(0.01, 5.0, 1000, 0.005, threshold=0.5, tail=0.1), 0.76437237),
        (lambda: bounds.confusion_ratio(0.05, 0.45, *REST), 0.19875386),
        (lambda: bounds.meta_learning(0.1, 2.0, 5.0, 100, 0.05, rows=50), 0.43501787),
        (lambda: bounds.log_smoothing(np.log(1.5), *REST, lam=0.05), 0.24706403),
        (lambda: bounds.log_smoothing(2 * np.log(1.25), 0, 1000, 0.05, lam=0.05), 0.39012870),
        (
            lambda: bounds.finite_alphabet(
                [0.45, 0.05, 0.05, 0.45], [0, 1, 0.2, 0], *REST, symbols=4
            ),
            0.11219367,
        ),
    ],
)
def test_reference_values(call, expected, x64):
    """They were made with the exact ξ(n), and ours is a little above it."""
    assert -1e-8 < float(call()) - expected < 2e-5


def test_too_little_independence_gives_1():
    assert bounds.beta_mixing(0.0, 0.0, 251, 0.05, beta=1e-4) == 1
    assert bounds.beta_mixing(0.0, 0.0, 250, 0.05, beta=1e-4) < 0.1
    assert bounds.u_statistic(0.0, 0.0, 2, 0.5, order=3) == 1
    assert bounds.u_statistic(0.1, 5.0, 11, 0.05, order=4) == bounds.seeger(0.1, 5.0, 2, 0.05)
    with pytest.raises(ValueError, match="order must be a whole number"):
        bounds.u_statistic(0.1, *REST, order=1.5)


def test_sub_gamma_covers_gaussian_and_gamma_losses_by_their_exact_tails(x64):
    for n in (2, 10, 1000):
        gap = float(bounds.sub_gamma(0.0, 0.0, n, 0.2, variance=1))
        assert stats.norm.sf(gap * np.sqrt(n)) < 0.2
        # Minus a gamma variable of shape 3 has the heaviest lower tail that these allow.
        gap = float(bounds.sub_gamma(0.0, 0.0, n, 0.2, variance=3, scale=1))
        assert stats.gamma.sf(n * (3 + gap), 3 * n) < 0.2


@pytest.mark.parametrize(
    ("numerator", "denominator", "arguments"),
    [
        ([0, 1, 0, 0], [1, 1, 0, 0], (0.02, 0.2, 1)),
        ([0, 0, 1, 0], [1, 0, 1, 0], (0.08, 0.2, 1)),
        ([0, 1, 1, 0], [2, 1, 1, 0], (0.1, 0.2, 0.5)),
    ],
    ids=["error", "1 − precision", "1 − F1"],
)
def test_a_ratio_is_the_largest_within_the_kl_ball(numerator, denominator, arguments, x64):
    shares, (risk, hits, weight) = np.array([0.2, 0.02, 0.08, 0.7]), arguments
    radius = float(pb.models.density.alphabet_radius(*REST, symbols=4))
    ball = {"type": "ineq", "fun": lambda z: radius - stats.entropy(shares, special.softmax(z))}

    def negated(z):
        return -(np.exp(z) @ numerator) / (np.exp(z) @ denominator)

    largest = -optimize.minimize(negated, np.log(shares), constraints=ball, tol=1e-13).fun
    found = float(bounds.confusion_ratio(risk, hits, *REST, weight=weight))
    assert -1e-8 < found - largest < 2e-6


@pytest.mark.parametrize("risk", [-1e6, -0.34546, 0.0, 3.0, 1e9])
def test_an_unbounded_certificate_is_not_clipped(risk):
    found = certify(risk, *REST, bound=SUB_GAUSSIAN)
    gap = np.sqrt(8 * (5 + np.log(1000 / 0.05)) / 999)
    assert found.bound == pytest.approx(risk + gap, rel=1e-12, abs=1e-12)
    assert verifies(found) and not found.vacuous and found.loss_range == (-np.inf, np.inf)
    assert "No sample can show this" in " ".join(found.assumptions) and "variance = 4" in repr(
        found
    )


def test_an_infinite_bound_is_vacuous_and_is_strict_json():
    for found in (certify(2.0, kl, n, 0.05, bound=SUB_GAUSSIAN) for kl, n in [(np.inf, 9), (0, 1)]):
        assert found.vacuous and verifies(found) and "vacuous" in found._repr_html_()
        assert json.loads(found.to_json(), parse_constant=pytest.fail)["bound"] == "inf"


def test_smoothing_bounds_a_large_reward_from_below():
    found = certify(40.0, *REST, bound=partial(bounds.log_smoothing, lam=0.002))
    expected = np.expm1(0.08 - (5 + np.log(20)) / 1000) / 0.002
    assert (found.side, found.bound) == ("lower", pytest.approx(expected)) and verifies(found)


@pytest.mark.parametrize(
    ("bound", "options", "cause"),
    [
        (SUB_GAUSSIAN, {"loss_range": (0, 9)}, "takes no loss_range"),
        (SUB_GAUSSIAN, {"side": "lower"}, "no lower bound"),
        (SUB_GAUSSIAN, {"draws": 1000, "delta_mc": 0.01}, "only a risk in"),
        (bounds.sub_gamma, {"statistics": {"variance": 1.0}}, "is no statistic"),
        (bounds.sub_gamma, {}, "set the option variance"),
        (partial(bounds.sub_gamma, variance=0), {}, "variance must be positive"),
        (partial(bounds.log_smoothing, lam=1), {"side": "upper"}, "side is 'upper'"),
        (partial(bounds.log_smoothing, lam=1), {"draws": 9, "delta_mc": 0.01}, "only a risk in"),
        (partial(bounds.cvar, threshold=0.5, tail=0.1), {"side": "lower"}, "no lower bound"),
        (partial(bounds.cvar, threshold=0.5, tail=0.1), {"loss_range": (0, 2)}, "threshold is in"),
    ],
)
def test_what_a_theorem_does_not_cover_is_refused(bound, options, cause):
    with pytest.raises(ValueError, match=cause):
        certify(0.1, *REST, bound=bound, **options)


def test_an_unbounded_certificate_is_no_part_of_another_and_lends_no_one_its_range():
    found, usual = certify(0.1, *REST, bound=SUB_GAUSSIAN), certify(0.1, *REST)
    with pytest.raises(ValueError, match="finite range"):
        certify(found, *REST)
    assert not dataclasses.replace(usual, loss_range=found.loss_range).verify()


@pytest.mark.parametrize(
    ("bound", "best"), [(SUB_GAUSSIAN, 2), (partial(bounds.log_smoothing, lam=0.01), 7)]
)
def test_a_sweep_certifies_an_unbounded_winner(bound, best):
    def cell(risk, delta):
        return {"risk": risk, "kl": 5.0, "n": 1000}

    winner = pb.sweep(cell, posteriors={"risk": [3.0, 7.0, 2.0]}, delta=0.05, bound=bound).best()
    assert winner.certificate.bound == certify(best, *REST, bound=bound).bound
    assert winner.value == pytest.approx(winner.certificate.bound, 1e-4)


MATRIX = np.array([[500, 30, 10], [20, 300, 40], [0, 5, 95]])


def test_each_class_gets_its_own_matrix_and_share_of_delta():
    found = certify_confusion(MATRIX, *REST)
    cost = 1000 * float(pb.models.density.alphabet_radius(5.0, 1000, 0.05 / 3, symbols=4))

    def worst(mistakes, hits):
        return float(exact.kl_inverse(mistakes / (mistakes + hits), cost / (mistakes + hits), 1))

    assert found.error[1].bound == pytest.approx(worst(60, 300), abs=1e-5)
    assert found.precision[1].bound == pytest.approx(1 - worst(35, 300), abs=1e-5)
    overlap = 1 - worst(95, 300)
    assert found.f1[1].bound == pytest.approx(2 * overlap / (1 + overlap), abs=1e-5)
    assert all(map(verifies, found.error + found.precision + found.f1))
    assert certify_confusion(MATRIX / 1000, *REST).f1[2].bound == pytest.approx(found.f1[2].bound)


def test_a_sampled_matrix_is_corrected():
    sampled = certify_confusion(20 * MATRIX, 5.0, 1000, 0.05, sampled=True)
    known = certify_confusion(MATRIX, 5.0, 1000, 0.04)
    assert known.error[0].bound < sampled.error[0].bound < known.error[0].bound + 0.02
    assert known.f1[2].bound > sampled.f1[2].bound and sampled.f1[2].draws == 20_000
    assert all(map(verifies, sampled.error + sampled.precision + sampled.f1))


def test_a_class_that_never_occurs_has_vacuous_certificates():
    found = certify_confusion([[1000, 0], [0, 0]], 0, 1000, 0.05)
    assert found.error[1].vacuous and found.f1[1].vacuous and found.error[0].bound < 0.02
    assert verifies(found.precision[1])


@pytest.mark.parametrize(
    ("matrix", "options", "cause"),
    [
        (MATRIX / MATRIX.sum(axis=1, keepdims=True), {}, "normalise it by row"),
        (2 * MATRIX, {}, "sampled=True"),
        (MATRIX + 1, {"sampled": True}, "whole passes"),
        (MATRIX[:2], {}, "must be square"),
        (-MATRIX, {}, "at least 0"),
    ],
)
def test_a_bad_matrix_is_refused(matrix, options, cause):
    with pytest.raises(ValueError, match=cause):
        certify_confusion(matrix, *REST, **options)


def test_an_aligned_posterior_votes_as_the_given_one(x64):
    rng = np.random.default_rng(0)
    weights, prior, outputs = (
        rng.normal(size=9),
        rng.dirichlet(np.ones(9)),
        rng.normal(size=(99, 9)),
    )
    voters, negations = np.asarray(pb.models.vote.align(weights, prior=7 * prior))
    np.testing.assert_allclose(voters + negations, prior)
    assert min(voters.min(), negations.min()) < 1e-15  # so no larger margin is possible
    assert (np.sign(outputs @ (voters - negations)) == np.sign(outputs @ weights)).all()
    np.testing.assert_array_equal(pb.models.vote.align(np.zeros(2)), np.full((2, 2), 0.25))
    assert np.isfinite(jax.grad(lambda w: pb.models.vote.align(w)[0, 0])(jnp.array(weights))).all()
    with pytest.raises(ValueError, match="one number for each voter"):
        pb.models.vote.align(weights, prior=[0.5])


@pytest.mark.parametrize("beta", [1e-4, 1e-4 * (1 - 1e-9), 0.999e-4])
def test_both_routes_agree_where_dependence_uses_up_delta(beta):
    found = certify(0.1, 1.0, 251, 0.05, bound=partial(bounds.beta_mixing, beta=beta))
    assert verifies(found) and found.vacuous == (beta > 0.9995e-4)


def test_a_sweep_does_not_pick_a_threshold_for_free():
    def cell(t, delta):
        return {"risk": jnp.exp(-t), "kl": 1.0, "n": 1000, "threshold": t}

    given = {"bound": partial(bounds.quantile, tail=0.1), "delta": 0.05}
    with pytest.raises(ValueError, match="from posteriors to choices"):
        pb.sweep(cell, posteriors={"t": np.arange(1.0, 9)}, **given)
    assert pb.sweep(cell, choices={"t": np.arange(1.0, 9)}, **given).best().certificate.bound == 3


def test_impossible_figures_are_refused():
    with pytest.raises(ValueError, match=r"risk \+ hits must be"):
        bounds.confusion_ratio(0.5, 1.0, *REST)
    with pytest.raises(ValueError, match="second_moment − risk² must be"):
        bounds.martingale_fixed_stake(0.5, 0.0, *REST, lam=0.5)
    with pytest.raises(ValueError, match="smoothed mean"):
        certify(1000.0, *REST, bound=partial(bounds.log_smoothing, lam=1))
    found = certify(-5.0, *REST, bound=SUB_GAUSSIAN)
    assert not dataclasses.replace(
        found, factor=2, predictor="mean", bound=2 * found.bound
    ).verify()
    np.testing.assert_allclose(pb.models.vote.align([2e38, 1e38], prior=[2e38] * 2)[1], [0, 0.125])
