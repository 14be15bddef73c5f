"""Executables are shared by structure, so programs that differ in any way must not share one."""

import subprocess
import sys
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pbjax as pb
from pbjax._jaxpr.compilation import compile_for
from pbjax.estimators import PACBayesClassifier, PACBayesRegressor
from pbjax.models import bandits, finite, linear
from pbjax.posteriors import FullGaussian, Gaussian


def doubled_by(factor):
    f = jax.custom_jvp(lambda x: x * factor)
    f.defjvp(lambda primals, tangents: (f(*primals), tangents[0] * factor))
    return f


FAMILIES = {
    "literal": lambda k: lambda x: x + (1 + k * 1e-6),
    "whole number": lambda k: lambda x: jnp.clip(x, 0, 2 + k),
    "sign of zero": lambda k: lambda x: jnp.copysign(x, -0.0 if k else 0.0),
    "operand order": lambda k: lambda x: (lambda a, b: a - b if k else b - a)(x, x * x),
    "parameter": lambda k: lambda x: x ** (2 + k),
    "closed-over array": lambda k: lambda x: x * np.array([1.0, k]),
    "array inside jit": lambda k: jax.jit(lambda x: x * np.array([1.0, k])),
    "branch": lambda k: lambda x: jax.lax.cond(x[0] > 0, lambda: x * k, lambda: x),
    "loop": lambda k: lambda x: jax.lax.fori_loop(0, 3, lambda _, y: y * (k + 2), x),
    "custom derivative": lambda k: doubled_by(k + 2),
    "callback": lambda k: lambda x: jax.pure_callback(lambda y: np.asarray(y) * k, x, x),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_near_twins_keep_their_own_results(family):
    x = jnp.array([2.0, 3.0])
    first, second = (compile_for(FAMILIES[family](k), x)(x) for k in (0, 1))
    assert not np.array_equal(first, second)
    np.testing.assert_array_equal(second, FAMILIES[family](1)(x))


def softmax_policy(u):
    log = u[:, :1], u[:, 1] > 0.5, u[:, 2] > 0.2, np.full(len(u), 0.5)
    bandits.learn_softmax_policy(*log, n_actions=2, floor=0.5, passes=1, key=jax.random.key(0))


CALLS = {
    "test_set": lambda u: pb.certify_holdout(lambda x: x > 0.1, u[:, 0], u[:, 0] > 0.2),
    "transductive": lambda u: pb.bounds.transductive(u[0, 0], 1.0, 100, 0.05, unlabelled=50),
    "coin_betting": lambda u: finite.select(u, bound="coin_betting"),
    "kernel_ridge": lambda u: linear.kernel_ridge(u, u[:, 0], target_range=(0, 1), sigma=1),
    "softmax": softmax_policy,
}


@pytest.mark.parametrize("call", CALLS)
def test_new_data_of_the_same_size_compile_nothing(call, caplog):
    first, second = np.random.default_rng(0).random((2, 100, 3))
    CALLS[call](first)
    with jax.log_compiles():
        jax.jit(lambda x: x + 1)(1)  # to show that the log is heard
        CALLS[call](second)
    assert caplog.text.count("Finished XLA compilation") == 1


@pytest.mark.parametrize("options", [{}, {"optimizer": optax.adam(0.1)}], ids=["L-BFGS", "Adam"])
def test_an_array_that_trained_in_float32_is_still_exact_in_float64(options):
    X = np.random.default_rng(0).normal(size=(20, 3))
    pb.minimize(lambda w: ((w * X - 1) ** 2).sum(), np.zeros(3), steps=5, **options)
    with jax.enable_x64(True):
        np.testing.assert_array_equal(jnp.ones(X.shape) * X, X)


@pytest.mark.parametrize("estimator", [PACBayesClassifier(), PACBayesRegressor()], ids=repr)
def test_a_fit_to_other_rows_of_one_size_compiles_nothing(estimator, caplog):
    def fit(seed):
        X = np.random.default_rng(seed).normal(size=(60, 2))
        estimator.fit(X, 1 * (X[:, 0] > 0))

    fit(0)
    with jax.log_compiles():
        fit(1)
    assert "Finished XLA compilation" not in caplog.text


@pytest.fixture
def compilations(caplog):
    """How many programs a piece of work compiles."""

    def count(work):
        caplog.clear()
        with jax.log_compiles():
            work()
        return caplog.text.count("Finished XLA compilation")

    assert count(lambda: jax.jit(lambda x: x + 1)(1)) == 1
    return count


def notebook_cell(kind, delta=0.05, cap=5, scale=2, rate=0.01, steps=100, fewer=1):
    rng, key = np.random.default_rng(0), jax.random.key(0)
    n = int(fewer * {"small": 100, "long": 5000}.get(kind, 400))
    X = rng.normal(size=(n, 3))
    rows, prior = (
        (X, X @ [2, -1, 0] + rng.normal(size=n)),
        Gaussian.isotropic(np.zeros(3), scale=scale),
    )
    options = {"delta": delta, "loss_range": (0, cap)}
    if kind in ("exact", "long", "exact with Adam"):

        def losses(q, rows):
            squares = (rows[0] @ q.mean - rows[1]) ** 2 + jnp.exp(2 * q.log_scale) * 3
            return cap * squares / (squares + cap)

        problem, start = pb.Problem.exact(losses, rows, prior, **options), prior
    else:
        options["groups"] = np.arange(n) // 2 if kind == "groups" else None
        loss = lambda w, row: jnp.clip(abs(row[0] @ w - row[1]), 0, cap)  # noqa: E731
        problem, start = pb.Problem(loss, rows, prior, **options), FullGaussian.from_gaussian(prior)
    fit = problem.train(start, optax.adam(rate) if "Adam" in kind else None, key=key, steps=steps)
    return problem.certify(fit.params, key=key, draws=5000).bound


@pytest.mark.parametrize(
    "kind",
    [
        "sampled",
        "exact",
        *(
            pytest.param(kind, marks=pytest.mark.slow)
            for kind in ("sampled with Adam", "exact with Adam", "small", "groups", "long")
        ),
    ],
)
def test_an_edit_compiles_nothing_and_changes_the_bound(kind, compilations):
    bounds = [notebook_cell(kind)]
    edits = {"delta": 0.5, "cap": 2, "scale": 1, "steps": 7, "fewer": 0.95}
    for name, value in (edits | ({"rate": 1} if "Adam" in kind else {})).items():
        edited = lambda: bounds.append(notebook_cell(kind, **{name: value}))  # noqa: B023, E731
        assert compilations(edited) == 0, name
    assert len(set(bounds)) == len(bounds)


def test_a_training_compiles_its_objective_once():
    """A callback in the objective marks each copy of it."""

    def objective(w, *key):
        jax.debug.callback(lambda: None)
        return 1 + (w - 3) ** 2

    def copies(**options):
        train = jax.jit(lambda w: pb.minimize(objective, w, **options))
        return train.lower(0.0).compile().as_text().count("custom_call_target=")

    assert copies() == copies(optimizer=optax.adam(0.1)) == copies(key=jax.random.key(0)) == 1


@pytest.mark.slow
def test_an_origin_fit_to_fewer_rows_compiles_nothing(compilations):
    X = np.random.default_rng(0).normal(size=(768, 3))

    def fit(rows):
        PACBayesClassifier(prior="origin").fit(X[:rows], X[:rows, 0] > 0)

    fit(768)
    assert compilations(lambda: fit(730)) == 0


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["plain", "jitted"])
def test_a_changed_rule_for_a_derivative_is_noticed(wrap):
    def end(centre):
        square = jax.custom_jvp(lambda x: x * x)
        square.defjvps(lambda tangent, _, x: 2 * (x - centre) * tangent)
        return pb.minimize(wrap(square), 4.0, optax.sgd(0.25), steps=1).params

    assert [end(0.0), end(2.0)] == [2, 3]


