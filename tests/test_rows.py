"""`Rows`: its checks, its split, and the pair of bounds for rows that may be copies."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats
from sklearn.ensemble import RandomForestClassifier

import pbjax as pb

KEY = jax.random.key(0)


def table(seed=0, n=200, columns=8):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(n, columns)), rng.integers(2, size=n)


def copied(arrays, times, seed=0):
    n = len(arrays[0])
    order = np.random.default_rng(seed).permutation(round(n * times)) % n
    return tuple(array[order] for array in arrays)


def binomial_tail(errors, n):
    return stats.beta.ppf(0.95, errors + 1, n - errors)


@pytest.mark.parametrize(
    ("value", "words"),
    [(np.nan, "NaN in row 3"), (-np.inf, "-inf in row 3"), (1e60, "overflows float32")],
)
def test_a_cell_that_is_no_finite_number_is_refused_by_its_row(value, words):
    X, y = table()
    X[3, 1] = value
    with pytest.raises(ValueError, match=words):
        pb.Rows((X, y))


def test_whole_numbers_reach_jax_unchanged():
    times = 1_700_000_000_000 + np.arange(5)
    data = pb.Rows({"times": times, "small": np.arange(5)}).data
    assert data["times"].dtype == float and data["times"].tolist() == times.tolist()
    assert data["small"].dtype.kind == "i"
    with pytest.raises(ValueError, match="overflows int32"):
        pb.Rows(times * 10**6)
    with jax.enable_x64(True):
        assert pb.Rows(times * 10**6).data.dtype == np.int64


def test_a_table_keeps_its_column_names():
    X, y = table(columns=2)
    rows = pb.Rows((pd.DataFrame(X, columns=["b", "a"]), pd.Series(y, dtype="Int64")))
    assert rows.columns == rows.split(0.5, key=KEY)[1].columns == ("b", "a")
    assert pb.Rows((X, y)).columns is None


def test_a_split_is_a_partition_that_ignores_the_order_of_the_rows():
    X, y = table()
    first, second = pb.Rows((X, y)).split(0.3, key=KEY)
    assert (len(first), second.n) == (60, 140)
    assert sorted([*first.index, *second.index]) == [*range(200)]
    np.testing.assert_array_equal(second.data[0], X[second.index])
    order = np.argsort(y)
    again, _ = pb.Rows((X[order], y[order])).split(0.3, key=KEY)
    np.testing.assert_array_equal(order[again.index], first.index)
    assert set(pb.Rows((X, y)).split(0.3, key=jax.random.key(1))[0].index) != set(first.index)
    assert all("hash of the rows" in part.assumptions[-1] for part in (first, second))


def test_one_typed_key_splits_sorted_samples_at_random():
    """The number of ones in a part is then hypergeometric. By position it would never vary."""
    y = np.arange(40) >= 20
    parts = (pb.Rows((table(seed, 40)[0], y)).split(0.5, key=KEY)[0] for seed in range(200))
    ones, law = [part.data[1].sum() for part in parts], stats.hypergeom(40, 20, 20)
    assert abs(np.mean(ones) - law.mean()) < 0.4 and 0.7 < np.var(ones) / law.var() < 1.4


def test_a_part_of_a_part_has_its_positions_in_the_original():
    X, _ = table()
    inner = pb.Rows(X).split(0.5, key=KEY)[1].split(0.5, key=KEY)[0]
    np.testing.assert_array_equal(inner.data, X[inner.index])


def test_a_group_stays_on_one_side():
    groups = np.random.default_rng(0).integers(10, size=200)
    first, second = pb.Rows(table(), groups=groups).split(0.3, key=KEY)
    assert (first.n, second.n) == (3, 7)
    assert not set(groups[first.index]) & set(groups[second.index])
    assert first.weights.sum() == pytest.approx(1)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: pb.Rows(table(), groups=np.arange(200) % 2), "count as n = 2"),
        (lambda: pb.Rows(table(), groups="patient"), "each row's subject, or 'independent'"),
        (lambda: pb.Rows(table(n=3)).split(0.1, key=KEY), "3 rows are too few"),
        (lambda: pb.Rows(table()).split(1, key=KEY), "fraction must be"),
        (lambda: pb.Rows(table()).with_data(table(n=3)), "these 200 rows"),
    ],
)
def test_a_mistake_is_named(make, words):
    with pytest.raises(ValueError, match=words):
        make()


def counted_by(rows):
    return [counted.n for counted in rows.countings]


def chance_repeats(rng):
    levels = rng.integers(4, size=(2000, 4))
    one_hot = np.hstack([np.eye(k)[rng.integers(k, size=2000)] for k in (10, 5)])
    yield levels, levels.sum(axis=1) > 6
    yield one_hot, rng.integers(2, size=2000)
    yield rng.normal(size=2000).round(2)
    yield rng.random(2000) < 0.3
    yield rng.poisson(0.3, (2000, 6)) * np.pi
    yield np.zeros((2000, 2)), rng.integers(2, size=2000)


def test_repeats_that_chance_explains_cost_nothing():
    for seed in range(20):
        for data in chance_repeats(np.random.default_rng(seed)):
            assert counted_by(pb.Rows(data)) == [2000]


@pytest.mark.parametrize("columns", [1, 2, 8])
@pytest.mark.parametrize("times", [1.1, 3])
def test_copies_are_seen_unless_they_are_vouched_for(columns, times):
    data = copied(table(n=1000, columns=columns), times)
    assert counted_by(pb.Rows(data)) == [round(1000 * times), 1000]
    assert counted_by(pb.Rows(data, groups="independent")) == [round(1000 * times)]


def test_a_part_counts_only_the_rows_that_the_other_part_lacks():
    first, second = pb.Rows(copied(table(), 2)).split(0.5, key=KEY)
    for own, other in ((first, second), (second, first)):
        kept = own.data[0][own.countings[1].rows, 0].tolist()
        assert sorted(kept) == sorted(set(own.data[0][:, 0]) - set(other.data[0][:, 0]))
        assert counted_by(own.with_data(np.zeros(200))) == [200, len(kept)]


def test_a_part_that_only_repeats_the_other_certifies_nothing():
    _, second = pb.Rows(copied(table(n=20), 100)).split(0.5, key=KEY)
    found = second.certified(lambda counted: pb.certify(0.1, 1.0, counted.n, 0.05))
    assert (found.bound, found.vacuous) == (1, True) and found.verify()
    with pytest.raises(ValueError, match='groups="independent"'):
        counted_by(second)


FORMS = {
    "array": lambda X: X,
    "sparse": sparse.csr_array,
    "mixed table": lambda X: pd.DataFrame(X).assign(word="a", gap=np.nan),
    "texts": lambda X: [str(row) for row in X],
}


@pytest.mark.parametrize("form", FORMS)
def test_the_certificate_is_the_looser_of_two_binomial_tails(form):
    X, y = table()
    many, labels = copied((X, y), 3)
    arguments = (lambda _: 1 * (many[:, 0] > 0)), FORMS[form](many), labels
    errors = np.sum((X[:, 0] > 0) != y)
    found = pb.certify_holdout(*arguments)
    assert found.n == 200 and found.bound == pytest.approx(binomial_tail(errors, 200))
    assert found.verify() and "looser of the bounds on all 600" in found.assumptions[0]
    vouched = pb.certify_holdout(*arguments, groups="independent")
    assert vouched.bound == pytest.approx(binomial_tail(3 * errors, 600))


def test_one_common_row_that_the_model_misses_keeps_its_weight():
    """Half of all draws are that row, so the distinct rows alone would certify 1.5%."""
    X = np.vstack([table(n=300)[0], np.zeros((300, 8))])
    found = pb.certify_holdout(lambda X: np.zeros(len(X), int), X, 1 * ~X.any(axis=1))
    assert found.n == 600 and found.bound == pytest.approx(binomial_tail(300, 600))
    assert "the 301 distinct" in found.assumptions[0]


@pytest.mark.parametrize(
    "certify",
    [
        pb.certify_holdout,
        lambda forest, *rows: (
            pb.models.vote.certify_ensemble(forest.estimators_, *rows).certificate
        ),
    ],
)
def test_a_part_of_a_split_tells_which_rows_a_forest_saw_a_copy_of(certify):
    seen, unseen = pb.Rows(copied(table(n=300), 2)).split(0.7, key=KEY)
    found = certify(RandomForestClassifier(10, random_state=0).fit(*seen.data), unseen, None)
    assert found.bound > 0.5 and found.n == len(set(unseen.data[0][:, 0]) - set(seen.data[0][:, 0]))


def test_copied_losses_count_once_unless_they_are_simple_fractions():
    (losses,) = copied([np.random.default_rng(0).random((60, 200))], 50)
    found = pb.models.finite.select(losses)  # every model's true mean loss is a half
    for certificate in (found.certificate, found.best_certificate):
        assert certificate.n == 60 and certificate.bound > 0.5
    thirds = np.random.default_rng(0).integers(4, size=(3000, 1)).repeat(200, axis=1) / 3
    assert pb.models.finite.select(thirds).certificate.n == 3000
