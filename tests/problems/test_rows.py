"""What a problem makes of its rows: copies, splits, foreign columns, and losses that read them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy.special import ndtr

import pbjax as pb
from pbjax.posteriors import Categorical, Gaussian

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


def reading(array, data):
    """A problem whose loss reads this array, and whose risk is a half."""
    return pb.Problem(lambda h, row: (h * jnp.asarray(array)).sum() > 0, data, PRIOR)


PIXELS = RNG.integers(4, size=(N, 5, 5)).astype(np.uint8)
SEEN, UNSEEN = pb.Rows((X, Y)).split(0.5, key=KEY)
SHORT = RNG.choice(10, N) / 10  # so few values that any two samples share them all
OWN = {
    "the array": (X, (X, Y)),
    "a transposed copy": (jnp.array(X.T), (X, Y)),
    "a cast": (X.astype(jnp.bfloat16), (X, Y)),
    "one column": (X[:, 2], (X, Y)),
    "the labels": (Y > 0, (X, Y)),
    "sorted labels": (np.sort(Y), (X, np.sort(Y))),
    "standardised columns": ((X - X.mean(0)) / X.std(0), (X, Y)),
    "landmarks": (X[::20, :3], (X, Y)),
    "landmarks among images": (PIXELS[5:35].reshape(30, -1), PIXELS),
    "the table of a part": (X, UNSEEN),
    "the labels of that table": (Y, UNSEEN),
    "the table of a slice": (X, X[50:]),
    "a short table": (np.round(X[:20], 1), np.round(X[:20], 1)),
    "copied rows": (THRICE, THRICE),
}
OTHERS = {
    "the other part": (np.c_[SEEN.data], UNSEEN),
    "the other part's copies": (THRICE[:300], THRICE[300:]),
    "other draws of few values": (SHORT[:100], SHORT[100:]),
    "other images": (PIXELS[:100], PIXELS[100:]),
    "as many numbers": (RNG.uniform(size=N), (X, Y)),
    "a grid beside a time": (np.linspace(0, 1, N), (np.arange(N), np.sort(X[:, 0]))),
    "a list of all outputs": (np.eye(1000), np.eye(1000)[RNG.choice(1000, N)]),
}


@pytest.mark.parametrize("name", OWN)
def test_a_loss_that_closes_over_its_rows_is_refused(name):
    with pytest.raises(ValueError, match="holds the problem's own rows"):
        reading(*OWN[name]).certify(PRIOR, key=KEY)


@pytest.mark.parametrize("name", OTHERS)
def test_a_loss_may_close_over_other_arrays(name):
    found = reading(*OTHERS[name]).certify(PRIOR, key=KEY, draws=1000)
    assert found.empirical_risk == pytest.approx(0.5, abs=0.06)


def test_rows_are_found_in_nested_calls_and_by_every_way_to_a_certificate():
    inner = jax.jit(lambda x: ndtr(x @ X.T @ Y))

    def nested(_, x):
        return jax.lax.scan(lambda c, _: (c, inner(x)), 0, length=1)[1][0]

    drawn, closed = pb.Problem(nested, X, PRIOR), pb.Problem.exact(nested, X, PRIOR)
    for call in (
        lambda: closed.certify(PRIOR),
        lambda: drawn.certify_cvar(PRIOR, [0.5], tail=0.5, key=KEY),
        lambda: jax.jit(drawn.measure)(PRIOR, key=KEY),
        lambda: jax.jit(lambda x: reading(x, x).measure(PRIOR, key=KEY))(X),
    ):
        with pytest.raises(ValueError, match="holds the problem's own rows"):
            call()


def test_a_posterior_or_a_compression_may_hold_the_rows():
    dual = Gaussian(Y / 10)
    for build, loss in [
        (pb.Problem.exact, lambda q, x: firsts(q, x) + 0 * q.mean.sum()),
        (pb.Problem, lambda h, x: first(h, x) + 0 * h.sum()),
    ]:
        assert build(loss, np.c_[X, Y], PRIOR).certify(dual, key=KEY, draws=N).kl == pytest.approx(
            1
        )
    bound, prior = partial(pb.bounds.sample_compression, size=1), Categorical.uniform(N)
    problem = pb.Problem(lambda h, x: x[0] < jnp.asarray(X)[h, 0], X, prior, bound=bound)
    assert problem.certify(prior, key=KEY, draws=2000).empirical_risk == pytest.approx(
        0.5, abs=0.05
    )


def test_row_numbers_do_not_stand_in_for_rows_but_drawn_identifiers_may():
    def problem(numbers):
        return pb.Problem(lambda h, i: jnp.asarray(X)[i, 0], numbers, PRIOR)

    for numbers in (np.arange(N), np.arange(20), RNG.permutation(N)[:150]):
        with pytest.raises(ValueError, match=r"row numbers.*data=\(X, y\)"):
            problem(numbers).certify(PRIOR, key=KEY)
    drawn = RNG.choice(N, N)
    found = problem(drawn).certify(PRIOR, key=KEY, draws=N)
    assert found.empirical_risk == pytest.approx(X[drawn, 0].mean())
