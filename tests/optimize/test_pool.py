"""The loop that retires finished runs gives what a plain loop gives, for less work."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from pbjax import minimize, sweep
from pbjax._jaxpr.loops import CPU_GROUP, while_loop


def test_one_slow_run_does_not_keep_the_others_stepping():
    calls = []

    def step(x):
        jax.debug.callback(lambda _: calls.append(1), x)
        return x + 1

    ends = np.array([20] + [1] * 199)
    found = jax.vmap(lambda end: while_loop(lambda x: x < end, step, jnp.int32(0)))(ends)
    np.testing.assert_array_equal(found, ends)
    assert len(calls) <= CPU_GROUP * 21 < 200 * 20


def test_nested_batches_with_a_matrix_for_each_entry_of_one_of_them():
    matrices = np.array([0.5, 0.25], np.float32)[:, None, None] * np.eye(128, dtype=np.float32)
    floors = 0.9 * 0.5 ** (np.arange(60) % 7)

    def run(matrix, floor):
        return while_loop(lambda x: x[0] > floor, lambda x: matrix @ x, jnp.ones(128))[0]

    expected = [[r ** np.ceil(np.log(f) / np.log(r)) for f in floors] for r in (0.5, 0.25)]
    inner = jax.vmap(jax.vmap(run, (None, 0)), (0, None))(matrices, floors)
    outer = jax.vmap(jax.vmap(run, (0, None)), (None, 0))(matrices, floors)
    np.testing.assert_array_equal([inner, outer.T], [expected] * 2)


@pytest.mark.slow
def test_warm_starts_reach_the_same_minima_in_fewer_steps(x64):
    def fit(shift, centre, warm_start):
        def objective(w):
            return jnp.sum(jnp.arange(1.0, 7) * jnp.cosh(w - centre - shift))

        return minimize(objective, jnp.zeros(6), warm_start=warm_start)

    shifts, centres = jnp.linspace(0, 0.01, 4), jnp.linspace(1, 3, 32)
    cold, warm = (
        jax.vmap(jax.vmap(fit, (None, 0, None)), (0, None, None))(shifts, centres, x)
        for x in (False, True)
    )
    np.testing.assert_allclose(warm.params[..., 0], shifts[:, None] + centres, atol=1e-6)
    assert warm.converged.all() and (warm.steps[0] == cold.steps[0]).all()
    assert warm.steps[1:].mean() < 0.7 * cold.steps[1:].mean()
    with pytest.raises(ValueError, match="warm_start is for the default L-BFGS"):
        minimize(jnp.square, 1.0, optax.sgd(0.1), warm_start=True)


@pytest.mark.slow
def test_a_sweep_with_warm_starts_shares_no_code_with_one_without():
    def steps(warm_start):
        def cell(centre, delta):
            def objective(w):
                return jnp.sum(jnp.arange(1.0, 7) * jnp.cosh(w - centre - delta))

            return minimize(objective, jnp.zeros(6), warm_start=warm_start)

        axes = {"over": {"centre": np.linspace(1, 3, 32)}, "delta": [0.01, 0.02, 0.03]}
        return sweep(cell, **axes).outputs.steps.mean()

    assert steps(True) < 0.8 * steps(False)
