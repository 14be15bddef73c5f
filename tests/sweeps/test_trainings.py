"""Cells that train, and the certificates of the winners."""

import functools
from fractions import Fraction

import exact
import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import optax
import pytest
from scipy import optimize, special, stats

from pbjax import Certificate, bounds, minimize, sweep
from pbjax.models.linear import gibbs_risk

rng = np.random.default_rng(0)
X = rng.normal(size=(400, 3))
Y = np.sign(X[:, 0] + 0.4 * rng.normal(size=400))
SIGNED = Y[:, None] * X / np.linalg.norm(X, axis=1, keepdims=True)
ETAS, DELTAS = np.append(np.linspace(0, 20, 29), np.nan), [0.01, 0.2]
START = jnp.zeros(3, jnp.float32)


def train(eta, delta):
    def statistics(w):
        return {
            "risk": gibbs_risk(w, X, Y),
            "kl": ((w - eta * np.eye(3)[0]) ** 2).sum() / 2,
            "n": 400,
        }

    fit = minimize(lambda w: bounds.mcallester(**statistics(w), delta=delta), START)
    return {"fit": fit, **statistics(fit.params)}


def statistics_in_scipy(w, eta):
    return special.ndtr(-SIGNED @ w).mean(), np.sum((w - [eta, 0, 0]) ** 2) / 2


def seeger(risk, kl, n, delta):
    xi = mpmath.sqrt(mpmath.pi * n / 2) * mpmath.exp(1 / (12 * n)) + mpmath.mpf(2) / 3
    return float(exact.kl_inverse(risk, (kl + mpmath.log(xi / delta)) / n))


@pytest.fixture(scope="module")
def trained():
    """More cells than the optimiser has lanes, in float32."""
    with pytest.warns(RuntimeWarning, match="2 of 60 cells met NaN"):
        return sweep(train, priors={"eta": ETAS}, delta=DELTAS)


def test_each_cell_reaches_its_own_minimum(trained):
    for i, j in [(0, 0), (9, 1), (28, 1)]:

        def objective(w, eta=ETAS[i], delta=DELTAS[j]):
            risk, kl = statistics_in_scipy(w, eta)
            return risk + np.sqrt((kl + np.log(25.738 * 30 / delta)) / 800)

        reference = optimize.minimize(objective, np.zeros(3)).fun
        assert trained.outputs["fit"].value[i, j] == pytest.approx(reference, rel=1e-4)


def test_a_failed_cell_is_reported_and_never_wins(trained):
    assert trained.counts == {"converged": 58, "nan": 2} and "2 NaN" in repr(trained)
    assert trained.status[-2:, 0].tolist() == ["converged", "nan"]
    assert trained.best().status.tolist() == ["converged"] * 2
    assert trained.to_pandas().status.tolist()[-3:] == ["converged", "nan", "nan"]


def test_the_winner_is_certified_in_float64_without_training_again(trained):
    best = trained.best()
    assert best.params.dtype == np.float64
    np.testing.assert_array_equal(best.params, best.output["fit"].params)
    for c, w, eta, delta in zip(best.certificate, best.params, best.at["eta"], DELTAS, strict=True):
        risk, kl = statistics_in_scipy(w, eta)
        assert (c.empirical_risk, c.kl) == pytest.approx((risk, kl), rel=1e-13)
        assert c.bound == pytest.approx(seeger(risk, kl, 400, delta / 30), rel=1e-11)
        assert c.verify() and c.delta == delta and c.ledger.choices == {"eta": 30}
    np.testing.assert_allclose([c.bound for c in best.certificate], best.value, rtol=1e-4)


def test_a_training_that_met_nan_loses_although_its_value_is_the_lowest():
    def fn(edge, delta):
        fit = minimize(lambda x: jnp.where(x > edge, jnp.nan, 1 + (x - 2) ** 2), 0.0, steps=50)
        return edge, fit.params

    with pytest.warns(RuntimeWarning, match="1 of 2 cells"):
        grid = sweep(fn, choices={"edge": [1.0, 5.0]}, delta=0.05, keep=2)
    np.testing.assert_array_equal(grid.values, [5, np.nan])
    assert grid.best().output[1] == pytest.approx(2, abs=1e-3)


