"""Cells that return a `Measurement`, alone or from a `Problem`."""

import dataclasses
import functools
import math

import exact
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import special

import pbjax as pb
from pbjax.certificates import Claim, Evidence, Ledger, Measurement, Quantity
from pbjax.posteriors import Adapter, Dirichlet, FullGaussian, Gaussian, Mixture
from pbjax.sweeps import Sweep

LOOSE = functools.partial(pb.bounds.seeger, moment="n+1")
COST = Quantity("cost", "euros", (-1.0, 3.0))


def measured(risk, kl=2.0, *, draws=None, choices=(), mc_fraction=0.25, **claim):
    claim = Claim(**{"n": 400, "bound": LOOSE, "quantity": COST, "assumptions": ["Mine."]} | claim)
    ledger = Ledger.of(0.5, choices=dict(choices))
    return Measurement(Evidence(risk, kl, draws=draws), {"w": risk}, claim, ledger, mc_fraction)


def cost(risk, kl, delta, n=400):
    return float(-1 + 4 * exact.kl_inverse(risk, (kl + math.log((n + 1) / delta)) / n))


@pytest.mark.parametrize("delta_mc", [None, 0.01])
def test_every_cell_spends_its_exact_shares_and_the_total_is_the_sweeps(x64, delta_mc):
    def fn(risk, eta, n, delta):
        # The cell's own list has the name of an axis with weights, and is charged all the same.
        return measured(risk, eta, draws=900, choices=(("eta", 5),), n=n)

    risks, etas, weights, deltas = [0.4, 0.2, 0.6], [9.0, 1.0], [0.75, 0.25], [0.1, 0.02]
    axes = {
        "posteriors": {"risk": risks},
        "priors": {"eta": etas},
        "over": {"n": pb.static([400, 90])},
    }
    grid = pb.sweep(fn, **axes, weights={"eta": weights}, delta=deltas, delta_mc=delta_mc)
    expected = np.empty((3, 2, 2, 2))
    for i, j, k, d in np.ndindex(expected.shape):
        own, sampling = (deltas[d], delta_mc) if delta_mc else (0.75 * deltas[d], deltas[d] / 4)
        risk = exact.kl_inverse(risks[i], math.log(3 * 2 * 5 / sampling) / 900)
        expected[i, j, k, d] = cost(risk, etas[j], own * weights[j] / 5, [400, 90][k])
    np.testing.assert_allclose(grid.values, expected, rtol=1e-9)
    for place, c in np.ndenumerate(grid.best().certificate):
        assert c.bound == pytest.approx(expected.min(axis=(0, 1))[place], rel=1e-9) and c.verify()
        assert c.delta == pytest.approx(deltas[place[1]] + (delta_mc or 0), rel=1e-11)
        assert (c.quantity, c.units, c.loss_range, c.draws) == ("cost", "euros", (-1, 3), 900)
        assert c.assumptions[0] == "Mine." and "weights" in c.assumptions[1]


def test_a_problems_weights_and_its_predictors_factor_rank_and_certify():
    """The first cell would win without the factors, and the last without the weights."""
    kinds = [(0.10, 3.0, 0.5), (0.11, 2.0, 0.25), (0.10, 2.0, 1e-9)]

    def problem(risk, factor, weight):
        return pb.Problem.exact(
            lambda q, x: risk * x,
            np.ones(400),
            Gaussian(0.0),
            delta=Ledger.of(0.3).weighted("kind", weight),
            bound=LOOSE,
            predictor=pb.predictors.scaled(factor),
        )

    def fn(kind, delta):
        return problem(*kind).measure(Gaussian(2.0))

    grid = pb.sweep(fn, choices={"kind": pb.static(kinds)}, delta=0.05)
    expected = [f * (1 + cost(risk, 2, 0.05 * w / 3)) / 4 for risk, f, w in kinds]
    np.testing.assert_allclose(grid.values, expected, rtol=1e-5)
    c = grid.best().certificate
    assert c.bound == pytest.approx(expected[1], rel=1e-6) and c.verify()
    assert (c.factor, c.delta, c.ledger.weights) == (2, 0.05, {"kind (within a cell)": 0.25})
    with pytest.raises(ValueError, match="not free"):
        kinds = pb.static([(0.1, 2.0, 0.5), (0.1, 2.0, 0.25)])
        pb.sweep(fn, posteriors={"kind": kinds}, delta=0.05)


