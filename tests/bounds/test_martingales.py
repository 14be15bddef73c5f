"""The martingale bounds, against their formulas and on simulated dependent sequences."""

from functools import partial
from math import ceil, e, expm1, log, sqrt

import jax
import numpy as np
import pytest

from pbjax import Certificate, bounds, certify

pytestmark = pytest.mark.usefixtures("x64")
RUNS, STEPS, HYPOTHESES, DELTA = 250, 96, 4, 0.3
DRIFTING = {
    "bernstein": bounds.martingale_bernstein,
    "hoeffding": bounds.martingale_hoeffding,
    "kl": partial(bounds.martingale_kl, drift=True),
}


@pytest.mark.parametrize(("total", "branch"), [(900.0, "root"), (2.0, "linear")])
def test_bernstein_has_the_grid_and_both_branches(total, branch):
    n, b, c, kl, delta = 1000, 3.0, 1.3, 5.0, 0.05
    first = sqrt(log(1 / delta) / ((e - 2) * n * b * b))
    size = 1 + ceil(log(1 / (b * first)) / log(c))
    grid, cost = [min(c**j * first, 1 / b) for j in range(size)], kl + log(size / delta)
    exact = min((expm1(x * b) - x * b) / (x * b * b) * total + cost / x for x in grid)
    closed = {"root": (1 + c) * sqrt((e - 2) * total * cost), "linear": 2 * b * cost}[branch]
    assert (b * b * cost <= (e - 2) * total) == (branch == "root")
    bound = partial(bounds.martingale_bernstein, 0, total / n, kl, n, delta, increment=b, ratio=c)
    assert n * bound() == pytest.approx(exact, 1e-12)
    assert n * bound(form="closed") == pytest.approx(closed, 1e-12)
    assert exact < closed


def test_independent_losses_give_the_known_values():
    point = 0.1, 5.0, 1000, 0.05
    assert bounds.martingale_hoeffding(*point) == pytest.approx(0.17310570, abs=1e-8)
    both = partial(bounds.martingale_kl, *point, two_sided=True)
    assert (both(side="lower"), both()) == pytest.approx((0.06036048, 0.15200120), abs=1e-7)
    assert both(anytime=True) == bounds.anytime(*point)


@pytest.fixture(scope="module")
def chains():
    """Running means of losses that tend to repeat, of their expectations, and of the variances."""
    rng, loss, steps = np.random.default_rng(0), np.zeros((RUNS, HYPOTHESES)), []
    for _ in range(STEPS):
        mean = 0.2 + 0.6 * loss
        loss = 1.0 * (rng.random(mean.shape) < mean)
        steps.append([loss, mean, mean * (1 - mean)])
    return np.moveaxis(np.cumsum(steps, 0) / np.arange(1, STEPS + 1)[:, None, None, None], 0, -1)


@pytest.mark.parametrize("name", DRIFTING)
def test_both_ends_cover_every_hypothesis_at_all_times(name, chains):
    risk, truth, variance = chains
    figures = risk, *[variance][: name == "bernstein"], log(HYPOTHESES), np.arange(1, STEPS + 1)
    bound = partial(DRIFTING[name], delta=DELTA, anytime=True, two_sided=True)
    low, high = np.asarray(jax.jit(lambda *x: (bound(*x, side="lower"), bound(*x)))(*figures))

    def failures(scale):
        outside = (truth - risk > scale * (high - risk)) | (truth - risk < scale * (low - risk))
        return outside.any(axis=(1, 2)).mean()

    assert failures(1) <= DELTA < failures(0.4)


@pytest.mark.parametrize("side", ["upper", "lower"])
@pytest.mark.parametrize("name", DRIFTING)
def test_one_end_covers_at_a_fixed_time(name, side):
    """Exactly, for a coin whose bias rises after each toss of 1."""
    n, sign = 40, 1 if side == "upper" else -1
    # Before each toss the bias is 0.2 + 0.5 × the last, so the ones fix the sum of the biases.
    chance = np.zeros((n + 1, 2))
    chance[0, 0] = 1
    for _ in range(n):
        chance = np.column_stack([chance @ [0.8, 0.3], np.roll(chance @ [0.2, 0.7], 1)])
    truth = 0.2 + 0.5 * (np.arange(n + 1)[:, None] - [0, 1]) / n
    spread = [0.21][: name == "bernstein"]
    ends = [float(DRIFTING[name](k / n, *spread, 0, n, DELTA, side=side)) for k in range(n + 1)]
    risk = np.arange(n + 1)[:, None] / n
    errors, gaps = sign * (truth - risk), sign * (np.array(ends)[:, None] - risk)
    assert chance[errors > gaps].sum() <= DELTA < chance[errors > 0.1 * gaps].sum()


def test_drift_is_tighter_than_bernstein_with_the_variance_below_the_mean():
    n, kl, delta, rng = 20_000, 10.0, 0.05, np.random.default_rng(0)
    first = sqrt(log(1 / delta) / ((e - 2) * n))
    grid = np.minimum(1, first * 1.15 ** np.arange(1 + ceil(-log(first) / log(1.15))))
    for risk in 10 ** rng.uniform(-3, -0.1, 20):
        cost = (kl + log(len(grid) / delta)) / n
        bernstein = np.max((risk - cost / grid) / (np.expm1(grid) / grid))
        assert DRIFTING["kl"](risk, kl, n, delta, side="lower") > 0.99 * bernstein


@pytest.mark.parametrize(
    ("bound", "options"),
    [
        (bounds.martingale_bernstein, {"anytime": True, "increment": 37.0, "max_variance": 20.0}),
        (bounds.martingale_bernstein, {"side": "lower", "two_sided": True}),
        (bounds.martingale_bernstein, {"lam": 0.7, "increment": 2.0}),
        (bounds.martingale_hoeffding, {"anytime": True, "width": 0.3, "side": "lower"}),
        (bounds.martingale_hoeffding, {"lam": 0.2, "width": 3.0}),
        (bounds.martingale_kl, {"drift": True, "two_sided": True}),
        (bounds.martingale_kl, {"drift": True, "side": "lower"}),
        (bounds.martingale_kl, {"anytime": True, "side": "lower"}),
    ],
)
def test_the_second_route_agrees(bound, options):
    rng = np.random.default_rng(0)
    cases = [(0, 0, 1, 0.5), (1, 0, 10, 0.05), (0.1, np.inf, 10, 0.05), (0, 0, 10**12, 0.05)]
    cases += [
        (rng.uniform() ** 3, rng.exponential(9), int(10 ** rng.uniform(1, 9)), rng.uniform() ** 9)
        for _ in range(12)
    ]
    for case in cases:
        spread = {"variance": rng.uniform() ** 5} if bound is bounds.martingale_bernstein else {}
        certificate = certify(*case, bound=partial(bound, **options), statistics=spread)
        assert Certificate.from_json(certificate.to_json()).verify(), case


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"form": "closed", "anytime": True}, "at a fixed n"),
        ({"form": "closed", "max_variance": 0.1}, "variance/max_variance must be"),
        ({"side": "both"}, "side must be"),
        ({"increment": 0}, "increment must be"),
    ],
)
def test_bad_options_are_named(options, cause):
    with pytest.raises(ValueError, match=cause):
        bounds.martingale_bernstein(0.1, 0.2, 5.0, 1000, 0.05, **options)
