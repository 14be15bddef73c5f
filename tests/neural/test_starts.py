"""Which leaves of a start are trained, and which starts are refused."""

import re
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

import pbjax as pb
from pbjax.models import neural
from pbjax.models._networks.choice import chosen_weights
from pbjax.models._networks.network import Network
from pbjax.models._networks.start import require_fresh_start, require_fresh_statistics

KEY = jax.random.key(0)
LAYERS = {name: {"w": np.ones((2, 2)), "b": np.ones(2)} for name in ("body", "head")}
HEAD, MATRICES = {"head/w", "head/b"}, {"body/w", "head/w"}


def linear(w, x):
    return x @ w


def chosen(params, only):
    return {*chosen_weights(Network.of(linear, params), only)}


def outside_the_body(path, _):
    return "body" not in jax.tree_util.keystr(path)


FILTERS = {
    "paths": (np.array(["head/w", "body/w"]), MATRICES),
    "of a path": (lambda path: "body" not in path, HEAD),
    "a pattern": (re.compile("/w").search, MATRICES),
    "of a leaf": (lambda leaf: leaf.ndim == 2, MATRICES),
    "of a leaf or a text": (lambda leaf: np.ndim(leaf) != 1, MATRICES),
    "of every leaf": (eqx.is_inexact_array, HEAD | {"body/w", "body/b"}),
    "a prefix": ({"body": False, "head": True}, HEAD),
    "a spec": ({"body": lambda leaf: leaf.ndim == 2, "head": {"w": True, "b": False}}, MATRICES),
    "a mask function": (partial(jax.tree.map, lambda leaf: leaf.ndim == 2), MATRICES),
    "one by path": (partial(jax.tree.map_with_path, outside_the_body), HEAD),
}


@pytest.mark.parametrize(("only", "expected"), FILTERS.values(), ids=FILTERS)
def test_a_filter_is_obeyed(only, expected):
    assert chosen(LAYERS, only) == expected


@pytest.mark.parametrize(
    "only",
    [
        3,
        False,
        [],
        {"head": True},
        {"body": "freeze", "head": "train"},
        jax.tree.map(lambda leaf: leaf > 0, LAYERS),
        lambda path: "/" not in path,
        lambda leaf: np.ndim(leaf) not in (1, 2),
        lambda x: x.trainable,
        linen.Dense,
    ],
)
def test_anything_else_is_refused(only):
    with pytest.raises((TypeError, ValueError), match=r"only must be|picks none"):
        chosen(LAYERS, only)


def test_a_spec_picks_what_equinox_picks():
    model = eqx.nn.MLP(2, 2, 3, 1, key=KEY)
    spec = eqx.tree_at(lambda m: m.layers[1], jax.tree.map(lambda _: False, model), True)
    assert chosen(model, spec) == chosen(eqx.filter(model, spec), None)
    assert chosen([*model.layers], [False, eqx.is_array]) == {"1/weight", "1/bias"}


def test_a_filter_picks_what_nnx_picks(nnx):
    layers = nnx.LoRALinear(4, 2, lora_rank=2, rngs=nnx.Rngs(0)), nnx.BatchNorm(2, rngs=nnx.Rngs(0))
    model = nnx.Sequential(*layers)
    for only in (
        nnx.LoRAParam,
        nnx.Param,
        ...,
        (nnx.LoRAParam, nnx.PathContains("bias")),
        nnx.All(nnx.Param, nnx.Not(nnx.PathContains(0))),
        lambda path, _: path[-1] == "kernel",
    ):
        assert chosen(model, only) == chosen(nnx.state(model, only), True)
    mask = jax.tree.map(lambda leaf: leaf.ndim == 1, nnx.state(model, nnx.Param))
    assert chosen(model, mask) == chosen(model, ["layers/1", "layers/0/bias"])


def test_adapters_train_alone(nnx):
    X = np.float32(np.random.default_rng(0).normal(size=(40, 4)))
    model, options = nnx.LoRALinear(4, 2, lora_rank=2, rngs=nnx.Rngs(0)), {"key": KEY, "steps": 5}
    found = neural.train_prior(
        lambda m, x: m(x), model, X, X[:, 0] > 0, only=nnx.LoRAParam, **options
    )
    assert (found.kernel[...] == model.kernel[...]).all() and found.lora.lora_b[...].all()


def test_a_partly_trained_start_is_refused_unless_it_saw_other_rows():
    """The labels are coin tosses, and it errs on about a quarter of them."""
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(600, 100)), rng.integers(2, size=600)
    start = np.linalg.lstsq(X[:300], np.eye(2)[y[:300]] - 0.5)[0]
    effort = {"key": KEY, "steps": 1, "prior_steps": 1, "draws": 1}
    with pytest.raises(ValueError, match=r"params are trained.*held_out=True"):
        neural.train_and_certify(linear, start, X[:300], y[:300], **effort)
    found = neural.train_and_certify(linear, start, X, y, prior_rows=range(300), **effort)
    assert found.certificate.bound > 0.5


def test_a_fresh_start_that_is_good_by_luck_passes():
    rng = np.random.default_rng(0)
    y, starts = np.arange(200) % 2, rng.normal(size=(30, 10))
    X = rng.normal(size=(200, 10)) + 6 * y[:, None] - 3
    assert np.mean((X @ starts.T > 0) != y[:, None], axis=0).min() < 0.02
    for start in starts:
        require_fresh_start(Network.of(linear, start), pb.Rows((X, y)))


def test_the_vectors_of_spectral_normalisation_are_no_running_statistics(nnx):
    for params in (
        linen.SpectralNorm(linen.Dense(3)).init(KEY, jnp.ones((1, 2)), update_stats=False),
        nnx.SpectralNorm(nnx.Linear(2, 3, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(0)),
        eqx.nn.make_with_state(eqx.nn.SpectralNorm)(
            eqx.nn.Linear(2, 3, key=KEY), "weight", key=KEY
        ),
    ):
        require_fresh_statistics(Network.of(linear, params))