def test_a_predictors_margin_may_lie_on_a_traced_axis():
    def fn(theta, delta):
        predictor = pb.predictors.at_margin(theta)
        return measured(0.1 + theta / 100, predictor=predictor, quantity=Quantity())

    grid = pb.sweep(fn, choices={"theta": [0.0, 2.0]}, delta=0.05)
    gibbs = [(1 + cost(risk, 2, 0.025)) / 4 for risk in (0.1, 0.12)]
    expected = gibbs / special.ndtr([0, 2])
    np.testing.assert_allclose(grid.values, expected, rtol=1e-5)
    c = grid.best().certificate
    assert c.bound == pytest.approx(expected[1], rel=1e-9) and c.margin == 2 and c.verify()


def test_a_share_of_delta_that_a_sweep_cannot_divide_is_refused():
    found = dataclasses.replace(measured(0.1), _ledger=Ledger({"bound": 0.04, "prior": 0.01}))
    with pytest.raises(ValueError, match="the share 'prior'"):
        pb.sweep(lambda delta: found, delta=0.05)


def test_an_exact_reward_keeps_all_of_delta_and_is_shown_in_its_units(tmp_path):
    def fn(risk, delta):
        return {"found": measured(risk, side="lower"), "twice": 2 * risk}

    with pytest.warns(RuntimeWarning, match="1 of 3 cells met NaN"):
        pb.sweep(fn, priors={"risk": [0.7, np.nan, 0.9]}, delta=0.06).save(tmp_path / "file")
    best = Sweep.load(tmp_path / "file").best()
    assert best.certificate.bound == pytest.approx(2 - cost(0.1, 2, 0.02), rel=1e-9)
    assert best.certificate.ledger.shares == {"bound": 0.06} and best.params == {"w": 0.9}
    row = best.to_pandas().iloc[0]
    assert [row["value"], row["found.risk"], row["twice"]] == pytest.approx(
        [best.certificate.bound, 2.6, 1.8], rel=1e-5
    )


def test_an_option_of_the_bound_may_lie_on_a_traced_axis():
    def fn(c, delta):
        return measured(0.1, bound=functools.partial(pb.bounds.catoni, c=c))

    found = pb.sweep(fn, choices={"c": [0.01, 0.7]}, delta=0.05).best().certificate
    expected = np.expm1(-0.07 - (2 + math.log(2 / 0.05)) / 400) / np.expm1(-0.7)
    assert found.bound == pytest.approx(-1 + 4 * expected, rel=1e-9)
    assert found.parameters == {"c": 0.7} and found.verify()


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (lambda x: [measured(0.1), measured(0.2)], {}, "2 measurements"),
        (lambda x: measured(0.1), {"bound": "catoni"}, "has its own bound"),
        (lambda x: measured(0.1), {"side": "lower"}, "measures for the upper side"),
        (lambda x: measured(0.1), {"delta_mc": 0.01}, "measurement is exact"),
        (lambda x: measured(jnp.zeros(2)), {}, "risk must be one number"),
        (lambda x: measured(0.1, n=100 * x), {}, "from posteriors to choices"),
        (lambda x: measured(0.1, draws=[None, 9][x - 1]), {}, "same part of δ"),
        (lambda x: measured(0.1, draws=9, mc_fraction=x / 4), {}, "same part of δ"),
    ],
)
def test_what_does_not_fit_one_account_is_refused(fn, options, message):
    with pytest.raises(ValueError, match=message):
        pb.sweep(lambda x, delta: fn(x), posteriors={"x": pb.static([1, 2])}, delta=0.05, **options)


@pytest.mark.slow
def test_problems_are_trained_once_and_one_that_met_nan_cannot_win(tmp_path):
    """The manual's sweep of 64 networks is run by `test_docs.py`."""
    rows, prior = np.linspace(0.2, 0.4, 50), Mixture([Gaussian(0.0), Gaussian(3.0)])

    def fn(shift, rate, key, delta):
        problem = pb.Problem(lambda h, x: x + shift + 1e-3 * jnp.sin(h), rows, prior, delta=delta)
        fit = problem.train(Gaussian(1.0), optax.sgd(rate), key=key, steps=2, batch_size=10)
        return problem.measure(fit.params, key=key, draws=100)

    axes = {"choices": {"shift": [0.1, np.nan, 0.0]}, "posteriors": {"rate": [5.0, 10.0]}}
    with pytest.warns(RuntimeWarning, match="2 of 6 cells met NaN"):
        grid = pb.sweep(fn, **axes, delta=0.05, key=jax.random.key(0))
    grid.save(tmp_path / "file")
    best = Sweep.load(tmp_path / "file").best()
    assert np.isnan(grid.values[1]).all() and best.at["shift"] == 0
    c, mean, scale = best.certificate, best.params.mean, np.exp(best.params.log_scale)
    assert c.verify() and c.delta == 0.05 and c.empirical_risk == pytest.approx(0.3, abs=1e-3)
    assert (c.ledger.choices, c.ledger.compared) == ({"shift": 3}, {"rate": 2})
    assert mean == best.output["params"].mean != 1 and mean.dtype == np.float64
    nearest = (mean**2 + scale**2 - 1) / 2 - np.log(scale)
    assert nearest < c.kl <= nearest + np.log(2) + 1e-9


