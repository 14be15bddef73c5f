"""`kl_variance` and `bet` in a problem: losses with one limit, subsamples and tolerances."""

import dataclasses
import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import pbjax as pb
from pbjax.posteriors import Categorical, Gaussian

KEY, INF = jax.random.key(0), math.inf
PRIOR, SURE = Categorical(np.zeros(2)), Categorical(np.array([40.0, 0]))
GAINS = np.random.default_rng(0).gamma(4, 0.25, 10**6) - 0.5  # the mean is ½, and so is the spread
BOTH = pytest.mark.parametrize("bound", ["bet", "kl_variance"])


def problem(bound, rows=GAINS, side="lower", **options):
    sign, limits = (1, (-0.5, INF)) if side == "lower" else (-1, (-INF, 0.5))
    given = {"bound": bound, "side": side, "loss_range": limits, "groups": "independent"}
    return pb.Problem(lambda h, gain: sign * gain, rows, PRIOR, **given | options)


@BOTH
@pytest.mark.parametrize("side", ["upper", "lower"])
def test_a_thousand_draws_certify_a_million_rows(bound, side):
    found = problem(bound, np.sort(GAINS), side).certify(SURE, key=KEY, draws=pb.Subsample(1000))
    assert (found.n, found.draws, found.kl) == (10**6, 1000, pytest.approx(math.log(2)))
    gap = (found.bound - found.empirical_risk) * (1 if side == "upper" else -1)
    normal = 0.5 * math.sqrt(2 * math.log(100) / 1000)
    assert 0.9 * normal < gap < (1.15 if bound == "bet" else 2) * normal
    assert abs(found.empirical_risk) == pytest.approx(0.5, abs=0.06)
    assert pb.Certificate.from_json(found.to_json()).verify()
    assert not dataclasses.replace(found, draws=2000).verify()
    assert not dataclasses.replace(found, loss_range=(-INF, INF)).verify()
    assert ("at most 0.5" if side == "upper" else "-0.5 or more") in repr(found)
    assert any("inf" in words for words in found.assumptions)


def test_only_the_subsample_and_its_pilot_are_scored():
    scored = []

    def counted(scored, rows):
        scored.append(np.size(rows))
        return np.asarray(rows)

    loss = pb.problems.DrawnLoss(
        lambda h, row: jax.pure_callback(
            partial(counted, scored), jax.typeof(row), row, vmap_method="expand_dims"
        ),
        dtype="float32",
    )
    given = {"bound": "bet", "loss_range": (-INF, 0.5), "groups": "independent"}
    pb.Problem(loss, -GAINS, PRIOR, **given).certify(SURE, key=KEY, draws=pb.Subsample(1000))
    assert sum(scored) == 1125


def test_the_bet_on_whole_passes_is_near_its_best_stakes():
    gains, n, draws = GAINS[:500], 500, 5000
    found = problem("bet", gains).certify(SURE, key=KEY, draws=draws)
    c = (math.log(2 / 0.04) + math.log(math.pi * (n + 0.25)) / 2) / n

    def bet(losses, limit, c):
        def at(log_gap):
            nu = limit + math.exp(log_gap)
            return nu - math.exp(np.log(nu - losses).mean() - c)

        return optimize.minimize_scalar(at, bounds=(-12, 8)).fun

    def nested(log_gap):
        nu = 0.5 + math.exp(log_gap)
        return nu - math.exp(-bet(-np.log(nu + gains), -log_gap, math.log(100) / draws) - c)

    best = -optimize.minimize_scalar(nested, bounds=(-8, 6)).fun
    assert best - 0.003 < found.bound < best + 1e-9


