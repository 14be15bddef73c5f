"""`tune` finds the settings that a whole grid would, and charges every list."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, stats

import pbjax as pb
from pbjax.posteriors import Gaussian
from pbjax.problems import search_lists

POINTS = np.random.default_rng(0).normal(2, 0.3, size=500)
ROWS, SCALES = pb.Rows(POINTS), [0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0]


def losses(posterior, x):
    """The mean of 1 − exp(−(h − x)²/2)."""
    variance = 1 + jnp.exp(2 * posterior.log_scale)
    return 1 - jnp.exp(-((posterior.mean - x) ** 2) / (2 * variance)) / variance**0.5


def build(scale=1.0, centre=0.0, **options):
    return pb.Problem.exact(losses, ROWS, Gaussian(centre, jnp.log(scale)), **options)


def least_bound(scale, delta, centre=0.0):
    def bound(point):
        mean, variance = point[0], math.exp(2 * point[1])
        risk = (
            1 - np.exp(-((mean - POINTS) ** 2) / (2 + 2 * variance)).mean() / (1 + variance) ** 0.5
        )
        kl = ((variance + (mean - centre) ** 2) / scale**2 - 1 - math.log(variance / scale**2)) / 2
        return float(pb.bounds.seeger(risk, kl, 500, delta))

    return optimize.minimize(bound, [2, -2], method="Nelder-Mead").fun


@pytest.mark.parametrize("search", ["round", "walk", "grid"])
def test_every_search_finds_the_best_entry_and_pays_for_the_list(search):
    found = pb.tune(build, {"scale": pb.Listed(SCALES, log=True)}, Gaussian(1.0), search=search)
    each = {scale: least_bound(scale, 0.05 / 7) for scale in (1.0, 3.0, 10.0)}
    assert found.settings == {"scale": min(each, key=each.get)}
    assert found.certificate.bound == pytest.approx(min(each.values()), rel=2e-3)
    assert found.certificate.ledger.choices == {"scale": 7} and found.certificate.verify()


def test_weights_shift_the_choice_and_are_charged():
    listed = pb.Listed([1.0, 3.0, 10.0], weights=[1, 1, 998], log=True)
    found = pb.tune(build, {"scale": listed}, Gaussian(1.0), search="grid")
    assert found.settings == {"scale": 10.0}
    assert found.certificate.ledger.delta() == pytest.approx(0.05 * 0.998)


def test_a_grid_without_an_edge_costs_the_cauchy_mass_of_its_entry():
    lists = {"centre": pb.Listed.integers(start=1)}
    found = pb.tune(lambda centre: build(0.2, centre), lists, Gaussian(1.0, -2.0))
    mass = stats.cauchy.cdf(2.5, scale=2) - stats.cauchy.cdf(1.5, scale=2)
    assert found.settings == {"centre": 2.0}
    assert found.certificate.ledger.delta() == pytest.approx(0.05 * mass)
    assert found.certificate.bound == pytest.approx(least_bound(0.2, 0.05 * mass, 2.0), rel=2e-3)


def test_an_array_of_whole_numbers_keeps_only_the_entries_that_pay():
    lists = {"centre": pb.Listed.integers(shape=(3,), scale=[0, 1], start=0.4)}
    found = search_lists(lambda centre: build(0.2, centre[0]), lists, Gaussian(1.0, -2.0))
    np.testing.assert_array_equal(found.settings["centre"], [2, 0, 0])
    masses = np.diff(stats.cauchy.cdf([[1.5, 2.5], [-0.5, 0.5], [-0.5, 0.5]]))
    assert found.problem.ledger.delta() == pytest.approx(0.05 * masses.prod() / 2)


def test_names_are_tried_one_by_one_and_a_held_list_is_still_charged():
    lists = {
        "bound": pb.Listed(["mcallester", "seeger"]),
        "scale": pb.Listed(SCALES, start=0.9, search="hold"),
    }
    found = pb.tune(
        lambda **settings: build(**settings, choices={"mine": 3}), lists, lambda p: p.prior
    )
    assert found.settings == {"bound": "seeger", "scale": 1.0}
    assert found.certificate.ledger.choices == {"mine": 3, "bound": 2, "scale": 7}


def test_a_sampled_problem_is_tuned_saved_and_loaded(tmp_path):
    def predict(h, x):
        return h

    def sampled(scale):
        prior, one = Gaussian(0.0, jnp.log(scale)), pb.predictors.one_draw()
        return pb.Problem(
            lambda h, x: jnp.tanh(h - x) ** 2, ROWS, prior, predictor=one, predict=predict
        )

    lists = {"scale": pb.Listed(SCALES, log=True)}
    found = pb.tune(sampled, lists, Gaussian(1.0), key=jax.random.key(0), steps=300)
    assert found.settings["scale"] in (1.0, 3.0) and found.certificate.bound < 0.2
    found.save(tmp_path / "found")
    loaded = pb.load(tmp_path / "found", predict=predict)
    assert loaded.settings == found.settings and loaded.predict([0.0]) == found.hypothesis


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda: pb.Listed([]), TypeError, "an entry or more"),
        (lambda: pb.Listed([0.0, 1.0], log=True), ValueError, "values"),
        (lambda: pb.Listed([1.0, 2.0], weights=[1]), ValueError, "each of the 2 values"),
        (lambda: pb.Listed.integers(lambda k: 1 / (1 + k**2)), ValueError, "total at most 1"),
        (lambda: pb.tune(build, {"scale": SCALES}, Gaussian(0.0)), TypeError, "to a Listed"),
        (lambda: pb.tune(lambda: 1, {}, Gaussian(0.0)), TypeError, "must return a Problem"),
        (
            lambda: pb.tune(build, {"delta": pb.Listed([0.01, 0.5])}, Gaussian(0.0), search="grid"),
            ValueError,
            "the same delta",
        ),
    ],
)
def test_bad_lists_are_refused(call, error, cause):
    with pytest.raises(error, match=cause):
        call()


def test_whole_numbers_from_one_on_and_mixed_entries_are_searched():
    lists = {"centre": pb.Listed.integers(lowest=1, start=1), "units": pb.Listed([None, "m"])}
    found = search_lists(lambda **settings: build(0.2, **settings), lists, Gaussian(1.0, -2.0))
    assert found.settings["centre"] == 2
