import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from pbjax import bounds, minimize
from pbjax.posteriors import Gaussian


def test_every_row_weighs_the_same_when_batches_do_not_divide_the_data():
    # Each step moves the coordinates of the rows in its batch by one.
    fit = minimize(
        lambda counts, rows: -counts[rows].sum(),
        jnp.zeros(10),
        optax.sgd(1.0),
        data=np.arange(10),
        batch_size=4,
        steps=25,
    )
    np.testing.assert_array_equal(fit.params, 10)


@pytest.mark.parametrize("wrap", [lambda run: run, jax.jit], ids=["concrete", "jitted"])
@pytest.mark.parametrize("steps", [1000, 1001], ids=["between passes", "within a pass"])
def test_the_value_is_the_mean_over_all_rows(wrap, steps):
    data = np.array([0.0] * 9 + [10.0])
    options = {"data": data, "batch_size": 3, "steps": steps}
    fit = wrap(lambda: minimize(lambda x, batch: jnp.mean((x - batch) ** 2), 0.0, **options))()
    assert fit.params == pytest.approx(1, abs=0.1)
    assert fit.value == pytest.approx(np.mean((float(fit.params) - data) ** 2), rel=1e-5)


@pytest.mark.slow
def test_a_sampled_objective_finds_the_conjugate_posterior():
    """Expected negative log-likelihood plus KL is least at Bayes' posterior."""
    data = np.random.default_rng(0).normal(2, 1, 24)

    def free_energy(posterior, batch, key):
        draws = jax.vmap(posterior.sample)(jax.random.split(key, len(batch)))
        return len(data) * jnp.mean((batch - draws) ** 2) / 2 + posterior.kl(Gaussian(0.0))

    def run(seed):
        key = jax.random.key(seed)
        return minimize(free_energy, Gaussian(0.0), data=data, batch_size=8, key=key, steps=3000)

    fit = run(0)
    assert fit.status == "step limit" and fit.steps == 3000 and np.isfinite(fit.trace).all()
    assert fit.params.mean == pytest.approx(data.sum() / 25, abs=0.03)
    assert np.exp(fit.params.log_scale) == pytest.approx(0.2, rel=0.1)
    assert run(0).params.mean == fit.params.mean != run(1).params.mean
    stacked = jax.vmap(run)(jnp.arange(2))
    assert stacked.params.mean[0] == pytest.approx(float(fit.params.mean), rel=1e-4)


def test_a_trace_that_still_falls_has_not_converged():
    def f(x, key):
        return (x - 100) ** 2 + jax.random.normal(key)

    assert minimize(f, 0.0, key=jax.random.key(0), steps=200).status == "step limit"


def test_a_saturated_noisy_bound_has_not_converged():
    def f(w, key):
        return bounds.seeger(jax.random.uniform(key), w**2, 10, 0.05)

    assert minimize(f, 100.0, key=jax.random.key(0), steps=100).status == "saturated"


def test_a_run_that_diverges_keeps_its_best_point():
    rate = optax.piecewise_constant_schedule(0.1, {100: 1000})

    def f(x, key):
        return (x - 3) ** 2 + 1e-3 * jax.random.uniform(key) * x

    with pytest.warns(RuntimeWarning, match="NaN"):
        fit = minimize(f, 0.0, optax.sgd(rate), key=jax.random.key(0))
    assert fit.status == "nan" and 100 < fit.steps < 130
    assert fit.params == pytest.approx(3, abs=0.05)
    assert fit.value == pytest.approx((float(fit.params) - 3) ** 2 + 1.5e-3, abs=5e-4)


@pytest.mark.parametrize("n", [7, 100, 1024])
def test_each_pass_is_a_new_shuffle_of_all_rows(n):
    def first_row(w, rows):
        return w**2, rows[0]

    fit = minimize(first_row, 1.0, data=np.arange(n), batch_size=1, steps=40 * n, has_aux=True)
    passes = np.asarray(fit.traces[:-1], int).reshape(40, n)
    assert (np.sort(passes) == np.arange(n)).all() and len(np.unique(passes, axis=0)) > 35
    # A row is as likely in one place as in another, and does not follow from its neighbour.
    assert abs(np.corrcoef(passes.ravel(), np.tile(np.arange(n), 40))[0, 1]) < 0.7 / n**0.5
    following = np.corrcoef(passes[:, 1:].ravel(), passes[:, :-1].ravel())[0, 1]
    assert abs(following + 1 / (n - 1)) < 0.7 / n**0.5


def test_a_range_is_data_like_any_other():
    data = range(100, 120, 2)
    fit = minimize(lambda x, rows: jnp.mean((x - rows) ** 2), 109.0, data=data, batch_size=50)
    assert fit.params == pytest.approx(109, abs=0.01)
