"""What a problem makes of its rows: copies, splits, foreign columns, and losses that read them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.special import ndtr

import pbjax as pb
from pbjax.posteriors import Gaussian

KEY, N, PRIOR = jax.random.key(0), 200, Gaussian(0.0)
RNG = np.random.default_rng(0)
X, Y = RNG.uniform(size=(N, 4)), RNG.choice([-1.0, 1.0], N)
THRICE = X[RNG.permutation(3 * N) % N]


def first(h, row):
    return row[0]


def firsts(posterior, rows):
    return rows[:, 0]


@pytest.mark.parametrize("side", ["upper", "lower"])
@pytest.mark.parametrize("bound", ["seeger", partial(pb.bounds.chromatic, chi=2), "martingale_kl"])
def test_copies_count_once_unless_they_are_vouched_to_be_chance(bound, side):
    problem = partial(pb.Problem.exact, firsts, THRICE, PRIOR, bound=bound, side=side)
    for groups, n in [(None, N), ("independent", 3 * N)]:
        found = problem(groups=groups).certify(Gaussian(2.0))
        expected = pb.certify(X[:, 0].mean(), 2.0, n, 0.05, bound=bound, side=side)
        assert found.n == n and found.bound == pytest.approx(expected.bound, rel=1e-6)
        assert found.verify() and "cop" in " ".join(found.assumptions)


def test_the_bound_on_all_rows_is_kept_where_it_is_the_looser():
    rows = np.r_[X, np.repeat(X[[X[:, 0].argmax()]], 1000, axis=0)]
    found = pb.Problem.exact(firsts, rows, PRIOR).certify(PRIOR)
    assert found.n == len(rows) and found.empirical_risk == pytest.approx(rows[:, 0].mean())


@pytest.mark.parametrize("method", ["certify", "certify_quantile", "certify_cvar"])
def test_sampled_certificates_count_copies_once(method):
    options = {} if method == "certify" else {"thresholds": np.linspace(0, 0.9, 91), "tail": 0.4}
    copied, plain = (
        getattr(pb.Problem(first, rows, PRIOR), method)(PRIOR, key=KEY, draws=6000, **options)
        for rows in (THRICE, X)
    )
    assert copied.n == N and copied.bound == pytest.approx(plain.bound) and copied.bound < 1


def test_a_risk_given_the_past_allows_for_copies_but_not_for_those_in_the_prior():
    for bound in ("martingale_hoeffding", partial(pb.bounds.martingale_kl, drift=True)):
        assert pb.Problem.exact(firsts, THRICE, PRIOR, bound=bound).certify(PRIOR).n == 3 * N
        seen, unseen = pb.Rows(THRICE).split(0.3, key=KEY)
        found = pb.Problem.exact(firsts, unseen, PRIOR, bound=bound).certify(PRIOR)
        assert found.n == len(set(unseen.data[:, 0]) - set(seen.data[:, 0]))


@pytest.mark.parametrize("bound", ["seeger", "martingale_hoeffding"])
def test_a_part_of_a_split_brings_its_assumptions(bound):
    _, part = pb.Rows(X).split(0.3, key=KEY)
    found = pb.Problem.exact(firsts, part, PRIOR, bound=bound).certify(PRIOR)
    assert found.n == 140 and set(part.assumptions) <= set(found.assumptions)


def test_the_objective_weighs_the_kl_as_the_bound_on_the_originals_does():
    problem = pb.Problem.exact(firsts, THRICE, PRIOR)
    expected = pb.bounds.seeger_objective(X[:, 0].mean(), 2.0, N, 0.05)
    assert float(problem.objective(Gaussian(2.0))) == pytest.approx(float(expected), rel=1e-4)


def test_timestamps_do_not_wrap():
    times = 1_700_000_000_000 + RNG.integers(0, 10**10, N)
    problem = pb.Problem.exact(lambda q, t: ndtr((t - 1.7e12) / 1e10), times, PRIOR)
    risk = float(np.mean(ndtr((times - 1.7e12) / 1e10)))
    assert problem.certify(PRIOR).empirical_risk == pytest.approx(risk)
    expected = pb.bounds.seeger_objective(risk, 0.0, N, 0.05)
    assert float(jax.jit(problem.objective)(PRIOR)) == pytest.approx(float(expected), rel=1e-4)


class Tensor:
    """What torch's tensors and polars' series offer: a type of their own, and a way to NumPy."""

    def __init__(self, values):
        self.values, self.dtype, self.shape = values, "int64 of another library", values.shape

    def __array__(self, dtype=None, copy=None):
        return self.values


@pytest.mark.parametrize("kind", ["Int64", "category", Tensor])
def test_columns_of_other_libraries_are_read(kind):
    labels = (Y > 0).astype(int)
    column = Tensor(labels) if kind is Tensor else pd.Series(labels, dtype=kind)
    problem = pb.Problem(lambda h, row: row[0][row[1]], (X, column), PRIOR)
    found = problem.certify(PRIOR, key=KEY, draws=N)
    assert found.empirical_risk == pytest.approx(X[np.arange(N), labels].mean())