@BOTH
def test_a_finite_range_and_groups(bound):
    rows = 2 + np.random.default_rng(1).beta(20, 20, 3000)
    given = {"loss_range": (2, 5), "groups": np.arange(3000) // 3}
    found, plain = (
        pb.Problem(lambda h, x: x, rows, PRIOR, bound=each, **given).certify(
            SURE, key=KEY, draws=pb.Subsample(800)
        )
        for each in (bound, "seeger")
    )
    assert found.n == 1000 and found.verify() and plain.verify()
    assert 0 < found.bound - 2.5 < (plain.bound - 2.5) / 2


def test_exact_moments_with_one_limit():
    gains = GAINS[:2000]
    given = {"side": "lower", "loss_range": (-0.5, INF), "squares": lambda q, x: x**2}
    found = pb.Problem.exact(lambda q, x: x, gains, PRIOR, bound="kl_variance", **given)
    found = found.certify(SURE)
    given = {"side": "lower", "loss_range": (-0.5, INF), "statistics": {"variance": gains.var()}}
    by_hand = pb.certify(gains.mean(), math.log(2), 2000, 0.05, bound="kl_variance", **given)
    assert found.bound == pytest.approx(by_hand.bound, abs=1e-6) and found.bound < by_hand.bound
    assert 0.4 < found.bound < gains.mean() and found.verify() and by_hand.verify()


@pytest.mark.slow
@BOTH
def test_training_a_loss_with_no_lower_limit(bound):
    points = np.random.default_rng(0).normal(3, 0.5, 2000)

    def excess(h, x):  # the log-loss of N(h, 1), smoothed towards N(0, 1), less that of N(0, 1)
        return -jnp.logaddexp(h * x - h**2 / 2, 0) + math.log(2)

    given = {"bound": bound, "loss_range": (-INF, math.log(2))}
    task = pb.Problem(excess, points, Gaussian(0.0, 1.0), **given)
    found = task.fit(Gaussian(1.0, -2.0), key=KEY, steps=300, draws=pb.Tolerance(0.05))
    assert found.posterior.mean == pytest.approx(3, abs=0.3)
    assert -3.85 < found.certificate.bound < -3.4 and found.certificate.verify()


@pytest.mark.slow
@pytest.mark.parametrize("bound", ["bet", "kl_variance", "seeger", "empirical_bernstein"])
def test_a_tolerance_sets_the_draws(bound):
    task = problem(bound, GAINS[:20_000].clip(max=3), loss_range=(-0.5, 3))
    many = task.certify(SURE, key=KEY, draws=400_000)
    least = many.empirical_risk - dataclasses.replace(many, draws=10**15).verify().recomputed
    loose, tight = (task.certify(SURE, key=KEY, draws=pb.Tolerance(x)) for x in (0.1, 0.015))
    assert loose.draws < 5000 and 20 * loose.draws < tight.draws and tight.verify()
    for found, gap in [(loose, 0.1), (tight, 0.015)]:
        paid = found.empirical_risk - found.bound - least
        assert gap / 2 < paid < 1.25 * gap
    assert tight.bound == pytest.approx(many.bound, abs=0.04)


@pytest.mark.slow
def test_a_sweep_of_subsamples():
    task = problem("kl_variance", np.sort(GAINS[:5000]))

    def cell(tilt, key, delta):
        return task.measure(Categorical(tilt * jnp.arange(2)), key=key, draws=pb.Subsample(500))

    found = pb.sweep(cell, posteriors={"tilt": [0.0, 9.0]}, delta=0.05, key=KEY).best().certificate
    assert found.draws == 500 and found.verify() and 0.2 < found.bound < 0.5
    assert found.statistics["variance"] == pytest.approx(0.25, abs=0.08)


def test_a_subsample_of_a_tail():
    task = pb.Problem(lambda h, x: x, np.linspace(0, 1, 10**4), PRIOR)
    found = task.certify_quantile(SURE, [0.5, 0.9], tail=0.3, key=KEY, draws=pb.Subsample(500))
    assert (found.bound, found.draws) == (0.9, 500)


def test_refusals():
    few, some = GAINS[:100], {"key": KEY, "draws": pb.Subsample(10)}
    exact = partial(pb.Problem.exact, lambda q, x: x, few.clip(0, 1), PRIOR)
    one = pb.Problem(lambda h, x: x, few.clip(0, 1), PRIOR, predictor=pb.predictors.one_draw())
    narrow = problem("bet", few, loss_range=(0, INF))
    given = {"draws": 9, "delta_mc": 0.01, "statistics": {"curvature": 0.1}}
    for words, call in [
        ("Only bet and kl_variance", lambda: problem("seeger", few)),
        ("gives no upper bound", lambda: problem("bet", few, "upper", loss_range=(0, INF))),
        ("must be finite", lambda: problem("bet", few, loss_range=(-INF, INF))),
        ("must be finite", lambda: problem("bet", few, loss_range=(INF, 0))),
        (r"outside loss_range, \[0.0, inf\]", lambda: narrow.certify(SURE, **some)),
        ("Only bet and", lambda: problem("bet", few).certified(SURE, key=KEY, keep_prior=True)),
        ("no expected loss gives", lambda: exact(bound="bet", squares=lambda q, x: x**2)),
        ("leave out draws", lambda: exact().certify(SURE, **some)),
        ("leave out draws", lambda: one.certify(SURE, **some)),
        ("10⁹ draws", lambda: problem("bet", few).certify(SURE, key=KEY, draws=pb.Tolerance(1e-9))),
        ("pilot", lambda: pb.certify(0.1, 1, 100, 0.04, bound="bet", **given)),
        ("size must be", lambda: pb.Subsample(0)),
        ("gap must be", lambda: pb.Tolerance(0)),
    ]:
        with pytest.raises(ValueError, match=words):
            call()
    with pytest.raises(TypeError, match="a Tolerance is for certify"):
        problem("bet", few).measure(SURE, key=KEY, draws=pb.Tolerance(0.1))
