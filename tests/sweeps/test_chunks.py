"""Chunks and the reducing mode change no result."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pbjax import bounds, mean_loss, minimize, sweep
from pbjax.models.linear import gibbs_risk

MUS, ETAS, DELTAS = np.linspace(0.5, 9, 13), np.arange(5.0), np.array([0.01, 0.05, 0.1])
AXES = {"posteriors": {"mu": MUS}, "delta": DELTAS, "priors": {"eta": ETAS}}


def cell(mu, eta, delta, xp=jnp):
    """It has ties, infinities and failures."""
    value = xp.round(xp.sin(3 * mu) + xp.cos(2 * eta + 40 * delta), 1)
    return xp.where(mu + eta > 11, xp.nan, xp.where(mu + eta < 1, xp.inf, value))


TRUTH = cell(MUS[:, None, None], ETAS, DELTAS[:, None] / 5, np)


@pytest.mark.parametrize("batch_size", [1, 7, 100])
def test_any_batch_size_gives_every_cell(x64, batch_size):
    grid = sweep(cell, **AXES, batch_size=batch_size)
    np.testing.assert_allclose(grid.values, TRUTH, atol=1e-14)
    assert grid.counts == {"ok": 180, "nan": 15} == _counted(grid.status)


def _counted(status):
    return dict(zip(*np.unique(status, return_counts=True), strict=True))


@pytest.mark.parametrize(("keep", "batch_size"), [(1, 7), (4, 20), (40, None), (1000, 50)])
def test_keep_gives_the_head_of_a_stable_sort(x64, keep, batch_size):
    def fn(mu, eta, delta):
        return {"value": cell(mu, eta, delta), "both": jnp.stack([mu, eta])}

    grid = sweep(fn, **AXES, keep=keep, batch_size=batch_size)
    rows = TRUTH.transpose(1, 0, 2).reshape(3, -1)
    order = np.argsort(rows, axis=1, kind="stable")[:, :keep]
    np.testing.assert_allclose(grid.values, np.take_along_axis(rows, order, 1), atol=1e-14)
    found = ~np.isnan(grid.values)
    np.testing.assert_array_equal(grid.index["mu"], np.where(found, order // 5, -1))
    np.testing.assert_array_equal(grid.outputs["both"][found][:, 1], ETAS[order % 5][found])
    np.testing.assert_array_equal(grid.best().at["eta"], ETAS[order[:, 0] % 5])
    assert grid.dims == ("delta", "rank") and grid.counts["nan"] == np.isnan(TRUTH).sum()
    np.testing.assert_array_equal(grid.to_pandas().mu[found.ravel()], MUS[order // 5][found])


@pytest.mark.parametrize("axes", [{}, {"over": {"x": [1.0, 2.0]}}])
@pytest.mark.parametrize("keep", [None, 2])
def test_a_grid_with_nothing_to_choose(axes, keep):
    best = sweep(lambda delta, x=1.0: x * delta, **axes, delta=0.25, keep=keep).best()
    np.testing.assert_allclose(best.value, [0.25, 0.5] if axes else 0.25, rtol=1e-6)


def test_work_on_one_axis_or_none_is_not_repeated_for_other_chunks():
    seen = {"mu": [], "eta": [], "data": []}

    def noted(name, x):
        def note(x):
            seen[name] += x.ravel().tolist()
            return x

        return jax.pure_callback(note, x, x, vmap_method="expand_dims")

    @jax.jit
    def fn(mu, eta, delta):
        return noted("mu", mu) * noted("eta", eta) + noted("data", jnp.array(3.0))

    mus, etas = np.arange(8.0), np.arange(4.0)
    grid = sweep(fn, posteriors={"mu": mus}, priors={"eta": etas}, delta=0.05, batch_size=4)
    np.testing.assert_array_equal(grid.values, np.outer(mus, etas) + 3)
    assert seen == {"mu": mus.tolist(), "eta": etas.tolist(), "data": [3]}


def test_one_compilation_whatever_the_remainder_and_none_for_new_numbers(caplog):
    def run(n, shift):
        def fn(mu, eta, delta):
            return {"risk": 0.31 / (1 + mu), "kl": (mu - eta) ** 2, "n": n}

        axes = {"posteriors": {"mu": MUS + shift}, "priors": {"eta": ETAS}, "delta": 0.05 + shift}
        with jax.log_compiles():
            grid = sweep(fn, **axes, batch_size=11)
        return grid.values[-1, -1], caplog.text.count("Finished XLA compilation")

    assert run(500, 0.0)[1] == 1
    value, compilations = run(700, 0.01)
    assert compilations == 1
    assert value == pytest.approx(float(bounds.seeger(0.31 / 10.01, 5.01**2, 700, 0.012)), rel=1e-5)


def test_the_default_bounds_memory_over_cells_and_examples():
    largest = []

    def loss(mu, batch):
        losses = jax.nn.sigmoid(mu * batch)
        note = lambda x: largest.append(x.nbytes) or x  # noqa: E731
        return jax.pure_callback(note, losses, losses, vmap_method="expand_dims")

    data, mus = np.linspace(-1, 2, 9000), np.linspace(0, 1, 9000)
    grid = sweep(
        lambda mu, delta: mean_loss(lambda batch: loss(mu, batch), data),
        posteriors={"mu": mus},
        delta=0.05,
        devices="cpu",
    )
    assert max(largest) <= 2**26 < 4 * 4096 * len(mus)
    assert grid.values[-1] == pytest.approx(np.mean(1 / (1 + np.exp(-data))), rel=1e-5)


def test_a_grid_too_large_to_hold_says_what_to_do():
    axes = {name: np.arange(10_000.0) for name in "abcd"}
    with pytest.raises(MemoryError, match="pass keep="):
        sweep(lambda a, b, c, d, delta: a + b + c + d, posteriors=axes, delta=0.05)


@pytest.mark.parametrize("batch_size", [1, 4, 5, 99])
def test_mean_loss_and_its_gradient(x64, batch_size):
    x, y = np.arange(10.0), np.cos(np.arange(10))

    def mean(w):
        return mean_loss(lambda b: (w * b[0] - b[1]) ** 2, (x, y), batch_size=batch_size)

    expected = np.mean((2 * x - y) ** 2), np.mean(2 * x * (2 * x - y))
    np.testing.assert_allclose(jax.value_and_grad(mean)(2.0), expected, rtol=1e-14)
    with pytest.raises(ValueError, match="loss gave shape"):
        mean_loss(jnp.mean, x, batch_size=batch_size)


def test_a_traced_gibbs_risk_of_many_rows_is_the_plain_one(x64):
    rng = np.random.default_rng(0)
    X, y, w = rng.normal(size=(20_001, 2)), rng.choice([-1, 1], 20_001), np.array([1.0, -2])
    assert float(jax.jit(gibbs_risk)(w, X, y)) == pytest.approx(float(gibbs_risk(w, X, y)), 1e-13)


def test_keys_belong_to_cells():
    def draws(**options):
        return sweep(lambda key, **_: jax.random.uniform(key), **AXES, **options).values

    key = jax.random.key(3)
    whole = draws(key=key)
    assert len(np.unique(whole)) == whole.size
    np.testing.assert_array_equal(draws(key=jax.random.PRNGKey(3), batch_size=7), whole)
    for i, j, k in itertools.product([0, 12], [1], [4]):
        own = jax.random.fold_in(jax.random.fold_in(jax.random.fold_in(key, i), j), k)
        assert whole[i, j, k] == jax.random.uniform(own)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": 0}, "keep must be"),
        ({"batch_size": 2.5}, "batch_size must be a whole"),
        ({"key": 0}, "key must be like"),
        ({"devices": "abacus"}, "no device of the kind 'abacus'"),
        ({"devices": []}, "list of JAX devices"),
        ({"keep": 1, "over": {"rank": [1]}}, "rename the axis 'rank'"),
        ({"weights": {"mu": MUS}}, "not among priors or choices"),
        ({"weights": {"eta": [0.3] * 5}}, "total at most 1, got 1.5"),
        ({"weights": {"eta": [0.5] * 2}}, "each of 5 entries"),
        ({"weights": {"eta": [0, 0.1, 0.1, 0.1, 0.1]}}, "must be positive"),
        ({"weights": {"eta": [1e-40, 0.1, 0.1, 0.1, 0.1]}}, "underflows float32"),
        ({"delta_mc": 0.01}, '"draws"'),
        ({"delta_mc": 0.95}, "total less than 1"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sweep(cell, **AXES, **options)


@pytest.mark.parametrize("progress", [True, False])
def test_the_bar_counts_cells(progress, monkeypatch, capsys, terminal):
    monkeypatch.setattr("pbjax._progress._SECONDS_BEFORE_BAR", 0)
    sweep(cell, **AXES, batch_size=100, progress=progress)
    assert ("/195" in capsys.readouterr().err) == progress


def test_a_log_file_gets_no_bar(monkeypatch, capsys):
    monkeypatch.setattr("pbjax._progress._SECONDS_BEFORE_BAR", 0)
    sweep(cell, **AXES, batch_size=100)
    assert not capsys.readouterr().err


def test_many_best_cells_of_a_long_slice_are_those_of_a_stable_sort():
    values = np.random.default_rng(0).integers(900, size=9001).astype(np.float32)
    values[::7] = np.nan
    grid = sweep(lambda x, delta: x, posteriors={"x": values}, delta=0.05, keep=40)
    np.testing.assert_array_equal(grid.index["x"], np.argsort(values, kind="stable")[:40])


def test_data_that_all_trainings_share_does_not_shrink_their_chunks(monkeypatch):
    X, y = np.ones((20_000, 400)), np.ones(20_000)

    def train(eta, delta):
        return minimize(lambda w: gibbs_risk(w, X, y) + eta * w @ w, np.ones(400))

    def stop(cell, program, chunking, *_):
        raise InterruptedError(chunking.chunk)

    monkeypatch.setattr("pbjax.sweeps._sweep.ChunkLoop", stop)
    with pytest.raises(InterruptedError) as stopped:
        sweep(train, priors={"eta": np.arange(64.0)}, delta=0.05, devices="cpu")
    assert stopped.value.args[0][0] >= 32
