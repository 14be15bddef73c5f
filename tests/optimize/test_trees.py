"""`minimize` keeps to the user's own tree. The reference is a plain optax loop."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

from pbjax import minimize, sweep
from pbjax.posteriors import Gaussian

KEY, STEPS = jax.random.key(0), 12
START = {"prior": jnp.array([1.0, -1.0]), "net": {"w": jnp.ones((2, 2)), "bias": jnp.ones(2)}}
LABELS = {"prior": "stay", "net": "go"}


def objective(p, *_):
    net = p["net"]
    return 1 + jnp.sum((net["w"] - 3) ** 2) + jnp.sum((net["bias"] - p["prior"] - 2) ** 2)


def where(word):
    return lambda tree: jax.tree.map_with_path(lambda k, _: word in jax.tree_util.keystr(k), tree)


def frozen(inner, labels=LABELS):
    return optax.multi_transform({"go": inner, "stay": optax.set_to_zero()}, labels)


ADAM = optax.adam(0.1)
OPTIMISERS = {
    "a tree of labels": frozen(ADAM),
    "a function of the tree": frozen(ADAM, lambda p: {k: LABELS[k] for k in p}),
    "a mask by path": optax.chain(ADAM, optax.masked(optax.set_to_zero(), where("prior"))),
    "freeze": optax.chain(ADAM, optax.freeze({"prior": True, "net": False})),
    "weight decay": frozen(optax.adamw(0.1, weight_decay=1.0, mask=where("'w'"))),
    "clipped first": optax.chain(optax.clip_by_global_norm(1.0), frozen(optax.sgd(0.1))),
    "if finite": optax.apply_if_finite(frozen(ADAM), 3),
    "accumulating": optax.MultiSteps(frozen(ADAM), 2),
    "injected": optax.inject_hyperparams(lambda rate: frozen(optax.adam(rate)))(0.1),
    "a line search": optax.chain(frozen(optax.sgd(1.0)), optax.scale_by_backtracking_linesearch(9)),
}


def by_hand(optimizer, steps=STEPS):
    @jax.jit
    def step(params, state):
        value, grad = jax.value_and_grad(objective)(params)
        update = optimizer.update
        if isinstance(optimizer, optax.GradientTransformationExtraArgs):
            updates, state = update(grad, state, params, value=value, grad=grad, value_fn=objective)
        else:
            updates, state = update(grad, state, params)
        return optax.apply_updates(params, updates), state

    params, state = START, optimizer.init(START)
    for _ in range(steps):
        params, state = step(params, state)
    return params


def assert_close(found, expected):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, 1e-4), found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("key", [None, KEY], ids=["exact", "noisy"])
@pytest.mark.parametrize("name", OPTIMISERS)
def test_an_optimiser_does_what_it_does_in_a_plain_loop(name, key):
    found = minimize(objective, START, OPTIMISERS[name], steps=STEPS, key=key).params
    assert_close(found, by_hand(OPTIMISERS[name]))
    np.testing.assert_array_equal(found["prior"], START["prior"])


def test_the_same_holds_in_a_sweep_and_from_a_checkpoint(tmp_path):
    def cell(rate, delta):
        return minimize(objective, START, frozen(optax.adam(rate)), steps=STEPS)

    expected = by_hand(frozen(ADAM))
    assert_close(sweep(cell, posteriors={"rate": [0.01, 0.1]}, delta=0.05).best().params, expected)
    options = {"steps": STEPS, "checkpoint": tmp_path / "run.zip"}
    for _ in range(2):
        assert_close(minimize(objective, START, frozen(ADAM), **options).params, expected)
    with pytest.raises(ValueError, match="differs in its objective or optimiser"):
        minimize(objective, START, frozen(ADAM, {"prior": "go", "net": "stay"}), **options)


def test_labels_may_cover_leaves_that_are_not_trained():
    start = START | {"name": "mine", "count": jnp.int32(3)}
    optimizer = frozen(ADAM, LABELS | {"name": "stay", "count": "go"})
    found = minimize(objective, start, optimizer, steps=STEPS).params
    assert (found.pop("name"), found.pop("count")) == ("mine", 3)
    assert_close(found, by_hand(frozen(ADAM)))


def test_the_slope_in_a_frozen_leaf_does_not_keep_a_run_from_converging():
    def f(p):
        return objective(p) + 10 + p["prior"].sum()

    assert minimize(f, START, frozen(optax.sgd(0.2)), steps=200).converged


def test_lookahead_gets_the_gradient_of_its_fast_parameters():
    start = optax.LookaheadParams.init_synced({"w": jnp.zeros(2)})
    optimizer = optax.lookahead(optax.sgd(0.25), 2, 0.5)
    fit = minimize(lambda p, _: jnp.sum((p.fast["w"] - 4) ** 2), start, optimizer, steps=2, key=KEY)
    np.testing.assert_allclose(fit.params.slow["w"], 1.5)  # halfway to 0 → 2 → 3


def test_a_shared_layer_trains_as_one(nnx):
    layer = nnx.Linear(1, 1, use_bias=False, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))

    def f(model, *_):
        return (model(jnp.ones(1))[0] - 9) ** 2 + 1

    twice = nnx.Sequential(layer, layer)
    step = minimize(f, twice, optax.sgd(0.01), steps=1).params
    assert step.layers[0] is step.layers[1] and layer.kernel[0, 0] == 1
    assert step.layers[0].kernel[0, 0] == pytest.approx(1 + 0.01 * 2 * 8 * 2)  # of (w² − 9)²
    assert minimize(f, twice).params.layers[1].kernel[0, 0] == pytest.approx(3, 1e-3)


def test_a_posterior_and_a_prior_that_start_from_one_module_stay_apart(nnx):
    layer = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    start = {"posterior": Gaussian(layer), "prior": Gaussian(layer)}
    optimizer = frozen(ADAM, {"posterior": "go", "prior": "stay"})
    with pytest.warns(UserWarning, match="it will train as two"):
        fit = minimize(lambda p: (p["posterior"].mean.bias[0] - 1) ** 2, start, optimizer)
    assert fit.params["prior"].mean.bias[0] == 0 and fit.params["posterior"].mean.bias[0] > 0.9


def test_an_axis_of_models_that_share_a_weight_is_not_silently_untied(nnx):
    layer = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    axes = {"posteriors": {"model": [nnx.Sequential(layer, layer)] * 2}, "delta": 0.05}
    with pytest.warns(UserWarning, match="the axis 'model' shares"):
        sweep(lambda model, delta: model(jnp.ones(1))[0], **axes)


def test_a_dropout_rate_is_no_parameter():
    def f(model):
        return (model[0] - 1) ** 2 + model[1].p ** 2

    weight, dropout = minimize(f, (0.0, eqx.nn.Dropout(0.25))).params
    assert dropout.p == 0.25 and weight == pytest.approx(1, 1e-3)


@pytest.mark.parametrize("key", [None, KEY], ids=["exact", "noisy"])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_trains_and_keeps_its_type(dtype, key):
    def f(w, *_):
        assert w.dtype == dtype
        return ((w - 3) ** 2).sum()

    fit = minimize(f, jnp.ones(2, dtype), optax.adam(1e-3), steps=6000, key=key)
    assert fit.params.dtype == dtype and (abs(fit.params - 3) < 0.05).all()


def test_an_update_from_earlier_gradients_alone_is_not_frozen():
    late = optax.GradientTransformation(optax.tree.zeros_like, lambda new, old, _=None: (old, new))
    fit = minimize(lambda w: 1 + (w - 3) ** 2, 0.0, optax.chain(late, optax.sgd(0.1)))
    assert fit.converged and fit.params == pytest.approx(3, 1e-3)


def test_an_array_of_another_library_trains():
    start = {"w": pd.Series([3.0, 4.0]), "b": 1.0}
    fit = minimize(lambda p: 1 + jnp.sum((p["w"] - 1) ** 2) + p["b"] ** 2, start)
    np.testing.assert_allclose(fit.params["w"], 1, 1e-3)
