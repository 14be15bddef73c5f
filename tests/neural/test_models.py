"""The user's model reaches training and the certificate whole: its paths, ties and statistics."""

import dataclasses
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen

import pbjax as pb
from pbjax.models import neural
from pbjax.models.neural import _pipeline
from pbjax.posteriors import Gaussian, Laplace

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
X = RNG.normal(size=(120, 2)).astype(np.float32)
Y = 1 * (X[:, 0] > 0)
START = {name: np.float32(RNG.normal(size=(2, 2))) for name in ("body", "head")}
QUICK = {"key": KEY, "steps": 20, "batch_size": 20}


def layered(params, x):
    return jnp.tanh(x @ params["body"]) @ params["head"]


def call(model, x):
    return model(x)


def run(apply_fn=layered, params=START, **options):
    options = QUICK | {"prior_steps": 20, "draws": 200} | options
    return neural.train_and_certify(apply_fn, params, X, Y, **options)


def frozen(labels):
    return optax.multi_transform({"go": optax.adam(0.05), "stay": optax.set_to_zero()}, labels)


def by_path(stays):
    def label(path, _):
        return "stay" if stays(jax.tree_util.keystr(path, simple=True, separator="/")) else "go"

    return frozen(lambda tree: jax.tree.map_with_path(label, tree))


FREEZING_THE_BODY = {
    "labels": frozen({"body": "stay", "head": "go"}),
    "a word in the path": by_path(lambda path: "body" in path),
    "the whole path": by_path(lambda path: path == "body"),
    "all but one path": by_path(lambda path: path != "head"),
}


@pytest.mark.parametrize("name", FREEZING_THE_BODY)
def test_a_leaf_frozen_by_optax_stays_in_every_training(name, monkeypatch):
    optimizer = FREEZING_THE_BODY[name]
    monkeypatch.setattr(pb.Certified, "unless", lambda trained, untrained: trained)
    network = run(prior_optimizer=optimizer, optimizer=optimizer, predictor="deterministic")
    np.testing.assert_array_equal(network.posterior.mean["body"], START["body"])
    assert network.kl_by_leaf["body"] == 0 < network.kl_by_leaf["head"]
    assert (network.prior.mean["head"] != START["head"]).all()


@pytest.mark.slow
def test_the_same_holds_in_a_recursion_and_from_its_checkpoints(tmp_path):
    options = {"prior": "recursive", "stages": 2, "checkpoint": tmp_path}
    first, second = (run(optimizer=FREEZING_THE_BODY["labels"], **options) for _ in range(2))
    np.testing.assert_array_equal(first.posterior.mean["body"], START["body"])
    assert first.certificate == second.certificate and first.kl_by_leaf["head"] > 0


@pytest.mark.parametrize(
    "optimizer", [frozen(Gaussian("go", "stay")), by_path(lambda path: "log_scale" in path)]
)
def test_an_optimiser_for_the_posteriors_tree_gets_that(optimizer):
    prior = Gaussian(START, -1.0)
    found = neural.train_posterior(layered, prior, X, Y, optimizer=optimizer, **QUICK).posterior
    assert all(
        (found.log_scale[k] == -1).all() and (found.mean[k] != START[k]).all() for k in START
    )


def test_a_mask_may_name_both_a_layer_and_a_field():
    optimizer, prior = by_path(lambda path: "body" in path or "log_scale" in path), Gaussian(START)
    found = neural.train_posterior(layered, prior, X, Y, optimizer=optimizer, **QUICK).posterior
    assert not np.any(jax.tree.leaves(found.log_scale))
    assert [(found.mean[k] == START[k]).all() for k in ("body", "head")] == [True, False]


def test_a_layers_scale_is_not_the_log_scale():
    def apply_fn(params, x):
        return x @ params["w"] * params["scale"]

    prior = Gaussian({"w": START["head"], "scale": np.ones(2, np.float32)})
    optimizer = by_path(lambda path: "scale" in path)
    found = neural.train_posterior(apply_fn, prior, X, Y, optimizer=optimizer, **QUICK).posterior
    assert found.log_scale["w"].all() and not found.log_scale["scale"].any()


@pytest.mark.slow
def test_a_checkpoint_resumes_where_another_device_would_move_last_digits(tmp_path, monkeypatch):
    first, honest = run(checkpoint=tmp_path), _pipeline.typical_size
    monkeypatch.setattr(_pipeline, "typical_size", lambda weights: 1.00001 * honest(weights))
    assert run(checkpoint=tmp_path).certificate == first.certificate
    with pytest.raises(ValueError, match="checkpoint of another run"):
        run(checkpoint=tmp_path, prior_scale=0.1)


