"""Which rows a network's certificate counts: splits, copies, old checkpoints and named columns."""

import json
import shutil

import jax
import numpy as np
import pandas as pd
import pytest
import released
from scipy import stats

from pbjax import Rows
from pbjax.models import neural
from pbjax.posteriors import Gaussian

KEY, N, RNG = jax.random.key(0), 120, np.random.default_rng(0)
Y = RNG.integers(2, size=N)
X = np.float32(RNG.normal(size=(N, 2)) + np.outer(2 * Y - 1, [1.5, 0]))
COPIES = RNG.permutation(2 * N) % N
POSTERIOR, PRIOR = Gaussian(np.float32([2, 0]), -1.0), Gaussian(0.0)


def score(w, x):
    return x @ w


def run(X=X, y=Y, apply_fn=score, params=0 * POSTERIOR.mean, **options):
    effort = {"key": KEY, "steps": 20, "prior_steps": 20, "batch_size": 10, "draws": 1}
    return neural.train_and_certify(apply_fn, params, X, y, **effort | options)


def assumed(found):
    return " ".join(found.certificate.assumptions)


def test_its_own_split_goes_by_content_and_is_not_that_of_rows():
    by_label = np.argsort(Y, kind="stable")
    plain, moved = run(), run(X[by_label], Y[by_label])
    assert set(by_label[moved.bound_rows]) == set(plain.bound_rows)
    assert 20 < np.isin(plain.bound_rows, Rows((X, Y)).split(0.5, key=KEY)[1].index).sum() < 40
    assert "hash of the rows" in assumed(plain) and "No prior_rows" in assumed(plain)


def test_what_was_fitted_on_prior_rows_never_meets_the_bound():
    """The labels are coin tosses, which a projection fits exactly on its own rows."""
    wide, y = RNG.normal(size=(N, 200)), np.sort(Y)
    seen, unseen = Rows((wide, y)).split(0.8, key=KEY)
    fitted = wide @ np.linalg.lstsq(seen.data[0], 2.0 * seen.data[1] - 1)[0]
    found = run(np.c_[fitted, 0 * y], y, prior_rows=seen.index, prior_fraction=0.8)
    assert set(found.bound_rows) == set(unseen.index) and found.certificate.bound > 0.5
    assert "named by position" in assumed(found)


@pytest.mark.slow
def test_no_stage_counts_prior_rows_and_groups_stay_whole():
    groups = np.arange(N) % 60
    seen = Rows((X, Y), groups=groups).split(1 / 3, key=KEY)[0].index
    found = run(prior="recursive", stages=2, prior_rows=np.sort(seen), groups=groups)
    assert [part.n for part in found.certificate.parts.values()] == [40, 20, 20, 20]
    assert not {*found.bound_rows} & {*seen} and len({*groups[found.bound_rows]}) == 20


@pytest.mark.parametrize("predictor", ["gibbs", "deterministic"])
def test_a_learned_prior_is_certified_on_the_draws_that_it_never_saw(predictor):
    found = run(X[COPIES], Y[COPIES], predictor=predictor)
    new = np.setdiff1d(COPIES, np.delete(COPIES, found.bound_rows))
    errors = np.sum((X[new] @ np.asarray(found.prior.mean) > 0) != Y[new])
    assert found.certificate.n == found.holdout.n == len(new) < 50
    assert stats.binom.cdf(errors, len(new), found.holdout.bound) == pytest.approx(0.05)


