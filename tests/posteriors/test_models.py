"""Distributions over whole models, with their settings, random streams and shared weights."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

from pbjax import minimize
from pbjax.posteriors import Adapter, ElongatedGaussian, Gaussian, Laplace, LowRankGaussian

KEY = jax.random.key(0)
FAMILIES = {
    "diagonal": lambda model: Gaussian.diagonal(model),
    "isotropic": lambda model: Gaussian.isotropic(model),
    "laplace": lambda model: Laplace.diagonal(model),
    "elongated": lambda model: ElongatedGaussian.along(model, model, tau=1.0),
    "low rank": lambda model: LowRankGaussian.from_gaussian(Gaussian(model), rank=1),
}


@pytest.fixture
def equinox_model():
    mlp = eqx.nn.MLP(2, 2, 3, 1, key=KEY)
    return eqx.nn.Sequential([mlp, eqx.nn.Dropout(0.25)]), 4


@pytest.fixture
def flax_model(nnx):
    rngs = nnx.Rngs(0)
    linear = nnx.Linear(2, 2, bias_init=nnx.initializers.ones, rngs=rngs)
    return nnx.Sequential(linear, nnx.Dropout(0.25, rngs=rngs)), 2


@pytest.fixture
def plain_model():
    return {"w": jnp.ones(2), "count": jnp.uint32(3), "key": KEY, "name": "mine", "act": abs}, 1


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kind", ["equinox_model", "flax_model", "plain_model"])
def test_only_floating_point_arrays_are_drawn_and_paid_for(kind, family, request):
    model, arrays = request.getfixturevalue(kind)
    posterior, leaves = FAMILIES[family](model), jax.tree.leaves(model)
    drawn = jax.tree.leaves(posterior.sample(KEY))
    weights = [old for old, new in zip(leaves, drawn, strict=True) if old is not new]
    assert len(weights) == arrays and all(w.dtype == np.float32 for w in weights)
    w = np.concatenate([np.ravel(leaf) for leaf in weights])
    if family == "laplace":
        prior, expected = Laplace(0.0), np.sum(abs(w) + np.exp(-abs(w)) - 1)
    else:
        prior, expected = Gaussian(0.0), w @ w / 2
    assert posterior.kl(prior) == pytest.approx(expected, 1e-5)
    assert posterior.kl(posterior) == pytest.approx(0, abs=1e-6)


@pytest.mark.slow
def test_such_a_posterior_trains(equinox_model):
    start = Gaussian.diagonal(equinox_model[0], scale=0.5)
    fit = minimize(lambda q: 1 + q.kl(Gaussian(0.0)), start)
    assert fit.value == pytest.approx(1, 1e-4) and fit.params.mean.layers[1].p == 0.25


@pytest.mark.parametrize(
    "mean", [np.array([3, 4]), [3, 4], [3, 4.0], {"a": 3, "b": jnp.ones(1) * 4}]
)
def test_whole_numbers_that_stand_for_floats_are_random(mean):
    for kl in (Gaussian.kl, jax.jit(Gaussian.kl)):
        assert kl(Gaussian(mean), Gaussian(0)) == 12.5


@pytest.mark.parametrize("dtype", [np.int32, np.uint8, np.uint32, bool, np.complex64])
def test_a_fixed_array_cannot_change_for_free(dtype):
    prior = Gaussian({"w": jnp.zeros(2), "mask": np.array([0, 1, 1], dtype)})
    moved = Gaussian(prior.mean | {"mask": np.array([1, 0, 1], dtype)})
    assert prior.kl(prior) == 0 and moved.kl(prior) == jax.jit(Gaussian.kl)(moved, prior) == np.inf


@pytest.mark.parametrize("family", [Gaussian, Laplace])
@pytest.mark.parametrize("whole", [np.uint32([3, 4]), np.int64(3), np.ones(2, bool), [3, 4]])
def test_whole_numbers_that_the_prior_does_not_hold_are_refused(family, whole):
    posterior = family({"w": whole, "bias": 0.0, "activation": abs})
    for prior in (0.0, posterior.mean | {"w": jax.tree.map(lambda _: None, whole)}):
        with pytest.raises(ValueError, match=r"leaf 'w.* no KL pays for it"):
            posterior.kl(family(prior))


def test_random_streams_and_settings_are_no_weights(nnx):
    streams = jax.tree.map(lambda x: jnp.stack([x, x, x]), nnx.Rngs(0))
    assert Gaussian([3.0, streams, eqx.nn.AvgPool1d(2)]).kl(Gaussian(0.0)) == 4.5


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
@pytest.mark.parametrize("family", ["diagonal", "isotropic", "elongated", "low rank"])
def test_a_shared_weight_is_drawn_once_and_paid_for_once(nnx, family, wrap):
    layer = nnx.Linear(2, 2, use_bias=False, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    posterior = FAMILIES[family](nnx.Sequential(layer, layer))
    first, second = jax.tree.leaves(wrap(lambda q: q.sample(KEY))(posterior))
    assert (first == second).all() and (first != 1).all()
    assert wrap(lambda q: q.kl(Gaussian(0.0)))(posterior) == pytest.approx(2)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_a_librarys_law_under_two_names_is_drawn_twice_and_paid_for_twice(nnx, wrap):
    Normal = pytest.importorskip("numpyro.distributions", exc_type=ImportError).Normal

    class Pair(nnx.Module):
        def __init__(self, first, second=None):
            self.first, self.second = nnx.data(first), nnx.data(second)

    shared, zero = Pair(Normal(jnp.ones(1), 1.0)), Pair(jnp.zeros(1))
    posterior = Adapter(Pair(shared, shared))
    first, second = jax.tree.leaves(wrap(lambda q: q.sample(KEY))(posterior))
    assert first != second
    for prior in (Normal(0.0, 1.0), Gaussian(0.0), Gaussian(Pair(zero, zero))):
        assert wrap(lambda q, prior=prior: q.kl(prior))(posterior) == pytest.approx(2 * 0.5)


def test_it_stays_shared_in_the_users_own_loop(nnx):
    layer = nnx.Linear(1, 1, use_bias=False, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    posterior = Gaussian.diagonal(nnx.Sequential(layer, layer))
    slope = jax.jit(jax.grad(lambda q: q.mean(jnp.ones(1))[0] + q.kl(Gaussian(0.0))))(posterior)
    mean = optax.apply_updates(posterior, slope).mean
    assert mean.layers[0] is mean.layers[1] and mean.layers[0].kernel[0, 0] == 1 + 2 + 1


def test_a_log_scale_that_jax_made_with_both_names_trains_as_one(nnx):
    layer = nnx.Linear(1, 1, use_bias=False, rngs=nnx.Rngs(0))
    model = nnx.Sequential(layer, layer)
    start = Gaussian(model, jax.tree.map(lambda x: jnp.full_like(x, -2.0), model))
    found = minimize(lambda q: 1 + q.kl(Gaussian(0.0)), start).params
    np.testing.assert_allclose(jax.tree.leaves(found.log_scale), 0, atol=1e-2)


class Tensor:
    dtype, shape = "torch.int64", (2,)

    def __array__(self, dtype=None, copy=None):
        return np.array([3, 4])


@pytest.mark.parametrize(
    "mean",
    [
        Tensor(),
        [Tensor(), np.float32(0)],
        [pd.Series([3, 4], dtype="Int64"), 0.0],
        [pd.Series([3], dtype="category"), np.float32(4)],
        pd.Series([3.0, 4.0]),
        pd.Series([3, 4]),
        pd.DataFrame([[3.0, 4.0]]),
        range(3, 5),
        np.ones(25, bool),
        {"w": pd.Series([3.0]), "b": 4.0},
    ],
)
def test_whatever_numpy_reads_as_numbers_pays_its_kl(mean):
    posterior = Gaussian.diagonal(mean)
    assert Gaussian(mean).kl(Gaussian(0.0)) == 12.5
    assert jax.jit(Gaussian.kl)(posterior, Gaussian(0.0)) == 12.5 and posterior.kl(posterior) == 0


def test_a_mean_without_numbers_is_refused():
    with pytest.raises(TypeError):
        Gaussian("mine").kl(Gaussian(0.0))
