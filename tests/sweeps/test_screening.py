"""Screening leaves most cells out, and changes no result."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

from pbjax import Problem, bounds, posteriors, sweep
from pbjax.sweeps import _chunks
from pbjax.sweeps._tables import BestCells

LIMITS = _chunks._CPU
MUS, ETAS = np.geomspace(0.1, 40, 61), np.linspace(0, 30, 23)
AXES = {"posteriors": {"mu": MUS}, "delta": [0.001, 0.05, 0.3], "priors": {"eta": ETAS}}


@pytest.fixture(autouse=True)
def chunks(monkeypatch):
    """Small grids are screened, in small chunks. This lists the chunks that were evaluated."""
    monkeypatch.setattr("pbjax.sweeps._sweep.FEWEST_SCREENED", 1)
    monkeypatch.setattr(
        _chunks, "_CPU", LIMITS._replace(bytes=2**14, floor_bytes=2**12, screened=300)
    )
    seen, add = [], BestCells.add
    monkeypatch.setattr(BestCells, "add", lambda *given: seen.append(given[1]) or add(*given))
    return seen


def figures(mu, eta, delta):
    return {"risk": 0.1 + 0.4 / (1 + mu), "kl": (mu - eta) ** 2 / 2 + mu, "n": 500}


def failing(mu, eta, delta):
    """Its worst cells fail, in both ways, and its best ones tie."""
    kl = jnp.where(mu + eta > 65, jnp.nan, jnp.where(mu + eta < 0.11, -1, abs(mu - eta) // 3))
    return {"risk": jnp.where(abs(mu - 5) < 2, 0.1, 0.4), "kl": kl, "n": 500}


def sampled(mu, eta, delta):
    return figures(mu, eta, delta) | {"draws": 1000}


def rewarded(mu, eta, delta):
    return figures(mu, eta, delta) | {"risk": 0.9 - 0.4 / (1 + mu)}


def measured(mu, eta, delta):
    prior = posteriors.Gaussian.diagonal(eta * jnp.ones(1), scale=1.0)
    loss = lambda q, x: 0.1 + 0.4 / (1 + x * q.mean[0])  # noqa: E731
    problem = Problem.exact(loss, np.ones(500), prior, delta=delta)
    return problem.measure(posteriors.Gaussian.diagonal(mu * jnp.ones(1), scale=1.0))


def assert_as_the_whole_grid(fn, keep, **options):
    screened, whole = sweep(fn, **AXES, keep=keep, **options), sweep(fn, **AXES, **options)
    sign = 1 if whole.side == "upper" else -1
    rows = whole.values.transpose(1, 0, 2).reshape(3, -1)
    order = np.argsort(sign * rows, axis=1, kind="stable")[:, :keep]
    np.testing.assert_allclose(screened.values, np.take_along_axis(rows, order, 1), rtol=1e-13)
    np.testing.assert_array_equal(screened.index["mu"] * len(ETAS) + screened.index["eta"], order)
    assert screened.counts == whole.counts
    assert screened.best().certificate[1] == whole.best().certificate[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "keep", "options"),
    [
        (figures, 1, {}),
        (failing, 5, {}),
        (figures, 2, {"weights": {"eta": 0.5 ** np.arange(23, 0, -1)}}),
        (figures, 1, {"bound": functools.partial(bounds.catoni, c=0.5)}),
        (sampled, 1, {"delta_mc": 0.01}),
        (rewarded, 3, {"side": "lower"}),
        (measured, 1, {}),
    ],
)
def test_the_best_cells_are_those_of_the_whole_grid(x64, chunks, fn, keep, options):
    assert_as_the_whole_grid(fn, keep, **options)
    assert 0 < sum(len(box[0]) * len(box[1]) * len(box[2]) for box in chunks) < 0.7 * 61 * 3 * 23


def test_a_grid_that_is_vacuous_everywhere_keeps_its_first_cells(x64):
    assert_as_the_whole_grid(lambda mu, eta, delta: {"risk": 0.5, "kl": 1e9 + eta, "n": 9}, 4)


def test_a_users_bound_need_not_grow_with_the_kl(x64):
    def own(risk, kl, n, delta):
        return risk + 1 / (9 + kl)

    assert_as_the_whole_grid(figures, 1, bound=own)


def test_a_failed_cell_in_a_large_chunk_is_counted(monkeypatch):
    monkeypatch.setattr(_chunks, "_CPU", LIMITS._replace(screened=2**13))

    def fn(mu, eta, delta):
        return {"risk": 0.1 + mu / 200, "kl": jnp.where(eta == 7, jnp.nan, mu + eta), "n": 500}

    axes = {"posteriors": {"mu": np.arange(64.0)}, "priors": {"eta": np.arange(4096.0)}}
    assert sweep(fn, **axes, delta=0.05, keep=1).counts["nan"] == 64


def test_a_bound_with_a_grid_need_not_loosen_as_delta_shrinks(x64):
    def fn(mu, eta, delta):
        return {"risk": 0.1 - mu / 1e6, "kl": 0 * eta + 1, "n": 306}

    assert_as_the_whole_grid(
        fn, 1, bound="hoeffding", weights={"eta": np.geomspace(1e-9, 0.01, 23)}
    )