@pytest.mark.parametrize("wide", [False, True])
def test_weights_replace_equal_shares(wide):
    weights = np.array([0.7, 0.1, 0.1, 0.1])

    def fn(mu, eta, c, delta):
        return {"risk": 0.4 / mu, "kl": (mu - eta) ** 2, "n": 200, "c": c, "received": delta}

    with jax.enable_x64(wide):
        grid = sweep(
            fn,
            posteriors={"mu": [1.0, 3.0]},
            priors={"eta": [2.5, 3.0, 0.0, 9.0]},
            choices={"c": [0.1, 1.0, 9.0]},
            weights={"eta": weights},
            delta=0.05,
            bound=bounds.catoni,
        )
    received = grid.outputs["received"][0]
    assert 1 - 2e-6 < sum(map(Fraction, received.ravel().tolist())) / Fraction(0.05) <= 1
    c = grid.best().certificate
    assert grid.best().at == {"mu": 3, "eta": 2.5, "c": 1}  # equal weights would pick eta = 3
    expected = np.expm1(-0.4 / 3 - (0.25 + np.log(3 / 0.7 / 0.05)) / 200) / np.expm1(-1)
    assert c.bound == pytest.approx(expected, rel=1e-12) and c.parameters == {"c": 1}
    assert Certificate.from_json(c.to_json()).verify() and "weight 0.7" in repr(c).replace(
        "6999", "7"
    )


def test_sampled_risks_share_their_delta_among_all_cells_that_compete(x64):
    def fn(mu, eta, n, delta):
        return {"risk": 0.4 / mu, "kl": eta, "n": n, "draws": 5000}

    lists = {
        "posteriors": {"mu": [1.0, 2, 4]},
        "priors": {"eta": [1.0, 2]},
        "over": {"n": [9, 300]},
    }
    grid = sweep(fn, **lists, weights={"eta": [0.9, 0.1]}, delta=0.025, delta_mc=0.01)
    c = grid.best().certificate[1]
    expected = seeger(exact.kl_inverse(0.1, mpmath.log(6 / 0.01) / 5000), 1, 300, 0.025 * 0.9)
    assert (c.bound, grid.values[2, 0, 1]) == pytest.approx((expected, expected), rel=1e-11)
    assert c.verify() and c.delta == 0.035 and c.ledger.compared == {"mu": 3}
    with pytest.raises(ValueError, match="needs both delta_mc"):
        sweep(fn, **lists, delta=0.025)


def test_the_number_of_draws_may_lie_on_a_traced_axis(x64):
    def fn(draws, delta):
        return {"risk": 0.1, "kl": 1.0, "n": 300, "draws": draws}

    best = sweep(fn, posteriors={"draws": [50, 5000]}, delta=0.025, delta_mc=0.01).best()
    expected = seeger(exact.kl_inverse(0.1, mpmath.log(2 / 0.01) / 5000), 1, 300, 0.025)
    assert (best.value, best.certificate.bound) == pytest.approx((expected, expected), rel=1e-11)


def test_vacuous_cells_are_still_ranked():
    def fn(kl, delta):
        return {"risk": 0.9, "kl": kl, "n": 10}

    best = sweep(fn, posteriors={"kl": [99.0, 50.0]}, delta=0.05, bound="mcallester").best()
    assert best.at["kl"] == 50 and best.value > best.certificate.bound == 1


def test_the_luckiest_of_many_sampled_risks_is_still_covered(x64):
    """Every cell has true risk 0.3, and n is so large that only the sampling can fail."""

    def fn(mu, run, key, delta):
        risk = jax.random.bernoulli(key, 0.3, (100,)).mean(dtype=float)
        return {"risk": risk, "kl": 0.0, "n": 1e12, "draws": 100}

    axes = {"posteriors": {"mu": range(200)}, "over": {"run": range(200)}}
    grid = sweep(fn, **axes, delta=1e-6, delta_mc=0.2, key=jax.random.key(0), keep=1)
    assert np.sum(grid.values < 0.3) <= stats.binom.ppf(0.999, 200, 0.2)
    unshared = [float(exact.kl_inverse(q, np.log(5) / 100)) for q in grid.outputs["risk"][:20, 0]]
    assert np.mean(np.less(unshared, 0.3)) > 0.9


def test_a_global_that_changes_after_the_sweep_does_not_reach_the_certificate():
    held = {"n": 100}
    grid = sweep(
        lambda mu, delta: {"risk": mu, "kl": 1.0, **held}, posteriors={"mu": [0.1]}, delta=0.05
    )
    held["n"] = 10**6
    assert (grid.best().certificate.n, grid.best().certificate.empirical_risk) == (100, 0.1)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
@pytest.mark.parametrize("side", ["upper", "lower"])
def test_a_narrow_risk_is_rounded_outward(dtype, side):
    truths = np.array([0.3016, 0.3001, 0.3022, 0.7])  # each type rounds some up, and some down
    risks, sign = jnp.asarray(truths, dtype), 1 if side == "upper" else -1

    def fn(k, delta):
        return {"risk": risks[k], "kl": 0.0, "n": 1e18}

    best = sweep(fn, over={"k": range(4)}, delta=0.05, side=side).best()
    gaps = sign * ([c.empirical_risk for c in best.certificate] - truths)
    assert (gaps > 0).all() and (gaps < 2 * jnp.finfo(dtype).eps).all()
    assert (sign * (best.value - truths) > -1e-6).all()