def test_frozen_weights_are_not_copied_on_the_host():
    frozen = np.random.default_rng(0).standard_normal((4000, 1000), np.float32)
    rows, prior = frozen[:8] + 1, Gaussian.diagonal(np.zeros(1000, np.float32))
    problem = pb.Problem(lambda w, x: jax.nn.sigmoid((frozen @ (x * w)).mean()), rows, prior)
    train = lambda: problem.train(prior, key=jax.random.key(0), steps=2, batch_size=4)  # noqa: E731
    train()
    tracemalloc.start()
    try:
        train()
        assert tracemalloc.get_traced_memory()[1] < frozen.nbytes / 2
    finally:
        tracemalloc.stop()


CROWDED = """
import mmap, pathlib, jax.numpy as jnp, pbjax as pb
def maps():
    return pathlib.Path("/proc/self/maps").read_bytes().count(b"\\n")
def fit(size):
    pb.minimize(lambda w: jnp.cosh(w - 1).sum(), jnp.zeros(size))
fit(1)
before = maps()
fit(2)
each, limit = maps() - before, int(pathlib.Path("/proc/sys/vm/max_map_count").read_text())
taken = [mmap.mmap(-1, 4096) for _ in range(limit - maps() - 6 * each - 1000)]
for size in range(3, 12 + 1000 // each):
    fit(size)
"""


@pytest.mark.slow
def test_a_process_does_not_run_out_of_memory_maps():
    limit = Path("/proc/sys/vm/max_map_count")
    if not limit.exists() or int(limit.read_text()) > 2**17:
        pytest.skip("this system has no limit on memory maps that a test can reach")
    assert subprocess.run([sys.executable, "-c", CROWDED]).returncode == 0