@pytest.fixture(params=["layer", "parameter", "dictionary", "equinox"])
def sharing(request):
    """A model that uses one 2 × 2 matrix twice, and a function that gives it under both names."""
    if request.param == "equinox":
        pair = tuple(eqx.nn.Linear(2, 2, use_bias=False, key=KEY) for _ in range(2))
        model = eqx.nn.Shared(pair, lambda p: p[1].weight, lambda p: p[0].weight)
        return (
            lambda m, x: jax.vmap(eqx.nn.Sequential(m()))(x),
            model,
            lambda m: [m.pytree[0].weight] * 2,
        )
    nnx = request.getfixturevalue("nnx")
    first, second = (nnx.Linear(2, 2, use_bias=False, rngs=nnx.Rngs(k)) for k in range(2))
    if request.param == "dictionary":
        model = {"a": first, "b": first}
        return lambda m, x: m["b"](m["a"](x)), model, lambda m: [m[k].kernel[...] for k in "ab"]
    second.kernel = first.kernel
    model = nnx.Sequential(first, first if request.param == "layer" else second)
    return call, model, lambda m: [layer.kernel[...] for layer in m.layers]


def test_a_shared_weight_stays_shared_and_pays_once(sharing, tmp_path):
    apply_fn, model, both = sharing
    network = run(apply_fn, model, prior="init", prior_scale=1.0, predictor="deterministic")
    np.testing.assert_array_equal(*both(network.params))
    (start, _), (mean, _) = both(model), both(network.posterior.mean)
    log_scale = both(network.posterior.log_scale)[0]
    kl = float(np.sum((mean - start) ** 2 + np.exp(2 * log_scale) - 1 - 2 * log_scale) / 2)
    assert [*network.kl_by_leaf.values()] == [pytest.approx(kl, 1e-4)] and kl > 0.01

    network.save(tmp_path / "network")
    loaded = neural.CertifiedNetwork.load(tmp_path / "network", apply_fn, model)
    np.testing.assert_array_equal(both(loaded.params), both(network.params))
    apart = jax.tree.map(lambda x: x, network.prior.mean)  # JAX's own copy knows no sharing
    again = apply_fn, loaded.posterior, Gaussian(apart), X, Y
    assert neural.certify_posterior(*again, key=KEY, params=model, draws=1).kl == pytest.approx(
        kl, 1e-4
    )


def test_a_shared_weight_answers_to_either_name_and_must_have_one_value(nnx):
    layer = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    model = nnx.Sequential(layer, layer)
    trained = neural.train_prior(call, model, X, Y, only="layers/1/kernel", **QUICK)
    assert trained.layers[0] is trained.layers[1] and (trained.layers[0].bias[...] == 0).all()
    assert (trained.layers[0].kernel[...] != layer.kernel[...]).all()
    apart = nnx.Sequential(layer, nnx.Linear(2, 2, rngs=nnx.Rngs(1)))
    certify = partial(neural.certify_posterior, call, prior=Gaussian(0.0), X=X, y=Y, key=KEY)
    with pytest.raises(ValueError, match="but the posterior's mean differs there"):
        certify(Gaussian(apart), params=model)
    with pytest.raises(ValueError, match="and params does not"):
        certify(Gaussian(model), params=apart)


def test_one_array_under_two_names_is_warned_of_unless_it_is_constant():
    with pytest.warns(UserWarning, match="'body' and 'head' are one array"):
        neural.train_prior(layered, dict.fromkeys(START, START["body"]), X, Y, **QUICK)
    neural.train_prior(layered, dict.fromkeys(START, np.ones((2, 2))), X, Y, **QUICK)


class Normalised(linen.Module):
    @linen.compact
    def __call__(self, x, frozen=True):
        return linen.Dense(2)(linen.BatchNorm(use_running_average=frozen)(x))


def nested(params, x):
    return Normalised().apply(params["body"], x)


@pytest.mark.parametrize("only", [None, "body"])
@pytest.mark.slow
def test_nested_running_statistics_stay_fixed(only):
    variables = Normalised().init(KEY, X)
    network = run(nested, {"body": variables}, only=only, prior="init")
    assert len(network.kl_by_leaf) == 4 and all("/params/" in name for name in network.kl_by_leaf)
    found = network.params["body"]["batch_stats"]
    assert jax.tree.all(jax.tree.map(np.array_equal, found, variables["batch_stats"]))


def test_so_do_those_of_equinox():
    def apply_fn(params, x):
        return jax.vmap(lambda row: params[0](row, params[1], inference=True)[0])(x)

    params = eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "batch", mode="batch")
    assert {*run(apply_fn, params, prior="init").kl_by_leaf} == {"0/weight", "0/bias"}


@pytest.mark.parametrize("way", ["posterior", "draw", "recursive", "whole"])
@pytest.mark.slow
def test_updated_running_statistics_need_vouching_for(way):
    fresh = Normalised().init(KEY, X)
    seen = fresh | Normalised().apply(fresh, X, frozen=False, mutable="batch_stats")[1]
    q, options = Gaussian({"body": {"params": fresh["params"]}}), {"X": X, "y": Y, "key": KEY}
    stage = {"stage_of_row": 0 * Y, "draws": 1}
    certify = {
        "posterior": partial(neural.certify_posterior, nested, q, q, draws=1, **options),
        "draw": partial(neural.certify_draw, nested, q, q, **options),
        "recursive": partial(neural.certify_recursive, nested, [q], q, **stage, **options),
        "whole": partial(run, nested, prior="init", steps=1),
    }[way]
    with pytest.raises(ValueError, match="running statistics in 'body/batch_stats/"):
        certify(params={"body": seen})
    certify(params={"body": seen}, held_out=True)
    certify(params={"body": fresh})


