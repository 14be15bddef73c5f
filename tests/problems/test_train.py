"""A problem's objective and training, against SciPy's minimum of the same bound."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import ndtr
from scipy import optimize, special

import pbjax as pb
from pbjax.posteriors import Adapter, Categorical, Gaussian, Product

KEY, N = jax.random.key(0), 400
RNG = np.random.default_rng(0)
POINTS = RNG.normal(2, 0.3, N)
TABLE = RNG.beta(2, 5, size=(N, 4)) * [1, 0.9, 0.7, 0.75]


def miss(h, x):
    return -jnp.expm1(-((h - x) ** 2) / 2)


def expected_miss(posterior, x):
    spread = 1 + jnp.exp(2 * posterior.log_scale)
    return 1 - jnp.exp(-((posterior.mean - x) ** 2) / (2 * spread)) / jnp.sqrt(spread)


def seeger(risk, kl, delta):
    radius = (kl + math.log((math.sqrt(math.pi * N / 2) + 2 / 3) / delta)) / N

    def excess(p):
        return special.rel_entr(risk, p) + special.rel_entr(1 - risk, 1 - p) - radius

    return optimize.brentq(excess, risk, 1 - 1e-12)


def bound_at(point, delta=0.05):
    (mean, log_scale), variance = point, math.exp(2 * point[1])
    hits = np.exp(-((mean - POINTS) ** 2) / (2 * (1 + variance))) / math.sqrt(1 + variance)
    return seeger(1 - hits.mean(), (mean**2 + variance - 1) / 2 - log_scale, delta)


BEST = optimize.minimize(bound_at, [1.0, -1.0], method="Nelder-Mead")


def test_an_exact_problem_trains_to_the_least_bound():
    problem = pb.Problem.exact(expected_miss, POINTS, Gaussian(0.0))
    fit = problem.train(problem.prior)
    found = problem.certify(fit.params)
    assert fit.status == "converged" and found.bound == pytest.approx(BEST.fun, rel=1e-4)
    assert -math.expm1(-fit.value) == pytest.approx(found.bound, rel=1e-4)
    assert fit.traces["kl"][0] == 0 and fit.traces["risk"].shape == fit.trace.shape
    ends = fit.aux["risk"], fit.aux["kl"]
    assert ends == pytest.approx((found.empirical_risk, found.kl), rel=1e-4)


@pytest.mark.parametrize("unit", [1e-3, 1e3])
def test_the_defaults_train_at_any_scale_of_the_prior(unit):
    prior = Gaussian.isotropic(0.0, scale=unit)
    problem = pb.Problem(lambda h, x: miss(h / unit, x), POINTS, prior)
    end = problem.train(prior, key=KEY).params
    assert bound_at((end.mean / unit, end.log_scale - math.log(unit))) < 1.01 * BEST.fun


@pytest.mark.slow
def test_a_reward_is_maximised_in_batches_of_groups():
    def reward(posterior, x):
        return 7 - 4 * expected_miss(posterior, x)

    # The copies would pull the mean towards the lowest point, if each counted.
    lowest = POINTS.argmin()
    groups = np.r_[np.arange(N), np.full(1000, lowest)]
    options = {"side": "lower", "loss_range": (3, 7), "groups": groups}
    problem = pb.Problem.exact(reward, POINTS[groups], Gaussian(0.0), **options)
    for batch_size in (None, 100):
        found = problem.certify(problem.train(problem.prior, batch_size=batch_size).params)
        assert (7 - found.bound) / 4 == pytest.approx(BEST.fun, rel=0.01)


def test_the_objective_is_unbiased_on_all_rows_or_a_batch_and_charges_delta():
    problem = pb.Problem(miss, POINTS, Gaussian(0.0), choices={"prior": 10})
    posterior, expected = Gaussian(1.5, -1.0), bound_at((1.5, -1.0), 0.04 / 10)

    def both(key):
        return [problem.objective(posterior, key, batch) for batch in (None, problem.batch(key))]

    values = jax.jit(jax.vmap(both))(jax.random.split(KEY, 500))
    assert -np.expm1(-np.mean(values, axis=1)) == pytest.approx([expected] * 2, rel=0.01)


@pytest.mark.slow
def test_a_discrete_posterior_trains_by_its_log_probability():
    prior = Categorical.uniform(4)
    closed = pb.Problem.exact(lambda q, rows: rows @ q.weights, TABLE, prior)
    drawn = pb.Problem(lambda h, row: row[h], TABLE, prior).train(prior, key=KEY).params
    best, start = closed.certify(closed.train(prior).params), closed.certify(prior)
    assert closed.certify(drawn).bound < 1.005 * best.bound < 0.95 * start.bound


@pytest.mark.slow
@pytest.mark.parametrize("bound", ["empirical_bernstein", "split_kl"])
def test_other_bounds_train(bound):
    problem = pb.Problem(miss, POINTS, Gaussian(0.0), bound=bound)
    end = problem.train(problem.prior, key=KEY).params
    assert bound_at((end.mean, end.log_scale)) < 1.05 * BEST.fun


@pytest.mark.parametrize("is_exact", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_training_leaves_a_prior_at_which_every_row_is_beyond_the_range(is_exact):
    def squares(q, x):
        return (q.mean - x) ** 2 + jnp.exp(2 * q.log_scale)

    points, prior = POINTS + 28, Gaussian(0.0, math.log(10))
    if is_exact:
        problem = pb.Problem.exact(squares, points, prior)
    else:
        problem = pb.Problem(lambda h, x: abs(h - x), points, prior)
    end = problem.train(prior, key=KEY).params
    assert end.mean == pytest.approx(points.mean(), abs=0.1) and end.log_scale < math.log(0.2)


class Gated(NamedTuple):
    """A spike and a slab, whose one drawn array has a slope in `w` and none in `on`."""

    w: jax.Array
    on: jax.Array

    def sample(self, key):
        gates = jax.random.bernoulli(key, jax.nn.sigmoid(self.on))
        return gates * (self.w + jax.random.normal(jax.random.fold_in(key, 1), (1,)))

    def log_prob(self, h):
        slab = jax.nn.log_sigmoid(self.on) + jax.scipy.stats.norm.logpdf(h, self.w)
        return jnp.where(h == 0, jax.nn.log_sigmoid(-self.on), slab).sum()

    def kl(self, prior):
        return 0.0


def gated(kind, w, on):
    if kind == "own":
        return Gated(w, on), lambda h: h
    if kind == "product":
        parts = {"w": Gaussian(w), "on": Categorical(jnp.r_[0, on])}
        return Product(parts), lambda h: h["w"] * h["on"]
    distrax = pytest.importorskip("distrax")

    def build(p):
        gates = distrax.Bernoulli(logits=p["on"], dtype=float if kind == "floats" else int)
        return {"w": distrax.Normal(p["w"], 1.0), "on": gates}

    return Adapter({"w": w, "on": on}, build=build), lambda h: h["w"] * h["on"]


@pytest.mark.parametrize(
    ("kind", "is_smooth"), [("own", True), ("adapter", True), ("floats", True), ("product", False)]
)
def test_the_real_and_the_discrete_parts_both_get_their_gradients(kind, is_smooth):
    def closed(w, on):  # of a score that is 0, or else normal about w
        weight, wrong = jax.nn.sigmoid(on[0]), ndtr((1 - w[0]) / (2**0.5 if is_smooth else 1))
        risk = weight * wrong + (1 - weight) * (ndtr(1.0) if is_smooth else 1)
        return pb.bounds.seeger_objective(risk, gated(kind, w, on)[0].kl(prior), N, 0.04)

    def sampled(w, on):
        return problem.objective(gated(kind, w, on)[0], KEY, np.ones(100_000))

    start = jnp.array([1.5]), jnp.array([0.3])
    prior, score = gated(kind, *start)
    wrong = ndtr if is_smooth else lambda gap: gap > 0
    problem = pb.Problem(lambda h, x: wrong(x - score(h)), POINTS, prior)
    slopes = [jax.jit(jax.grad(fn, (0, 1)))(*start) for fn in (sampled, closed)]
    np.testing.assert_allclose(*slopes, rtol=0.05)


def test_a_discrete_part_without_a_log_probability_is_refused():
    class Mute(NamedTuple):
        w: jax.Array
        on: jax.Array
        sample, kl = Gated.sample, Gated.kl

    with pytest.raises(ValueError, match=r"Mute gets no gradient.*log_prob"):
        pb.Problem(miss, POINTS, None).train(Mute(jnp.ones(1), jnp.ones(1)), key=KEY)


def test_a_surrogate_trains_even_from_outside_the_range_and_never_certifies():
    def wrong(h, x):
        return abs(h - x) > 1

    with pytest.raises(ValueError, match=r"no gradient.*surrogate"):
        pb.Problem(lambda *a: wrong(*a).astype(float), POINTS, Gaussian(0.0)).train(
            Gaussian(0.0), key=KEY
        )
    problem = pb.Problem(wrong, POINTS, Gaussian(0.0), surrogate=lambda h, x: (h - x) ** 2)
    fit = problem.train(Gaussian(-1.0, -3.0), key=KEY)
    mean, scale = fit.params.mean, np.exp(fit.params.log_scale)
    risk = float(np.mean(ndtr((POINTS - 1 - mean) / scale) + ndtr((mean - POINTS - 1) / scale)))
    assert fit.traces["risk"][0] > 8 and risk < 0.01
    assert problem.certify(fit.params, key=KEY).empirical_risk == pytest.approx(risk, abs=1e-3)


def test_whole_trainings_run_under_vmap_with_traced_priors_rows_and_delta():
    def train(log_scale, shift, delta):
        prior = Gaussian(0.0, log_scale)
        problem = pb.Problem.exact(expected_miss, POINTS + shift, prior, delta=delta)
        return problem.measure(problem.train(prior, steps=50).params)

    settings = np.float32([[0, 1], [0, -2], [0.05, 0.5]])
    found = jax.jit(jax.vmap(train))(*settings)
    assert found.params.mean == pytest.approx([BEST.x[0], POINTS.mean() - 2], abs=0.01)
    assert seeger(float(found.risk[0]), float(found.kl[0]), 0.05) == pytest.approx(
        BEST.fun, rel=1e-4
    )


def test_a_posterior_that_is_no_pytree_is_refused():
    class Plain:
        sample, kl = partial(jax.random.normal), partial(jnp.square)

    with pytest.raises(TypeError, match="must be a pytree"):
        pb.Problem(miss, POINTS, 0.0).train(Plain(), key=KEY)
    with pytest.raises(ValueError, match=r"write 0\.0"):
        pb.Problem(miss, POINTS, Gaussian(0.0)).train(Gaussian(0), key=KEY)


def test_a_small_convolution_has_the_gradient_of_its_closed_form():
    def loss(kernel, x):
        return miss(jnp.convolve(x, kernel, "valid")[0], 1.0)

    problem, posterior = (
        pb.Problem(loss, np.ones((N, 2)), Gaussian(0.0)),
        Gaussian(np.zeros(2), -20.0),
    )
    closed = pb.Problem.exact(
        lambda q, x: miss(x @ q.mean, 1.0), np.ones((N, 2)), Gaussian(0.0), delta=0.04
    )
    slopes = [jax.jit(jax.grad(p.objective))(posterior, KEY).mean for p in (problem, closed)]
    np.testing.assert_allclose(*slopes, rtol=1e-4)


@pytest.mark.slow
def test_a_checkpoint_resumes_only_on_the_same_rows(tmp_path):
    def train(points):
        problem = pb.Problem(miss, points, Gaussian(0.0))
        return problem.train(problem.prior, key=KEY, steps=5, checkpoint=tmp_path / "run")

    first, again = train(POINTS), train(POINTS)
    assert again.params.mean == first.params.mean > 0
    np.testing.assert_array_equal(again.traces["kl"], first.traces["kl"])
    with pytest.raises(ValueError, match="checkpoint of another run"):
        train(np.r_[POINTS[:-1], 0.0])


def test_an_exact_training_does_not_depend_on_the_units_of_the_weights():
    X = np.random.default_rng(0).normal(size=(500, 7))

    def bound(units):
        def errors(q, x):
            spread = jnp.linalg.norm(x / units * jnp.exp(q.log_scale), axis=1)
            return jax.scipy.special.ndtr(-jnp.sign(x.sum(axis=1)) * (x / units @ q.mean) / spread)

        problem = pb.Problem.exact(errors, X, Gaussian.diagonal(np.zeros(7), scale=units))
        return problem.certify(problem.train(problem.prior, steps=40).params).bound

    assert bound(np.logspace(-6, 6, 7)) == pytest.approx(bound(np.ones(7)), abs=1e-3)
