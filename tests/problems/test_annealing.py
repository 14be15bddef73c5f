"""`Problem.anneal` and `certify_weighted`: the weights are proper, and the result is usable."""

import functools
import itertools
import math
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import pbjax as pb
from pbjax.posteriors import (
    Adapter,
    Categorical,
    Dirichlet,
    FullGaussian,
    Gaussian,
    Laplace,
    Mixture,
    Product,
    cosine_waves,
)
from pbjax.problems import _sampler

KEY = jax.random.key(0)
POINTS = np.random.default_rng(0).normal(0.5, 0.3, (200, 2)).astype(np.float32)
CATONI = functools.partial(pb.bounds.catoni, c=0.5)
START = Gaussian(np.float32([0.7, 0.2]), np.log(np.float32([0.4, 0.6])))


def squared(h, x):
    return jnp.minimum(1, jnp.sum((h - x) ** 2) / 50)


def location(prior=None, **options):
    return pb.Problem(squared, POINTS, prior or Gaussian(0.0), **options)


def listed(risks, **options):
    """A problem whose hypothesis k errs on a share risks[k] of 1,000 rows."""
    table = np.arange(1000)[:, None] < np.round(1000 * np.array(risks))
    rows, prior = pb.Rows(table, groups="independent"), Categorical(np.zeros(len(risks)))
    return pb.Problem(lambda h, row: row[h], rows, prior, **options)


@pytest.mark.parametrize(
    ("errors", "log_ratio", "kl_form", "catoni"),
    [
        (100, 5, 0.15200120, 0.14320309),
        (100, 50, 0.22942605, 0.24873393),
        (3, 5, 0.02027279, 0.02401913),
        (0, 5, 0.01162408, 0.02024008),
    ],
)
def test_the_bound_has_its_reference_values(errors, log_ratio, kl_form, catoni, x64):
    given = errors / 1000, log_ratio, 1000, 0.05
    assert kl_form - 1e-8 <= pb.bounds.weighted_draws(*given) <= kl_form + 2e-5
    assert pb.bounds.weighted_draws(*given, c=0.5) == pytest.approx(catoni, abs=1e-8)


def test_the_particles_of_one_run_give_the_reference_values():
    risks, shares = np.array([0.10, 0.12, 0.09, 0.11]), np.array([0.4, 0.1, 0.3, 0.2])
    problem, log_weights = listed(risks, bound=CATONI), np.log(4 * shares) - 56 + 500 * risks
    whole = problem.certify_weighted(np.arange(4), log_weights, key=KEY, keep="ensemble")
    assert whole.certificate.bound == pytest.approx(0.14560018, abs=1e-8)
    assert "trusts the weights" in str(whole.certificate.assumptions) and whole.certificate.verify()
    best = problem.certify_weighted(np.arange(4), log_weights, key=KEY, keep="best")
    assert int(best.hypothesis) == 0 and best.certificate.predictor == "deterministic"
    assert best.certificate.statistics["log_ratio"] == pytest.approx(6 - math.log(0.4))


@pytest.mark.parametrize("keep", ["draw", "best"])
def test_by_enumeration_the_kept_draw_has_a_proper_weight(keep):
    """For each hypothesis h, the mean of W·1{h} over all runs is P(h), or less for the best."""
    prior, proposal = np.array([0.5, 0.3, 0.2]), np.array([0.1, 0.2, 0.7])
    problem, totals = listed([0.102, 0.101, 0.1]), np.zeros(3)
    for pair in map(np.array, itertools.product(range(3), repeat=2)):
        for pick in range(2 if keep == "draw" else 1):
            with mock.patch("pbjax.problems._annealing.generator_for") as generator:
                generator().choice.return_value = pick
                found = problem.certify_weighted(
                    pair, np.log(prior / proposal)[pair], key=KEY, keep=keep
                )
            offered = generator().choice.call_args.kwargs["p"]
            chance = proposal[pair].prod() * (offered[pick] if keep == "draw" else 1)
            weight = math.exp(-found.certificate.statistics["log_ratio"])
            totals[int(found.hypothesis)] += chance * weight
    if keep == "draw":
        np.testing.assert_allclose(totals, prior, 1e-8)
    else:
        assert np.all((totals > 0) & (totals < prior))


