import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pbjax as pb

X = np.float32(np.random.default_rng(0).normal(3, 2, (24, 3)))
Y = X[:, 0] - X[:, 1]


def linen():
    model = nn.Sequential([nn.Dense(2, False), nn.BatchNorm(False, momentum=0.8), nn.Dense(1)])

    def objective(params, stats, batch):
        variables = {"params": params, "batch_stats": stats}
        out, new = model.apply(variables, batch[0], mutable="batch_stats")
        return jnp.mean((out[:, 0] - batch[1]) ** 2), new["batch_stats"]

    variables = jax.jit(model.init)(jax.random.key(0), X)
    return objective, variables["params"], variables["batch_stats"]


def equinox():
    def objective(model, state, batch):
        out, state = jax.vmap(model, (0, None), (0, None), axis_name="rows")(batch[0], state)
        return jnp.mean((out.sum(axis=1) - batch[1]) ** 2), state

    return objective, *eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "rows", mode="batch")


@pytest.mark.slow
@pytest.mark.parametrize("library", [linen, equinox])
def test_batch_statistics_are_those_of_a_loop_written_by_hand(library):
    objective, params, state = library()
    optimizer = optax.sgd(0.02, momentum=0.5)
    fit = pb.minimize(objective, params, optimizer, steps=12, data=(X, Y), state=state)

    @eqx.filter_jit
    def step(params, state, moments):
        with_gradient = eqx.filter_value_and_grad(objective, has_aux=True)
        (value, state), gradient = with_gradient(params, state, (X, Y))
        updates, moments = optimizer.update(gradient, moments)
        return eqx.apply_updates(params, updates), state, moments, value

    moments = optimizer.init(eqx.filter(params, eqx.is_inexact_array))
    for k in range(12):
        params, state, moments, value = step(params, state, moments)
        assert fit.trace[k] == pytest.approx(float(value), 1e-4)
    assert jax.tree.structure(fit.state) == jax.tree.structure(state)
    ends = [(fit.params, fit.state), (params, state)]
    found, expected = (jax.tree.leaves(eqx.filter(end, eqx.is_array)) for end in ends)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-4, 1e-6)


def tally(x, state, batch, key, fails_at=-1):
    """The state counts the steps, and sums the rows that they saw."""
    value = jnp.where(state["steps"] == fails_at, jnp.nan, jnp.mean((x - batch) ** 2) + state["x"])
    new = {"steps": state["steps"] + 1, "total": state["total"] + batch.sum(), "x": x}
    return value, (new, {"steps": state["steps"], "x": x})


def count(objective=tally, total=0.0, **options):
    state, data = {"steps": 0, "total": total, "x": 0.0}, np.float32(np.arange(12))
    options |= {"data": data, "batch_size": 4, "key": jax.random.key(0), "has_aux": True}
    return pb.minimize(objective, 0.0, optax.sgd(0.25), steps=9, state=state, **options)


def test_each_step_updates_the_state_once_and_a_checkpoint_holds_it(tmp_path):
    for _ in range(2):
        fit = count(checkpoint=tmp_path / "run.zip")
        assert (fit.state["steps"], fit.state["total"]) == (9, 3 * 66)
        assert fit.traces["steps"].tolist() == [*range(10)]
    with pytest.raises(ValueError, match="differs in its state"):
        count(total=1.0, checkpoint=tmp_path / "run.zip")


def test_a_run_that_meets_nan_returns_the_state_of_its_best_point():
    fit = jax.vmap(lambda at: count(lambda *xs: tally(*xs, at)))(jnp.array([4, -1]))
    assert fit.status[0] == "nan" and fit.state["steps"][1] == 9
    best = int(fit.state["steps"][0])
    assert best < 4 and fit.params[0] == fit.traces["x"][0, best]


def test_a_sweep_certifies_the_state_that_it_trained():
    def cell(prior, delta):
        def objective(x, state):
            key, draw = jax.random.split(state["key"])
            return (x - prior) ** 2, {"key": key, "noise": jax.random.uniform(draw, (), float)}

        state = {"key": jax.random.key(0), "noise": 0.0}
        fit = pb.minimize(objective, 0.0, optax.sgd(0.1), steps=3, state=state)
        return {"risk": fit.state["noise"], "kl": fit.params**2, "n": 100, "params": fit.params}

    found = pb.sweep(cell, priors={"prior": [0.0, 1.0]}, delta=0.05)
    certificate = found.best().certificate  # a training repeated in float64 would draw other noise
    assert certificate.empirical_risk == pytest.approx(float(found.outputs["risk"][0]), 1e-9)
    assert not any("float32" in words for words in certificate.assumptions)


@pytest.mark.parametrize(
    ("new", "optimizer", "message"),
    [
        (lambda s: s, None, "line search"),
        (lambda s: s, optax.lbfgs(), "line search"),
        (lambda s: (s, s), optax.sgd(0.1), "a tree like state"),
        (lambda s: {"mean": s["mean"] + 0.5}, optax.sgd(0.1), r"state\['mean'\] is int32\[\]"),
    ],
)
def test_a_state_without_meaning_is_refused(new, optimizer, message):
    with pytest.raises(ValueError, match=message):
        pb.minimize(lambda x, state: (x**2, new(state)), 1.0, optimizer, state={"mean": 0})
