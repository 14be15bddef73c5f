"""Fresh weights for each row: which leaves may stay undrawn, and the law of the result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import stats

from pbjax.models._networks.network import Network
from pbjax.models.neural._distributions import by_name
from pbjax.posteriors import Gaussian, Laplace
from pbjax.problems._draws import Draws

KEY = jax.random.key(0)
ROW = np.array([[1.0, -0.5]], np.float32)
MEAN = {"v": np.array([[0.3, -1.0], [0.5, 0.2]], np.float32), "w": np.eye(2, dtype=np.float32)}


def drawn_scores(network, posterior, inputs):
    return Draws(network.alone, posterior, inputs)


def convolved(w, x):
    return lax.conv(x[:, None], w.reshape(2, 1, 2), (1,), "SAME").sum(2)


# Each is a layer with the weight w, and whether w may stay undrawn.
LAYERS = {
    "dense": (lambda w, x: x @ w, True),
    "from the left": (lambda w, x: jax.vmap(lambda row: w @ row)(x), True),
    "transposed, in jit": (jax.jit(lambda w, x: x @ w.T), True),
    "reshaped": (lambda w, x: x * (jnp.tile(x, 2) @ w.reshape(4, 1)), True),
    "heads": (lambda w, x: jnp.einsum("nhi,hi->nh", jnp.stack([x, -x], 1), w), False),
    "of integers": (lambda w, x: (x > 0).astype(jnp.uint8) @ w, True),
    "of tiny inputs": (lambda w, x: 1e25 * ((1e-25 * x) @ w), True),
    "of huge inputs": (lambda w, x: 1e-25 * ((1e25 * x) @ w), True),
    "tied": (lambda w, x: jnp.tanh(x @ w) @ w.T, False),
    "tied, in jit": (lambda w, x: jax.jit(jnp.matmul)(jax.jit(jnp.matmul)(x, w), w), False),
    "squared": (lambda w, x: x @ (w @ w), False),
    "per token": (lambda w, x: (jnp.stack([x, -0.9 * x], 1) @ w).sum(1), False),
    "convolution": (convolved, False),
    "recurrence": (lambda w, x: lax.fori_loop(0, 3, lambda _, h: jnp.tanh(h @ w), x), False),
    "normalised": (lambda w, x: x @ w / jnp.linalg.norm(w), False),
    "rounded": (lambda w, x: x @ w.astype(jnp.bfloat16).astype(x.dtype), False),
    "looked up": (lambda w, x: w[(x[:, 0] > 0).astype(int)], False),
}


def drawing(layer, family=Gaussian):
    network = Network.of(lambda p, x: layer(p["w"], x) @ p["v"], MEAN)
    posterior = by_name(family.isotropic(MEAN, scale=0.7), "posterior")
    return network, posterior, drawn_scores(network, posterior, ROW)


@pytest.mark.parametrize(("layer", "is_local"), LAYERS.values(), ids=LAYERS)
def test_only_a_weight_used_once_on_a_vector_stays_undrawn(layer, is_local):
    assert {*drawing(layer)[2].local_names.values()} == ({"v", "w"} if is_local else {"v"})


@pytest.mark.parametrize("family", [Gaussian, Laplace])
def test_rows_are_independent_and_have_the_law_of_real_draws(family):
    def apply_fn(params, x):
        return jnp.concatenate([f(params[name], x) for name, (f, _) in LAYERS.items()], axis=1)

    mean, draws, rng = dict.fromkeys(LAYERS, MEAN["v"]), 20_000, np.random.default_rng(0)
    posterior = by_name(family.isotropic(mean, scale=0.7), "posterior")
    way = drawn_scores(Network.of(apply_fn, mean), posterior, ROW)
    ours = np.asarray(jax.jit(way)(ROW.repeat(draws, 0), KEY))
    noise = rng.normal if family is Gaussian else rng.laplace
    weights = {name: np.float32(noise(MEAN["v"], 0.7, (draws, 2, 2))) for name in LAYERS}
    real = np.asarray(jax.jit(jax.vmap(apply_fn, (0, None)))(weights, ROW))[:, 0]

    assert bool(way.local_names) == (family is Gaussian)
    assert stats.ks_2samp(ours, real).pvalue.min() > 1e-4
    ranks = [stats.spearmanr(scores).statistic for scores in (ours, real)]
    np.testing.assert_allclose(*ranks, atol=0.05)
    assert (
        abs(stats.spearmanr(ours[:-1], ours[1:]).statistic[: len(real.T), len(real.T) :]).max()
        < 0.04
    )


def test_a_filter_meets_equal_inputs_with_one_draw():
    def difference(params, x):
        filtered = lax.conv(x[:, None], params, (1,), "VALID")[:, 0]
        return filtered[:, 0] - filtered[:, 1]

    mean, x = jnp.zeros((1, 1, 1)), jnp.ones((100, 2))
    posterior = by_name(Gaussian(mean), "posterior")
    way = drawn_scores(Network.of(difference, mean), posterior, x)
    assert not jax.jit(way)(x, KEY).any()


def test_a_convolution_keeps_its_layout_strides_and_groups():
    def apply_fn(kernel, x):
        options = {"dimension_numbers": ("NWCH", "HOWI", "CHNW"), "feature_group_count": 2}
        scores = lax.conv_general_dilated(x, kernel, (2, 1), [(1, 0), (0, 2)], **options)
        return jnp.moveaxis(scores, 2, 0).reshape(len(x), -1)

    rng = np.random.default_rng(0)
    kernel, x = (np.float32(rng.normal(size=shape)) for shape in [(3, 6, 2, 2), (3, 5, 4, 7)])
    posterior = by_name(Gaussian(kernel, -30.0), "posterior")
    way = drawn_scores(Network.of(apply_fn, kernel), posterior, x)
    np.testing.assert_allclose(jax.jit(way)(x, KEY), apply_fn(kernel, x), 0, 1e-5)


def test_of_two_weights_in_one_product_one_is_drawn():
    mean = {"matrix": jnp.ones((3, 2)), "vector": jnp.ones(3)}
    network = Network.of(lambda p, x: x + p["vector"] @ p["matrix"], mean)
    way = drawn_scores(network, by_name(Gaussian(mean), "posterior"), ROW)
    assert [*way.local_names.values()] == ["matrix"]


@pytest.mark.parametrize("log_scale", [-50.0, 50.0])
def test_weights_whose_variance_is_out_of_range_are_drawn(log_scale):
    network = Network.of(lambda w, x: x @ w, MEAN["w"])
    with jax.default_matmul_precision("highest"):
        way = drawn_scores(network, by_name(Gaussian(MEAN["w"], log_scale), "posterior"), ROW)
        assert not way.made_faithful().local_names


def test_a_row_of_zeros_has_a_finite_gradient():
    network, posterior, _ = drawing(LAYERS["dense"][0])

    def total(posterior):
        return drawn_scores(network, posterior, ROW)(0 * ROW, KEY, shared=True).sum()

    slope = jax.jit(jax.grad(total))(posterior)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(slope))


@pytest.mark.parametrize(
    ("scale", "precision", "is_local"),
    [(1e-3, None, True), (1e-6, None, False), (1.0, "default", False), (1.0, "highest", True)],
)
def test_a_certificate_draws_weights_whose_rounding_could_rival_their_noise(
    scale, precision, is_local
):
    network = Network.of(lambda w, x: jnp.matmul(x, w.T, precision=precision), MEAN["v"])
    posterior = by_name(Gaussian.isotropic(MEAN["v"], scale=scale), "posterior")
    with jax.default_matmul_precision("highest"):
        way = drawn_scores(network, posterior, ROW)
        assert way.local_names and bool(way.made_faithful().local_names) == is_local
