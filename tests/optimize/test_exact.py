import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize, special

from pbjax import _progress, bounds, minimize
from pbjax.optimize._exact import Curvature
from pbjax.posteriors import Categorical

N = 400
rng = np.random.default_rng(0)
X = rng.normal(size=(N, 5))
X = X / np.linalg.norm(X, axis=1, keepdims=True) * np.sign(X[:, :1] + 0.3 * rng.normal(size=(N, 1)))


def objective(bound, delta=0.05):
    return lambda w: bound(jax.scipy.special.ndtr(-X @ w).mean(), w @ w / 2, N, delta)


@pytest.fixture(scope="module")
def smallest_bound():
    """By SciPy alone, with the moment n + 1."""

    def bound(w):
        q, c = special.ndtr(-X @ w).mean(), (w @ w / 2 + np.log((N + 1) / 0.05)) / N
        excess = lambda p: special.rel_entr(q, p) + special.rel_entr(1 - q, 1 - p) - c  # noqa: E731
        return optimize.brentq(excess, q, 1 - 1e-12, xtol=1e-15)

    return optimize.minimize(bound, np.zeros(5), tol=1e-9).fun


def seeger(*figures):
    return bounds.seeger(*figures, moment="n+1")


def seeger_objective(*figures):
    return bounds.seeger_objective(*figures, moment="n+1")


def far_start(kl_over_n):
    return jnp.full(5, -np.sqrt(2 * kl_over_n * N / 5), jnp.float32).at[0].multiply(-1)


def test_reaches_the_minimum_that_scipy_finds(smallest_bound, x64):
    fit = minimize(objective(seeger), jnp.zeros(5))
    assert fit.converged and fit.status == "converged"
    assert fit.value == pytest.approx(smallest_bound, rel=1e-9)
    assert fit.value == pytest.approx(float(objective(seeger)(fit.params)), rel=1e-13)
    assert len(fit.trace) == fit.steps + 1 < 40
    assert fit.trace[0] > 0.5 and fit.trace.min() == fit.value


@pytest.mark.parametrize(("bound", "kl_over_n"), [(seeger, 12), (seeger_objective, 50)])
def test_recovers_from_a_saturated_start_in_float32(bound, kl_over_n, smallest_bound):
    assert objective(seeger)(far_start(kl_over_n)) == 1
    fit = minimize(objective(bound), far_start(kl_over_n))
    assert fit.converged and fit.params.dtype == jnp.float32
    assert objective(seeger)(fit.params) == pytest.approx(smallest_bound, rel=1e-4)


@pytest.mark.parametrize(
    ("bound", "optimizer"),
    [
        (seeger, None),
        (seeger, optax.adam(0.1)),
        (lambda *figures: bounds.catoni(*figures, c=1.0), None),
        (lambda *figures: jnp.minimum(1, bounds.mcallester(*figures)), None),
    ],
)
def test_a_saturated_bound_never_counts_as_converged(bound, optimizer):
    fit = minimize(objective(bound), far_start(500), optimizer, steps=50)
    assert not fit.converged and fit.status == "saturated"


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [optax.lbfgs(), optax.adam(0.1), optax.chain(optax.clip(1.0), optax.sgd(20.0, momentum=0.8))],
)
def test_any_optimiser(optimizer, smallest_bound):
    fit = minimize(objective(seeger), jnp.zeros(5), optimizer, steps=3000)
    assert fit.converged
    assert fit.value == pytest.approx(smallest_bound, rel=1e-4)


def test_the_step_limit_is_not_convergence():
    fit = minimize(objective(seeger), jnp.zeros(5), optax.sgd(1e-9), steps=7)
    assert (fit.status, fit.steps, len(fit.trace)) == ("step limit", 7, 8)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-10, 1.0, 1e10])