def test_a_file_gives_back_each_family(tmp_path):
    start = Gaussian({"w": np.ones(3)})
    families = {
        "full": FullGaussian.from_gaussian(start),
        "mixture": Mixture([start, start], [0.25, 0.75]),
        "simplex": Dirichlet.uniform(3),
    }
    grid = pb.sweep(lambda q, delta: (delta, q), over={"q": pb.static(families)}, delta=0.05)
    grid.save(tmp_path / "file")
    for loaded, given in zip(
        Sweep.load(tmp_path / "file").outputs[1], families.values(), strict=True
    ):
        assert jax.tree.structure(loaded) == jax.tree.structure(given)
        jax.tree.map(np.testing.assert_allclose, loaded, given)


def test_copied_rows_count_once_also_where_the_cell_computes_them():
    originals = np.random.default_rng(0).random((60, 3))
    data = np.tile(originals, (5, 1))

    def best(features):
        def fn(scale, delta):
            errors = lambda q, x: x[:, 0].clip(0, 1)  # noqa: E731
            problem = pb.Problem.exact(errors, features(scale), Gaussian(0.0), bound=LOOSE)
            return problem.measure(Gaussian(0.0))

        return pb.sweep(fn, choices={"scale": [0.5]}, delta=0.05).best()

    found = best(lambda scale: pb.Rows(data).with_data(scale * data))
    expected = float(exact.kl_inverse(originals[:, 0].mean() / 2, math.log(61 / 0.05) / 60))
    assert (found.certificate.bound, found.value) == pytest.approx((expected, expected), rel=1e-5)
    with pytest.raises(ValueError, match=r"may be copies.*with_data"):
        _ = best(lambda scale: scale * data).certificate
    with pytest.raises(ValueError, match="inf"):
        _ = best(lambda scale: originals / (scale - 0.5)).certificate


def test_a_winner_is_rebuilt_from_concrete_values():
    numpyro = pytest.importorskip("numpyro.distributions", exc_type=ImportError)

    def fn(mu, delta):
        prior = numpyro.Normal(0.0, 1.0)
        errors = lambda q, x: x / (1 + q.distribution.loc)  # noqa: E731
        problem = pb.Problem.exact(errors, np.linspace(0, 1, 900), prior, delta=delta)
        return problem.measure(Adapter(numpyro.Normal(mu, 1.0)))

    best = pb.sweep(fn, posteriors={"mu": [0.0, 3.0]}, delta=0.05).best()
    assert best.params.distribution.loc == 3 and best.certificate.kl == pytest.approx(4.5)


@pytest.mark.parametrize("options", [{}, {"keep": 1}, {"side": "lower"}])
@pytest.mark.parametrize("kind", ["exact", "drawn", "plain"])
def test_one_cell_that_leaves_the_range_voids_all(kind, options):
    rows, side = np.linspace(0, 0.5, 50), options.get("side")

    def fn(mu, delta):
        if kind == "plain":
            return {"risk": mu / 2, "kl": 0.0, "n": 50}
        if kind == "exact":
            problem = pb.Problem.exact(lambda q, x: q.mean * x, rows, Gaussian(0.0), side=side)
        else:
            problem = pb.Problem(lambda h, x: h * x, rows, Gaussian(0.0), side=side)
        return problem.measure(Gaussian(mu, -9.0), key=jax.random.key(0), draws=50)

    with pytest.raises(ValueError, match=r"leaves its range in the cell with mu = 2\.1"):
        pb.sweep(fn, posteriors={"mu": [0.5, np.nan, 2.1]}, delta=0.05, **options)