@pytest.mark.parametrize("way", ["posterior", "draw", "problem"])
def test_copies_count_once_unless_they_are_vouched_for(way):
    def certificate(*rows, **options):
        if way == "problem":
            problem = neural.NetworkProblem(score, *rows, PRIOR, params=POSTERIOR.mean, **options)
            return problem.certify(POSTERIOR, key=KEY, draws=2400)
        if way == "draw":
            return neural.certify_draw(score, POSTERIOR, PRIOR, *rows, key=KEY, **options)[1]
        options |= {"key": KEY, "draws": 2400}
        return neural.certify_posterior(score, POSTERIOR, PRIOR, *rows, **options)

    rows = X[COPIES], Y[COPIES]
    assert certificate(*rows).bound == pytest.approx(certificate(X, Y).bound, abs=0.02)
    assert (certificate(*rows).n, certificate(*rows, groups="independent").n) == (N, 2 * N)
    seen, unseen = Rows(rows).split(0.5, key=KEY)
    assert certificate(unseen, None).n == len(np.setdiff1d(COPIES, COPIES[seen.index]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"prior": "init"},
        {"prior": "init", "predictor": "deterministic"},
        {"prior": "recursive", "stages": 2},
    ],
)
def test_so_they_do_under_a_prior_that_saw_no_rows(options):
    assert run(X[COPIES], Y[COPIES], draws=2400, **options).certificate.n == N


def test_a_stage_counts_no_copy_of_an_earlier_stages_row():
    stages, chain = np.arange(2 * N) % 2, [POSTERIOR, Gaussian(POSTERIOR.mean, -1.1)]
    c = neural.certify_recursive(
        score, chain, PRIOR, X[COPIES], Y[COPIES], key=KEY, stage_of_row=stages, draws=2400
    )
    new = np.setdiff1d(COPIES, COPIES[stages == 0])
    assert [part.n for part in c.parts.values()] == [N] + [len(new)] * 3 and c.verify()


@pytest.mark.slow
def test_an_old_checkpoint_keeps_the_rows_that_its_prior_saw(frozen, tmp_path):
    folder = shutil.copytree(frozen / "network-training-v1", tmp_path / "run")
    prior = (folder / "prior.zip").read_bytes()
    recorded = json.loads(released.RESULTS.read_bytes())["network-training-v1"]["rows"]
    for _ in range(2):
        assert released.network_training(folder)["rows"].tolist() == recorded
    assert (folder / "prior.zip").read_bytes() == prior


class Tensor:
    """What a tensor of torch offers."""

    def __init__(self, array):
        self._array, self.shape, self.dtype = array, array.shape, f"torch.{array.dtype}"

    def __array__(self, dtype=None, copy=None):
        return self._array


def test_tensors_and_series_are_arrays():
    def by_column(w, x):
        return x["a"] * w[0] + x["b"] * w[1]

    def bound(apply_fn, *rows):
        return neural.certify_draw(apply_fn, POSTERIOR, PRIOR, *rows, key=KEY)[1].bound

    series = {
        "a": pd.Series(X[:, 0], dtype="Float32"),
        "b": pd.Series(X[:, 1], index=-np.arange(N)),
    }
    assert bound(score, Tensor(X), Tensor(Y)) == bound(score, X, Y)
    for kind in ("Int64", "category"):
        assert bound(by_column, series, pd.Series(Y, dtype=kind)) == bound(score, X, Y)


def test_every_table_is_matched_by_name_and_a_scalar_is_a_weight(tmp_path):
    def apply_fn(params, x):
        return (x[0] - x[1]) @ params["w"] + params["b"]

    tables = pd.DataFrame(X, columns=["a", "b"]), pd.DataFrame(-X, columns=["b", "a"])
    start = {"w": np.zeros(2, np.float32), "b": np.float32(0)}
    found = run(tables, Y, apply_fn, start, predictor="deterministic")
    assert {*found.kl_by_leaf} == {"b", "w"} and found.params["b"] != 0
    found.save(tmp_path / "network")
    for network in (found, neural.CertifiedNetwork.load(tmp_path / "network", apply_fn, start)):
        reordered = network.predict(tuple(table.iloc[:, ::-1] for table in tables))
        np.testing.assert_array_equal(reordered, apply_fn(found.params, (X, -X)) > 0)
        with pytest.raises(ValueError, match="lacks the column 'b'"):
            network.predict((tables[0][["a"]], tables[1]))