def test_the_scale_of_the_objective_does_not_matter(scale):
    fit = minimize(
        lambda x: scale * (1 + (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2), [-1.2, 1.0]
    )
    assert fit.converged
    np.testing.assert_allclose(fit.params, 1, atol=3e-3)


@pytest.mark.parametrize("start", [0.0, 3.0])
def test_a_minimum_of_zero_converges(start):
    fit = minimize(lambda x: jnp.sum((x - 3) ** 2 * jnp.arange(1, 4)), jnp.full(3, start))
    assert fit.converged
    np.testing.assert_allclose(fit.params, 3, atol=1e-3)


def test_any_pytree_with_its_other_leaves_held_fixed():
    start = {"w": np.zeros(2, np.float32), "power": 2, "link": jnp.tanh, "b": (0.0,)}

    def f(p, data):
        return 1 + jnp.sum((p["link"](p["w"]) - data) ** p["power"]) + (p["b"][0] - 1) ** 2

    fit = minimize(f, start, data=np.array([0.5, -0.2]))
    assert fit.params["power"] == 2 and fit.params["link"] is jnp.tanh
    np.testing.assert_allclose(np.tanh(fit.params["w"]), [0.5, -0.2], atol=1e-3)
    assert fit.params["b"][0] == pytest.approx(1, abs=1e-3)


@pytest.mark.slow
def test_a_trained_categorical_is_the_gibbs_posterior(x64):
    losses, prior = np.array([0.10, 0.11, 0.13, 0.2]), Categorical.uniform(4)
    fit = minimize(
        lambda q: bounds.catoni(q.weights @ losses, q.kl(prior), 100, 0.05, c=0.5), prior
    )
    np.testing.assert_allclose(fit.params.weights, special.softmax(-50 * losses), atol=1e-6)


@pytest.mark.slow
def test_under_vmap_each_run_matches_its_own():
    deltas = jnp.array([1e-6, 0.05, 2.0])
    fits = jax.vmap(lambda delta: minimize(objective(seeger, delta), jnp.zeros(5)))(deltas)
    assert fits.status.tolist() == ["converged", "converged", "nan"]
    assert fits.trace.shape == (3, 1001) and np.isnan(fits.trace[0, -1])
    alone = minimize(objective(seeger, 1e-6), jnp.zeros(5))
    assert fits.value[0] == pytest.approx(float(alone.value), rel=1e-5)


@pytest.mark.parametrize("optimizer", [None, optax.sgd(0.3)])
def test_nan_is_reported_and_the_best_finite_point_kept(optimizer):
    with pytest.warns(RuntimeWarning, match="NaN"):
        fit = minimize(lambda x: jnp.where(x < 1, 5 - x, jnp.nan), 0.0, optimizer)
    assert fit.status == "nan" and not fit.converged
    assert 0.89 < fit.params < 1 and fit.value == pytest.approx(5 - float(fit.params))


def test_a_changed_closure_is_noticed():
    settings = {"centre": 1.0}

    def f(x):
        return 1 + (x - settings["centre"]) ** 2

    minimize(f, 0.0)
    settings["centre"] = 2.0
    assert minimize(f, 0.0).params == pytest.approx(2, abs=1e-3)


def test_new_data_compiles_nothing(caplog):
    def run(centre):
        return minimize(lambda x: 1 + jnp.sum((x - centre) ** 2), jnp.zeros(2))

    run(np.ones(2, np.float32))
    with jax.log_compiles():
        fit = run(np.full(2, 4, np.float32))
    assert "Finished XLA compilation" not in caplog.text
    np.testing.assert_allclose(fit.params, 4, atol=1e-3)


@pytest.mark.parametrize(("progress", "delay"), [(True, 0), (False, 0), (True, 60)])
def test_only_long_runs_show_a_bar(progress, delay, monkeypatch, capsys, terminal):
    monkeypatch.setattr(_progress, "_SECONDS_BEFORE_BAR", delay)
    minimize(lambda x: 1 + x**2, 1.0, optax.sgd(1e-3), steps=20, progress=progress)
    out, err = capsys.readouterr()
    assert not out and ("/20" in err) == (progress and not delay)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((jnp.sin, jnp.zeros(2)), {}, "must return one number"),
        ((jnp.sin, 0), {}, "no floating-point leaf"),
        ((jnp.sin, 0.0, optax.adam), {}, "optimizer must be like"),
        ((jnp.sin, 0.0), {"steps": 0}, "steps must be"),
        ((jnp.sin, 0.0), {"batch_size": 2}, "batches need data"),
        ((jnp.sin, 0.0), {"batch_size": 2, "data": (np.ones(3), np.ones(4))}, "share a first axis"),
    ],
)
def test_bad_arguments(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        minimize(*arguments, **options)


def test_the_remembered_steps_give_the_direction_of_the_two_loops(x64):
    """optax has the usual recursion. More steps are made than are remembered."""
    root = np.random.default_rng(0).normal(size=(30, 30))
    ours, theirs = Curvature.unknown(jnp.zeros(30)), optax.scale_by_lbfgs()
    points = np.random.default_rng(1).normal(size=(25, 30))
    slopes = points @ root @ root.T + points**3
    _, state = theirs.update(slopes[0], theirs.init(points[0]), points[0])
    for k in range(1, 25):
        ours = ours.after(points[k] - points[k - 1], slopes[k] - slopes[k - 1], jnp.array(True))
        expected, state = theirs.update(slopes[k], state, points[k])
        np.testing.assert_allclose(ours.uphill(slopes[k]), expected, atol=1e-10)


def test_a_trace_longer_than_one_compiled_call_is_whole():
    fit = minimize(lambda x: -x, 0.0, optax.sgd(1.0), steps=5000)
    np.testing.assert_array_equal(fit.trace, -np.arange(5001))


def test_a_frozen_leaf_may_have_no_slope():
    rules = {"w": optax.sgd(0.25), "m": optax.set_to_zero()}
    optimizer = optax.multi_transform(rules, {"w": "w", "m": "m"})
    start = {"w": 0.0, "m": jnp.zeros(2)}
    fit = minimize(lambda p: 1 + (p["w"] - 3) ** 2 + jnp.linalg.norm(p["m"]), start, optimizer)
    assert fit.converged and fit.params["w"] == pytest.approx(3, abs=1e-3)


def test_an_objective_can_stop_an_outer_gradient():
    def scaled(c):
        return c * minimize(lambda x: 1 + (x - jax.lax.stop_gradient(c)) ** 2, 0.0).params

    assert jax.grad(scaled)(3.0) == pytest.approx(3, abs=1e-3)
