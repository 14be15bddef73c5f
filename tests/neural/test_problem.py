"""A network as a problem: in a loop of one's own, with any family, and saved afterwards."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.datasets import load_digits

import pbjax as pb
from pbjax.models import neural
from pbjax.posteriors import Adapter, FullGaussian, Gaussian, Laplace, Mixture

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X = np.float32(RNG.normal(size=(300, 2)))
Y = 1 * (X[:, 0] > X[:, 1])
PARAMS = {"body": np.eye(2, dtype=np.float32), "head": np.float32([1, -1])}


def score(params, x):
    return x @ params["body"] @ params["head"]


@pytest.mark.slow
def test_a_flax_network_in_an_own_loop_is_as_tight_as_the_pipeline():
    nn = pytest.importorskip("flax.linen", exc_type=ImportError)
    pixels, y = load_digits(return_X_y=True)
    X, model = np.float32(pixels / 8 - 0.6), nn.Sequential([nn.Dense(32), nn.relu, nn.Dense(10)])
    params, key = model.init(KEY, X[:1]), KEY

    problem = neural.NetworkProblem(model.apply, X, y, neural.GridPrior(params))
    posterior = Gaussian.diagonal(params, scale=0.1)
    optimizer = optax.adam(optax.cosine_decay_schedule(0.02, 1000))

    @jax.jit
    def step(posterior, state, key):
        slope = jax.grad(problem.objective)(posterior, key, problem.batch(key))
        updates, state = optimizer.update(slope, state)
        return optax.apply_updates(posterior, updates), state

    state = optimizer.init(posterior)
    for step_key in jax.random.split(key, 1000):
        posterior, state = step(posterior, state, step_key)
    certificate = problem.certify(posterior, key=key)

    theirs = neural.train_and_certify(model.apply, params, X, y, key=KEY, prior="init").certificate
    assert certificate.bound < 1.05 * theirs.bound < 0.7 and certificate.verify()


@pytest.mark.parametrize("family", [Gaussian, Laplace])
def test_a_grid_follows_the_posterior_and_the_network_predicts_and_saves(family, tmp_path):
    mean = {"body": None, "head": PARAMS["head"]}
    posterior = family({"body": None, "head": np.float32([1.1, -1.05])}, -3.0)
    grid = neural.GridPrior(mean, family=family)
    problem = neural.NetworkProblem(score, X, Y, grid, params=PARAMS)
    network = problem.certify_network(posterior, key=KEY, draws=3000)

    def kl_at(index):
        prior = neural.GridPrior(mean, index=index, family=family)
        return sum(neural.kl_by_leaf(posterior, prior).values())

    index, found = network.prior.index, network.certificate
    assert kl_at(index - 1) > kl_at(index) < kl_at(index + 1)
    assert found.kl == pytest.approx(kl_at(index), rel=1e-6)
    (weight,) = found.ledger.weights.values()
    assert weight == pytest.approx(6 / (np.pi * index) ** 2)
    folded = jax.jit(problem.measure, static_argnames="draws")(posterior, key=KEY, draws=300).kl
    assert folded == pytest.approx(found.kl - np.log(weight), rel=1e-4)

    network.save(tmp_path / "network")
    loaded = neural.CertifiedNetwork.load(tmp_path / "network", score, PARAMS)
    predictions = loaded.predict(np.tile(X, (10, 1)), key=KEY)
    assert np.array_equal(predictions, network.predict(np.tile(X, (10, 1)), key=KEY))
    assert np.mean(predictions != np.tile(Y, 10)) == pytest.approx(found.empirical_risk, abs=0.01)
    assert loaded.certificate == found and found.quantity == "error rate"


@pytest.mark.slow
def test_any_family_trains_under_a_mixture():
    start = Gaussian({"head": np.zeros(2, np.float32)})
    prior = Mixture([Gaussian(0.0, log_scale) for log_scale in (-1.0, 0.0, 1.0)])
    groups = np.arange(300) % 150
    problem = neural.NetworkProblem(score, X, Y, prior, params=PARAMS, groups=groups)
    posterior = problem.train(FullGaussian.from_gaussian(start), key=KEY, steps=300).params
    found = problem.certify(posterior, key=KEY, draws=30_000)
    assert found.bound < 0.25 and (found.n, found.quantity) == (150, "error rate per group")
    with pytest.raises(TypeError, match="Gaussian or a Laplace, got FullGaussian"):
        problem.certify_network(posterior, key=KEY)
    with pytest.raises(TypeError, match="Mixture has no mean: give the model as params"):
        neural.NetworkProblem(score, X, Y, prior)


def test_what_no_kl_pays_for_comes_from_the_prior():
    def lookup(params, x):
        return (2 * x @ params["table"] - 1) * jnp.exp(params["w"])

    rows, w = np.eye(300), np.zeros((), np.float32)
    model = {"table": np.zeros(300, np.int32), "w": w}
    problem = neural.NetworkProblem(
        lookup, rows, Y, Gaussian({"table": None, "w": w}), params=model
    )
    found = problem.certify(Gaussian({"table": np.int32(Y), "w": w}), key=KEY, draws=300)
    assert found.empirical_risk == pytest.approx(Y.mean())
    with pytest.raises(ValueError, match="params has no weight 'v'"):
        neural.NetworkProblem(lookup, rows, Y, Gaussian(0.0), params=model).certify(
            Gaussian({"v": w}), key=KEY
        )


@pytest.mark.slow
def test_a_sweep_certifies_the_best_network():
    def cell(scale, key, delta):
        prior = Gaussian.isotropic(jax.tree.map(np.zeros_like, PARAMS), scale=scale)
        problem = neural.NetworkProblem(score, X, Y, prior, delta=delta)
        fit = problem.train(Gaussian.diagonal(PARAMS, scale=scale / 2), key=key, steps=100)
        return problem.measure(fit.params, key=key, draws=20_000)

    best = pb.sweep(cell, priors={"scale": [0.01, 1.0]}, delta=0.05, key=KEY).best()
    found = best.certificate
    assert (best.at["scale"], found.delta, found.ledger.choices) == (1, 0.05, {"scale": 2})
    assert found.bound == pytest.approx(best.value, abs=0.01) and found.bound < 0.3
    assert found.quantity == "error rate" and found.verify()


@pytest.mark.slow
def test_a_gate_trains_beside_the_weights():
    distrax = pytest.importorskip("distrax", exc_type=ImportError)

    def build(p):
        return {"w": distrax.Normal(p["w"], 0.3), "on": distrax.Bernoulli(p["on"], dtype="float32")}

    start, y = {"w": jnp.full(2, 0.3), "on": jnp.zeros(2)}, 1 * (X[:, 0] > 0)
    problem = neural.NetworkProblem(
        lambda h, x: x @ (h["w"] * h["on"]), X, y, Adapter(build(start)), params=start
    )
    found = problem.train(Adapter(start, build=build), key=KEY, steps=150, batch_size=50)
    assert found.params.params["on"][0] > 1 and found.params.params["w"][0] > 0.5
