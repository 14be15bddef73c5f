"""An axis of posteriors is free only if it changes nothing else."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy.special import ndtr

import pbjax as pb
from pbjax.posteriors import FullGaussian, Gaussian, Mixture

ROWS = np.random.default_rng(0).normal(size=(50, 2))
OPTIONS = {"delta": 0.05, "key": jax.random.key(0)}
KINDS = pytest.mark.parametrize("kind", [list, pb.static], ids=["traced", "static"])


def errors(q, rows):
    return ndtr(rows @ q.mean)


@pytest.fixture(params=[False, True], ids=["", "remat3"])
def remat3(request):
    before = jax.config.jax_remat3
    jax.config.update("jax_remat3", request.param)
    yield
    jax.config.update("jax_remat3", before)


@KINDS
@pytest.mark.parametrize("moved", ["loss", "drawn loss", "rows", "prior", "c", "key"])
def test_a_free_axis_may_change_only_the_posterior(moved, kind):
    def fn(x, key, delta):
        def own(name):
            return jnp.exp(jnp.log(x)) if name == moved else 0.5

        centre = jax.random.normal(key) if moved == "key" else own("prior")
        prior = Mixture([Gaussian(centre), Gaussian(1.0)])
        given = own("rows") * ROWS, prior
        options = {"bound": functools.partial(pb.bounds.catoni, c=own("c")), "delta": delta}
        if moved == "drawn loss":
            problem = pb.Problem(lambda h, row: row @ h > x, *given, **options)
        else:
            scale = own("loss")
            problem = pb.Problem.exact(lambda q, rows: scale * errors(q, rows), *given, **options)
        return problem.measure(Gaussian(x * jnp.ones(2)), key=key, draws=50)

    with pytest.raises(ValueError, match=r"not free.*choices, or to priors"):
        pb.sweep(fn, posteriors={"x": kind([0.25, 0.75])}, **OPTIONS)


@KINDS
@pytest.mark.parametrize("name", ["n", "c"])
def test_nor_may_it_change_what_a_plain_cell_gives_its_bound(name, kind):
    def fn(x, delta):
        return {"risk": 0.1, "kl": 1.0, "n": 100, "c": 1.0, name: jnp.sqrt(x)}

    axis = {"x": kind([100.0, 400.0])}
    with pytest.raises(ValueError, match="not free"):
        pb.sweep(fn, posteriors=axis, bound="catoni", delta=0.05)
    found = pb.sweep(fn, choices=axis, bound="catoni", delta=0.05).best().certificate
    assert found.ledger.choices == {"x": 2}


@KINDS
@pytest.mark.parametrize("bound", ["disintegrated", "weighted_draws"])
def test_the_best_of_several_draws_is_charged(bound, kind):
    def fn(x, delta):
        return {"risk": 0.1, "kl": 0.0, "n": 1000, "log_ratio": x}

    axis = {"x": kind([5.0, 9.0, 11.0])}
    with pytest.raises(ValueError, match=r"one draw.*not free"):
        pb.sweep(fn, posteriors=axis, bound=bound, delta=0.05)
    found = pb.sweep(fn, choices=axis, bound=bound, delta=0.05).best().certificate
    expected = float(pb.bounds.seeger(0.1, 5.0, 1000, 0.05 / 3))
    assert found.bound == pytest.approx(expected, rel=1e-4)


def test_a_width_changes_a_prior_that_is_broadcast():
    problem = pb.Problem(lambda h, row: h.sum() > row[0], ROWS, Gaussian(0.0))

    def fn(width, key, delta):
        return problem.measure(Gaussian(np.zeros(width)), key=key, draws=50)

    with pytest.raises(ValueError, match="width = 1 and with width = 2 differ"):
        pb.sweep(fn, posteriors={"width": pb.static([1, 2])}, **OPTIONS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("is_exact", "remat3"), [(True, True), (False, False)], indirect=["remat3"]
)
def test_families_rates_steps_starts_and_surrogates_are_free(is_exact, remat3):
    rows = np.random.default_rng(0).normal(size=(5000, 2))  # more than one batch

    def fn(scale, is_full, rate, key, delta):
        def loss(h, row, slope=1.0):
            return errors(h, slope * row) if is_exact else jax.nn.sigmoid(slope * row @ h)

        problem = (pb.Problem.exact if is_exact else pb.Problem)(
            loss,
            scale * rows,
            Gaussian.isotropic(np.zeros(2), scale=scale),
            surrogate=functools.partial(loss, slope=rate),
            delta=delta,
        )
        start = Gaussian(jax.random.normal(key, (2,)))
        start = FullGaussian.from_gaussian(start) if is_full else start
        fit = problem.train(start, optax.sgd(rate), key=key, steps=1 + is_full)
        return problem.measure(fit.params, key=key, draws=5000 * (1 + is_full))

    free = {"is_full": pb.static([False, True]), "rate": [0.1, 0.2]}
    best = pb.sweep(fn, priors={"scale": [1.0, 2.0]}, posteriors=free, **OPTIONS).best()
    assert best.certificate.ledger.choices == {"scale": 2} and best.status == "step limit"
    np.testing.assert_array_equal(best.params.mean, best.output["params"].mean)


@pytest.mark.usefixtures("remat3")
def test_a_jitted_cell_is_checked_like_any_other():
    @jax.jit
    def fn(mu, eta, delta):
        problem = pb.Problem.exact(errors, ROWS, Gaussian(eta), delta=delta)
        return problem.measure(Gaussian(mu * jnp.ones(2)))

    mu, eta = {"mu": [1.0, 2.0]}, {"eta": [0.0, 2.0]}
    assert pb.sweep(fn, posteriors=mu, priors=eta, delta=0.05).choices == {"eta": 2}
    with pytest.raises(ValueError, match="depend on 'eta'"):
        pb.sweep(fn, posteriors=mu | eta, delta=0.05)


def test_a_problem_from_statistics_is_checked_like_any_other():
    def fn(mu, eta, delta):
        problem = pb.Problem.from_statistics(
            lambda q: pb.Evidence(ndtr(-q.mean)), Gaussian(eta), n=500, delta=delta
        )
        return problem.measure(Gaussian(mu))

    mu, eta = {"mu": [1.0, 2.0]}, {"eta": [0.0, 2.0]}
    found = pb.sweep(fn, posteriors=mu, priors=eta, delta=0.05).best().certificate
    expected = pb.certify(0.022750131948179, 0.0, 500, 0.025).bound  # Φ(−2), at μ = η = 2
    assert found.bound == pytest.approx(expected, rel=1e-6)
    with pytest.raises(ValueError, match="depend on 'eta'"):
        pb.sweep(fn, posteriors=mu | eta, delta=0.05)


def test_copies_among_the_rows_that_a_cell_computes_refuse_a_certificate_from_statistics():
    copied = np.tile(np.random.default_rng(0).normal(size=(100, 3)), (10, 1))

    def fn(scale, delta):
        def measure(q, rows):
            return pb.Evidence(ndtr(rows.data.sum(axis=1) - 3 + q.mean).mean())

        problem = pb.Problem.from_statistics(measure, Gaussian(0.0), n=pb.Rows(scale * copied))
        return problem.measure(Gaussian(0.0))

    with pytest.raises(ValueError, match="copies"):
        print(pb.sweep(fn, choices={"scale": [1.0, 2.0]}, delta=0.05).best().certificate)


def test_statistics_that_leave_their_range_in_one_cell_stop_the_sweep():
    def fn(mu, delta):
        problem = pb.Problem.from_statistics(lambda q: pb.Evidence(q.mean), Gaussian(0.0), n=500)
        return problem.measure(Gaussian(mu))

    with pytest.raises(ValueError, match="range"):
        pb.sweep(fn, posteriors={"mu": [0.1, 1.6]}, delta=0.05)


def test_the_check_of_a_free_axis_leaks_no_tracer():
    points = pb.Rows(np.random.default_rng(0).normal(size=300))

    def losses(posterior, x):
        return jax.nn.sigmoid(-posterior.mean * x)

    def cell(mu, delta):
        problem = pb.Problem.exact(losses, points, pb.posteriors.Gaussian(0.0), delta=delta)
        return problem.measure(pb.posteriors.Gaussian(mu))

    with jax.checking_leaks():
        grid = pb.sweep(cell, posteriors={"mu": [0.0, 1.0]}, delta=0.05)
    assert grid.values[0] == pytest.approx(float(pb.bounds.seeger(0.5, 0, 300, 0.05)), rel=1e-5)