def test_by_enumeration_reweighting_and_resampling_keep_the_weights_proper(x64):
    """Three particles stay on three points, since the steps have length 0. All paths are summed."""
    start, prior, energy = np.array([[0.1, 0.2, 0.7], [0.5, 0.3, 0.2], [0, 1, 2]])
    table = jnp.array([np.log(start), np.log(prior), energy]).T

    def evaluate(position):
        return table[position[0].astype(int)], jnp.zeros((3, 1))

    def run(points, offset):
        particles = jax.tree.map(jnp.asarray, _sampler._blank(1.0 * points[:, None]))
        with mock.patch("jax.random.uniform", lambda key, shape: jnp.full(shape, offset)):
            for settings in ([0, 0, 0, 0, 0], [1, 0, 0.1, 2, 0], [2, 0.1, 1, 2, 0]):
                particles, _ = _sampler._stage(evaluate, particles, KEY, jnp.array(settings, float))
        weights = jnp.exp(particles.log_weight + 2 * particles.terms[:, 2])
        return weights @ (particles.position == np.arange(3)) / 3, particles.position[:, 0]

    paths, offsets = np.array([*itertools.product(range(3), repeat=3)]), np.arange(0.5, 4000) / 4000
    masses, ends = jax.jit(jax.vmap(jax.vmap(run, (None, 0)), (0, None)))(paths, offsets)
    assert np.any(ends != paths[:, None])  # some paths are resampled
    np.testing.assert_allclose(start[paths].prod(axis=1) @ masses.mean(axis=1), prior, atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "start",
    [START, FullGaussian.from_gaussian(START), Laplace(START.mean, START.log_scale)],
    ids=lambda start: type(start).__name__,
)
def test_the_weights_give_an_evidence_that_is_known_in_closed_form(start):
    """Under N(0, I), the mean of exp(−β·risk) is a Gaussian integral, as is that times h."""
    options = {"stages": 20, "particles": 3000, "most_rows": 50, "keep": "ensemble"}
    found = location().anneal(start, key=KEY, **options)
    h, log_weights = np.float64(found.posterior.hypotheses), found.posterior.log_weights
    assert found.certificate.verify() and found.certificate.predictor == "gibbs"
    centre, precision = POINTS.mean(axis=0), 25
    tilted = log_weights - precision * np.sum((h - centre) ** 2, axis=1) / 2
    evidence = stats.norm(0, (1 + 1 / precision) ** 0.5).logpdf(centre).sum()
    evidence += math.log(2 * math.pi / precision)
    assert special.logsumexp(tilted, b=1 / 3000) == pytest.approx(evidence, abs=0.08)
    mean = special.softmax(tilted) @ h
    np.testing.assert_allclose(mean, centre * precision / (1 + precision), atol=0.02)


def test_a_prior_from_numpyro_is_broadcast_as_our_own_is():
    normal = pytest.importorskip("numpyro.distributions").Normal(0.0, 1.0)
    found = location(normal).anneal(START, key=KEY, stages=5, particles=2).certificate
    own = location().anneal(START, key=KEY, stages=5, particles=2).certificate
    assert found.bound == pytest.approx(own.bound, rel=1e-4)


def test_the_prior_has_a_density_on_just_the_posteriors_coordinates():
    """A weight under two names counts once, and a leaf that stays fixed not at all."""
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Tied(nnx.Module):
        def __init__(self):
            self.w = self.again = nnx.Param(jnp.array(START.mean))

    def log_ratio(weights, mean, centre):
        prior = Mixture([Gaussian(centre, math.log(0.1))])
        problem = pb.Problem(lambda h, x: squared(weights(h), x), POINTS, prior)
        found = problem.anneal(Gaussian(mean, -3.0), key=KEY, stages=50, particles=8)
        return found.certificate.statistics["log_ratio"]

    plain, mask = log_ratio(lambda h: h, START.mean, START.mean), np.ones(50, np.float32)
    tied = log_ratio(lambda h: h.w[...], Tied(), jax.tree.map(jnp.copy, Tied()))
    fixed = log_ratio(lambda h: h[0], (START.mean, np.int32(mask)), (START.mean, mask))
    assert [tied, fixed] == pytest.approx([plain, plain], abs=1.5)