def test_a_posterior_over_a_whole_equinox_model_is_certified():
    model = eqx.nn.MLP(2, 2, 3, 1, key=KEY)
    posterior, prior = Gaussian.diagonal(model), Gaussian(model, np.log(2))
    given = lambda m, x: jax.vmap(m)(x), posterior, prior, X, Y
    certificate = neural.certify_posterior(*given, key=KEY, draws=1)
    assert certificate.kl == pytest.approx(17 * (np.log(2) + 1 / 8 - 1 / 2), 1e-6)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, bool])
def test_a_fixed_array_of_the_posteriors_own_is_refused(dtype):
    def apply_fn(params, x):
        return (x @ params["table"].astype(np.float32) - 0.5) * params["gain"]

    prior, posterior = (
        Gaussian({"table": k.astype(dtype), "gain": np.ones(1)}) for k in (0 * Y, Y)
    )
    rows = {"X": np.eye(len(Y)), "y": Y, "key": KEY}
    for certify in (
        partial(neural.certify_posterior, apply_fn, posterior, prior),
        partial(neural.certify_draw, apply_fn, posterior, Gaussian(0.0)),
        partial(neural.certify_recursive, apply_fn, [prior, posterior], prior, stage_of_row=Y),
    ):
        with pytest.raises(ValueError, match=r"'table' .* no KL pays for it"):
            certify(**rows)
    assert neural.certify_posterior(apply_fn, prior, prior, draws=1, **rows).bound > 0.4


@pytest.mark.parametrize("family", [Gaussian, Laplace])
@pytest.mark.parametrize("method", ["sample", "kl"])
def test_a_subclass_with_its_own_law_is_refused(family, method):
    own, plain = type("Own", (family,), {method: lambda *_: 0.0}), family(START)
    for posterior, prior in [(own(START), plain), (plain, own(START))]:
        for certify in (neural.certify_posterior, neural.certify_draw):
            with pytest.raises(TypeError, match=f"Own with its own {method}"):
                certify(layered, posterior, prior, X, Y, key=KEY)
    with pytest.raises(TypeError, match=f"Own with its own {method}"):
        neural.train_posterior(layered, neural.GridPrior(START, family=own), X, Y, **QUICK)


def test_a_subclass_that_only_adds_to_its_family_is_that_family():
    @dataclasses.dataclass(frozen=True)
    class Labelled(Gaussian):
        label: str = "mine"

    certify = partial(neural.certify_posterior, layered, X=X, y=Y, key=KEY, draws=1)
    assert certify(Labelled(START), Gaussian(0.0)) == certify(Gaussian(START), Labelled(0.0))


@pytest.mark.parametrize("classes", [1, 3])
@pytest.mark.slow
def test_scores_may_be_squeezed(classes):
    options = {"params": {"w": np.zeros((2, classes), np.float32)}, "prior": "init"}
    squeezed = run(lambda p, x: (x @ p["w"]).squeeze(), **options)
    assert squeezed.certificate == run(lambda p, x: x @ p["w"], **options).certificate
    assert squeezed.predict(X[:1]).shape == (1,)


def test_a_squeeze_that_breaks_a_single_row_is_named():
    with pytest.raises(ValueError, match=r"fails on one row.*squeeze"):
        run(lambda p, x: layered(p, x).squeeze()[:, :2])


def test_rounding_before_the_noise_cannot_memorise_labels():
    """Each row's score is a tie in float32, which the posterior breaks for no KL."""
    rows, half = 200, 2.0**-14  # half a unit in the last place of 1024
    inputs, labels = np.float32(np.c_[np.ones(rows), np.eye(rows)]), RNG.integers(2, size=rows)
    centre = np.float32(np.r_[1024, np.full(rows, half)])
    mean = np.float32(np.r_[1024, half * (1 + (2 * labels - 1) * 2.0**-20)])
    posterior, prior = (Gaussian.isotropic(w, scale=1e-6) for w in (mean, centre))
    given = lambda w, x: (x @ w - 1024.0) - half, posterior, prior, inputs, labels
    certificate = neural.certify_posterior(*given, key=KEY, draws=4000)
    assert certificate.kl < 1e-3 and certificate.empirical_risk == pytest.approx(0.5, abs=0.03)


def test_a_large_leaf_that_must_be_drawn_says_why_it_is_slow():
    posterior, rows = Gaussian(np.ones((300, 300), np.float32), -12.0), np.ones((2, 300))
    with pytest.warns(RuntimeWarning, match="drawn weight by weight"):
        given = lambda w, x: x @ w, posterior, posterior, rows, [0, 1]
        neural.certify_posterior(*given, key=KEY, draws=1)