def test_a_slice_with_no_winner_has_no_certificate():
    def fn(mu, n, delta):
        return {"risk": mu, "kl": 1.0, "n": n, "params": [mu]}

    grid = sweep(fn, posteriors={"mu": [0.2, 0.1]}, over={"n": [0, 50]}, delta=0.05)
    with pytest.warns(RuntimeWarning, match="1 of 2 slices"):
        best = grid.best()
    assert best.certificate[0] is None and best.certificate[1].n == 50
    np.testing.assert_array_equal(best.params, [[np.nan, 0.1]])


def test_options_of_the_bound_reach_values_and_certificate(x64):
    loose = functools.partial(bounds.seeger, moment="n+1")
    grid = sweep(lambda delta: {"risk": 0.1, "kl": 5.0, "n": 1000}, delta=0.05, bound=loose)
    assert (grid.best().value, grid.best().certificate.bound) == pytest.approx([0.15957619] * 2)


def test_a_plain_number_has_no_certificate():
    best = sweep(lambda delta: delta, delta=0.05).best()
    with pytest.raises(ValueError, match='"risk", "kl" and "n"'):
        _ = best.certificate


def plain(data):
    return lambda mu: (mu * data).mean()


def looped(data):
    return lambda mu: jax.lax.fori_loop(0, 1, lambda _, x: (x * data).mean(), mu)


def sampled(data):
    def risk(mu):
        fit = minimize(
            lambda x, key: ((x - mu * data) ** 2).sum(), mu, key=jax.random.key(0), steps=2
        )
        return (mu * data).mean() + 0 * fit.params

    return risk


@pytest.mark.parametrize("form", [plain, looped, sampled])
def test_one_array_serves_both_precisions_before_and_after(form):
    data = np.array([0.1, 0.7])
    risk = form(data)
    for _ in range(2):
        grid = sweep(
            lambda mu, delta: {"risk": risk(mu), "kl": 0.0, "n": 9}, over={"mu": [0.3]}, delta=0.05
        )
        assert (jnp.ones(2) * data).dtype == np.float32
        assert grid.best().certificate[0].empirical_risk == pytest.approx(0.12, rel=1e-14)


def test_a_jitted_helper_that_holds_its_data_in_float32_is_certified():
    risk = jax.jit(plain(np.array([0.1, 0.7])))
    grid = sweep(
        lambda mu, delta: {"risk": risk(mu), "kl": 0.0, "n": 9}, over={"mu": [0.3]}, delta=0.05
    )
    assert grid.best().certificate[0].empirical_risk == pytest.approx(0.12, rel=1e-6)


def test_a_split_that_changes_in_float64_does_not_leak_the_prior():
    """The labels are coins, and the prior learns those of its own rows by heart."""
    rng = np.random.default_rng(0)
    coins = rng.choice([-1.0, 1.0], 400)

    def fn(delta):
        seen, new = np.split(rng.permutation(400), 2)
        prior = minimize(
            lambda w: 1 + ((w - coins)[seen] ** 2).sum(), np.zeros(400), steps=9
        ).params
        return {"risk": jax.nn.sigmoid(-9 * (prior * coins)[new]).mean(), "kl": 0.0, "n": 200}

    with pytest.warns(RuntimeWarning, match="Draw splits"):
        certificate = sweep(fn, delta=0.05).best().certificate
    assert certificate.empirical_risk == pytest.approx(0.5)


def test_a_risk_read_from_the_fit_belongs_to_its_parameters():
    def risk(w):
        return (0.2 + jnp.sin(3 * w) ** 2 / 4 + w**2 / 90).mean()

    def fn(delta):
        fit = minimize(risk, np.linspace(0, 2, 5), optax.adam(0.05), steps=9)
        return {"fit": fit, "risk": fit.value, "kl": 1.0, "n": 500}

    best = sweep(fn, delta=0.05).best()
    with jax.enable_x64(True):
        assert best.certificate.empirical_risk == pytest.approx(float(risk(best.params)), 1e-14)


def test_restarts_inside_a_cell_count_for_its_status():
    def fn(edge, delta):
        def run(start):
            return minimize(lambda x: 1 + jnp.sqrt(edge - x), start, optax.sgd(0.1), steps=2)

        return edge, jax.vmap(run)(jnp.arange(2.0)).params

    with pytest.warns(RuntimeWarning, match="1 of 2 cells"):
        grid = sweep(fn, choices={"edge": [0.5, 9.0]}, delta=0.05)
    assert grid.status.tolist() == ["nan", "step limit"]


def test_a_forgotten_statistic_is_named():
    with pytest.raises(ValueError, match="lacks 'n'"):
        sweep(lambda delta: {"risk": 0.1, "kl": 1.0}, delta=0.05)