def test_a_prior_that_is_no_density_of_the_whole_hypothesis_is_refused():
    laplace = pytest.importorskip("numpyro.distributions").Laplace(np.zeros((2, 1)), 0.05)
    with pytest.raises(ValueError, match="cannot be repeated"):
        location(Adapter(laplace)).anneal(START, key=KEY)
    problem = pb.Problem(lambda h, x: squared(h["w"], x), POINTS, Product({"b": Gaussian(0.0)}))
    with pytest.raises(ValueError, match="has the parts"):
        problem.anneal(Product({"b": Gaussian(0.0), "w": START}), key=KEY)
    with pytest.raises(ValueError, match="not proper"):
        location().certify_weighted(POINTS[:2], [0, 40], key=KEY)


class Layers(NamedTuple):
    hidden: np.ndarray
    head: np.ndarray


def scores(layers, x):
    return jnp.tanh(x @ layers.hidden) @ layers.head


@pytest.fixture(scope="module")
def network():
    X = np.random.default_rng(1).normal(size=(1500, 6)).astype(np.float32)
    y = np.sign(X[:, 0] * X[:, 1])
    problem = pb.Problem(
        lambda h, row: row[1] * scores(h, row[0]) <= 0,
        (np.c_[X, np.ones(1500, np.float32)], y),
        Gaussian(0.0),
        surrogate=lambda h, row: jax.nn.sigmoid(-4 * row[1] * scores(h, row[0])),
        predict=lambda h, x: jnp.sign(scores(h, x)),
    )
    rng = np.random.default_rng(0)
    start = Layers(*(rng.normal(size=shape).astype(np.float32) for shape in [(7, 6), 6]))
    posterior = problem.train(Gaussian.diagonal(start, scale=0.1), key=KEY, steps=1500).params
    return problem, posterior, np.c_[X, np.ones(1500, np.float32)], y


@pytest.mark.slow
@pytest.mark.parametrize("keep", ["draw", "ensemble"])
def test_an_annealed_network_beats_its_gaussian_and_is_saved(keep, network, tmp_path):
    problem, posterior, X, y = network
    found = problem.anneal(posterior, key=KEY, keep=keep, particles=4)
    assert found.certificate.bound < 0.9 * problem.certify(posterior, key=KEY).bound
    error = np.mean(found.predict(X, key=KEY) != y)
    assert error == pytest.approx(
        found.certificate.empirical_risk, abs=1e-9 + 0.02 * (keep != "draw")
    )
    found.save(tmp_path / "found.pbjax")
    again = pb.load(
        tmp_path / "found.pbjax", predict=lambda h, x: jnp.sign(scores(h, x)), like=posterior
    )
    np.testing.assert_array_equal(again.predict(X, key=KEY), found.predict(X, key=KEY))


def test_a_reward_in_its_own_units_is_bounded_as_its_loss_is():
    def reward(h, x):
        return 8 - 5 * squared(h, x)

    problem = pb.Problem(reward, POINTS, Gaussian(0.0), side="lower", loss_range=(3, 8))
    lower, upper = (p.anneal(START, key=KEY, stages=20).certificate for p in (problem, location()))
    assert lower.side == "lower" and lower.verify()
    assert lower.bound == pytest.approx(8 - 5 * upper.bound, abs=1e-3)


def test_frozen_weights_are_named_in_the_certificate():
    problem = pb.Problem(lambda h, x, w: squared(h, w * x), POINTS, Gaussian(0.0), frozen=1.0)
    assert "fingerprint" in str(problem.anneal(START, key=KEY, stages=2).certificate.assumptions)


