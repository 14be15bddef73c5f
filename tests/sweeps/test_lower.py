"""Sweeps of lower bounds, in which the largest wins."""

import functools
import math

import exact
import jax.numpy as jnp
import numpy as np
import pytest

from pbjax import bounds, sweep
from pbjax.sweeps import Sweep

LOWER = functools.partial(bounds.seeger, side="lower", moment="n+1")
AXES = {"priors": {"reward": [0.7, np.nan, 0.9, 0.8]}, "delta": 0.05}


def cell(reward, delta):
    return {"risk": reward, "kl": 2.0, "n": 400}


def below(q, radius):
    return float(1 - exact.kl_inverse(1 - q, radius))


@pytest.mark.parametrize("keep", [None, 4])
def test_the_largest_wins_and_nan_does_not(x64, keep, tmp_path):
    sweep(cell, **AXES, bound=LOWER, keep=keep, checkpoint=tmp_path / "chunks")
    sweep(cell, **AXES, bound=LOWER, keep=keep, checkpoint=tmp_path / "chunks").save(tmp_path / "a")
    grid = Sweep.load(tmp_path / "a")
    values = {q: below(q, (2 + math.log(4 * 401 / 0.05)) / 400) for q in (0.7, 0.8, 0.9)}
    expected = [
        values.get(q, np.nan) for q in ([0.9, 0.8, 0.7, None] if keep else [0.7, None, 0.9, 0.8])
    ]
    np.testing.assert_allclose(grid.values, expected, rtol=1e-11)
    c = grid.best().certificate
    assert grid.side == c.side == "lower" and grid.best().at == {"reward": 0.9}
    assert c.verify() and c.bound == pytest.approx(values[0.9], rel=1e-11)


def test_a_sampled_reward_is_corrected_downward(x64):
    axes = {"posteriors": {"reward": [0.7, 0.9]}, "delta": 0.04, "delta_mc": 0.01}
    best = sweep(lambda **x: cell(**x) | {"draws": 500}, **axes, bound=LOWER).best()
    expected = below(below(0.9, math.log(2 / 0.01) / 500), (2 + math.log(401 / 0.04)) / 400)
    assert (best.value, best.certificate.bound) == pytest.approx([expected] * 2, rel=1e-10)


def test_side_turns_a_theorem_that_has_only_an_upper_side(x64):
    best = sweep(cell, **AXES, bound=functools.partial(bounds.catoni, c=1.0), side="lower").best()
    expected = 1 - np.expm1(-0.1 - (2 + math.log(4 / 0.05)) / 400) / np.expm1(-1)
    assert (best.value, best.certificate.bound) == pytest.approx([expected] * 2, rel=1e-10)
    assert best.certificate.verify() and best.certificate.side == "lower"


def test_figures_that_change_in_float64_give_the_smaller_lower_bound():
    for swept, again in [(0.9, 0.6), (0.6, 0.9)]:

        def fn(delta, rewards=(swept, again)):
            return cell(rewards[delta.dtype == jnp.float64], delta)

        with pytest.warns(RuntimeWarning, match="the looser of the two"):
            c = sweep(fn, delta=0.05, side="lower").best().certificate
        assert c.empirical_risk == pytest.approx(0.6)


def test_a_bound_of_ones_own_may_mean_something_else_by_side():
    def own(risk, kl, n, delta, side):
        return risk + jnp.sqrt((kl + jnp.log(side / delta)) / (2 * n))

    grid = sweep(lambda delta: cell(0.5, delta), delta=0.05, bound=functools.partial(own, side=2))
    c = grid.best().certificate
    assert c.side == "upper" and c.bound == pytest.approx(0.5 + math.sqrt((2 + math.log(40)) / 800))


def test_cells_of_both_sides_are_refused():
    with pytest.raises(ValueError, match="bound different sides"):
        axes = {"choices": {"bound": [bounds.seeger, LOWER]}, "delta": 0.05}
        sweep(lambda bound, delta: cell(0.5, delta) | {"bound": bound}, **axes)