def test_groups_count_once_and_choices_are_charged():
    problem = location(groups=np.arange(200) // 4, choices={"prior": 3})
    found = problem.anneal(START, key=KEY, stages=5, most_rows=64).certificate
    assert found.n == 50 and found.ledger.choices == {"prior": 3, "form of the bound": 8}


@pytest.mark.parametrize("limit", [0.5, -np.inf])
def test_a_surrogate_that_is_not_finite_only_loosens_the_bound(limit):
    """A particle has weight only where the surrogate is a number. With none, nothing is claimed."""

    def surrogate(h, x):
        return jnp.where(h[0] < limit, squared(h, x), jnp.nan)

    found = location(surrogate=surrogate).anneal(START, key=KEY, stages=20, particles=16)
    assert found.certificate.verify() and found.certificate.vacuous == (limit < 0)
    assert found.certificate.vacuous or found.hypothesis[0] < limit


def test_an_interrupted_run_resumes_to_the_same_result(tmp_path):
    options = {"key": KEY, "stages": 30, "particles": 3}
    whole, file, calls = (
        location().anneal(START, **options),
        tmp_path / "run.zip",
        itertools.count(),
    )

    def interrupted(value):
        if next(calls) == 12:
            raise KeyboardInterrupt
        return value

    with mock.patch("jax.block_until_ready", interrupted), pytest.raises(KeyboardInterrupt):
        location().anneal(START, checkpoint=file, **options)
    stored = file.read_bytes()
    for problem, changed in [(location(), {"stages": 31}), (location(Gaussian(0.1)), {})]:
        with pytest.raises(ValueError, match="checkpoint of another run"):
            problem.anneal(START, checkpoint=file, **options | changed)
    assert file.read_bytes() == stored
    with mock.patch("jax.block_until_ready", side_effect=lambda x: x) as stage:
        resumed = location().anneal(START, checkpoint=file, **options)
    assert stage.call_count == 18 and resumed.certificate == whole.certificate
    np.testing.assert_array_equal(resumed.hypothesis, whole.hypothesis)


class WithoutDensity:
    def sample(self, key):
        return jax.random.normal(key, (2,))


def test_what_is_missing_is_named():
    def zero_one(h, x):
        return h @ x < 0

    exact = pb.Problem.exact(lambda q, x: 0 * x[:, 0], POINTS, Gaussian(0.0))
    for problem, start, message in [
        (pb.Problem(zero_one, POINTS, Gaussian(0.0)), START, "smooth surrogate"),
        (exact, START, "not an exact one"),
        (location(), WithoutDensity(), "needs log_prob, which the posterior lacks"),
        (location(WithoutDensity()), START, "needs log_prob, which the prior lacks"),
        (location(), Dirichlet(np.zeros(2)), "posterior is a Dirichlet"),
        (location(predictor=pb.predictors.scaled(2)), START, "leave out predictor"),
        (location(bound="kl_variance", loss_range=(-np.inf, 1)), START, "two finite ends"),
        (location(), Gaussian(START.mean, -60.0), "too narrow"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            problem.anneal(start, key=KEY)
    for name, value in {"keep": "all", "stages": 0, "particles": 1.5}.items():
        with pytest.raises((TypeError, ValueError), match=name):
            location().anneal(START, key=KEY, **{name: value})


@pytest.mark.parametrize("log_weights", [[0, np.nan], [0, np.inf], [0], [[0, 0]], []])
def test_each_draw_needs_a_weight_that_is_a_number(log_weights):
    with pytest.raises(ValueError, match="log_weights"):
        location().certify_weighted(POINTS[:2], log_weights, key=KEY)


def test_a_loss_that_closes_over_the_rows_is_refused():
    problem = pb.Problem(lambda h, x: squared(h, x - jnp.mean(POINTS)), POINTS, Gaussian(0.0))
    with pytest.raises(ValueError, match="closes over"):
        problem.anneal(START, key=KEY, stages=2)


def test_cosine_waves_are_orthonormal_cosines_from_the_slowest():
    waves, frequencies = cosine_waves((4, 8))
    np.testing.assert_allclose(np.einsum("ijk,ijl->kl", waves, waves), np.eye(32), atol=1e-12)
    np.testing.assert_allclose(frequencies[:4], [0, 1, 2, 2])
    np.testing.assert_allclose(waves[0, :, 1], np.cos(np.arange(0.5, 8) * np.pi / 8) / 4)
    np.testing.assert_array_equal(cosine_waves((4, 8), count=5)[0], waves[..., :5])
    with pytest.raises(ValueError, match="fewer than 33 waves"):
        cosine_waves((4, 8), count=33)
